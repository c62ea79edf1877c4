"""Reading the archive. It gives what Temporal would: descriptions, events, results, and the views that replays build.

While Temporal still has a run, the archive only saves time, and a reader does without it if it is away. So each method
is told whether the archive `is_needed`. If it isn't, a failure counts as finding nothing.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import sqlalchemy as sql
from pydantic import ValidationError
from sqlalchemy import Connection
from temporalio.api.enums.v1 import WorkflowExecutionStatus as Status
from temporalio.api.workflowservice.v1 import DescribeWorkflowExecutionResponse
from temporalio.client import Client, WorkflowExecutionDescription
from temporalio.common import RawValue
from temporalio.converter import DataConverter

from endstop.database import Database, tables
from endstop.loop.versions import VERSIONS
from endstop.records import ids
from endstop.records.events import Event
from endstop.runs.reading import sharing, snapshots
from endstop.runs.reading.cache import SizedCache
from endstop.runs.reading.executions import Execution, imposed_ending
from endstop.workflows.view import PAGE_LIMIT, EventPage, MessageView, RunView

T = TypeVar("T")

STRETCHES_AT_ONCE = 100

# For each open execution, the cursor through which its events were kept when we last looked.
_kept_through: SizedCache[int] = SizedCache(10_000)


class _Stretches(NamedTuple):
    """The next stretches, which end at the cursor `last`, and how much is kept of the execution that was asked for."""

    sealed: list[bytes]
    last: int
    through: int
    whole_at: int | None


class Archive:
    def __init__(self, database: Database, client: Client) -> None:
        self._database, self._client = database, client

    async def describe(
        self, run_id: str, execution: str | None, *, is_needed: bool, is_patient: bool = False
    ) -> Execution | None:
        """Return a run that Temporal no longer has, or one of its executions."""
        runs, executions = tables.runs.c, tables.executions.c
        latest = sql.select(runs.execution).where(runs.id == run_id).order_by(runs.started_at.desc()).limit(1)
        which = executions.id == (execution or latest.scalar_subquery())
        query = sql.select(executions.description).where(which, executions.run_id == run_id)
        if not (
            stored := await self._read(lambda connection: connection.scalar(query), is_needed, is_patient=is_patient)
        ):
            return None
        raw = DescribeWorkflowExecutionResponse.FromString(stored)
        info = raw.workflow_execution_info
        goes_on = info.status == Status.WORKFLOW_EXECUTION_STATUS_CONTINUED_AS_NEW and not execution
        if goes_on or not info.HasField("close_time"):  # Its end is unknown, but it has had one: Temporal let it go.
            info.status = Status.WORKFLOW_EXECUTION_STATUS_TERMINATED
            info.close_time.CopyFrom(info.close_time if goes_on else info.start_time)
        # The SDK has no public way to make one. The stored memo is plain, so it takes no codec.
        build = WorkflowExecutionDescription._from_raw_description  # noqa: SLF001
        description = await build(raw, self._client.namespace, DataConverter.default)
        return Execution(run_id, description, sharing.now(), is_archived=True)

    async def check_codec(self, at: Execution) -> None:
        events = tables.events.c
        query = sql.select(events.events).where(events.execution == at.id).order_by(events.through.desc()).limit(1)
        if sealed := await self._read(lambda connection: connection.scalar(query), True):
            await snapshots.unseal(self._client, at.run_id, sealed)

    async def result(self, at: Execution) -> RawValue | None:
        query = sql.select(tables.executions.c.result).where(tables.executions.c.id == at.id)
        sealed = await self._read(lambda connection: connection.scalar(query), True)
        return await snapshots.unseal(self._client, at.run_id, sealed) if sealed else None

    async def view(self, at: Execution) -> RunView | None:
        """Return what a replay of this closed execution would give, or None if the archive can't."""
        executions, events = tables.executions.c, tables.events.c

        def fetch(connection: Connection) -> list[bytes]:
            if not (snapshot := connection.scalar(sql.select(executions.snapshot).where(executions.id == at.id))):
                return []
            stretches = sql.select(events.events).where(events.execution == at.id).order_by(events.through)
            return [snapshot, *connection.scalars(stretches)]

        if not (sealed := await self._read(fetch, at.is_archived)):
            return None
        snapshot = (await snapshots.unseal(self._client, at.run_id, sealed[0])).payload.data
        try:
            view = snapshots.view_from(snapshot)
            view.journal = await self._events_in(at, sealed[1:], view.earlier_through)
        except ValidationError:  # A newer Endstop wrote it.
            return None
        if view.state.version not in VERSIONS:
            return None
        if (imposed := imposed_ending(at)) and view.status().state != "ended":
            view.cut_short(imposed)
        return view

    async def events(self, at: Execution, after: int) -> EventPage | None:
        """Return the next events of any of the run's executions, or None if the archive can't say what they are."""
        if at.is_open and (known := _kept_through.get(at.id)) is not None and after >= known:
            return None  # It is being followed, and its worker has the news first.
        found = await self._read(lambda connection: _stretches(connection, at.id, after), at.is_archived)
        _kept_through.put(at.id, found.through if found else 0, size=1)
        if not found:
            return None
        is_whole = at.is_archived or found.whole_at == at.history_length
        try:
            events = await self._events_in(at, found.sealed, after)
        except ValidationError:  # A newer Endstop wrote them.
            return None
        if not events:
            return EventPage() if is_whole and after >= found.through else None
        return EventPage.model_construct(events=tuple(events), more=found.last < found.through or not is_whole)

    async def message(self, at: Execution, id: str) -> MessageView | None:
        """Return the turn of a message that is too old for its conversation to remember."""
        turns, executions = tables.turns.c, tables.executions.c
        query = sql.select(turns.after, turns.through).join(tables.executions, executions.uid == turns.uid)
        query = query.where(executions.id == at.id, turns.message_id == id)
        row = await self._read(lambda connection: connection.execute(query).first(), at.is_archived)
        return MessageView(stage="ended", after=row.after, through=row.through) if row else None

    async def undone_turns(self, run_id: str) -> set[int] | None:
        """Return the cursors of the turns whose undo a client has begun, or None if the archive can't say.

        Such a client notes its undo in the backlog, where it stays until the archive has it. Those from before there
        was a database are known once the first sweep has been made.
        """
        runs, backlog, sweeps = tables.runs.c, tables.backlog.c, tables.sweeps.c
        prefix = ids.undo_id(run_id) + "@"
        swept = sql.select(sweeps.through).where(sweeps.name == tables.CLOSED_SWEEP)
        # It is one statement, so that an undo can't pass unseen from the one table to the other.
        undos = sql.union(*(sql.select(id).where(tables.begins_with(id, prefix)) for id in (runs.id, backlog.run_id)))

        def fetch(connection: Connection) -> set[int] | None:
            if not connection.scalar(swept):
                return None
            rests = (id.removeprefix(prefix).partition("-")[0] for id in connection.scalars(undos))
            return {int(rest) for rest in rests if rest.isdecimal()}

        return await self._read(fetch, False)

    async def _events_in(self, at: Execution, stretches: list[bytes], after: int) -> list[Event]:
        events: list[Event] = []
        for sealed in stretches:
            stretch = snapshots.events_from((await snapshots.unseal(self._client, at.run_id, sealed)).payload.data)
            events += stretch[max(0, (events[-1].cursor if events else after) + 1 - stretch[0].cursor) :]
        return events

    async def _read(self, work: Callable[[Connection], T], is_needed: bool, *, is_patient: bool = False) -> T | None:
        return await (
            self._database.read(work) if is_needed else self._database.read_if_there(work, is_patient=is_patient)
        )


def _stretches(connection: Connection, execution: str, after: int) -> _Stretches | None:
    executions, events = tables.executions.c, tables.events.c
    columns = executions.generations, executions.through, executions.whole_at
    if not (own := connection.execute(sql.select(*columns).where(executions.id == execution)).first()):
        return None
    holder = next((earlier for earlier, through in own.generations if after < through), execution)
    wanted = (events.execution == holder) & (events.through > after)
    sizes = sql.select(events.through, sql.func.length(events.events)).where(wanted).order_by(events.through)
    last, room = after, PAGE_LIMIT
    for through, size in connection.execute(sizes.limit(STRETCHES_AT_ONCE)).all():
        if (room := room - size) < 0 and last > after:
            break
        last = through
    page = sql.select(events.events).where(wanted, events.through <= last).order_by(events.through)
    return _Stretches(list(connection.scalars(page)) if last > after else [], last, own.through, own.whole_at)
