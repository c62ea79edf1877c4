"""`AgentConfig`: an agent, as its author describes it."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, Literal, TypedDict, Unpack, overload

from typing_extensions import TypeForm, TypeVar

from endstop.agent import checks, variants
from endstop.agent.authority import Allow, Ask, Deny, Policy
from endstop.agent.grading import ModelGrader
from endstop.agent.subagent import AgentTool, TypedAgentTool
from endstop.exceptions import ConfigError
from endstop.memory import Feedback, Memory
from endstop.models.protocol import TextProtocol
from endstop.records.budget import Budget, Duration
from endstop.records.events import StepRecord
from endstop.records.models import ModelSettings, Price
from endstop.records.spec import Settings
from endstop.tools.base import Tool, ToolOptions, Toolset
from endstop.tools.context import ToolContext
from endstop.tools.shape import Shape
from endstop.tools.web_search import WebSearch

T = TypeVar("T", default=str, covariant=True)
In = TypeVar("In", default=Any)
U = TypeVar("U")

Acceptance = Allow | Deny | Ask | bool | str | None
Scores = Mapping[str, float] | float
OnAnswer = (
    Callable[[Any, Mapping[str, Any]], U | Awaitable[U]] | Callable[[Any, Mapping[str, Any], Any], U | Awaitable[U]]
)


class AgentOptions(TypedDict, total=False):
    """For type checkers: the optional fields of `AgentConfig` that say nothing of its input's or its answer's type."""

    instructions: str | Callable[[ToolContext], str | Awaitable[str]]
    tools: Sequence[Tool | Toolset | WebSearch]
    handoffs: Sequence["AgentConfig[Any] | str"]
    strict: bool
    budget: Budget
    protocol: Literal["native", "json"] | TextProtocol
    model_timeout: Duration
    model_settings: ModelSettings | Mapping[str, Any]
    fallbacks: Sequence[str]
    context_window: int | None
    summary_model: str | None
    prices: Mapping[str, Price]
    detect_repeats: bool
    on_error: Literal["keep", "undo"]
    after_untrusted: Literal["ask", "deny", "allow"]
    deps: Callable[[], AbstractAsyncContextManager[Any]] | None
    policy: Policy | None
    hooks: Sequence[Callable[[StepRecord], object] | Callable[[StepRecord, Any], object]]
    accept: OnAnswer[Acceptance] | None
    grader: OnAnswer[Scores] | ModelGrader | None
    memory: Memory | None
    feedback: Feedback | None


class AgentChanges(AgentOptions, total=False):
    """The fields that `AgentConfig.with_` can change while the agent keeps its type."""

    name: str
    model: str


@dataclass(frozen=True, kw_only=True, eq=False)
class AgentConfig(Generic[T, In]):
    """An agent whose runs end in a `T`. With an `input_schema`, they begin with an `In`.

    Args:
        instructions: Text, or a sync or async function of a `ToolContext`, which is run once at the start.
        input_schema: The type of the input, which is checked before any model call. It must be an object's.
        output_schema: The type of the answer, which the model gives by calling `submit_output`.
        terminals: Several kinds of answer, each under the name of the tool that gives it.
        allow_text: Plain text ends the run too, beside the terminals.
        strict: Have the provider hold the model to the schemas. Answers and arguments are still validated.
        handoffs: The agents to which the model may pass the run. A name stands for one that can't be given yet, as
            when it hands off to this one. They must have the same type of answer.
        protocol: "json", or your own `TextProtocol`, for a model with no native tool calling.
        model_timeout: How long one model call may take.
        fallbacks: The models that take over, in turn, when one can't be used or keeps failing.
        context_window: In tokens, if the price catalogue doesn't know it or you want less used.
        summary_model: Writes the summaries when the window fills up. By default, the run's own model.
        prices: For models that the catalogue lacks, by their names as given here.
        detect_repeats: Whether a model that keeps making the same calls is warned, and then stopped.
        on_error: With "undo", a run that ends in an error first undoes the calls whose tools have an `undo`.
        after_untrusted: What becomes of a call to a tool that isn't `read_only`, once the model has read a result of
            an `untrusted` tool: a person is asked, it is denied, or with "allow" only the policy decides.
        deps: Gives an async context manager, which each worker enters once. Its value is `ctx.deps`, and goes to a
            policy, hook, `accept` or grader that has a further parameter named `deps`. It never enters a history.
        policy: Given each tool call and the trusted context, returns `Allow`, `Deny`, `Ask` or `Rewrite`.
        hooks: Each is given a `StepRecord` before each model call, at a wait for a person, and at the end.
        accept: Given a valid answer and the context. False, a reason or `Deny` sends it back.
        grader: Given the accepted answer and the context, returns the result's `scores`.
        memory: Adds notes from earlier runs to the instructions, and stores each run that succeeds.
        feedback: Adds the best-scored earlier results as examples, and stores each run that succeeds.

    Raises:
        ConfigError: A field is malformed. The message names the fix.
    """

    name: str
    model: str
    instructions: str | Callable[[ToolContext], str | Awaitable[str]] = ""
    tools: Sequence[Tool | Toolset | WebSearch] = ()
    handoffs: Sequence["AgentConfig[Any] | str"] = ()
    input_schema: TypeForm[In] | None = None
    output_schema: TypeForm[T] | None = None
    terminals: Mapping[str, TypeForm[T]] = field(default_factory=dict)
    allow_text: bool = False
    strict: bool = False
    budget: Budget = field(default_factory=Budget)
    protocol: Literal["native", "json"] | TextProtocol = "native"
    model_timeout: Duration = 600
    model_settings: ModelSettings | Mapping[str, Any] = field(default_factory=ModelSettings)
    fallbacks: Sequence[str] = ()
    context_window: int | None = None
    summary_model: str | None = None
    prices: Mapping[str, Price] = field(default_factory=dict)
    detect_repeats: bool = True
    on_error: Literal["keep", "undo"] = "keep"
    after_untrusted: Literal["ask", "deny", "allow"] = "ask"
    deps: Callable[[], AbstractAsyncContextManager[Any]] | None = None
    policy: Policy | None = None
    hooks: Sequence[Callable[[StepRecord], object] | Callable[[StepRecord, Any], object]] = ()
    accept: OnAnswer[Acceptance] | None = None
    grader: OnAnswer[Scores] | ModelGrader | None = None
    memory: Memory | None = None
    feedback: Feedback | None = None

    derived: "Derived" = field(init=False, repr=False)

    if TYPE_CHECKING:
        # mypy infers no union, `Literal` or `Annotated` for a parameter that may be None, and None alone is a type too.
        @overload
        def __init__(
            self,
            *,
            name: str,
            model: str,
            output_schema: None = ...,
            input_schema: TypeForm[In] | None = ...,
            terminals: Mapping[str, TypeForm[T]] = ...,
            allow_text: bool = ...,
            **options: Unpack[AgentOptions],
        ) -> None: ...
        @overload
        def __init__(
            self,
            *,
            name: str,
            model: str,
            output_schema: TypeForm[T],
            input_schema: TypeForm[In] | None = ...,
            terminals: Mapping[str, TypeForm[T]] = ...,
            allow_text: bool = ...,
            **options: Unpack[AgentOptions],
        ) -> None: ...
        @overload
        def __init__(
            self,
            *,
            name: str,
            model: str,
            output_schema: type[T] | None,
            input_schema: TypeForm[In] | None = ...,
            terminals: Mapping[str, TypeForm[T]] = ...,
            allow_text: bool = ...,
            **options: Unpack[AgentOptions],
        ) -> None: ...
        def __init__(self, **fields: Any) -> None: ...

    def __post_init__(self) -> None:
        _set(self, **checks.frozen_collections(self))
        _set(
            self,
            derived=Derived(
                checks.settings(self),
                checks.terminals(self),
                checks.input_shape(self),
                checks.all_tools(self),
                origin=self,
            ),
        )
        checks.tools(self)
        checks.code(self)

    @overload
    def with_(self, *, allow_text: Literal[False] = ..., **changes: Unpack[AgentChanges]) -> "AgentConfig[T, In]": ...
    @overload
    def with_(self, *, allow_text: Literal[True], **changes: Unpack[AgentChanges]) -> "AgentConfig[T | str, In]": ...
    @overload
    def with_(self, *, output_schema: None, **changes: Unpack[AgentChanges]) -> "AgentConfig[Any, In]": ...
    @overload
    def with_(self, *, input_schema: None, **changes: Unpack[AgentChanges]) -> "AgentConfig[T]": ...
    @overload
    def with_(self, *, output_schema: TypeForm[U], **changes: Unpack[AgentChanges]) -> "AgentConfig[U, In]": ...
    @overload
    def with_(
        self, *, terminals: Mapping[str, TypeForm[U]], **changes: Unpack[AgentChanges]
    ) -> "AgentConfig[U, In]": ...
    @overload
    def with_(self, *, input_schema: TypeForm[U], **changes: Unpack[AgentChanges]) -> "AgentConfig[T, U]": ...
    @overload
    def with_(
        self,
        *,
        input_schema: TypeForm[Any] | None = ...,
        output_schema: TypeForm[Any] | None = ...,
        terminals: Mapping[str, TypeForm[Any]] = ...,
        allow_text: bool = ...,
        **changes: Unpack[AgentChanges],
    ) -> "AgentConfig[Any]": ...
    def with_(self, **changes: Any) -> "AgentConfig[Any]":
        """Return a copy with these fields changed.

        Changed data, such as the model, travels with each run. With changed code, a worker must serve the copy too.

        Raises:
            ConfigError: A field is unknown or malformed.
        """
        known = [each.name for each in fields(self) if each.init]
        if unknown := changes.keys() - known:
            raise ConfigError(f"An agent has no field {min(unknown)!r}. It has: {', '.join(known)}.")
        if changes.get("output_schema") or changes.get("terminals"):
            changes = {"output_schema": None, "terminals": {}} | changes
        variant = replace(self, **changes)
        if variant.name == self.name:
            origin = self.derived.origin
            changed, former = variants.changes(variant, origin), variants.former_changes(variant, origin)
            _set(variant, derived=replace(variant.derived, origin=origin, changes=changed, former_changes=former))
        return variant

    def as_tool(
        self, *, name: str | None = None, description: str | None = None, **options: Unpack[ToolOptions]
    ) -> Tool:
        """Return this agent as a tool for another. Each call is a child run, on a share of the parent's budget.

        Its parameters are the fields of `input_schema`, or else one `task`.

        Raises:
            ConfigError: `name` is invalid, or an option isn't `approval`, `approval_timeout`, `polling`, `parallel`,
                `untrusted`, `aliases` or `deferred`.
        """
        return (TypedAgentTool if self.input_schema else AgentTool)(self, name, description, **options)


@dataclass(frozen=True, eq=False)
class Derived:
    """What Endstop works out from a config, once. It is no part of the public surface."""

    settings: Settings
    shapes: Mapping[str, Shape[Any]]
    input_shape: Shape[Any] | None
    # With one for each handoff, and without `WebSearch`, which is a setting.
    tools: tuple[Tool | Toolset, ...]
    # The config that `with_` began from, and how this one's code differs from it.
    origin: AgentConfig[Any]
    changes: tuple[str, ...] = ()
    # How a caller that still has a tool's old name describes those changes.
    former_changes: tuple[str, ...] = ()

    @cached_property
    def renamed(self) -> Mapping[str, str]:
        """Today's name for each alias of its tools."""
        names: dict[str, str] = {}
        for source in self.tools:
            names |= dict.fromkeys(source.aliases, source.name) if isinstance(source, Tool) else source.renamed()
        return names

    def tool(self, name: str) -> Tool | None:
        """The tool with this name or alias, unless it is a toolset's."""
        return next((each for each in self.tools if isinstance(each, Tool) and name in each.names), None)


def _set(config: AgentConfig[Any], **values: Any) -> None:
    for name, value in values.items():
        object.__setattr__(config, name, value)
