"""Finding the executions that have something which the database lacks, by listing them.

Listings are scarce, so each sweep is made by one worker at a time: whichever first sees that it is due.
"""

import asyncio
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import NamedTuple

import sqlalchemy as sql
from sqlalchemy import Connection
from temporalio.api.workflowservice.v1 import ListWorkflowExecutionsRequest, ListWorkflowExecutionsResponse
from temporalio.client import Client
from temporalio.service import RPCError

from endstop.database import Database, engines, tables
from endstop.exceptions import ServerError
from endstop.runs.archiving import backlog, writing
from endstop.runs.archiving.backlog import Missed
from endstop.runs.finding import filters, pacing, summaries
from endstop.runs.finding.scans import PAGE
from endstop.runs.finding.summaries import ListedRun
from endstop.workflows.wire import WORKFLOW


class Sweep(NamedTuple):
    """It begins `every` so many seconds. With a `delay`, it lists the executions that closed at least that long ago."""

    every: float
    delay: float | None = None


# The server's listing lags behind its runs: usually by a moment, but by much more when it is in trouble. So each closed
# execution is looked for three times.
CLOSED = tables.CLOSED_SWEEP
SWEEPS = {
    CLOSED: Sweep(every=8, delay=4),
    tables.SECOND_CLOSED_SWEEP: Sweep(every=60, delay=300),
    "closed hours ago": Sweep(every=600, delay=6 * 3600),
    "open": Sweep(every=10),
}
# A sweep is left to its worker for this long after each page.
TAKEN_FOR = timedelta(seconds=20)
# The seconds between two pages of open runs. There may be very many, and they are listed again and again.
OPEN_PAGE_EVERY = 1.0
# News that has only just come is still on the quick way.
HEAD_START = timedelta(seconds=2)

_NOT_DUE = sql.select(tables.sweeps.c.name).where(tables.sweeps.c.due_at > sql.bindparam("now"))
# An update sets whichever columns it is given values for.
_UPDATING = tables.sweeps.update().where(tables.sweeps.c.name == sql.bindparam("which"))


def due(connection: Connection) -> list[str]:
    not_yet = set(connection.scalars(_NOT_DUE, {"now": datetime.now(UTC)}))
    return [name for name in SWEEPS if name not in not_yet]


async def make(client: Client, database: Database, name: str) -> None:
    """Make a sweep, unless another worker has just begun it."""
    if not (taken := await database.write(partial(_take, name=name))):
        return
    sweep, through = SWEEPS[name], taken[0]

    async def note(missed: Callable[[Connection], None]) -> None:
        def work(connection: Connection) -> None:
            missed(connection)
            _set(connection, name, due_at=datetime.now(UTC) + TAKEN_FOR)

        await database.write(work)

    try:
        if sweep.delay is None:
            await _sweep_open(client, database, note)
        elif (until := datetime.now(UTC) - timedelta(seconds=sweep.delay)) > (through or filters.EARLIEST):
            await _sweep_closed(client, through, until, note)
            through = until
    except RPCError as error:
        raise ServerError(f"The Temporal server couldn't list runs for the database: {error.message}") from error
    next_at = datetime.now(UTC) + timedelta(seconds=sweep.every)
    await database.write(partial(_set, name=name, through=through, due_at=next_at))


Note = Callable[[Callable[[Connection], None]], Awaitable[None]]


async def _sweep_closed(client: Client, since: datetime | None, until: datetime, note: Note) -> None:
    """Nearly all are in the database already, so this reads only their ids, and leaves out the SDK's decoding."""
    times = (
        f"CloseTime > '{filters.time_text(since or filters.EARLIEST)}' AND CloseTime <= '{filters.time_text(until)}'"
    )
    query = f"WorkflowType = '{WORKFLOW}' AND {times}"
    request = ListWorkflowExecutionsRequest(namespace=client.namespace, query=query, page_size=PAGE)

    async def read_page(sender: Client) -> ListWorkflowExecutionsResponse:
        return await sender.workflow_service.list_workflow_executions(request, retry=True)

    def add_those_missed(closed: list[Missed], connection: Connection) -> None:
        kept = writing.kept(connection, [each.execution for each in closed])
        backlog.add(connection, [each for each in closed if not kept.get(each.execution, writing.Kept()).is_complete])

    while True:
        page = await pacing.in_turn(client, read_page, is_bulk=True)
        closed = [
            Missed(each.execution.run_id, each.execution.workflow_id, each.close_time.ToDatetime(UTC))
            for each in page.executions
        ]
        if closed:
            await note(partial(add_those_missed, closed))
        if not page.next_page_token:
            return
        request.next_page_token = page.next_page_token


async def _sweep_open(client: Client, database: Database, note: Note) -> None:
    query = f"WorkflowType = '{WORKFLOW}' AND ExecutionStatus != 'ContinuedAsNew' AND ExecutionStatus NOT IN "

    async def read_page(token: bytes | None, sender: Client) -> tuple[list[ListedRun], bytes | None]:
        pages = sender.list_workflows(query + filters.ENDED, page_size=PAGE, next_page_token=token)
        await pages.fetch_next_page()
        return [await summaries.read(each) for each in pages.current_page or ()], pages.next_page_token

    def add_those_missed(with_news: dict[str, ListedRun], connection: Connection) -> None:
        kept, now = writing.kept(connection, with_news), datetime.now(UTC)
        missed = [
            Missed(execution, listed.run.id, now)
            for execution, listed in with_news.items()
            if kept.get(execution, writing.Kept()).news != summaries.news_of(listed)
        ]
        backlog.add(connection, missed, wait=HEAD_START)

    token = None
    while True:
        found, token = await pacing.in_turn(client, partial(read_page, token), is_bulk=True)
        ours = [each for each in found if each.run.is_readable and not each.entry.is_of_another_database(database.id)]
        with_news = {each.execution.run_id: each for each in ours if summaries.news_of(each)}
        if with_news or token:
            await note(partial(add_those_missed, with_news))
        if not token:
            return
        await asyncio.sleep(OPEN_PAGE_EVERY)


def _take(connection: Connection, name: str) -> tuple[datetime | None] | None:
    """Return how far the sweep has come, or None if it isn't due any more."""
    table, now = tables.sweeps, datetime.now(UTC)
    # The first sweep of a new database lists all that has ever closed, and the later ones needn't do so again.
    delay = SWEEPS[name].delay
    first = {"name": name, "through": now - timedelta(seconds=delay) if delay and name != CLOSED else None}
    taking = engines.insert(connection, table).values(**first, due_at=now + TAKEN_FOR)
    changes = {"due_at": now + TAKEN_FOR}
    taking = taking.on_conflict_do_update(index_elements=["name"], set_=changes, where=table.c.due_at <= now)
    row = connection.execute(taking.returning(table.c.through)).first()
    return (row.through,) if row else None


def _set(connection: Connection, name: str, **values: datetime | None) -> None:
    connection.execute(_UPDATING, {"which": name, **values})
