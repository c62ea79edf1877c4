"""What reaches a run from outside. Each is a Temporal signal, and its JSON is part of the contract."""

from dataclasses import dataclass
from typing import Any, ClassVar

from pydantic import ConfigDict

from endstop.records.data import Data, added
from endstop.records.files import FileRef
from endstop.records.result import Pending


class _Signal(Data):
    """`token` comes back in the event that answers the signal, which is how a sender gets its verdict."""

    # A misspelt `arguments` must not approve the call as it stood.
    model_config = ConfigDict(extra="forbid")
    name: ClassVar[str]
    # The field that a bare string stands for.
    short: ClassVar[str | None] = None

    token: str = ""


class Steer(_Signal):
    name, short = "steer", "text"
    text: str
    files: tuple[FileRef, ...] = added(())


class Pause(_Signal):
    name = "pause"


class Resume(_Signal):
    name = "resume"


class Cancel(_Signal):
    name, short = "cancel", "reason"
    reason: str = ""


class _Decision(_Signal):
    """A workflow can't see when a signal was sent, so `sent_at` tells it one that came after a time-out."""

    id: str
    by: str = ""
    sent_at: float | None = None


class Approval(_Decision):
    name, short = "approve", "id"
    arguments: dict[str, Any] | None = None


class Denial(_Decision):
    name, short = "deny", "id"
    reason: str = ""


class Answer(_Decision):
    name = "answer"
    text: str


class Relay(_Signal):
    """A sub-agent tells its parent that it awaits `pending`, or that it no longer awaits `id`."""

    name = "relay"
    id: str
    pending: Pending | None = None
    key: str = ""


class Malformed(_Signal):
    signal: str
    reason: str


Decision = Approval | Denial | Answer
Sendable = Steer | Pause | Resume | Cancel | Decision | Relay
Signal = Sendable | Malformed

KINDS: dict[str, type[Sendable]] = {
    kind.name: kind for kind in (Steer, Pause, Resume, Cancel, Approval, Denial, Answer, Relay)
}


@dataclass(frozen=True)
class Received:
    """What was sent to the workflow under a name, as JSON data. `unreadable` says why there is none."""

    name: str
    data: Any = None
    unreadable: str | None = None
    arguments: int = 1
