"""What reaches a run from outside. Each is a Temporal signal, and its JSON is part of the contract."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import ConfigDict, Field, PositiveFloat, PositiveInt

from endstop.records.budget import Limit
from endstop.records.data import Data, added
from endstop.records.events import Decided, SignalRefused
from endstop.records.files import FileRef, InlineFile
from endstop.records.findings import Gathered
from endstop.records.messages import UserMessage
from endstop.records.result import OpenWait, Pending, WorkSoFar
from endstop.records.spec import Changes, SecondTry, Variant

Key = Annotated[str, Field(min_length=1, max_length=200)]


class _Signal(Data):
    """`token` comes back in the event that answers the signal, which is how a sender gets its verdict."""

    # A misspelt `arguments` must not approve the call as it stood.
    model_config = ConfigDict(extra="forbid")
    name: ClassVar[str]
    # The field that a bare string stands for.
    short: ClassVar[str | None] = None

    token: str = ""


class Control(_Signal):
    """In a conversation, `turn` is the id of a message, and the signal is only for the turn that answers it."""

    turn: str = added("")


class SteerOfVersion2(Control):
    name, short = "steer", "text"
    text: str
    files: tuple[FileRef, ...] = added(())


class Steer(SteerOfVersion2):
    """One `id` is one message, however often it is sent."""

    id: Key | None = added(None)


class Pause(Control):
    name = "pause"


class Resume(Control):
    name = "resume"


class Cancel(Control):
    """With `all_turns`, a conversation's waiting messages are withdrawn too."""

    name, short = "cancel", "reason"
    reason: str = ""
    all_turns: bool = added(False)


class Abort(Cancel):
    """Temporal's own cancel, which is for the whole workflow."""


class Delivery(_Signal):
    name = "deliver"
    key: Key
    payload: Any = None


class ChatMessage(_Signal):
    """Without a `context`, its turn has that of the turn before it, and its `allowed_tools` unless it gives some."""

    name = "message"
    id: Key
    input: str
    when_busy: Literal["queue", "steer", "interrupt"] = "queue"
    context: dict[str, Any] | None = added(None)
    allowed_tools: tuple[str, ...] | None = added(None)
    traceparent: str | None = added(None)
    variant: Variant | None = added(None)
    files: tuple[FileRef, ...] = added(())
    inline_files: tuple[InlineFile, ...] = added(())


class FailedTurn(Data):
    """What a retry needs to know of the turn whose events come `after` a cursor.

    The turn `is_in_transcript` if its message reached the model and wasn't set aside. The two lists of calls are in
    words for the model, and `untrusted` has the sources that those words may come from.
    If `max_tool_calls` cut it short, `more_calls` tells the model so, and the turn may be one that `was_answered`.
    """

    after: int
    message_id: str
    is_in_transcript: bool
    steering: tuple[UserMessage, ...] = ()
    calls_of_sub_agents: str = ""
    all_calls: str = ""
    untrusted: tuple[str, ...] = ()
    more_calls: str = added("")
    was_answered: bool = added(False)
    gathered: Gathered = added(Gathered())


class RetryTurn(ChatMessage):
    """A failed turn's message once more, under a new id. A client builds it from that turn's record."""

    name = "retry"
    failed: FailedTurn
    changes: Changes | None = None
    second_try: SecondTry | None = added(None)


class Undone(_Signal):
    """An undo tells a conversation that it has taken back this effect of one of its turns.

    The `effect` is in words for the model, and `untrusted` has the sources that those words may come from.
    """

    name = "undone"
    effect: str
    untrusted: tuple[str, ...] = ()


class Close(_Signal):
    name = "close"


class CloseIfIdle(_Signal):
    """Close a conversation only if it is between turns, and has had no event after `cursor`. A deletion sends it."""

    name = "close_if_idle"
    cursor: int


class QuotaChanged(_Signal):
    """A worker tells a run that waits for more money that it may now have some."""

    name = "endstop.quota_changed"


class _Decision(_Signal):
    """A workflow can't see when a signal was sent, so `sent_at` tells it one that came after a time-out."""

    id: str
    by: str = ""
    sent_at: float | None = None


class Approval(_Decision):
    name, short = "approve", "id"
    arguments: dict[str, Any] | None = None

    @property
    def event(self) -> Decided:
        return Decided(id=self.id, by=self.by, token=self.token, decision="approved", arguments=self.arguments)


class Denial(_Decision):
    name, short = "deny", "id"
    reason: str = ""

    @property
    def event(self) -> Decided:
        return Decided(id=self.id, by=self.by, token=self.token, decision="denied", text=self.reason)


class Answer(_Decision):
    name = "answer"
    text: str

    @property
    def event(self) -> Decided:
        return Decided(id=self.id, by=self.by, token=self.token, decision="answered", text=self.text)


class RelayOfVersion2(_Signal):
    """A sub-agent tells its parent that it awaits `pending`, or that it no longer awaits `id`.

    With `waits`, it tells of all its open waits instead, and whether it has nothing else to do.
    """

    name = "relay"
    id: str
    pending: Pending | None = None
    key: str = ""
    waits: tuple[OpenWait, ...] | None = added(None)
    is_idle: bool = added(False)


class Need(Data):
    """A sub-agent is held for lack of its share, after it has had so many `grants`.

    It keeps `tokens` and `cost_usd`, which it has spent or has promised to its own sub-agents, and gives the rest back.
    """

    grants: int
    tokens: int
    cost_usd: float
    work: WorkSoFar


class Grant(Data):
    """A sub-agent's whole share from now on, and the seconds that it may still work. It gets no more of `refused`."""

    max_tokens: PositiveInt | None
    max_cost_usd: PositiveFloat | None
    more_time: float | None
    refused: tuple[Limit, ...]


class Relay(RelayOfVersion2):
    """With `lock`, a sub-agent asks for the lock on rulings, or its parent lends it.

    A sub-agent that `defers` sends up a `proposal` for the item `id`, and its parent sends down a `verdict` or a
    `refusal`. With `unused`, the sub-agent says why that item's approval took no effect.
    One whose share is gone sends up a `need`, and its parent sends down a `grant`.
    With `quota_wait`, it says why it waits for more money, or by an empty text that it no longer does.
    """

    lock: Literal["requested", "held"] | None = added(None)
    defers: bool = added(False)
    proposal: Decided | None = added(None)
    verdict: Decided | None = added(None)
    refusal: SignalRefused | None = added(None)
    unused: str | None = added(None)
    need: Need | None = added(None)
    grant: Grant | None = added(None)
    quota_wait: str | None = added(None)


class Malformed(_Signal):
    signal: str
    reason: str


Decision = Approval | Denial | Answer
Sendable = Steer | Pause | Resume | Cancel | Decision | Relay | Delivery | ChatMessage | Close | CloseIfIdle | Undone
Signal = Sendable | QuotaChanged | Malformed

KINDS: dict[str, type[Sendable]] = {
    kind.name: kind
    for kind in (
        Steer,
        Pause,
        Resume,
        Cancel,
        Approval,
        Denial,
        Answer,
        Relay,
        Delivery,
        ChatMessage,
        Close,
        CloseIfIdle,
        RetryTurn,
        Undone,
    )
}


def decision_of(event: Decided) -> Decision:
    """The signal that `event` was made of. It must be a person's decision."""
    if event.decision == "approved":
        return Approval(id=event.id, by=event.by, token=event.token, arguments=event.arguments)
    if event.decision == "answered":
        return Answer(id=event.id, by=event.by, token=event.token, text=event.text)
    return Denial(id=event.id, by=event.by, token=event.token, reason=event.text)


@dataclass(frozen=True)
class Received:
    """What was sent to the workflow under a name, as JSON data. `unreadable` says why there is none."""

    name: str
    data: Any = None
    unreadable: str | None = None
    arguments: int = 1
