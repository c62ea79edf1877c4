"""A batch's totals."""

import bisect
import math
from collections import Counter
from collections.abc import Mapping, Sequence

from endstop.records.data import Data, added
from endstop.records.result import RunState
from endstop.records.usage import Usage


class Score(Data):
    """One of a grader's scores over a batch. `count` runs have it, and `below_half` of those got under 0.5."""

    mean: float
    lowest: float
    count: int
    below_half: int


class Receipt(Data):
    """The totals of a results file, including the rows that were there before an interruption.

    Attributes:
        batch: What the id of each of its runs begins with.
        endings: How many runs ended each way, the commonest first. The key is "success" or a category.
        unfinished: The items with no row yet, whether their runs have started or not. Skipped ones don't count.
        usage: The sum over the runs that have ended.
        p50_ms: The median of their durations, or None while none has ended.
        scores: What the grader gave, by each score's name. A run that it scored low has still succeeded.
        skipped: By id, why an item's file couldn't be used. It has no row, so the next call tries it again.
        waiting: By run id, the state of each run that is paused, sleeps, or waits for a person, a delivery or money.
        lacking_money: By run id, what each of those waits for whose quota is spent.
        cut_short: In how many rows `max_tool_calls` cut the run or a sub-agent short, so an answer may be incomplete.
    """

    batch: str
    total: int
    endings: dict[str, int]
    unfinished: int
    usage: Usage
    p50_ms: int | None
    p95_ms: int | None
    skipped: dict[str, str] = {}  # noqa: RUF012
    scores: dict[str, Score] = {}  # noqa: RUF012
    waiting: dict[str, RunState] = {}  # noqa: RUF012
    lacking_money: dict[str, str] = added({})
    cut_short: int = added(0)


class Tally:
    """Keeps the figures as rows come, so that a receipt after each one costs little."""

    def __init__(self) -> None:
        self._endings: Counter[str] = Counter()
        self._durations: list[int] = []
        self._usage = Usage()
        self._cut_short = 0
        self._scores: dict[str, Score] = {}
        self.skipped: dict[str, str] = {}

    def add(
        self, ending: str, usage: Usage, duration_ms: int, scores: Mapping[str, float], *, is_cut_short: bool
    ) -> None:
        self._cut_short += is_cut_short
        self._endings[ending] += 1
        self._usage += usage
        bisect.insort(self._durations, duration_ms)
        for name, value in scores.items():
            old = self._scores.get(name) or Score(mean=0, lowest=value, count=0, below_half=0)
            mean, count = old.mean + (value - old.mean) / (old.count + 1), old.count + 1
            below = old.below_half + (value < 0.5)
            self._scores[name] = Score(mean=mean, lowest=min(old.lowest, value), count=count, below_half=below)

    def receipt(self, batch: str, total: int) -> Receipt:
        return Receipt(
            batch=batch,
            total=total,
            endings=dict(self._endings.most_common()),
            unfinished=total - len(self._durations) - len(self.skipped),
            usage=self._usage,
            p50_ms=percentile(self._durations, 50) if self._durations else None,
            p95_ms=percentile(self._durations, 95) if self._durations else None,
            skipped=self.skipped,
            scores=self._scores,
            cut_short=self._cut_short,
        )


def percentile(ordered: Sequence[int], percent: int) -> int:
    """By nearest rank, so it is the duration of a real run."""
    return ordered[math.ceil(len(ordered) * percent / 100) - 1]
