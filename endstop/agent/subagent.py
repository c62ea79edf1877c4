"""An agent as a tool of another. The call only names the task: the workflow runs the child."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import fields
from typing import TYPE_CHECKING, Annotated, Any, Unpack

from pydantic import BaseModel, Field
from pydantic_core import to_json

from endstop.exceptions import ConfigError
from endstop.records.outcomes import Delegated
from endstop.tools.base import Pinned, ToolOptions
from endstop.tools.context import ToolContext
from endstop.tools.function import FunctionTool
from endstop.tools.shape import Shape
from endstop.tools.values import as_data, key_of

if TYPE_CHECKING:
    from endstop.agent.config import AgentConfig

OPTIONS = {"approval", "approval_timeout", "polling", "parallel", "untrusted", "aliases", "deferred"}


class AgentTool(FunctionTool[[str], Delegated]):
    def __init__(
        self,
        agent: "AgentConfig[Any]",
        name: str | None,
        description: str | None,
        **options: Unpack[ToolOptions],
    ) -> None:
        if unusable := options.keys() - OPTIONS:
            raise ConfigError(f"as_tool() takes no {min(unusable)!r}: a sub-agent's own budget bounds it.")

        def delegate(task: Annotated[str, Field(min_length=1)]) -> Delegated:
            """
            Args:
                task: All that the agent needs to know. It sees nothing of this conversation.
            """
            return Delegated(agent=agent.name, key="", task=task)

        self.agent = agent
        # Handing over has no effect of its own. The sub-agent's run answers for those of its tools.
        options["read_only"] = True
        summary = agent.derived.settings.instructions.strip().partition("\n")[0][:300]
        description = description or f"Hand a task to the agent {agent.name}. {summary}".strip()
        super().__init__(delegate, agent.name if name is None else name, description, **options)


class TypedAgentTool(AgentTool):
    """Its parameters are the fields of the agent's `input_schema`."""

    def __init__(
        self, agent: "AgentConfig[Any]", name: str | None, description: str | None, **options: Unpack[ToolOptions]
    ) -> None:
        assert agent.derived.input_shape
        self._input: Shape[Any] = agent.derived.input_shape
        known = getattr(self._input.type, "__pydantic_fields__", {})
        self._keys = {field: key_of(field, info) for field, info in known.items()}
        super().__init__(agent, name, description, **options)
        self.schema = self.schema.model_copy(update={"parameters": self._input.schema})
        self.exact_schema, self.validation_may_block = self._input.exact_schema, self._input.runs_code

    @property
    def parameter_names(self) -> Collection[str]:
        return self._keys or self._input.schema["properties"]

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        value = self._input.load(arguments)
        if isinstance(value, Mapping | BaseModel):
            return dict(value)
        return {field.name: getattr(value, field.name) for field in fields(value)}

    def pin(self, arguments: dict[str, Any]) -> Pinned:
        return self._input.pin(arguments, keeps_unset=True)

    def rewritten(self, changed: Mapping[str, Any], kept: Collection[str], given: dict[str, Any]) -> dict[str, Any]:
        keys = {self._keys.get(name, name) for name in kept}
        return {key: value for key, value in given.items() if key in keys} | self._as_data(changed)

    def bind(self, ctx: ToolContext, arguments: dict[str, Any]) -> Callable[[], Delegated]:
        return lambda: self.function(to_json(self._as_data(arguments)).decode())

    def _as_data(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {self._keys.get(name, name): as_data(value) for name, value in values.items()}
