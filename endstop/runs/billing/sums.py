"""Adding up the ledger's calls, and the runs that have ended, in the database."""

from collections.abc import Collection, Iterator, Sequence
from datetime import datetime
from typing import Any

import sqlalchemy as sql
from sqlalchemy import ColumnElement, Connection, func

from endstop.database import engines, tables
from endstop.database.columns import Time
from endstop.database.ledger import calls, tallies
from endstop.records.usage import Usage
from endstop.runs.billing import groups
from endstop.runs.billing.groups import PERIODS, UsageRow
from endstop.runs.billing.rows import COUNTS
from endstop.runs.finding import in_database
from endstop.runs.finding.filters import Filter, within_range
from endstop.runs.finding.summaries import ListedRun

# Each is a parameter, and a statement may have only so many.
IDS_AT_ONCE = 5_000


def of_calls(connection: Connection, wanted: Filter, by: str | None, run_ids: Sequence[str] | None) -> list[UsageRow]:
    """With `run_ids`, only those runs' calls count. Where sub-agents are left out, theirs are the topmost run's."""
    own, run = calls.c, tallies.c
    run_id, agent = (own.top_id, own.top_agent) if wanted.top_level else (own.run_id, own.agent)
    table = _Table(connection, calls, own.sent_at, agent)
    query = sql.select(
        own.model if by == "model" else table.group(by),
        func.count().label("llm_calls"),
        *(func.sum(own[name]).label(name) for name in (*COUNTS, "cost_usd")),
        func.count().filter(own.is_unpriced).label("unpriced_calls"),
        func.count().filter(own.is_estimated).label("estimated_calls"),
    )
    query = query.where(*table.conditions(wanted)).group_by(sql.text("1"))
    if wanted.ending or wanted.state == "ended" or by == "ending":
        has_ended = bool(wanted.ending or wanted.state == "ended")
        is_its_run = _is_of_topmost_run() if wanted.top_level else run.uid == own.uid
        query = query.select_from(calls.join(tallies, is_its_run, isouter=not has_ended))
    queries = [query] if run_ids is None else [query.where(run_id.in_(some)) for some in in_parts(run_ids)]
    return [
        groups.part(_name(by, row[0]), usage=Usage(**dict(zip(row._fields[1:], row[1:], strict=True))))
        for each in queries
        for row in connection.execute(each)
    ]


def _of_ended_runs(connection: Connection, wanted: Filter, by: str | None) -> list[UsageRow]:
    run = tallies.c
    table = _Table(connection, tallies, run.started_at, run.agent)
    tool_calls = run.tool_calls + run.delegated_tool_calls if wanted.top_level else run.tool_calls
    sums = func.count(), func.count().filter(run.is_unknown), func.sum(tool_calls)
    query = sql.select(table.group(by), run.ending, run.is_sub_agent, *sums).where(*table.conditions(wanted))
    if wanted.top_level:
        query = query.where(~run.is_sub_agent)
    parts = []
    for group, ending, is_sub_agent, count, unknown, tools in connection.execute(query.group_by(sql.text("1, 2, 3"))):
        parts.append(groups.of_runs(name := _name(by, group), count, ending, are_sub_agents=is_sub_agent))
        parts.append(groups.part(name, unknown=unknown, usage=Usage(tool_calls=tools)))
    return parts


def of_runs(connection: Connection, wanted: Filter, by: str | None, listed: Sequence[ListedRun]) -> list[UsageRow]:
    """Count the runs that have ended, and those of Temporal's `listed` runs whose end the database hasn't heard of."""
    engines.hold_still(connection)  # A run that came in between two statements would be counted by neither.
    parts = _of_ended_runs(connection, wanted, by) if wanted.takes_ended else []
    counted = ended_among(connection, [(each.run.id, each.run.started_at) for each in listed])
    # A deleted run stays in Temporal's listing for a moment.
    executions, uid = [each.execution.run_id for each in listed if each.run.id not in counted], tables.erased.c.uid
    erased = {each for ids in in_parts(executions) for each in connection.scalars(sql.select(uid).where(uid.in_(ids)))}
    for run, entry, execution in listed:
        if run.id not in counted and execution.run_id not in erased:
            group, delegated = groups.group_of(run, by), 0 if wanted.top_level else entry.delegated.tool_calls
            parts.append(groups.of_runs(group, 1, run.ending, are_sub_agents=run.parent_id is not None))
            parts.append(groups.part(group, usage=Usage(tool_calls=(run.usage or Usage()).tool_calls - delegated)))
    return parts


def of_listed_runs(connection: Connection, wanted: Filter, by: str | None) -> list[UsageRow]:
    """Add up the rows that a listing would give for the runs that had ended by `wanted.closed_through`."""
    run, names = tables.runs.c, list(Usage.model_fields)
    group = _period(connection, by, run.started_at) if by else sql.cast(sql.null(), sql.Text)
    amounts = (func.sum(run.usage[name].as_float()) for name in names)
    query = sql.select(group, run.ending, func.count(), func.count().filter(run.usage.is_(None)), *amounts)
    query, (ended_at, _) = in_database.of_ended_runs(query.select_from(tables.runs), wanted)
    parts = []
    for row in connection.execute(query.where(ended_at <= wanted.closed_through).group_by(sql.text("1, 2"))):
        period, ending, count, unknown, *totals = row
        usage = Usage.model_validate(
            {name: total for name, total in zip(names, totals, strict=True) if total is not None}
        )
        parts.append(groups.of_listed(_name(by, period), count, ending, usage, unknown))
    return parts


def ended_among(connection: Connection, started: Collection[tuple[str, datetime]]) -> set[str]:
    """Return the ids of those runs that have ended. Each comes with its start, since an id can be used again."""
    starts, run = dict(started), tallies.c
    queries = (sql.select(run.run_id, run.started_at).where(run.run_id.in_(ids)) for ids in in_parts(list(starts)))
    return {id for query in queries for id, at in connection.execute(query) if at >= starts[id]}


def _is_of_topmost_run() -> ColumnElement[bool]:
    """A call knows its topmost run only by id. If that has been used twice, it counts for its tenant's later run."""
    own, run, other = calls.c, tallies.c, tallies.alias("namesakes").c
    is_later = (other.run_id == run.run_id) & other.tenant.is_not_distinct_from(run.tenant)
    is_latest = ~sql.exists().where(is_later, other.started_at > run.started_at)
    return (run.run_id == own.top_id) & run.tenant.is_not_distinct_from(own.tenant) & is_latest


class _Table:
    """What the calls and the runs have in common."""

    def __init__(
        self, connection: Connection, table: sql.Table, time: ColumnElement[Any], agent: ColumnElement[Any]
    ) -> None:
        self._own, self._time, self._agent = table.c, time, agent
        self._connection = connection
        ends = (sql.select(end(table.c.tenant_label)).scalar_subquery() for end in (func.min, func.max))
        self._tenant_labels = set(connection.execute(sql.select(*ends)).one())

    def group(self, by: str | None) -> ColumnElement[Any]:
        if by in PERIODS:
            return _period(self._connection, by, self._time)
        if by in ("agent", "ending"):
            return self._agent if by == "agent" else tallies.c.ending
        return self._label(by) if by else sql.cast(sql.null(), sql.Text)

    def conditions(self, wanted: Filter) -> Iterator[ColumnElement[bool]]:
        if wanted.since:
            yield self._time >= within_range(wanted.since)
        if wanted.until:
            yield self._time < within_range(wanted.until)
        if wanted.agents is not None:
            yield self._agent.in_(wanted.agents)
        if wanted.ending:
            yield tallies.c.ending == wanted.ending
        for name, value in (wanted.labels or {}).items():
            yield self._label(name) == value
            if self._tenant_labels == {name}:  # This only lets the index serve.
                yield self._own.tenant_label == name

    def _label(self, name: str) -> ColumnElement[Any]:
        """A deleted run's rows have no label but their tenant. As a rule, all rows have the same label for that."""
        own = self._own
        if self._tenant_labels == {name}:
            return own.tenant
        return sql.case((own.tenant_label == name, own.tenant), else_=own.labels[name].as_string())


def _period(connection: Connection, by: str, time: ColumnElement[Any]) -> ColumnElement[Any]:
    if connection.dialect.name == "sqlite":
        return func.strftime(PERIODS[by], time)
    return func.date_trunc(by, time, "UTC", type_=Time)


def _name(by: str | None, group: str | datetime | None) -> str | None:
    return group.strftime(PERIODS[by or ""]) if isinstance(group, datetime) else group


def in_parts(ids: Sequence[str]) -> Iterator[Sequence[str]]:
    return (ids[start : start + IDS_AT_ONCE] for start in range(0, len(ids), IDS_AT_ONCE))
