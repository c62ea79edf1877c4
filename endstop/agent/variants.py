"""Comparing the code of two configs, across processes, so that no variant is silently ignored."""

import functools
import inspect
import typing
from collections.abc import Iterable, Iterator, Mapping
from datetime import date, timedelta
from enum import Enum
from numbers import Number
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from endstop.agent.subagent import AgentTool
from endstop.records.data import digest
from endstop.records.spec import Variant
from endstop.tools.base import Tool, Toolset
from endstop.tools.function import FunctionTool

if TYPE_CHECKING:
    from endstop.agent.config import AgentConfig


DEPTH = 4
ALWAYS = "for every call"


def describe(config: "AgentConfig[Any]") -> Variant:
    """Code is identified by name, so that a service and its workers needn't be deployed at the same moment."""
    code = (*(f"{role} {_name(part)}" for role, part in _code(config)), *config.derived.changes)
    tools = tuple(tool.name for tool in config.derived.tools)
    return Variant(
        key=key(config),
        settings=config.derived.settings,
        tools=tools,
        code=code,
        guards={what: how for what, how in _guards(config) if how},
        checks_input=config.input_schema is not None,
        has_instructions_function=callable(config.instructions),
    )


def unguarded(variant: Variant, served: "AgentConfig[Any]") -> list[str]:
    """What the caller's config guards, and the worker's would let through."""
    ours = dict(_guards(served, with_aliases=True))

    def guard(what: str) -> str | None:
        toolset, dot, _ = what.rpartition(".")
        return ours.get(what, ours.get(f"{toolset}.*") if dot else None)

    return [what for what, how in variant.guards.items() if guard(what) not in (None, ALWAYS, how)]


def _guards(config: "AgentConfig[Any]", path: str = "", *, with_aliases: bool = False) -> Iterator[tuple[str, str]]:
    """Each place for a guard, here and in the sub-agents, with the name of the one that is there."""
    for tool in _own_tools(config):
        if not isinstance(tool, Tool):
            yield from (
                (f"the approval of {path}{tool.name}.{name}", _how(how)) for name, how in tool.approvals().items()
            )
            continue
        for name in tool.names if with_aliases else (tool.name,):
            yield f"the approval of {path}{name}", _how(tool.approval)
            if isinstance(tool, AgentTool):
                yield f"the policy of {path}{name}", _how(tool.agent.policy)
                yield f"the accept of {path}{name}", _how(tool.agent.accept)
                yield from _guards(tool.agent, f"{path}{name}/", with_aliases=with_aliases)
    for target in config.handoffs:
        if not isinstance(target, str):
            yield f"the policy of {path}{target.name}", _how(target.policy)
            yield f"the accept of {path}{target.name}", _how(target.accept)
            yield from _guards(target, f"{path}{target.name}/", with_aliases=with_aliases)


def _own_tools(config: "AgentConfig[Any]") -> list[Tool | Toolset]:
    """`WebSearch` has no code, and travels with the settings."""
    return [tool for tool in config.tools if isinstance(tool, Tool | Toolset)]


def _how(guard: Any) -> str:
    return _name(guard) if callable(guard) else ALWAYS if guard else ""


def key(config: "AgentConfig[Any]") -> str:
    """Where a worker keeps this code. Runs record it, so it holds nothing that a deploy changes."""
    return f"{config.name}+variant" if config.derived.changes else config.name


def agree(one: "AgentConfig[Any]", other: "AgentConfig[Any]") -> bool:
    """Whether the two differ only in data, and in which tools they keep."""
    tools = {tool.name: tool for tool in _own_tools(one)}
    same_tools = all(tools.get(tool.name, tool) is tool for tool in _own_tools(other))
    return one.derived.origin is other.derived.origin and _code(one) == _code(other) and same_tools


def changes(config: "AgentConfig[Any]", origin: "AgentConfig[Any]") -> tuple[str, ...]:
    """The code that `with_` changed. It is fingerprinted now, since values bound to it may change as it runs."""
    # Text in place of an instructions function is data.
    ours, theirs = _code(config), [part for part in _code(origin) if part[0] != "instructions" or part in _code(config)]
    added = [part for part in ours if part not in theirs]
    added += [("tool", tool) for tool in _own_tools(config) if tool not in origin.tools]
    added += [("handoff", target) for target in config.handoffs if target not in origin.handoffs]
    return (
        *(_change(role, _name(part), _fingerprint(part)) for role, part in added),
        *(f"a config without {role} {_name(part)}" for role, part in theirs if (role, part) not in ours),
    )


def former_changes(config: "AgentConfig[Any]", origin: "AgentConfig[Any]") -> tuple[str, ...]:
    """What `changes` gave for each added tool before its rename, whether or not its function was renamed with it."""
    found = []
    for tool in (each for each in config.tools if isinstance(each, FunctionTool) and each not in origin.tools):
        for alias in tool.aliases:
            bound = _fingerprint(tool).removeprefix(f"{tool.name}(")
            with_function = bound.replace(f"{_name(tool.function)}(", f"{alias}(", 1)
            found += [_change("tool", alias, f"{alias}({each}") for each in (bound, with_function)]
    return tuple(found)


def _change(role: str, name: str, fingerprint: str) -> str:
    return f"this {role} {name} ({digest(fingerprint)[:8]})"


def _code(config: "AgentConfig[Any]") -> list[tuple[str, Any]]:
    roles: tuple[str, ...] = ("output_schema", "policy", "accept", "grader", "memory", "feedback", "protocol")
    roles += ("input_schema", "instructions", "deps")
    parts = [(role, getattr(config, role)) for role in roles]
    parts += [("hook", hook) for hook in config.hooks]
    parts += [(f"terminal {name}", type_) for name, type_ in config.terminals.items()]
    return [(role, part) for role, part in parts if part is not None and not isinstance(part, str)]


def _name(part: Any) -> str:
    if arguments := typing.get_args(part):
        return f"{_name(typing.get_origin(part))}[{', '.join(map(_name, arguments))}]"
    return str(getattr(part, "__name__", None) or getattr(part, "name", type(part).__name__))


def _fingerprint(part: Any, depth: int = 0) -> str:
    """A name with the values bound to it, which tells `limit(100)` from `limit(5)`."""
    if isinstance(part, str | bytes | Number | date | timedelta | Enum | PurePath | None):
        return repr(part)
    bound: Iterable[Any] = []
    if isinstance(part, AgentTool):
        bound = [part.approval, digest(describe(part.agent))]
    elif hasattr(part, "derived") and hasattr(part, "handoffs"):  # An agent.
        bound = [digest(describe(part))]
    elif isinstance(part, FunctionTool):
        bound = [part.function, part.approval, part.verify, part.idempotent, part.timeout]
        bound += [part.undo] if part.undo else []
    elif isinstance(part, functools.partial):
        bound = [part.func, *part.args, *part.keywords.values()]
    elif inspect.ismethod(part):
        bound = [part.__self__]
    elif inspect.isfunction(part):
        literals = (*part.__code__.co_consts, *part.__code__.co_names) if _name(part) == "<lambda>" else ()
        bound = [*literals, *(part.__defaults__ or ()), *inspect.getclosurevars(part).nonlocals.values()]
    elif isinstance(part, tuple | list | set | frozenset | Mapping):
        bound = part.items() if isinstance(part, Mapping) else part
    elif not isinstance(part, type):
        bound = [value for name, value in getattr(part, "__dict__", {}).items() if not name.startswith("_")]
    inner = [_fingerprint(value, depth + 1) for value in bound] if depth < DEPTH else []
    return f"{_name(part)}({', '.join(sorted(inner) if isinstance(part, set | frozenset) else inner)})"
