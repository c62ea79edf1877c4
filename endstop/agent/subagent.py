"""An agent as a tool of another. The call only names the task: the workflow runs the child."""

from typing import TYPE_CHECKING, Annotated, Any, Unpack

from pydantic import Field

from endstop.exceptions import ConfigError
from endstop.records.outcomes import Delegated
from endstop.tools.base import ToolOptions
from endstop.tools.function import FunctionTool

if TYPE_CHECKING:
    from endstop.agent.config import AgentConfig


class AgentTool(FunctionTool[[str], Delegated]):
    def __init__(
        self,
        agent: "AgentConfig[Any]",
        name: str | None,
        description: str | None,
        **options: Unpack[ToolOptions],
    ) -> None:
        if unusable := options.keys() - {"approval", "approval_timeout", "polling"}:
            raise ConfigError(f"as_tool() takes no {min(unusable)!r}: a sub-agent's own budget bounds it.")

        def delegate(task: Annotated[str, Field(min_length=1)]) -> Delegated:
            """
            Args:
                task: All that the agent needs to know. It sees nothing of this conversation.
            """
            return Delegated(agent=agent.name, key="", task=task)

        self.agent = agent
        # Handing over has no effect of its own, so it is safe to do again.
        options["idempotent"] = True
        summary = agent.instructions.strip().partition("\n")[0][:300]
        description = description or f"Hand a task to the agent {agent.name}. {summary}".strip()
        super().__init__(delegate, agent.name if name is None else name, description, **options)
