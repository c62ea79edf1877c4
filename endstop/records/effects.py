"""What a run did to the world."""

from datetime import datetime
from typing import Any, Literal

from endstop.records.data import Data, added, clip
from endstop.records.messages import Call, Status

EffectState = Literal["done", "unknown", "undone", "undo_failed"]

LONGEST_QUOTE = 300


def quote(tool: str, arguments: str) -> str:
    """A call as a model can recognise it. Version 3 of the loop decides by this, so it never changes."""
    return f"{tool} {clip(arguments, LONGEST_QUOTE)}"


class Effect(Data):
    """A call to a tool that isn't read-only, whose handler began or may have.

    `run_id` is that of the run that made it, which may be a sub-agent's. `status` is that of its result, or None
    while it has none. `detail` says why its state is `unknown` or `undo_failed`.
    """

    run_id: str
    call_id: str
    tool: str
    arguments: dict[str, Any]
    state: EffectState
    status: Status | None = None
    detail: str = ""
    time: datetime

    @property
    def needs_attention(self) -> bool:
        """Whether only a person can find out, or put right, what it left behind."""
        return self.state in ("unknown", "undo_failed")


class Undoable(Data):
    """An effect, as its tool's `undo` needs it. `value` is the JSON of what the handler returned, if that is known."""

    cursor: int
    call: Call
    key: str
    is_certain: bool
    value: str | None = None
    # Whether `call` has the arguments that ran. If not, a policy may have rewritten them.
    is_as_run: bool = True
    approved: bool = False
    idempotency_key: str = ""
    timeout: float = 180
    task_queue: str | None = None


class OtherRun(Data):
    """A sub-agent's run, or the one that was retried. Each run's effects are undone by an undo of its own.

    `attempt` is the number of the one to start, or to wait for if it exists. With `after`, it is a conversation's turn.
    """

    cursor: int
    run_id: str
    agent: str
    attempt: int = added(1)
    after: int = added(0)
