"""For how long a writer lets its rows gather. A transaction costs a worker far more than a row does."""

import time

# How many writes in a row may be prompt.
BURST = 4


class Gathering:
    """A writer that has been quiet writes `promptly`. One that is kept busy writes only `every` so many seconds."""

    def __init__(self, *, promptly: float, every: float) -> None:
        self._promptly, self._every = promptly, every
        self._used_until = 0.0

    def seconds(self) -> float:
        """Call it once before each write."""
        now = time.monotonic()
        self._used_until = max(self._used_until, now) + self._every
        return max(self._promptly, min(self._every, self._used_until - now - BURST * self._every))
