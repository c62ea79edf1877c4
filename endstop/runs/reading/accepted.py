"""What has been sent to a run, and that no worker has acted on yet. Temporal holds it, but the journal doesn't."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Literal

from temporalio.api.enums.v1 import PendingActivityState
from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import WorkflowExecutionStatus, WorkflowHistory

from endstop.loop import admission
from endstop.loop.versions import latest
from endstop.records import events as on
from endstop.records import signals as say
from endstop.records.data import Data, size
from endstop.records.files import FileRef
from endstop.records.result import GivenDecision
from endstop.runs.reading import replay, sharing
from endstop.runs.reading.cache import SizedCache
from endstop.runs.reading.executions import Execution
from endstop.runs.reading.latest_history import page_from_the_end
from endstop.runs.reading.reader import Reader, ReplayError, translated

EVENTS_AT_ONCE = 50
CACHE_BYTES = 16_000_000


class Unapplied(Data):
    """Something that the server accepted at `time`, and that no worker has carried out.

    A message or steering has its `id`, `text` and `files`. A decision has its `item`. A control that is for one turn
    of a conversation names that turn's message in `turn`.
    """

    kind: Literal["message", "steer", "decision", "retry", "cancel", "pause", "resume", "close"]
    time: datetime
    id: str = ""
    text: str = ""
    files: tuple[FileRef, ...] = ()
    when_busy: Literal["queue", "steer", "interrupt"] | None = None
    turn: str = ""
    item: str = ""
    decision: GivenDecision | None = None


_known: SizedCache[tuple[Unapplied, ...]] = SizedCache(CACHE_BYTES)


async def unapplied(reader: Reader, at: Execution) -> tuple[Unapplied, ...]:
    """In the order in which the run takes them. What it is going to refuse, or has already, is left out.

    A run that no worker owes anything costs no request, and any other is read once for each length of its history.
    """
    has_task = at.description.raw_description.HasField("pending_workflow_task")
    # A workflow that Temporal has paused takes signals, and is given no task for them.
    may_have_signals = has_task or at.description.status == WorkflowExecutionStatus.PAUSED
    if at.is_closed or not (may_have_signals or _interrupted_since(at)):
        return ()
    key = (reader.token, "unapplied", at.version)
    if (found := _known.get(key)) is None:
        found = await sharing.share(key, partial(_read, reader, at), since=sharing.ANY_TIME)
        _known.put(key, found, size=size(found) + 200)
    return found


async def _read(reader: Reader, at: Execution) -> tuple[Unapplied, ...]:
    seen, unseen = await _latest_signals(reader, at)
    # A cancel that a worker has taken in isn't done while the step that it interrupts goes on.
    signals = [each for each in await _decoded(reader, at, seen) if isinstance(each[0], say.Cancel)]
    verdicts: Sequence[on.Event] = ()
    if waiting := await _decoded(reader, at, unseen):
        with suppress(ReplayError):
            recorded, coming = await reader.replay(at), await reader.replay(at, include_pending_signals=True)
            verdicts = coming.journal[len(recorded.journal) :]
    found: dict[tuple[str, ...], Unapplied] = {}
    for signal, time in (*signals, *waiting):
        for each in _as_unapplied(signal, time, verdicts):
            key = (each.kind, each.id, each.item, each.turn)
            if each.kind in ("pause", "resume"):  # Of these the last one counts, and of any other the first.
                found.pop(key, None)
            found.setdefault(key, each)
    return tuple(found.values())


def _as_unapplied(signal: say.Signal, time: datetime, verdicts: Sequence[on.Event]) -> Iterator[Unapplied]:
    made = partial(Unapplied, time=time)
    match signal:
        case say.Cancel():
            yield made(kind="cancel", turn=signal.turn)
        case say.Pause():
            yield made(kind="pause", turn=signal.turn)
        case say.Resume():
            yield made(kind="resume", turn=signal.turn)
        case say.Close():
            yield made(kind="close")
    for event in verdicts:
        match signal, event:
            case say.RetryTurn() as retry, on.MessageReceived(id=id) if id == retry.id:
                yield made(kind="retry", id=id, turn=retry.failed.message_id)
            case say.ChatMessage() as sent, on.MessageReceived(id=id) if id == sent.id:
                yield made(kind="message", id=id, text=sent.input, files=sent.files, when_busy=sent.when_busy)
            case say.Steer() as steer, on.Steered(token=token, text=text) if (token, text) == (steer.token, steer.text):
                yield made(kind="steer", id=steer.id or token or time.isoformat(), text=text, files=steer.files)
            case say.Approval() | say.Denial() | say.Answer(), on.Decided() as decided:
                if decided.given and decided.token == signal.token:
                    yield made(kind="decision", item=decided.id, decision=decided.given)


def _interrupted_since(at: Execution) -> datetime | None:
    """When the earliest of the steps that have been asked to stop was begun."""
    stopping = PendingActivityState.PENDING_ACTIVITY_STATE_CANCEL_REQUESTED
    steps = at.description.raw_description.pending_activities
    return min((each.scheduled_time.ToDatetime(UTC) for each in steps if each.state == stopping), default=None)


async def _latest_signals(reader: Reader, at: Execution) -> tuple[list[HistoryEvent], list[HistoryEvent]]:
    """Those that a workflow task has seen since an interrupted step began, and those that none has seen."""
    execution, token = at.description.raw_description.workflow_execution_info.execution, b""
    seen: list[HistoryEvent] = []
    unseen: list[HistoryEvent] = []
    since, is_seen = _interrupted_since(at), False
    while True:
        with translated(at.run_id):
            page = await page_from_the_end(reader.client, execution, size=EVENTS_AT_ONCE, token=token)
        for event in page.history.events:
            is_seen = is_seen or event.HasField("workflow_task_completed_event_attributes")
            if is_seen and not (since and event.event_time.ToDatetime(UTC) >= since):
                return seen[::-1], unseen[::-1]
            if event.HasField("workflow_execution_signaled_event_attributes"):
                (seen if is_seen else unseen).append(event)
        if not (token := page.next_page_token):
            return seen[::-1], unseen[::-1]


async def _decoded(reader: Reader, at: Execution, events: list[HistoryEvent]) -> list[tuple[say.Signal, datetime]]:
    received = await replay.waiting_signals(reader.client, WorkflowHistory(at.run_id, events))
    return [(admission.read_signal(latest(), each), datetime.fromtimestamp(time, UTC)) for each, time in received]
