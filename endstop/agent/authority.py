"""What a `policy` is given, and what it and `accept` may return."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from endstop.records.trail import CallStatus


@dataclass(frozen=True)
class EarlierCall:
    """A call that was let through. `arguments` are those that it ran with. `status` is "running", or its result's."""

    tool: str
    arguments: Mapping[str, Any]
    status: CallStatus


@dataclass(frozen=True)
class ToolCall:
    """A call whose arguments have been validated. `agent` made it, and may be a sub-agent.

    Attributes:
        earlier: The calls that were let through before this one, in the run or the conversation, oldest first. It has
            those that still run, those of the runs above it and of ended sub-agents, and those of a run that it
            retries.
        untrusted: The names of the untrusted tools whose results the model had read when it made this call.
    """

    tool: str
    arguments: Mapping[str, Any]
    agent: str
    run_id: str
    earlier: Sequence[EarlierCall] = ()
    untrusted: tuple[str, ...] = ()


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
