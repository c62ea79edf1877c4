"""The pace for a provider that refuses calls and doesn't say how much is left.

It is off until a call is refused. Then calls are spaced by their size: each refusal lowers the rate by a share, and
each served call raises it a little. That settles where about one call in seven is refused, so a provider that refuses a
few calls at random, whatever the pace, slows little down.

A call is spaced only from those that are at least as urgent. So a rare urgent call goes at once, and the others make up
for it.
"""

import math

from endstop.activities.pacing.bucket import RESERVES

# The seconds between two calls of the usual size.
SHORTEST_GAP = 0.02
LONGEST_GAP = 10.0
# For a call of any size.
LONGEST_WAIT = 30.0
SLOWER = 0.75
FASTER = 1.02
# The rate also doubles in this many seconds of served calls, or a slow worker would take minutes to notice room.
DOUBLING = 30.0
# After a refusal, calls of this priority and worse skip so many gaps, which leaves a little for urgent ones.
ORDINARY = 3
SKIPPED = 5
# It is off again once no call has been refused for this long.
QUIET = 120.0
# A provider's own `retry_after` holds other calls back by at most this many seconds.
LONGEST_ASKED = 60.0
# A call this many times the usual size may be refused for its size alone, which says nothing of the pace.
OUTSIZE = 4
# How much one call moves the usual size.
WEIGHT = 0.2


class Throttle:
    def __init__(self) -> None:
        # In tokens, and tokens a second.
        self._usual, self._rate = 0.0, math.inf
        # For each priority, the time from which its next call's gap is counted.
        self._gap_from = dict.fromkeys(RESERVES, -math.inf)
        self._held_until = dict.fromkeys(RESERVES, -math.inf)
        self._slowed_at = -math.inf
        self._last_was_refused = False

    def wait(self, tokens: int, priority: int, now: float) -> float:
        if now > self._slowed_at + QUIET:
            return 0
        return max(self._gap_from[priority] + self._gap(tokens), self._held_until[priority]) - now

    def send(self, tokens: int, priority: int, now: float) -> None:
        if now > self._slowed_at + QUIET:
            self._rate = math.inf
        self._delay(priority, self._gap(tokens), now)

    def take_back(self, tokens: int, priority: int) -> None:
        """The call wasn't sent after all."""
        for each in _no_better_than(priority):
            self._gap_from[each] -= self._gap(tokens)

    def served(self, tokens: int, sent_at: float) -> None:
        self._usual += (tokens - self._usual) * (WEIGHT if self._usual else 1)
        if sent_at >= self._slowed_at and self._last_was_refused:
            self._last_was_refused, self._held_until = False, dict.fromkeys(RESERVES, -math.inf)
        self._rate *= FASTER * 2 ** (self._gap(tokens) / DOUBLING)

    def refused(self, tokens: int, priority: int, retry_after: float | None, sent_at: float, now: float) -> None:
        usual = self._usual or tokens
        if tokens > OUTSIZE * usual:
            return
        if self._last_was_refused and retry_after:  # One stray refusal holds nobody else back.
            self._held_until |= dict.fromkeys(_no_better_than(priority), now + min(retry_after, LONGEST_ASKED))
        self._last_was_refused = True
        if sent_at >= self._slowed_at:  # Otherwise it was sent at the old rate.
            self._rate = max(min(self._rate, usual / SHORTEST_GAP) * SLOWER, usual / LONGEST_GAP)
            self._slowed_at = now
            self._delay(ORDINARY, SKIPPED * self._gap(usual), now)

    def _delay(self, priority: int, seconds: float, now: float) -> None:
        for each in _no_better_than(priority):
            self._gap_from[each] = min(max(self._gap_from[each] + seconds, now), now + LONGEST_GAP)

    def _gap(self, tokens: float) -> float:
        return min(tokens / self._rate, LONGEST_WAIT)


def _no_better_than(priority: int) -> list[int]:
    return [each for each in RESERVES if each >= priority]
