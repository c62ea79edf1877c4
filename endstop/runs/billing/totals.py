"""`usage()`. The ledger has every call and the runs that have ended, and only Temporal knows which runs are open."""

import asyncio
from dataclasses import replace
from functools import partial
from typing import get_args

from temporalio.client import Client

from endstop.database import Database, needed
from endstop.exceptions import ConfigError
from endstop.records.labels import NAME
from endstop.records.result import RunState
from endstop.records.usage import Usage
from endstop.runs.billing import from_memos, groups
from endstop.runs.billing.groups import UsageRow
from endstop.runs.finding import in_temporal
from endstop.runs.finding.filters import Filter
from endstop.runs.finding.summaries import ListedRun
from endstop.runs.reading.reader import Reader

OPEN = tuple(state for state in get_args(RunState) if state != "ended")


async def usage(reader: Reader, wanted: Filter, by: str | None) -> list[UsageRow]:
    if by is not None and not (isinstance(by, str) and NAME.fullmatch(by)):
        known = "a label's name, or by agent, model, ending, day or hour"
        raise ConfigError(f"Usage is grouped by {known}: not {by!r:.80}.")
    if not (reader.database or by == "model"):
        return await from_memos.usage(reader.client, wanted, by)
    database = needed(reader.database, "Usage by model")
    await database.check()  # This loads SQLAlchemy, which would otherwise hold up the event loop.
    from endstop.runs.billing import gaps, sums

    # A call in the period may be of a run that began before it, and with another agent.
    whenever = replace(wanted, since=None, until=None)
    found, run_ids = [], None
    if wanted.state in OPEN:
        found = await _open_runs(reader.client, replace(whenever, agents=None))
        run_ids = [each.run.id for each in found]
    elif not (wanted.ending or wanted.state):
        found = await _open_runs(reader.client, whenever)
    # The gaps are found first, since one may be filled at any moment.
    lacking = await gaps.find(reader.client, database, wanted, by, found)
    asked = [database.read(partial(sums.of_calls, wanted=wanted, by=by, run_ids=run_ids))]
    if by != "model":  # A run isn't of any one model.
        asked.append(_of_runs(database, wanted, by, found))
    rows = groups.merged([*lacking, *(part for parts in await asyncio.gather(*asked) for part in parts)])
    if any(part.group is None or by in ("agent", *groups.PERIODS) for part in lacking):  # Any row may lack calls.
        return [row.model_copy(update={"is_partial": True}) for row in rows]
    return rows


async def _of_runs(database: Database, wanted: Filter, by: str | None, found: list[ListedRun]) -> list[UsageRow]:
    from endstop.runs.billing import sums

    parts = await database.read(partial(sums.of_ended_runs, wanted=wanted, by=by)) if wanted.takes_ended else []
    # Temporal's listing lags, so it may still have a run as open that has been counted as ended.
    started = [(each.run.id, each.run.started_at) for each in found if wanted.takes(each.as_billed)]
    counted = await database.read(partial(sums.ended_among, started=started)) if started else set()
    for run, entry in ((each.as_billed, each.entry) for each in found):
        if run.id not in counted and run.kind != "undo" and wanted.takes(run):
            group, delegated = groups.group_of(run, by), 0 if wanted.top_level else entry.delegated.tool_calls
            parts.append(groups.of_runs(group, 1, None, are_sub_agents=run.parent_id is not None))
            parts.append(groups.part(group, usage=Usage(tool_calls=(run.usage or Usage()).tool_calls - delegated)))
    return parts


async def _open_runs(client: Client, wanted: Filter) -> list[ListedRun]:
    return [each async for found in in_temporal.find(client, replace(wanted, states=OPEN)) for each in found]
