"""What a listing asks of the database. Import this only once there is one, since it loads SQLAlchemy."""

from collections.abc import Collection, Iterator
from datetime import datetime
from typing import Any, NamedTuple

import sqlalchemy as sql
from sqlalchemy import Connection

from endstop.database import tables
from endstop.records.usage import Usage
from endstop.runs.finding.filters import EARLIEST, NO_FAILURES, Filter, within_range
from endstop.runs.finding.summaries import RunSummary

RUNS, TURNS = tables.runs.c, tables.turns.c
Condition = sql.ColumnElement[bool]
# Where a page ends: the values of the columns by which its rows are ordered, of which the first is a time.
Key = tuple[Any, ...]

# A message that was withdrawn has a row, but it had no turn.
WAS_A_TURN = TURNS.through > TURNS.after + 1
TURN_FAILED = TURNS.ending.not_in(NO_FAILURES)
# Messages that steered a turn have a row each.
_COUNT = sql.select(sql.func.count(TURNS.through.distinct())).where(TURNS.uid == RUNS.uid, TURN_FAILED)
FAILED_TURNS = sql.case((RUNS.kind == "conversation", _COUNT.scalar_subquery())).label("failed_turns")
_NAMESAKES = tables.runs.alias("namesakes").c
_LATEST_START = sql.select(sql.func.max(_NAMESAKES.started_at)).where(_NAMESAKES.id == RUNS.id)
HAS_ITS_ID = RUNS.started_at >= _LATEST_START.scalar_subquery()


class Turns(NamedTuple):
    """How many of a conversation's turns have failed, and whether one had the ending that a filter asks for."""

    failed: int | None
    has_ending: bool


def complete_before(connection: Connection) -> datetime:
    """Return the time before which each run that has ended is in the database.

    The first sweep can pass a run whose record reached Temporal's listing late, so the second one must have passed too.
    """
    sweeps, backlog, names = tables.sweeps.c, tables.backlog.c, (tables.CLOSED_SWEEP, tables.SECOND_CLOSED_SWEEP)
    swept = [each for each in connection.scalars(sql.select(sweeps.through).where(sweeps.name.in_(names))) if each]
    if len(swept) < len(names):
        return EARLIEST
    is_listed = sql.exists().where(RUNS.id == backlog.run_id, RUNS.ended_at.is_not(None))
    oldest = connection.scalar(sql.select(backlog.happened_at).where(~is_listed).order_by(backlog.happened_at).limit(1))
    times: list[datetime] = [*swept, oldest] if oldest else swept
    return min(times)


def ended(
    connection: Connection, wanted: Filter, after: Key | None, size: int, *, is_thorough: bool = False
) -> tuple[list[RunSummary], Key | None]:
    """Return a page of ended runs, the latest first, and where it ends if there may be more."""
    query, (ended_at, uid) = of_ended_runs(sql.select(tables.runs, FAILED_TURNS), wanted, is_thorough=is_thorough)
    if wanted.since:  # A run ends after it starts, and the index goes by the end.
        query = query.where(ended_at >= within_range(wanted.since))
    if wanted.closed_through:
        query = query.where(ended_at <= wanted.closed_through)
    rows = page_of(connection, query, (ended_at, uid), after, size)
    return [_summary(row) for row in rows], (rows[-1].ended_at, rows[-1].uid) if len(rows) == size else None


def unended(connection: Connection, wanted: Filter) -> list[RunSummary]:
    """Return the runs whose end the database hasn't heard of, as they would be if Temporal had let them go."""
    query = sql.select(tables.runs, FAILED_TURNS).where(RUNS.ended_at.is_(None), *conditions(wanted), *labelled(wanted))
    return [_summary(row) for row in connection.execute(query)]


def open_with_turns(connection: Connection, wanted: Filter, most: int) -> frozenset[str] | None:
    """Return the ids of the open conversations that have the wanted turns, or None if there are more than `most`."""
    # The other conditions are left to Temporal, since an open run's start changes as it continues.
    whose = Filter(wanted.agents, id_prefix=wanted.id_prefix)
    query = sql.select(RUNS.id).where(RUNS.ended_at.is_(None), _has_turns(wanted), *conditions(whose))
    found = connection.scalars(query.where(*labelled(wanted)).limit(most + 1)).all()
    return frozenset(found) if len(found) <= most else None


def turns_of(connection: Connection, wanted: Filter, ids: Collection[str]) -> dict[str, Turns]:
    has_ending = _has_turns(wanted) if wanted.turn_ending else sql.false()
    # If an id has been used twice, the later run has it.
    query = sql.select(RUNS.id, FAILED_TURNS, has_ending).where(RUNS.id.in_(ids)).order_by(RUNS.started_at)
    return {id: Turns(failed, bool(fits)) for id, failed, fits in connection.execute(query)}


def of_ended_runs(
    query: sql.Select[Any], wanted: Filter, *, is_thorough: bool = False
) -> tuple[sql.Select[Any], tuple[Any, Any]]:
    """Narrow a query on the runs. Also return the end and the uid, as the columns of the index that serves it best.

    A run whose id a later one has taken can't be reached by that id, so only a search that `is_thorough` finds it.
    """
    if not is_thorough:
        query = query.where(HAS_ITS_ID)
    query, order = query.where(RUNS.ended_at.is_not(None), *conditions(wanted)), []
    for name, value in (wanted.labels or {}).items():
        label = tables.labels.alias()
        query = query.join(label, (label.c.uid == RUNS.uid) & (label.c.name == name) & (label.c.value == value))
        order.append((label.c.ended_at, label.c.uid))
    return query, order[0] if order else (RUNS.ended_at, RUNS.uid)


def page_of(
    connection: Connection, query: sql.Select[Any], order: tuple[Any, ...], after: Key | None, size: int
) -> list[sql.Row[Any]]:
    """A page begins at a key, and not after so many rows, so that the last is found as quickly as the first."""
    if after:
        values = (sql.literal(value, column.type) for column, value in zip(order, after, strict=True))
        query = query.where(sql.tuple_(*order) < sql.tuple_(*values))
    return list(connection.execute(query.order_by(*(column.desc() for column in order)).limit(size)))


def labelled(wanted: Filter) -> list[Condition]:
    """For runs that may be open, and so have no rows in the table of labels. No index serves this."""
    return [RUNS.labels[name].as_string() == value for name, value in (wanted.labels or {}).items()]


def conditions(wanted: Filter) -> Iterator[Condition]:
    """All that a filter asks of a run's row, but for its labels and its end."""
    if wanted.agents is not None:
        yield RUNS.agent.in_(sorted(wanted.agents))
    if wanted.ending:
        yield RUNS.ending == wanted.ending
    if wanted.since:
        yield RUNS.started_at >= within_range(wanted.since)
    if wanted.until:
        yield RUNS.started_at < within_range(wanted.until)
    if wanted.started_through:
        yield RUNS.started_at <= wanted.started_through
    if wanted.top_level:
        yield RUNS.parent_id.is_(None) & (RUNS.kind != "undo")
    if wanted.id_prefix:
        yield tables.begins_with(RUNS.id, wanted.id_prefix)
    if wanted.turn_ending:
        yield _has_turn(TURNS.ending == wanted.turn_ending)
    if wanted.failed:
        yield RUNS.ending.not_in(NO_FAILURES) | _has_turn(TURN_FAILED)


def _has_turns(wanted: Filter) -> Condition:
    """Each run that the filter takes for the sake of its turns meets this."""
    return _has_turn(TURNS.ending == wanted.turn_ending if wanted.turn_ending else TURN_FAILED)


def _has_turn(which: Condition) -> Condition:
    return (RUNS.kind == "conversation") & sql.exists().where(TURNS.uid == RUNS.uid, WAS_A_TURN, which)


def _summary(row: sql.Row[Any]) -> RunSummary:
    return RunSummary(
        id=row.id,
        agent=row.agent,
        state="ended",
        ending=row.ending,
        started_at=row.started_at,
        ended_at=row.ended_at,
        kind=row.kind,
        labels=row.labels,
        usage=row.usage and Usage.model_validate(row.usage),
        parent_id=row.parent_id,
        is_rehearsal=row.is_rehearsal,
        failed_turns=row.failed_turns,
    )
