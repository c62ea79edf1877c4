"""What makes an `AgentConfig` well formed. Each error names the fix."""

import inspect
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from endstop.agent import handoff
from endstop.agent.grading import ModelGrader
from endstop.agent.subagent import AgentTool
from endstop.exceptions import ConfigError
from endstop.models.routing import check_model
from endstop.models.searching import why_no_search
from endstop.records.budget import Budget, count, seconds
from endstop.records.data import clean, faults, size
from endstop.records.findings import SearchSettings
from endstop.records.limits import PROMPT_LIMIT
from endstop.records.spec import FIND_TOOLS, USE_TOOL, Settings
from endstop.tools.base import Tool, Toolset, check_name
from endstop.tools.shape import Shape
from endstop.tools.web_search import WebSearch

if TYPE_CHECKING:
    from endstop.agent.config import AgentConfig

SUBMIT = "submit_output"
READ_ARTIFACT = "read_artifact"
MOST_DEPTH = 5


def frozen_collections(config: "AgentConfig[Any]") -> dict[str, Any]:
    """Copies, so that a list that the caller goes on to change can't change the agent."""
    check_name(config.name, "An agent")
    copies: dict[str, Any] = {}
    for name in ("tools", "handoffs", "fallbacks", "hooks"):
        if not isinstance(value := getattr(config, name), list | tuple):
            raise _wrong(config, name, "a list")
        copies[name] = tuple(value)
    for name in ("terminals", "prices"):
        if not isinstance(value := getattr(config, name), Mapping):
            raise _wrong(config, name, "a dict")
        copies[name] = MappingProxyType(dict(value))
    return copies


def settings(config: "AgentConfig[Any]") -> Settings:
    for model in (config.model, *config.fallbacks, config.summary_model or config.model):
        check_model(model)
    if not isinstance(config.budget, Budget):
        raise _wrong(config, "budget", "a Budget")
    if not (isinstance(config.instructions, str) or callable(config.instructions)):
        raise _wrong(config, "instructions", "a string or a function of (ctx)")
    if size(instructions := clean(config.instructions) if isinstance(config.instructions, str) else "") > PROMPT_LIMIT:
        raise ConfigError(f"The instructions of agent {config.name!r} pass {PROMPT_LIMIT:,} bytes. Shorten them.")
    if config.context_window is not None:
        count(config.context_window, f"The context_window of agent {config.name!r}")
    if config.protocol not in ("native", "json") and not _has(config.protocol, "render", "parse"):
        raise _wrong(config, "protocol", '"native", "json" or an object with `render` and `parse`')
    as_given = ("model", "budget", "model_settings", "fallbacks", "context_window", "summary_model", "prices")
    try:
        made = Settings(
            **{name: getattr(config, name) for name in as_given},
            instructions=instructions,
            protocol=config.protocol if isinstance(config.protocol, str) else "custom",
            model_timeout=seconds(config.model_timeout, f"The model_timeout of agent {config.name!r}"),
            detect_repeats=config.detect_repeats,
            strict=config.strict,
            on_error=config.on_error,
            after_untrusted=config.after_untrusted,
            allow_text=config.allow_text,
            web_search=_search_settings(config),
        )
        size(made)
    except ValueError as error:
        cause = faults(error) if isinstance(error, ValidationError) else str(error)
        raise ConfigError(f"Agent {config.name!r} has a setting that is wrong. {cause}") from None
    for model, own in made.model_settings.by_model.items():
        check_model(model)
        if own.by_model:
            raise ConfigError(f"The settings for {model!r} in agent {config.name!r} have a by_model of their own.")
    if made.strict and made.protocol == "custom":
        raise ConfigError(f'Agent {config.name!r} has strict=True, which needs the protocol "native" or "json".')
    web_search(config.name, made)
    return made


def web_search(agent: str, made: Settings) -> None:
    if not made.web_search:
        return
    if made.protocol != "native":
        raise ConfigError(f'Agent {agent!r} has WebSearch, which needs the protocol "native".')
    for model in (made.model, *made.fallbacks):
        if reason := why_no_search(model):
            raise ConfigError(f"Agent {agent!r} has WebSearch, but {model!r} can't search the web: {reason}.")


def _search_settings(config: "AgentConfig[Any]") -> SearchSettings | None:
    if not (search := next((tool for tool in config.tools if isinstance(tool, WebSearch)), None)):
        return None
    return SearchSettings(max_uses=search.max_uses, allowed_domains=tuple(search.allowed_domains or ()))


def terminals(config: "AgentConfig[Any]") -> dict[str, Shape[Any]]:
    if config.output_schema is not None and config.terminals:
        raise ConfigError(f"Agent {config.name!r} has both output_schema and terminals. Keep one of them.")
    types = config.terminals if config.output_schema is None else {SUBMIT: config.output_schema}
    return {
        check_name(name, "A terminal"): Shape(type_, f"The type of {name!r} in agent {config.name!r}")
        for name, type_ in types.items()
    }


def input_shape(config: "AgentConfig[Any]") -> Shape[Any] | None:
    if config.input_schema is None:
        return None
    try:
        shape: Shape[Any] = Shape(config.input_schema, f"The input_schema of agent {config.name!r}")
    except ConfigError as error:
        raise ConfigError(f"{error} A File goes beside the input, as in [ticket, File(...)].") from None
    if shape.wrapped:
        raise _wrong(config, "input_schema", "a Pydantic model, a dataclass or a TypedDict")
    return shape


def all_tools(config: "AgentConfig[Any]") -> tuple[Tool | Toolset, ...]:
    for target in config.handoffs:
        if not isinstance(target, str | type(config)):
            raise _wrong(config, "handoffs", "a list of agents, or of their names")
        if handoff.name_of(target) == config.name:
            raise ConfigError(f"Agent {config.name!r} can't hand off to an agent of its own name.")
    own = (tool for tool in config.tools if not isinstance(tool, WebSearch))
    return (*own, *map(handoff.handoff_tool, config.handoffs))


def tools(config: "AgentConfig[Any]") -> None:
    for tool in config.tools:
        if tool is WebSearch:  # type: ignore[comparison-overlap]
            raise ConfigError(f"The tools of agent {config.name!r} have the class WebSearch. Write WebSearch().")
        if not isinstance(tool, Tool | Toolset | WebSearch):
            fix = "Call .as_tool() on it." if isinstance(tool, type(config)) else "Decorate it with @tool."
            name = getattr(tool, "name", None) or getattr(tool, "__name__", tool)
            raise ConfigError(f"{name!r} in the tools of agent {config.name!r} isn't a tool. {fix}")
        if isinstance(tool, Tool) and tool.lacks_instance:
            raise ConfigError(f"Tool {tool.name!r} is a method. Give agent {config.name!r} that of an instance.")
    if sum(isinstance(tool, WebSearch) for tool in config.tools) > 1:
        raise ConfigError(f"Agent {config.name!r} has more than one WebSearch. Keep one, with all the domains.")
    names = [tool.name for tool in config.derived.tools]
    names += [tool.name for tool in config.tools if isinstance(tool, WebSearch)]
    for name, times in Counter(names).items():
        if times > 1:
            raise ConfigError(f"Agent {config.name!r} has {times} tools named {name!r}. Rename with name=.")
        if name in config.derived.shapes:
            raise ConfigError(f"In agent {config.name!r}, {name!r} names a tool and a terminal. Rename one.")
    if READ_ARTIFACT in (*config.derived.shapes, *(tool.name for tool in config.tools)):
        raise ConfigError(f"{READ_ARTIFACT!r} is a built-in tool. Rename the one in agent {config.name!r}.")
    aliases(config.name, config.derived.tools, config.derived.shapes)
    deferral(config.name, config.derived.tools, config.derived.shapes)
    for target in config.handoffs:
        if not isinstance(target, str):
            handoff.check_answers(config, target)
    if _depth(config) > MOST_DEPTH:
        raise ConfigError(f"Sub-agents nest more than {MOST_DEPTH} deep under {config.name!r}. Flatten them.")


def aliases(agent: str, sources: Iterable[Tool | Toolset], terminals: Iterable[str]) -> None:
    """A name must lead to one tool. A toolset's own tools are checked when a run lists them."""
    owners = {READ_ARTIFACT: "the name of a built-in tool"} | dict.fromkeys(terminals, "the name of a terminal")
    renamed: list[tuple[str, str]] = []
    for source in sources:
        owners[source.name] = "the name of another tool" if isinstance(source, Tool) else "the name of a toolset"
        renamed += (
            [(alias, source.name) for alias in source.aliases] if isinstance(source, Tool) else source.renamed().items()
        )
    for alias, tool in renamed:
        if alias in owners:
            raise ConfigError(
                f"In agent {agent!r}, the alias {alias!r} of tool {tool!r} is also {owners[alias]}. Remove the alias."
            )
        owners[alias] = f"an alias of {tool!r}"


def deferral(agent: str, sources: Sequence[Tool | Toolset], terminals: Iterable[str]) -> None:
    """Only an agent that has deferred tools needs these names, so any other may have its own tools under them."""
    names = {*terminals, *(name for source in sources if isinstance(source, Tool) for name in source.names)}
    if any(source.deferred for source in sources) and (taken := names & {FIND_TOOLS, USE_TOOL}):
        raise ConfigError(
            f"Agent {agent!r} has deferred tools, so {min(taken)!r} is a built-in tool. Rename your own with name=."
        )


def code(config: "AgentConfig[Any]") -> None:
    if config.deps is not None:
        if not callable(config.deps) or hasattr(config.deps, "__aenter__") != isinstance(config.deps, type):
            raise _wrong(config, "deps", "a function that gives an async context manager")
        if inspect.iscoroutinefunction(config.deps) or inspect.isasyncgenfunction(config.deps):
            raise ConfigError(f"The deps of agent {config.name!r} must `yield`, under @contextlib.asynccontextmanager.")
    if callable(config.instructions):
        _takes(config, "instructions", config.instructions, "ctx")
    _takes(config, "policy", config.policy, "call", "context")
    _takes(config, "accept", config.accept, "answer", "context")
    if not isinstance(config.grader, ModelGrader):
        _takes(config, "grader", config.grader, "answer", "context")
    for hook in config.hooks:
        _takes(config, "hook", hook, "record")
    if config.memory is not None and not _has(config.memory, "recall", "store"):
        raise _wrong(config, "memory", "an object with `recall` and `store`")
    if config.feedback is not None and not _has(config.feedback, "examples", "store"):
        raise _wrong(config, "feedback", "an object with `examples` and `store`")


def _takes(config: "AgentConfig[Any]", role: str, function: Any, *arguments: str) -> None:
    try:
        if function is not None:
            signature = inspect.signature(function)
            wants_deps = role != "instructions" and "deps" in list(signature.parameters)[len(arguments) :]
            signature.bind(*arguments, **{"deps": None} if wants_deps else {})
    except TypeError:
        wanted = ", ".join(arguments)
        raise ConfigError(f"The {role} of agent {config.name!r} must be a function of ({wanted}).") from None
    except ValueError:  # A built-in may have no signature to check.
        pass


def _depth(config: "AgentConfig[Any]") -> int:
    return max((1 + _depth(tool.agent) for tool in config.tools if isinstance(tool, AgentTool)), default=0)


def _has(value: object, *methods: str) -> bool:
    return not isinstance(value, type) and all(callable(getattr(value, name, None)) for name in methods)


def _wrong(config: "AgentConfig[Any]", name: str, wanted: str) -> ConfigError:
    return ConfigError(f"The {name} of agent {config.name!r} must be {wanted}, not {getattr(config, name)!r:.80}.")
