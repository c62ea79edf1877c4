"""A batch's totals."""

import bisect
import math
from collections import Counter

from endstop.records.data import Data
from endstop.records.usage import Usage


class Receipt(Data):
    """The totals of a results file, including the rows that were there before an interruption.

    Attributes:
        batch: What the id of each of its runs begins with.
        endings: How many runs ended each way, the commonest first. The key is "success" or a category.
        unfinished: The items with no row yet, whether their runs have started or not. Skipped ones don't count.
        usage: The sum over the runs that have ended.
        p50_ms: The median of their durations, or None while none has ended.
        skipped: By id, why an item's file couldn't be used. It has no row, so the next call tries it again.
    """

    batch: str
    total: int
    endings: dict[str, int]
    unfinished: int
    usage: Usage
    p50_ms: int | None
    p95_ms: int | None
    skipped: dict[str, str] = {}  # noqa: RUF012


class Tally:
    """Keeps the figures as rows come, so that a receipt after each one costs little."""

    def __init__(self) -> None:
        self._endings: Counter[str] = Counter()
        self._durations: list[int] = []
        self._usage = Usage()
        self.skipped: dict[str, str] = {}

    def add(self, ending: str, usage: Usage, duration_ms: int) -> None:
        self._endings[ending] += 1
        self._usage += usage
        bisect.insort(self._durations, duration_ms)

    def receipt(self, batch: str, total: int) -> Receipt:
        return Receipt(
            batch=batch,
            total=total,
            endings=dict(self._endings.most_common()),
            unfinished=total - len(self._durations) - len(self.skipped),
            usage=self._usage,
            p50_ms=self._percentile(50),
            p95_ms=self._percentile(95),
            skipped=self.skipped,
        )

    def _percentile(self, percent: int) -> int | None:
        """By nearest rank, so it is the duration of a real run."""
        return self._durations[math.ceil(len(self._durations) * percent / 100) - 1] if self._durations else None
