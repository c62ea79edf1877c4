"""The database's part in a deletion: finding runs in it, and erasing them. Import this only if there is a database."""

import logging
from collections.abc import Collection, Iterable, Iterator, Mapping
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

import sqlalchemy as sql
from sqlalchemy import Connection

from endstop.database import Database, engines, ledger, tables
from endstop.exceptions import CodecError, DatabaseError, RunNotFoundError, ServerError
from endstop.notifications import outbox
from endstop.quotas import waking
from endstop.records import ids
from endstop.runs.archiving import backlog, writing
from endstop.runs.reading.reader import Reader

log = logging.getLogger("endstop.database")

# Both databases limit the number of a statement's values.
AT_ONCE = 5_000


class Stored(NamedTuple):
    """A run that the database has. `latest` is one of its `executions`."""

    id: str
    latest: str
    executions: list[str]
    has_ended: bool


class Ended(NamedTuple):
    at: datetime
    uid: str
    id: str


def with_those_below(connection: Connection, id: str) -> list[Stored]:
    """Return the runs that have this id, or one that adds a part to it."""
    runs, executions = tables.runs.c, tables.executions.c
    query = sql.select(runs.uid, runs.id, runs.execution, runs.ended_at, executions.id)
    query = query.join(tables.executions, executions.uid == runs.uid)
    query = query.where((runs.id == id) | tables.begins_with(runs.id, ids.prefix_below(id)))
    found: dict[str, Stored] = {}
    for uid, run_id, latest, ended_at, execution in connection.execute(query):
        found.setdefault(uid, Stored(run_id, latest, [], ended_at is not None)).executions.append(execution)
    return list(found.values())


def has_other_run_of(connection: Connection, schedule_id: str, known: Collection[str]) -> bool:
    found = connection.scalars(
        sql.select(tables.runs.c.id).where(tables.begins_with(tables.runs.c.id, f"{schedule_id}-"))
    ).all()
    return any(id not in known and ids.schedule_of(id) == schedule_id for id in found)


def ended_before(connection: Connection, cutoff: datetime, after: Ended | None, most: int) -> list[Ended]:
    return _page(connection, tables.runs.c.ended_at, cutoff, after, most)


def unended_before(connection: Connection, cutoff: datetime, after: Ended | None, most: int) -> list[Ended]:
    """Return the runs of which the database has heard no end, and nothing since. Most are simply still open."""
    runs, turns = tables.runs.c, tables.turns.c
    has_later_turn = sql.exists().where(turns.uid == runs.uid, turns.ended_at >= cutoff)
    return _page(connection, runs.started_at, cutoff, after, most, runs.ended_at.is_(None), ~has_later_turn)


def _page(
    connection: Connection,
    time: sql.ColumnElement[datetime],
    cutoff: datetime,
    after: Ended | None,
    most: int,
    *conditions: sql.ColumnElement[bool],
) -> list[Ended]:
    runs = tables.runs.c
    query = sql.select(time, runs.uid, runs.id).where(time < cutoff, *conditions)
    if after:
        query = query.where(time >= after.at, (time > after.at) | (runs.uid > after.uid))
    return [Ended(*row) for row in connection.execute(query.order_by(time, runs.uid).limit(most))]


async def take_in(reader: Reader, database: Database, run_id: str, executions: list[str]) -> None:
    """Write what the database lacks of a run whose history is about to go, so that its spending is counted."""
    kept = await database.read(partial(writing.kept, executions=executions))
    for execution in executions:
        if kept.get(execution, writing.Kept()).is_complete:
            continue
        try:
            await backlog.take_in(reader, database, await reader.describe(run_id, execution))
        except (ServerError, CodecError):
            raise
        except RunNotFoundError:
            continue
        except Exception as error:  # A run that can't be replayed or stored must still be deleted.
            if isinstance(error, DatabaseError):
                await database.check()
            log.warning("A run that is being deleted couldn't be taken in first: %s.", type(error).__name__)


def erase(connection: Connection, executions: Collection[str], *, keeps_ledger: bool) -> None:
    """Remove the runs that these executions belong to, and leave tombstones that keep them out.

    A run's `uid` is the id of its first execution. The other executions get tombstones too, since a sweep knows only
    their own ids.
    """
    engines.lock(connection, engines.Lock.ERASING)
    table, everything = tables.executions.c, set(executions)
    for part in _parts(executions):
        everything.update(connection.scalars(sql.select(table.uid).where(table.id.in_(part))))
    for part in _parts(everything):
        everything.update(connection.scalars(sql.select(table.id).where(table.uid.in_(part))))
    for part in _parts(everything):
        tombstones = [{"uid": uid, "erased_at": datetime.now(UTC)} for uid in part]
        connection.execute(engines.insert(connection, tables.erased).on_conflict_do_nothing(), tombstones)
        for each in (tables.events, tables.backlog):
            connection.execute(each.delete().where(each.c.execution.in_(part)))
        for each in (tables.turns, tables.labels, tables.executions, tables.runs):
            connection.execute(each.delete().where(each.c.uid.in_(part)))
        outbox.forget(connection, part)
        waking.forget(connection, part)
        if not keeps_ledger:
            ledger.forget(connection, part)


def forget_expired(connection: Connection, id: str | None, labels: Mapping[str, str] | None) -> int:
    """Do to the ledger what a deletion would have done, for the runs that have expired. Return how many there were.

    With an `id`, a run must have just these `labels`. If none are given, they are those of the id's latest run.
    """
    tallies = ledger.tallies.c
    own = sql.func.coalesce(tallies.run_labels, tallies.labels, type_=tallies.labels.type)
    query = sql.select(tallies.run_id, tallies.uid, own).join(tables.erased, tables.erased.c.uid == tallies.uid)
    if id is None:
        having = (own[name].as_string() == value for name, value in (labels or {}).items())
        uids = [uid for _, uid, _ in connection.execute(query.where(*having))]
    else:
        query = query.where((tallies.run_id == id) | tables.begins_with(tallies.run_id, ids.prefix_below(id)))
        found = connection.execute(query.order_by(tallies.started_at.desc())).all()
        if labels is None:
            labels = next((its for run_id, _, its in found if run_id == id), None)
        uids = [uid for run_id, uid, its in found if ids.is_part_of(run_id, id) and its == labels]
    for part in _parts(uids):
        engines.lock(connection, engines.Lock.ERASING)
        ledger.forget(connection, part)
    return len(uids)


def _parts(values: Iterable[str]) -> Iterator[list[str]]:
    ordered = sorted(values)
    return (ordered[start : start + AT_ONCE] for start in range(0, len(ordered), AT_ONCE))
