"""The runs and turns that have ended, from the database. Import this only once there is one."""

from collections.abc import AsyncIterator, Mapping
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

import sqlalchemy as sql

from endstop.database import Database, tables
from endstop.runs.finding import filters, in_database
from endstop.runs.finding.in_database import RUNS, TURNS

AT_ONCE = 200


class Ending(NamedTuple):
    """`message_id` is None for a run. If several messages shared a turn, it is that of one of them."""

    run_id: str
    message_id: str | None
    ending: str
    ended_at: datetime


async def endings(
    database: Database,
    *,
    agent: str | None = None,
    labels: Mapping[str, str] | None = None,
    ending: str | None = None,
    since: datetime | None = None,
    until: datetime | None = None,
) -> AsyncIterator[Ending]:
    """Yield the runs and turns that ended at or after `since`, and before `until`, the latest first.

    They are those that a user asked for: no sub-agent, undo or rehearsal, and no conversation as a whole. The turns of
    open conversations are among them. Iterating raises a `ConfigError` for a malformed filter.
    """
    filters.Filter(ending=ending, since=since, until=until)
    whose = filters.Filter(filters.only(agent), labels=labels, top_level=True)

    async def read(query: sql.Select[Any], order: tuple[Any, ...]) -> AsyncIterator[sql.Row[Any]]:
        query = query.add_columns(*(column.label(f"key_{number}") for number, column in enumerate(order)))
        query = query.where(~RUNS.is_rehearsal)
        if since:
            query = query.where(order[0] >= filters.within_range(since))
        if until:
            query = query.where(order[0] < filters.within_range(until))
        after = None
        while rows := await database.read(
            partial(in_database.page_of, query=query, order=order, after=after, size=AT_ONCE)
        ):
            for row in rows:
                yield row
            after = tuple(rows[-1][-len(order) :])

    async def runs() -> AsyncIterator[Ending]:
        query = sql.select(RUNS.id, RUNS.ending, RUNS.ended_at).select_from(tables.runs).where(RUNS.kind == "run")
        async for row in read(*in_database.of_ended_runs(query.where(_is(RUNS.ending, ending)), whose)):
            yield Ending(row.id, None, row.ending, row.ended_at)

    async def turns() -> AsyncIterator[Ending]:
        query = sql.select(RUNS.id, TURNS.message_id, TURNS.ending, TURNS.ended_at, TURNS.uid, TURNS.through)
        query = query.join_from(tables.turns, tables.runs, TURNS.uid == RUNS.uid)
        query = query.where(in_database.WAS_A_TURN, _is(TURNS.ending, ending))
        query = query.where(*in_database.conditions(whose), *in_database.labelled(whose))
        last = None
        # The messages that shared a turn come together, and the next page begins after them all.
        async for row in read(query, (TURNS.ended_at, TURNS.uid, TURNS.through)):
            if last != (last := (row.uid, row.through)):
                yield Ending(row.id, row.message_id, row.ending, row.ended_at)

    sources = [runs(), turns()]
    heads = {source: head for source in sources if (head := await anext(source, None))}
    while heads:
        source = max(heads, key=lambda each: heads[each].ended_at)
        yield heads.pop(source)
        if head := await anext(source, None):
            heads[source] = head


def _is(column: sql.ColumnElement[str], value: str | None) -> sql.ColumnElement[bool]:
    return column.is_not(None) if value is None else column == value
