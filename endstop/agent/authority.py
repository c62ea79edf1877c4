"""What a `policy` is given, and what it and `accept` may return."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ToolCall:
    """A call whose arguments have been validated. `agent` made it, and may be a sub-agent."""

    tool: str
    arguments: Mapping[str, Any]
    agent: str
    run_id: str


@dataclass(frozen=True)
class Allow:
    """Go ahead. A tool's own `approval` still applies."""


@dataclass(frozen=True)
class Deny:
    """Refuse. The model is told the reason."""

    reason: str = ""


@dataclass(frozen=True)
class Ask:
    """Let a person decide. The reason is shown in `pending()`."""

    reason: str = ""


@dataclass(frozen=True)
class Rewrite:
    """Make the call with these arguments in place of the model's. They are validated again."""

    arguments: Mapping[str, Any]


Ruling = Allow | Deny | Ask | Rewrite
Policy = (
    Callable[[ToolCall, Mapping[str, Any]], Ruling | Awaitable[Ruling]]
    | Callable[[ToolCall, Mapping[str, Any], Any], Ruling | Awaitable[Ruling]]
)
