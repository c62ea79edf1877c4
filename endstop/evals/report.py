"""What an eval found."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from endstop.batch.receipt import percentile
from endstop.client import Client
from endstop.evals.comparing import Comparison, ComparisonTotals, totals
from endstop.exceptions import ConfigError
from endstop.records.data import Data, added
from endstop.records.result import CutShort
from endstop.records.usage import Usage
from endstop.runs.handles import diffing
from endstop.runs.handles.conversation import run_or_turn

# For an interval of 95%.
Z = 1.96


class Trial(Data):
    """One run of one case. If it hasn't `passed`, `why` says so.

    The rehearsal of a run or a turn that has ended has a `comparison` with it. `cut_short` is its result's.
    """

    case: str
    run_id: str
    passed: bool
    why: str = ""
    ending: str
    answer: Any = None
    scores: dict[str, float] = {}  # noqa: RUF012
    usage: Usage
    duration_ms: int
    comparison: Comparison | None = added(None)
    cut_short: tuple[CutShort, ...] = added(())

    async def diff(self, client: Client) -> diffing.Diff:
        """Return the original and this rehearsal side by side, as `endstop.diff` does, and raise what that does.

        Raises:
            ConfigError: It has no `comparison`.
        """
        if not (compared := self.comparison):
            raise ConfigError(f"Case {self.case!r:.80} has no original to be compared with.")
        original = run_or_turn(client.get(compared.run), compared.message_id)
        return await diffing.diff(original, client.get(self.run_id))


class VariantReport(Data):
    """How one variant did. `cases` has the share of each case's repeats that passed, and `pass_rate` is their mean.

    `low` and `high` are its 95% Wilson interval. That counts cases and not runs, since a case's repeats go together.
    `comparisons` counts what its rehearsals changed, and is None if it had none. `cut_short` counts the trials
    that ran out of tool calls, whether they passed or not.
    """

    name: str
    pass_rate: float
    low: float
    high: float
    cases: dict[str, float]
    endings: dict[str, int]
    usage: Usage
    p50_ms: int
    p95_ms: int
    comparisons: ComparisonTotals | None = added(None)
    cut_short: int = added(0)
    trials: tuple[Trial, ...]


class Change(Data):
    """A case whose share of passes under `variant` differs from that under `baseline`."""

    case: str
    variant: str
    baseline: str
    before: float
    after: float


class Report(Data):
    """An eval's variants, in the order that they were given. Its JSON can be kept as a baseline.

    `skipped` says, by its id, why a case is in no variant's figures: it was picked and its run has since been deleted
    or has expired, or a quota kept its grader from being called.
    """

    variants: tuple[VariantReport, ...]
    skipped: dict[str, str] = added({})

    def changes(self, baseline: "Report | None" = None) -> list[Change]:
        """Return the cases that both have and that changed, the worse ones first.

        Each variant is compared with the one of its name in `baseline`, or else with the first there. With no
        baseline, that is this report's first.
        """
        earlier = {each.name: each for each in (baseline.variants if baseline else self.variants[:1])}
        found = []
        for variant in self.variants:
            base = earlier.get(variant.name) or next(iter(earlier.values()))
            found += [
                Change(case=case, variant=variant.name, baseline=base.name, before=base.cases[case], after=after)
                for case, after in variant.cases.items()
                if base.cases.get(case, after) != after
            ]
        return sorted(found, key=lambda change: change.after > change.before)


def summarise(name: str, trials: Sequence[Trial]) -> VariantReport:
    passes = defaultdict(list)
    for trial in trials:
        passes[trial.case].append(trial.passed)
    cases = {case: statistics.fmean(each) for case, each in passes.items()}
    rate, count, durations = statistics.fmean(cases.values()), len(cases), sorted(t.duration_ms for t in trials)
    middle, spread = rate + Z**2 / (2 * count), Z * math.sqrt(rate * (1 - rate) / count + (Z / (2 * count)) ** 2)
    return VariantReport(
        name=name,
        pass_rate=rate,
        low=max((middle - spread) / (1 + Z**2 / count), 0),
        high=min((middle + spread) / (1 + Z**2 / count), 1),
        cases=cases,
        endings=dict(Counter(trial.ending for trial in trials).most_common()),
        usage=sum((trial.usage for trial in trials), Usage()),
        p50_ms=percentile(durations, 50),
        p95_ms=percentile(durations, 95),
        comparisons=totals([(trial.comparison, trial.usage) for trial in trials if trial.comparison]),
        cut_short=sum(bool(trial.cut_short) for trial in trials),
        trials=tuple(trials),
    )
