"""The runs whose calls the ledger may lack, so that a short total is never taken for a whole one.

Those are the runs that another database keeps, and those that this one has yet to take in. While it keeps up with
Temporal, they are all among the open runs and those of the last few seconds. Import this only if there is a database.
"""

from collections.abc import Sequence
from contextlib import aclosing
from datetime import UTC, datetime
from functools import partial

import sqlalchemy as sql
from sqlalchemy import Connection
from temporalio.client import Client

from endstop.database import Database, engines, tables
from endstop.database.ledger import calls, elsewhere
from endstop.database.urls import VARIABLE
from endstop.exceptions import ConfigError
from endstop.runs.billing import groups, rows, sums
from endstop.runs.billing.groups import PERIODS, UsageRow
from endstop.runs.finding import in_temporal
from endstop.runs.finding.filters import EARLIEST, LATEST, Filter, within_range
from endstop.runs.finding.summaries import ListedRun, news_of
from endstop.workflows import index


def note_elsewhere(connection: Connection, listed: ListedRun) -> None:
    """Remember a closed execution that another database keeps, since Temporal will forget it."""
    execution = listed.execution
    row = {"execution": execution.run_id, "started_at": execution.start_time, "ended_at": execution.close_time}
    _, tenant = rows.billed_run(listed, execution.raw_info.priority.fairness_key)
    connection.execute(engines.insert(connection, elsewhere).on_conflict_do_nothing(), row | tenant)


async def lately_closed(client: Client, database: Database, wanted: Filter) -> list[ListedRun]:
    """Return the runs that have closed since the time before which the database is known to have them all."""
    whole_before, is_new = await database.read(progress)
    if is_new:
        await _refuse_if_runs_are_elsewhere(client, database)
    start = max(whole_before, within_range(wanted.since or EARLIEST))
    return await _closed_since(client, wanted, start) if wanted.takes_ended else []


async def find(database: Database, wanted: Filter, by: str | None, listed: Sequence[ListedRun]) -> list[UsageRow]:
    """Return parts of rows that count such runs as unknown.

    `listed` has the open runs and those that have lately closed, as they are billed, also from before the period.
    """
    since, until = within_range(wanted.since or EARLIEST), within_range(wanted.until or LATEST)
    if since >= until:
        return []
    whose = Filter(wanted.agents, labels=wanted.labels, top_level=wanted.top_level)
    found = [each for each in listed if whose.takes(each.run) and each.run.kind != "undo"]
    # A conversation's start is that of its latest execution, so it may have had calls before.
    found = [each for each in found if each.run.started_at < until or each.run.kind == "conversation"]
    lacking = await database.read(partial(_lacking, found=found, database_id=database.id)) if found else []
    parts = await database.read(partial(_elsewhere, wanted=wanted, by=by, since=since, until=until))
    for run in (each.run for each in lacking):
        has_group = by != "model" and (by not in PERIODS or since <= run.started_at < until)
        parts.append(groups.part(groups.group_of(run, by) if has_group else None, unknown=1))
    return parts


def is_unused(connection: Connection) -> bool:
    """Whether no worker has ever written to this database."""
    keys = (tables.sweeps.c.name, calls.c.id, tables.runs.c.uid)
    return not any(connection.scalar(sql.select(key).limit(1)) for key in keys)


def progress(connection: Connection) -> tuple[datetime, bool]:
    """Return the time before which all that closed has been taken in, and whether no worker has ever written here."""
    sweeps = tables.sweeps.c
    if not (swept := connection.scalar(sql.select(sweeps.through).where(sweeps.name == tables.CLOSED_SWEEP))):
        return EARLIEST, is_unused(connection)
    return min(swept, connection.scalar(sql.select(sql.func.min(tables.backlog.c.happened_at))) or swept), False


async def _refuse_if_runs_are_elsewhere(client: Client, database: Database) -> None:
    async with aclosing(in_temporal.pages(client, Filter())) as pages:
        latest = await anext(pages, None)
    if latest and any(each.entry.is_of_another_database(database.id) for each in latest.rows):
        raise ConfigError(
            f"No worker has ever used the database {database.name}, and the runs are kept in another. "
            f"Set {VARIABLE} as their workers do."
        )


async def _closed_since(client: Client, wanted: Filter, start: datetime) -> list[ListedRun]:
    found, closed = [], Filter(wanted.agents, labels=wanted.labels, ending=wanted.ending, is_closed=True)
    async with aclosing(in_temporal.pages(client, closed)) as pages:
        async for listed, reached in pages:
            found += [each for each in listed if each.run.ended_at and each.run.ended_at >= start]
            if reached and reached < start:
                break
    return found


def _lacking(connection: Connection, found: Sequence[ListedRun], database_id: str) -> list[ListedRun]:
    by_execution = {each.execution.run_id: each for each in found}  # One that has just closed may be here twice.
    kept: dict[str, tuple[int, str]] = {}
    executions = tables.executions.c
    for some in sums.in_parts(list(by_execution)):
        query = sql.select(executions.id, executions.through, executions.news).where(executions.id.in_(some))
        kept |= {id: (through, news) for id, through, news in connection.execute(query)}
        for noted in connection.scalars(sql.select(elsewhere.c.execution).where(elsewhere.c.execution.in_(some))):
            del by_execution[noted]
        for deleted in connection.scalars(sql.select(tables.erased.c.uid).where(tables.erased.c.uid.in_(some))):
            by_execution.pop(deleted, None)
    ended = [(each.run.id, each.run.started_at) for each in by_execution.values() if each.run.ended_at]
    counted, lacking = sums.ended_among(connection, ended), []
    for execution, each in by_execution.items():
        if each.run.id not in counted and _is_behind(each, *kept.get(execution, (0, "")), database_id):
            lacking.append(each)
    return lacking


def _is_behind(listed: ListedRun, kept_through: int, kept_news: str, database_id: str) -> bool:
    """What a worker with this database did in the last few seconds is on its way, as is usual, and doesn't count."""
    run, entry, _ = listed
    if entry.is_of_another_database(database_id):
        return True
    if run.ended_at:
        return not entry.database or run.ended_at < in_temporal.horizon()
    if not (news := news_of(listed)):
        return not entry.database and bool(run.usage and run.usage.llm_calls)
    if not (entry.database and entry.news):
        return news != kept_news
    cursor, marked_at = index.read_mark(news)
    return cursor > kept_through and datetime.fromtimestamp(marked_at, UTC) < in_temporal.horizon()


def _elsewhere(
    connection: Connection, wanted: Filter, by: str | None, since: datetime, until: datetime
) -> list[UsageRow]:
    """Only their tenants are known, so any other label may be theirs."""
    own = elsewhere.c
    query = sql.select(own.tenant_label, own.tenant, sql.func.count()).group_by(own.tenant_label, own.tenant)
    # A caller that sees only some runs must not learn the names of other tenants.
    is_of_all = not wanted.labels and wanted.agents is None
    return [
        groups.part(tenant if by == label and (is_of_all or label in (wanted.labels or {})) else None, unknown=count)
        for label, tenant, count in connection.execute(query.where(own.ended_at >= since, own.started_at < until))
        if (wanted.labels or {}).get(label, tenant) == tenant
    ]
