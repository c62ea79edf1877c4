"""The tool by which a model hands its run to another agent. The call only names it: the loop does the rest."""

from typing import TYPE_CHECKING, Any

from endstop.exceptions import ConfigError
from endstop.records.outcomes import HandsOff
from endstop.tools.base import Tool
from endstop.tools.function import FunctionTool

if TYPE_CHECKING:
    from endstop.agent.config import AgentConfig


def name_of(target: "AgentConfig[Any] | str") -> str:
    return target if isinstance(target, str) else target.name


def handoff_tool(target: "AgentConfig[Any] | str") -> Tool:
    name = name_of(target)
    summary = "" if isinstance(target, str) else target.derived.settings.instructions.strip().partition("\n")[0][:300]
    description = f"Pass this conversation to the agent {name}, which takes over from you. {summary}".strip()
    return FunctionTool(lambda: HandsOff(agent=name), f"transfer_to_{name}", description, read_only=True)


def check_answers(agent: "AgentConfig[Any]", target: "AgentConfig[Any]") -> None:
    """The caller reads the result by the first agent's types."""

    def types(config: "AgentConfig[Any]") -> tuple[dict[str, Any], bool]:
        return {name: shape.type for name, shape in config.derived.shapes.items()}, config.allow_text

    if types(agent) != types(target) and (agent.derived.shapes or target.derived.shapes):
        raise ConfigError(
            f"Agent {agent.name!r} hands off to {target.name!r}, whose answers have another type. "
            "Give both the same output_schema or terminals, and the same allow_text."
        )
