"""Telling a config's code from another's, across processes, so that no variant is silently ignored."""

import functools
import inspect
from typing import TYPE_CHECKING, Any

from endstop.loop.data import digest
from endstop.loop.spec import Variant
from endstop.tools.function import FunctionTool
from endstop.tools.handover import AgentTool

if TYPE_CHECKING:
    from endstop.agent import AgentConfig


def describe(config: "AgentConfig[Any]") -> Variant:
    tools = tuple(tool.name for tool in config.tools)
    return Variant(key=config._key, settings=config._settings, tools=tools, code=code_names(config))


def code_names(config: "AgentConfig[Any]") -> tuple[str, ...]:
    """Names alone, so that a service and its workers need not be deployed at the same moment."""
    return tuple(f"{role} {_name(part)}" for role, part in _code(config))


def key(config: "AgentConfig[Any]", origin: "AgentConfig[Any]") -> str:
    """The agent's name if it only drops tools or changes data. Other code makes another key."""
    ours, theirs = _code(config), _code(origin)
    changes = [f"{role} {_fingerprint(part)}" for role, part in ours if (role, part) not in theirs]
    changes += [f"no {role} {_name(part)}" for role, part in theirs if (role, part) not in ours]
    changes += [_fingerprint(tool) for tool in config.tools if tool not in origin.tools]
    return f"{config.name}+{digest(changes)}" if changes else config.name


def _code(config: "AgentConfig[Any]") -> list[tuple[str, Any]]:
    roles = ("output_schema", "policy", "accept", "grader", "memory", "feedback", "protocol")
    parts = [(role, getattr(config, role)) for role in roles]
    parts += [("hook", hook) for hook in config.hooks]
    parts += [(f"terminal {name}", type_) for name, type_ in config.terminals.items()]
    return [(role, part) for role, part in parts if part is not None and not isinstance(part, str)]


def _name(part: Any) -> str:
    return str(getattr(part, "__name__", type(part).__name__))


def _fingerprint(part: Any, depth: int = 0) -> str:
    """A name with the plain values bound to it, which tells `limit(100)` from `limit(5)`."""
    if isinstance(part, str | int | float | None):
        return repr(part)
    bound: list[Any] = []
    if isinstance(part, AgentTool):
        bound = [part.name, part.approval, part.agent._key, digest(describe(part.agent))]
    elif isinstance(part, FunctionTool):
        bound = [digest(part.schema), part.function, part.approval, part.idempotent, part.timeout]
    elif isinstance(part, functools.partial):
        bound = [part.func, *part.args, *part.keywords.values()]
    elif inspect.isfunction(part):
        literals = (*part.__code__.co_consts, *part.__code__.co_names) if _name(part) == "<lambda>" else ()
        bound = [*literals, *inspect.getclosurevars(part).nonlocals.values()]
    elif not isinstance(part, type):
        bound = [value for name, value in getattr(part, "__dict__", {}).items() if not name.startswith("_")]
    return f"{_name(part)}({', '.join(_fingerprint(value, depth + 1) for value in bound if depth < 2)})"
