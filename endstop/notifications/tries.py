"""One try to deliver a notification, and when the next one is due."""

import random
from datetime import datetime, timedelta
from typing import NamedTuple

# The seconds that a receiver gets.
TIMEOUT = 20.0
TRIED_FOR = timedelta(days=3)
# The seconds before the second try. Each later pause is twice as long, up to the longest.
FIRST_PAUSE = 2.0
LONGEST_PAUSE = 3 * 3600.0


class Taken(NamedTuple):
    """A notification that a worker is about to send. `tries` counts those that have failed since `queued_at`."""

    id: str
    body: str
    tries: int
    queued_at: datetime


class Fault(NamedTuple):
    """Why a try failed. The `reason` is stored as it is, so it quotes nothing. Only the log gets the `error`."""

    reason: str
    retry_after: float = 0
    is_final: bool = False
    error: Exception | None = None


def next_try_at(taken: Taken, fault: Fault, now: datetime) -> datetime | None:
    """Return None if it is to be given up. However late it is sent, a notification gets one try."""
    left = (taken.queued_at + TRIED_FOR - now).total_seconds()
    if fault.is_final or left <= 0:
        return None
    pause = min(FIRST_PAUSE * 2.0 ** min(taken.tries, 30), LONGEST_PAUSE) * random.uniform(0.8, 1)
    return now + timedelta(seconds=min(max(pause, fault.retry_after), left))
