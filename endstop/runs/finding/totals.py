"""What runs have spent, in groups."""

from collections import Counter, defaultdict
from datetime import UTC

from temporalio.client import Client

from endstop.exceptions import ConfigError
from endstop.records.data import Data
from endstop.records.labels import NAME
from endstop.records.usage import Usage
from endstop.runs.finding import filters, in_temporal, summaries
from endstop.runs.finding.summaries import RunSummary
from endstop.runs.reading import first_release

PERIODS = {"day": "%Y-%m-%d", "hour": "%Y-%m-%dT%H:00Z"}


class UsageRow(Data):
    """What one group of runs has spent. Each call counts once, for the run that made it.

    Attributes:
        group: The value that the runs share, or None for those that have none.
        runs: How many there are, without sub-agents' runs. A conversation is one.
        sub_runs: How many sub-agents' runs there are.
        unknown: How many of them all have told no usage: they have just begun, or are encrypted.
        endings: How many of `runs` ended in each way.
    """

    group: str | None
    runs: int
    sub_runs: int
    unknown: int
    endings: dict[str, int]
    usage: Usage


async def usage(client: Client, wanted: filters.Filter, by: str | None) -> list[UsageRow]:
    if by is not None and not (isinstance(by, str) and NAME.fullmatch(by)):
        raise ConfigError(f"Usage is grouped by a label's name, or by agent, ending, day or hour: not {by!r:.80}.")
    # Each run with what it spent itself, without its sub-agents.
    spent: dict[str, tuple[RunSummary, Usage | None]] = {}
    from_results: set[str] = set()
    async for found in in_temporal.find(client, wanted):
        for run, entry, _ in await summaries.with_usage(client, [each for each in found if each.run.kind != "undo"]):
            # Where sub-agents' runs are left out, what they spent stays with the run above them.
            spent[run.id] = run, run.usage and _without(run.usage, Usage() if wanted.top_level else entry.delegated)
            if run.usage and not entry.usage:
                from_results.add(run.id)
    groups: defaultdict[str | None, list[tuple[RunSummary, Usage | None]]] = defaultdict(list)
    parents = {id: run.parent_id for id, (run, _) in spent.items()}
    for run, own in spent.values():
        is_counted = first_release.is_counted_above(run.id, parents, from_results)
        groups[_group(run, by)].append((run, Usage() if is_counted else own))
    return [_row(group, groups[group]) for group in sorted(groups, key=lambda group: (group is None, group))]


def _group(run: RunSummary, by: str | None) -> str | None:
    if by in PERIODS:
        return run.started_at.astimezone(UTC).strftime(PERIODS[by])
    return {**run.labels, "agent": run.agent or None, "ending": run.ending}.get(by or "")


def _row(group: str | None, members: list[tuple[RunSummary, Usage | None]]) -> UsageRow:
    own = [run for run, _ in members if run.parent_id is None]
    return UsageRow(
        group=group,
        runs=len(own),
        sub_runs=len(members) - len(own),
        unknown=sum(usage is None for _, usage in members),
        endings=dict(Counter(run.ending for run in own if run.ending).most_common()),
        usage=sum((usage for _, usage in members if usage), Usage()),
    )


def _without(whole: Usage, part: Usage) -> Usage:
    if not part.llm_calls:
        return whole
    counts = {name: value - getattr(part, name) for name, value in whole if name != "cost_usd"}
    return Usage(**counts, cost_usd=whole.cost_usd and max(0, whole.cost_usd - (part.cost_usd or 0)))
