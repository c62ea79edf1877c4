"""A worker's copy of one of the provider's meters: a bucket that refills steadily, and that every worker draws on.

Each response says what is left for the whole fleet. Between two responses, a worker knows only of its own calls, so
its copy is too full by what the others took. It therefore stops at a *reserve* above empty. Its next response shows
that the level is below that, and it waits for longer: the more workers there are, the longer each one waits.

A reserve costs no throughput once it is there, since the bucket refills as fast at any level. Each priority has a
smaller one than the next worse. So however long the backlog, an urgent call finds room at once, on any worker.
"""

from collections.abc import Hashable
from dataclasses import dataclass

from endstop.models.rate_limits import Reading

# The share of the bucket that a call of each priority leaves in it.
RESERVES = {1: 0.01, 2: 0.05, 3: 0.1, 4: 0.15, 5: 0.2}
LARGEST_RESERVE = 0.9
# What refusals add to a reserve stays for so many seconds, in which a large call can try every worker. Then it fades.
KEPT_FOR = 600.0
HALF_LIFE = 60.0
# All workers see the same remainder. Each spends only this share of it before it hears from the provider again.
OWN_SHARE = 1 / 3
FORGOTTEN_AFTER = 300.0


@dataclass(frozen=True)
class Draw:
    """What a call takes. A reading includes it only if that reading's own call was sent after `counted_at`."""

    amount: float
    sent_at: float
    counted_at: float


class Bucket:
    def __init__(self, reading: Reading, sent_at: float, draws: dict[Hashable, Draw]) -> None:
        self.reading, self._read_at = reading, sent_at
        # The calls of this worker that the reading doesn't include.
        self._draws = draws
        self._level, self._level_at = reading.remaining, sent_at
        self._raised, self._raised_at = dict.fromkeys(RESERVES, 0.0), sent_at

    @property
    def _refill(self) -> float:
        return self.reading.limit / self.reading.period

    def read(self, reading: Reading, sent_at: float, now: float) -> None:
        """Take in the reading that came for a call that was sent at `sent_at`."""
        if sent_at < self._read_at:
            return
        self.reading, self._read_at = reading, sent_at
        self._draws = {call: draw for call, draw in self._draws.items() if draw.counted_at > sent_at}
        level = reading.remaining + self._refill * (now - sent_at) - sum(draw.amount for draw in self._draws.values())
        self._level, self._level_at = min(level, reading.limit), now

    def draw(self, call: Hashable, draw: Draw | None, now: float) -> None:
        """Note what a call takes, in place of what was noted before. With None, it has taken nothing after all."""
        before = self._draws.pop(call, None)
        change = (before.amount if before else 0) - (draw.amount if draw else 0)
        self._level, self._level_at = min(self._level_now(now) + change, self.reading.limit), now
        if draw:
            self._draws[call] = draw
        # While the provider fails, no reading comes to clear these.
        while self._draws and self._draws[oldest := next(iter(self._draws))].counted_at < now - FORGOTTEN_AFTER:
            del self._draws[oldest]

    def wait(self, need: float, priority: int, now: float) -> float:
        """The seconds until a call may be sent, if nothing more is heard."""
        limit, level = self.reading.limit, self._level_now(now)
        reserve = min(RESERVES[priority] + self._raised[priority] * self._faded(now), LARGEST_RESERVE) * limit
        # A large call may dip into the reserve. If it had to fit on top, small calls would always get there first.
        wait = (min(max(reserve, need), limit) - level) / self._refill
        if self._draws:
            unread = sum(draw.amount for draw in self._draws.values())
            oldest = next(iter(self._draws.values())).sent_at
            wait = max(wait, (unread - OWN_SHARE * max(level + unread, 0)) / self._refill - (now - oldest))
        return wait

    def keep_more(self, need: float, priority: int, sent_at: float, now: float) -> None:
        """A call didn't fit, so calls that are no more urgent leave that much more.

        That makes up for a large fleet. It also makes room for a large call, which each worker that it tries hears of.
        """
        if sent_at < self._raised_at:  # It was sent under the old reserve, and says nothing of the new one.
            return
        faded, more = self._faded(now), need / self.reading.limit
        self._raised = {
            each: min(raised * faded + (more if each >= priority else 0), LARGEST_RESERVE)
            for each, raised in self._raised.items()
        }
        self._raised_at = now

    def _level_now(self, now: float) -> float:
        return min(self._level + self._refill * (now - self._level_at), self.reading.limit)

    def _faded(self, now: float) -> float:
        return float(0.5 ** (max(now - self._raised_at - KEPT_FOR, 0) / HALF_LIFE))
