"""The rows of `usage()`, and which of them a run belongs to."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from datetime import UTC

from endstop.records.data import Data, added
from endstop.records.usage import Usage
from endstop.runs.finding.summaries import RunSummary

PERIODS = {"day": "%Y-%m-%d", "hour": "%Y-%m-%dT%H:00Z"}


class UsageRow(Data):
    """What one group has spent. A model call counts once, at its own time. A run and its tool calls count at its start.

    Attributes:
        group: The value that the calls and the runs share, or None for those that have none.
        runs: How many began, without sub-agents' runs. A conversation is one.
        sub_runs: How many sub-agents' runs began.
        unknown: How many runs may have spent more in this group than `usage` has. With a database, it has yet to
            take them in, another keeps them, or their histories couldn't be read. With none, they have just begun, are
            encrypted, or reach outside the group's period.
        endings: How many of `runs` ended in each way.
        is_partial: Whether `usage` is only a lower bound: `unknown` runs may have spent in this group, or there is no
            database and the period reaches back beyond Temporal's retention.
    """

    group: str | None
    runs: int
    sub_runs: int
    unknown: int
    endings: dict[str, int]
    usage: Usage
    is_partial: bool = added(False)


def part(group: str | None, **counts: object) -> UsageRow:
    """A part of a group's row, with nothing in it but `counts`."""
    nothing: dict[str, object] = {"runs": 0, "sub_runs": 0, "unknown": 0, "endings": {}, "usage": Usage()}
    return UsageRow.model_validate(nothing | counts | {"group": group})


def of_runs(group: str | None, count: int, ending: str | None, *, are_sub_agents: bool) -> UsageRow:
    if are_sub_agents:
        return part(group, sub_runs=count)
    return part(group, runs=count, endings={ending: count} if ending else {})


def of_listed(group: str | None, count: int, ending: str | None, usage: Usage, unknown: int) -> UsageRow:
    """A part for some rows of a listing, of which `unknown` have no usage."""
    return part(group, runs=count, endings={ending: count} if ending else {}, usage=usage, unknown=unknown)


def group_of(run: RunSummary, by: str | None) -> str | None:
    if by in PERIODS:
        return run.started_at.astimezone(UTC).strftime(PERIODS[by])
    return {**run.labels, "agent": run.agent or None, "ending": run.ending}.get(by or "")


def merged(parts: Iterable[UsageRow]) -> list[UsageRow]:
    """One row for each group, in order. The group of those that have no value is last."""
    groups: defaultdict[str | None, list[UsageRow]] = defaultdict(list)
    for each in parts:
        groups[each.group].append(each)
    return [_sum(group, groups[group]) for group in sorted(groups, key=lambda group: (group is None, group))]


def _sum(group: str | None, parts: list[UsageRow]) -> UsageRow:
    endings: Counter[str] = Counter()
    for each in parts:
        endings.update(each.endings)
    return UsageRow(
        group=group,
        runs=sum(each.runs for each in parts),
        sub_runs=sum(each.sub_runs for each in parts),
        unknown=sum(each.unknown for each in parts),
        endings=dict(endings.most_common()),
        usage=sum((each.usage for each in parts), Usage()),
        is_partial=any(each.unknown for each in parts),
    )
