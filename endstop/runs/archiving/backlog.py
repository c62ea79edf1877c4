"""Taking in the executions that the quick way missed, by replaying them. All workers share this work."""

import logging
import random
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import NamedTuple

import sqlalchemy as sql
from sqlalchemy import Connection
from temporalio.client import Client
from temporalio.client import WorkflowExecutionStatus as Status

from endstop.database import Database, engines, tables
from endstop.exceptions import CodecError, DatabaseError, EndstopError, RunNotFoundError, ServerError
from endstop.records.result import AgentResult
from endstop.runs.archiving import updates, writing
from endstop.runs.archiving.updates import Update
from endstop.runs.billing import gaps
from endstop.runs.finding import summaries
from endstop.runs.reading import decoding, first_release
from endstop.runs.reading.executions import Execution
from endstop.runs.reading.reader import Reader, translated
from endstop.workflows.view import RunView
from endstop.workflows.wire import unpack

log = logging.getLogger("endstop.database")

# For how long an execution is left to the worker that took it. If that one is only slow, the work is done twice.
TAKEN_FOR = timedelta(seconds=30)
FIRST_PAUSE = timedelta(seconds=5)
LONGEST_PAUSE = timedelta(hours=6)
CHOICES = 8


class Missed(NamedTuple):
    execution: str
    run_id: str
    happened_at: datetime
    tries: int = 0


_rows = tables.backlog.c
_DUE = (
    sql.select(*(_rows[name] for name in Missed._fields))
    .where(_rows.due_at <= sql.bindparam("now"))
    .order_by(_rows.happened_at.desc())
    .limit(CHOICES)
)


def add(connection: Connection, missed: Sequence[Missed], *, wait: timedelta = timedelta()) -> None:
    more = {"due_at": datetime.now(UTC) + wait, "fault": ""}
    erased = writing.erased_among(connection, [each.execution for each in missed]) if missed else ()
    if rows := [each._asdict() | more for each in sorted(missed) if each.execution not in erased]:
        connection.execute(engines.insert(connection, tables.backlog).on_conflict_do_nothing(), rows)


def due(connection: Connection) -> list[Missed]:
    """The latest come first, so that today's news doesn't wait behind the month that a new database finds."""
    found = [Missed(*row) for row in connection.execute(_DUE, {"now": datetime.now(UTC)})]
    return random.sample(found, len(found))  # Or every worker would reach for the same one.


async def work_on(reader: Reader, database: Database, missed: Missed) -> None:
    """Take it in, unless another worker is doing so. If it can't be read, it is tried again later by any worker."""
    table, now = tables.backlog, datetime.now(UTC)
    own = table.c.execution == missed.execution
    taking = table.update().where(own, table.c.due_at <= now).values(due_at=now + TAKEN_FOR)
    if not await database.write(lambda connection: connection.execute(taking).rowcount):
        return
    ending: sql.Executable = table.delete().where(own)
    try:
        with suppress(RunNotFoundError):
            await take_in(reader, database, await reader.describe(missed.run_id, missed.execution))
    except ServerError:
        raise
    except Exception as error:
        if isinstance(error, DatabaseError):
            await database.check()  # If it is there, it refused this run's rows.
        # Any other error's message may quote the run, whose text must not be stored as it is.
        fault = str(error) if isinstance(error, EndstopError) else type(error).__name__
        if not missed.tries:
            log.warning("Run %r can't be archived, and will be tried again. %s", missed.run_id, fault)
        pause = min(FIRST_PAUSE * 2 ** min(missed.tries, 20), LONGEST_PAUSE)
        ending = table.update().where(own).values(due_at=now + pause, tries=missed.tries + 1, fault=fault[:500])
    await database.write(lambda connection: connection.execute(ending))


async def take_in(reader: Reader, database: Database, at: Execution) -> None:
    """Write what the database lacks of an execution. One that can't be replayed is still listed, and then raises."""
    if at.is_archived:
        return
    await reader.check_codec(at)
    listed = await summaries.read(at.description)
    kept = (await database.read(partial(writing.kept, executions=[at.id]))).get(at.id)
    if kept and (kept.is_complete if at.is_closed else kept.news == summaries.news_of(listed)):
        return
    if listed.entry.is_of_another_database(database.id):
        if at.is_closed and listed.run.kind != "undo":
            await database.write(partial(gaps.note_elsewhere, listed=listed))
        return
    update = Update(at, listed)
    try:
        view = await reader.replay(at, include_pending_signals=at.is_closed)
    except (ServerError, CodecError, RunNotFoundError):
        raise
    except Exception:
        await database.write(partial(writing.write, updates=[update]))
        raise
    result = await reader.raw_result(at) if at.description.status == Status.COMPLETED else None
    if result and not listed.run.usage:
        usage = unpack(AgentResult, result).usage
        entry = listed.entry.model_copy(update={"delegated": view.state.spent.delegated})
        update.listed = listed._replace(run=listed.run.model_copy(update={"usage": usage}), entry=entry)
    if update.has_ended:
        with suppress(RunNotFoundError):
            state = await first_release.state_with_variant(reader, at, view)
            view = RunView(state, view.generations, view.journal, view.marks)
    after, through = kept.through if kept else 0, view.state.journal.cursor
    sealer = await _sealer(reader.client, at)
    await updates.build(sealer, update, view, after=after, through=through, is_whole=True, result=result)
    await database.write(partial(writing.write, updates=[update]))


async def _sealer(client: Client, at: Execution) -> Client:
    """A plain run may be that of another team, which could not read it if it went through our codec."""
    with translated(at.run_id):
        if client.data_converter.payload_codec and await decoding.is_all_plain(client, at.description):
            return Client(client.service_client, namespace=client.namespace)
    return client
