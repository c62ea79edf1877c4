"""Waiting for an execution's history to grow, by a long poll. That is no action, and needs no worker."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet
from temporalio.api.history.v1 import HistoryEvent
from temporalio.service import RPCError, RPCStatusCode

from endstop.runs.reading.cache import SizedCache
from endstop.runs.reading.executions import Execution
from endstop.runs.reading.patience import PASSING, patiently
from endstop.runs.reading.reader import Reader, translated
from endstop.workflows import claims

# More than this isn't read only to reach the end.
MOST_EVENTS_TO_PASS = 200
MOST_BYTES_TO_PASS = 200_000
MOST_POSITIONS = 10_000

STEP_ENDINGS = {f"activity_task_{how}_event_attributes" for how in ("completed", "failed", "timed_out", "canceled")}
# The server may yet drop these, and give their numbers to others.
TENTATIVE = {"workflow_task_scheduled_event_attributes", "workflow_task_started_event_attributes"}
# The numbers of the fields of the server's page token.
EXECUTION_FIELD, NEXT_EVENT_FIELD, PLACE_FIELD = 1, 3, 6


class Task(NamedTuple):
    """A completed workflow task: the events that started and `ended` it, and its time, or 0 if that was passed over."""

    started: int
    began: int
    ended: int


@dataclass
class Position:
    """How far a history has been read, and what was noted on the way. Each number is that of an event."""

    token: bytes = b""
    length: int = 0
    settled: int = 0
    # Nothing is known of the events through this one.
    passed: int = 0
    last_task: int = 0
    last_signal: int = 0
    # The last task that left no activity open.
    last_lull: int = 0
    open_steps: frozenset[int] = field(default_factory=frozenset)
    started: tuple[int, int] = (0, 0)
    has_completed: bool = False

    def has_news(self, length: int, *, ignores_steps: bool) -> bool:
        """Whether the run may have changed since its history had this `length`, or done more than go on with steps."""
        return max(self.passed, self.last_signal, self.last_lull if ignores_steps else self.last_task) > length

    def take(self, events: list[HistoryEvent]) -> list[Task]:
        """Return the tasks that these events complete. A task and its commands are always on one page."""
        tasks, busy = [], set()
        for event in events:
            id, kind = event.event_id, str(event.WhichOneof("attributes"))
            if id <= self.passed:
                continue
            details = getattr(event, kind, None)
            self.length, self.settled = id, self.settled if kind in TENTATIVE else id
            if kind == "workflow_task_started_event_attributes":
                self.started = id, event.event_time.ToNanoseconds()
            elif kind == "workflow_task_completed_event_attributes":
                started = event.workflow_task_completed_event_attributes.started_event_id
                tasks.append(Task(started, self.started[1] if self.started[0] == started else 0, id))
                self.last_task = id
                if self.open_steps:
                    busy.add(id)
            elif kind == "activity_task_scheduled_event_attributes":
                self.open_steps |= {id}
                busy.add(self.last_task)
            elif details and kind in STEP_ENDINGS:
                self.open_steps -= {details.scheduled_event_id}
            elif kind == "workflow_execution_signaled_event_attributes":
                is_from_worker = event.workflow_execution_signaled_event_attributes.signal_name == claims.SIGNAL
                self.last_signal = self.last_signal if is_from_worker else id
            elif kind == "workflow_execution_completed_event_attributes":
                self.has_completed = True
        self.last_lull = max((task.ended for task in tasks if task.ended not in busy), default=self.last_lull)
        return tasks


# Where each client left each execution, so that the next wait, as for a conversation's next turn, goes on from there.
_positions: SizedCache[Position] = SizedCache(MOST_POSITIONS)


class History:
    """One execution's. It `has_ended` once the server has no more to give, as a rule because the execution closed."""

    def __init__(self, reader: Reader, at: Execution) -> None:
        self._handle = reader.client.get_workflow_handle(at.run_id, run_id=at.id)
        self._at, self._key, self.has_ended = at, (reader.token, at.id), False
        self.position = replace(_positions.get(self._key) or Position())
        is_large = not self.position.token and at.description.raw_info.history_size_bytes > MOST_BYTES_TO_PASS
        self._is_far_behind = is_large or at.history_length - self.position.length > MOST_EVENTS_TO_PASS

    async def read_on(self) -> list[Task] | None:
        """Wait for more events, and return the tasks that they complete. None if none came before the poll expired."""
        with translated(self._at.run_id):
            try:
                return await self._read_on()
            except RPCError as error:
                is_refused = error.status == RPCStatusCode.INVALID_ARGUMENT and bool(self.position.token)
                if not (is_refused or error.status == RPCStatusCode.NOT_FOUND):
                    raise
        # It was deleted, or the token is no longer good, as after a failover. Then it is read from its start.
        self.position, self.has_ended = Position(), not is_refused
        _positions.put(self._key, Position(), size=1)
        return []

    async def _read_on(self) -> list[Task] | None:
        if self._is_far_behind:
            self._is_far_behind = False
            if end := _end_of((await self._page(b"", size=1))[1], self._at):
                self.position = end
                return []
        events, token = await self._page(self.position.token)
        tasks = self.position.take(events)
        self.position.token, self.has_ended = token, not token
        if token:
            _positions.put(self._key, replace(self.position), size=1)
        return tasks if events else None

    async def _page(self, token: bytes, size: int | None = None) -> tuple[list[HistoryEvent], bytes]:
        pages = self._handle.fetch_history_events(
            page_size=size, next_page_token=token or None, wait_new_event=True, skip_archival=True
        )
        await patiently(pages.fetch_next_page, PASSING)
        return list(pages.current_page or ()), pages.next_page_token or b""


def _end_of(token: bytes, at: Execution) -> Position | None:
    """Return the position at the end of a history, from the token of its first page.

    Temporal has no request that begins there. But its token holds the history's length and a place among the pages,
    and with an empty place it asks for what comes next. The format isn't promised, so a token that doesn't look as
    expected gives None, and one that the server refuses is dropped. Either way the history is then read through.
    """
    try:
        found = UnknownFieldSet(Empty.FromString(token))
    except DecodeError:
        return None
    fields = {found[at].field_number: found[at].data for at in range(len(found))}
    following = fields.get(NEXT_EVENT_FIELD)
    if fields.get(EXECUTION_FIELD) != at.id.encode() or not isinstance(following, int) or PLACE_FIELD not in fields:
        return None
    if (length := following - 1) < at.history_length:
        return None
    emptied = token + bytes([PLACE_FIELD << 3 | 2, 0])  # Of a field that is given twice, the last counts.
    return Position(emptied, length=length, settled=length, passed=length)
