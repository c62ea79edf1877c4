"""`usage()`. The ledger has every call and the runs that have ended. Temporal adds the open runs and the latest."""

import asyncio
from dataclasses import replace
from functools import partial
from typing import get_args

from temporalio.client import Client

from endstop.database import needed
from endstop.exceptions import ConfigError
from endstop.records.labels import NAME
from endstop.records.result import RunState
from endstop.runs.billing import from_memos, groups
from endstop.runs.billing.groups import UsageRow
from endstop.runs.finding import in_temporal
from endstop.runs.finding.filters import Filter
from endstop.runs.finding.summaries import ListedRun
from endstop.runs.reading.reader import Reader
from endstop.runs.starting.priority import FAIR_BY

OPEN = tuple(state for state in get_args(RunState) if state != "ended")


async def usage(reader: Reader, wanted: Filter, by: str | None, tenant_label: str = FAIR_BY) -> list[UsageRow]:
    if by is not None and not (isinstance(by, str) and NAME.fullmatch(by)):
        known = "a label's name, or by agent, model, ending, day or hour"
        raise ConfigError(f"Usage is grouped by {known}: not {by!r:.80}.")
    if not (reader.database or by == "model"):
        return await from_memos.usage(reader.client, wanted, by, tenant_label)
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
    found += await gaps.lately_closed(reader.client, database, wanted)
    found = [each._replace(run=each.as_billed(tenant_label)) for each in found]
    # The gaps are found first, since one may be filled at any moment.
    lacking = await gaps.find(database, wanted, by, found)
    asked = [database.read(partial(sums.of_calls, wanted=wanted, by=by, run_ids=run_ids))]
    if by != "model":  # A run isn't of any one model.
        listed = _countable(found, wanted, database.id)
        asked.append(database.read(partial(sums.of_runs, wanted=wanted, by=by, listed=listed)))
    rows = groups.merged([*lacking, *(part for parts in await asyncio.gather(*asked) for part in parts)])
    if any(part.group is None or by in ("agent", *groups.PERIODS) for part in lacking):  # Any row may lack calls.
        return [row.model_copy(update={"is_partial": True}) for row in rows]
    return rows


def _countable(found: list[ListedRun], wanted: Filter, database_id: str) -> list[ListedRun]:
    """A run that closed between the two listings is in both, and its later row is kept."""
    return [
        each
        for each in {(each.run.id, each.run.started_at): each for each in found}.values()
        if wanted.takes(each.run) and each.run.kind != "undo"
        if not (each.run.ended_at and each.entry.is_of_another_database(database_id))
    ]


async def _open_runs(client: Client, wanted: Filter) -> list[ListedRun]:
    return [each async for found in in_temporal.find(client, replace(wanted, states=OPEN)) for each in found]
