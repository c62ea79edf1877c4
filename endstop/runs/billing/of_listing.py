"""The totals of a listing: what a person would get by adding up its rows, on all of its pages.

`usage()` puts each call where and when it was made, so under a filter it can't agree with a list of runs. Here a run
counts whole, at its start, with what its sub-agents spent and what was spent after a handoff.
"""

from contextlib import aclosing
from dataclasses import replace
from datetime import datetime
from functools import partial

from endstop.records import ids
from endstop.records.usage import Usage
from endstop.runs.billing import groups
from endstop.runs.billing.groups import UsageRow
from endstop.runs.finding import in_temporal, listing
from endstop.runs.finding.filters import Filter
from endstop.runs.finding.summaries import RunSummary
from endstop.runs.reading.reader import Reader

# So many rows are read one by one. The database adds up any number.
MOST_READ = 20_000


async def totals(reader: Reader, wanted: Filter, by: str | None) -> tuple[list[UsageRow], bool]:
    """Return a row for each day or hour, and whether there are more runs than could be counted.

    Each listed run counts in `runs`, also a sub-agent's.
    """
    parts, archived_through = [], None
    # Where sub-agents are listed, it takes all the rows to tell which of them are part of another's usage.
    if reader.database and wanted.top_level and wanted.takes_ended:
        await reader.database.check()  # This loads SQLAlchemy, which would otherwise hold up the event loop.
        from endstop.runs.billing import gaps, sums

        archived_through = min((await reader.database.read(gaps.progress))[0], in_temporal.horizon())
        archived = replace(wanted, closed_through=archived_through)
        parts = await reader.database.read(partial(sums.of_listed_runs, wanted=archived, by=by))
    runs, has_more = await _runs(reader, wanted, archived_through)
    for run in runs.values():
        usage = Usage() if _is_in_usage_above(run, runs) else run.usage
        parts.append(groups.of_listed(groups.group_of(run, by), 1, run.ending, usage or Usage(), int(usage is None)))
    return groups.merged(parts), has_more


async def _runs(reader: Reader, wanted: Filter, ended_after: datetime | None) -> tuple[dict[str, RunSummary], bool]:
    runs: dict[str, RunSummary] = {}
    async with aclosing(listing.find(reader, wanted)) as pages:
        async for rows in pages:
            later = [row for row in rows if not (ended_after and row.closed_at and row.closed_at <= ended_after)]
            if later and len(runs) >= MOST_READ:
                return runs, True
            runs |= {run.id: run for run in await listing.with_usage(reader.client, later)}
            if len(later) < len(rows):  # The latest to end come first, so all the rest are earlier too.
                break
    return runs, False


def _is_in_usage_above(run: RunSummary, listed: dict[str, RunSummary]) -> bool:
    """A run's usage includes its sub-agents that have ended, at any depth."""
    above = run.parent_id if run.ended_at else None
    while above and above not in listed:
        above = ids.id_above(above)
    return above is not None
