"""What a worker knows of the endpoints that are down, so that one call at a time finds out when they are back."""

import time
from collections.abc import Hashable
from dataclasses import dataclass

from cachetools import LRUCache

from endstop.models.adapter import ModelError

# An endpoint counts as down after this many refusals in a row. One refusal among answers is no outage.
REFUSALS = 3
FIRST_PAUSE = 1.0
LONGEST_PAUSE = 10.0
# A provider's own `retry_after` delays the next probe by at most this many seconds.
LONGEST_ASKED = 60.0
MOST_KNOWN = 10_000


@dataclass
class Outage:
    """While an endpoint is down, only one call at a time is sent to it, as a probe. `prober` is that call."""

    reason: str = ""
    refusals: int = 0
    pause: float = FIRST_PAUSE
    next_probe_at: float = 0
    prober: object | None = None


class Outages:
    def __init__(self) -> None:
        self._known = LRUCache[Hashable, Outage](MOST_KNOWN)
        self._answered: set[str] = set()

    def reason_to_wait(self, endpoint: Hashable, call: object) -> str | None:
        """Why `call` shouldn't be sent now. If the endpoint is down and it may be sent, it is the probe."""
        if not (outage := self._known.get(endpoint)) or outage.refusals < REFUSALS:
            return None
        if outage.prober or time.monotonic() < outage.next_probe_at:
            return outage.reason
        outage.prober = call
        return None

    def has_answered(self, model: str) -> bool:
        return model in self._answered

    def answered(self, endpoint: Hashable, model: str) -> None:
        self._answered.add(model)
        self._known.pop(endpoint, None)

    def refused(self, endpoint: Hashable, call: object, error: ModelError) -> None:
        outage = self._known.setdefault(endpoint, Outage())
        if outage.prober is call:
            outage.pause = min(2 * outage.pause, LONGEST_PAUSE)
        outage.reason, outage.refusals = str(error), outage.refusals + 1
        outage.next_probe_at = time.monotonic() + max(outage.pause, min(error.retry_after or 0, LONGEST_ASKED))

    def end_call(self, endpoint: Hashable, call: object) -> None:
        """However a call ended, if it was the probe then another may now take its place."""
        if (outage := self._known.get(endpoint)) and outage.prober is call:
            outage.prober = None
