"""Totals with no database, from what each run has told Temporal.

A run tells one sum, and not when it was spent. So a period has that sum only if the run's whole life lies within it.
In every other period that its life touches, the run counts as unknown.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import aclosing
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client

from endstop.records.usage import Usage, without
from endstop.runs.billing import groups
from endstop.runs.billing.groups import PERIODS, UsageRow
from endstop.runs.finding import in_temporal, summaries
from endstop.runs.finding.filters import EARLIEST, LATEST, Filter, within_range
from endstop.runs.finding.summaries import ListedRun, RunSummary
from endstop.runs.reading import first_release
from endstop.runs.reading.patience import patiently, unless_refused

SECONDS = {"day": 86_400, "hour": 3_600}
# A period ends just before its `until`.
MOMENT = timedelta(microseconds=1)


class _Life(NamedTuple):
    """`own` is what the run spent without its sub-agents, if it has told. It `began` with its first execution."""

    run: RunSummary
    own: Usage | None
    began: datetime


async def usage(client: Client, wanted: Filter, by: str | None, tenant_label: str) -> list[UsageRow]:
    since, until = within_range(wanted.since or EARLIEST), within_range(wanted.until or LATEST)
    is_timed = bool(wanted.since or wanted.until or by in PERIODS)
    lives = await _lives(client, wanted, since if is_timed else None, tenant_label) if since < until else []
    parts, spans, now = [], Counter[tuple[int, int]](), datetime.now(UTC)
    for run, own, began in lives:
        group, ended = groups.group_of(run, by), run.ended_at or max(now, began)
        if wanted.takes(run):
            parts.append(groups.of_runs(group, 1, run.ending, are_sub_agents=run.parent_id is not None))
        if ended < since or began >= until:
            continue
        first, last = (_number(by, time) for time in (max(began, since), min(ended, until - MOMENT)))
        if own and since <= began and ended < until and first == last:
            parts.append(groups.part(group, usage=own))
        elif by in PERIODS:
            spans[first, last] += 1
        else:
            parts.append(groups.part(group, unknown=1))
    rows = groups.merged([*parts, *_unknown_in_each(by, spans)])
    if not (rows and (wanted.since or by in PERIODS) and (kept_since := await _kept_since(client))):
        return rows
    return [
        row.model_copy(update={"is_partial": True}) if max(since, _start(by, row)) < kept_since else row for row in rows
    ]


async def _lives(client: Client, wanted: Filter, alive_since: datetime | None, tenant_label: str) -> list[_Life]:
    latest, began = await _listed(client, replace(wanted, since=None, until=None), alive_since)
    from_results = {id for id, each in latest.items() if not each.entry.usage}
    listed = await summaries.with_usage(client, [each for each in latest.values() if each.run.kind != "undo"])
    from_results &= {each.run.id for each in listed if each.run.usage}
    parents = {each.run.id: each.run.parent_id for each in listed}
    lives = []
    for run, entry in ((each.as_billed(tenant_label), each.entry) for each in listed):
        if not (wanted.labels or {}).items() <= run.labels.items():
            continue
        # Where sub-agents' runs are left out, what they spent stays with the run above them.
        own = run.usage if wanted.top_level or not run.usage else without(run.usage, entry.delegated)
        is_counted = first_release.is_counted_above(run.id, parents, from_results)
        lives.append(_Life(run, Usage() if is_counted else own, began[run.id]))
    return lives


async def _listed(
    client: Client, wanted: Filter, alive_since: datetime | None
) -> tuple[dict[str, ListedRun], dict[str, datetime]]:
    """Each run that hadn't ended by `alive_since`, and the start of the earliest of its executions that hadn't."""
    latest: dict[str, ListedRun] = {}
    began: dict[str, datetime] = {}
    wanted = replace(wanted, continued_since=alive_since or in_temporal.horizon())
    async with aclosing(in_temporal.pages(client, wanted)) as pages:
        async for rows, reached in pages:
            for each in rows:
                if (each.run.ended_at or LATEST) >= (alive_since or EARLIEST):
                    latest.setdefault(id := each.run.id, each)
                    began[id] = min(began.get(id, LATEST), each.execution.start_time)
            if alive_since and reached and reached < alive_since:
                break
    return latest, began


async def _kept_since(client: Client) -> datetime | None:
    with unless_refused("learn how long it keeps runs"):  # Not every client may ask.
        request = DescribeNamespaceRequest(namespace=client.namespace)
        config = (await patiently(lambda: client.workflow_service.describe_namespace(request, retry=True))).config
        return datetime.now(UTC) - config.workflow_execution_retention_ttl.ToTimedelta()
    return None


def _number(by: str | None, time: datetime) -> int:
    """Days and hours are numbered from 1970. Any other grouping has one period."""
    return int(time.timestamp()) // SECONDS[by] if by in SECONDS else 0


def _start(by: str | None, row: UsageRow) -> datetime:
    return datetime.strptime(row.group, PERIODS[by]).replace(tzinfo=UTC) if by in PERIODS and row.group else EARLIEST


def _unknown_in_each(by: str | None, spans: Counter[tuple[int, int]]) -> Iterator[UsageRow]:
    """`spans` counts the runs by the first and the last period that they touch."""
    if not (spans and by):
        return
    changes, unknown = Counter[int](), 0
    for (first, last), count in spans.items():
        changes[first] += count
        changes[last + 1] -= count
    for number in range(min(changes), max(changes)):
        if unknown := unknown + changes[number]:
            yield groups.part(datetime.fromtimestamp(number * SECONDS[by], UTC).strftime(PERIODS[by]), unknown=unknown)
