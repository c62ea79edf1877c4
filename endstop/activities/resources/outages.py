"""What a worker knows of the endpoints that are down, so that one call at a time finds out when they are back."""

import asyncio
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field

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
class Candidate:
    """The call that waits to be the next probe. One with a lower `rank` takes its place."""

    rank: tuple[int, int]
    is_dismissed: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass
class Outage:
    """While an endpoint is down, only one call at a time is sent to it, as a probe. `prober` is that call."""

    reason: str = ""
    refusals: int = 0
    pause: float = FIRST_PAUSE
    next_probe_at: float = 0
    prober: object | None = None
    candidate: Candidate | None = None
    # For each tenant that has had a probe, the count of refusals at its last.
    turns: dict[str, int] = field(default_factory=dict)


class Outages:
    def __init__(self) -> None:
        self._known = LRUCache[Hashable, Outage](MOST_KNOWN)
        self._answered: set[str] = set()

    async def wait_to_probe(
        self,
        endpoint: Hashable,
        call: object,
        place: tuple[int, str],
        patience: float,
        on_wait: Callable[[str], object],
    ) -> str | None:
        """As `reason_to_wait`, but the call may wait for the next probe to be due, if that is within its `patience`.

        Only one call waits: the best by priority, and then the one whose tenant has gone longest without a probe.
        """
        if not (outage := self._down(endpoint)):
            return None
        priority, tenant = place
        own, wait = Candidate((priority, outage.turns.get(tenant, 0))), outage.next_probe_at - time.monotonic()
        if not outage.prober and 0 < wait <= min(patience, LONGEST_PAUSE):
            if outage.candidate and outage.candidate.rank <= own.rank:
                return outage.reason
            _dismiss_candidate(outage)
            outage.candidate = own
            on_wait(outage.reason)
            try:
                with suppress(TimeoutError):
                    await asyncio.wait_for(own.is_dismissed.wait(), wait)
            finally:
                if outage.candidate is own:
                    outage.candidate = None
            if not own.is_dismissed.is_set():
                outage.next_probe_at = 0
        if not (reason := self.reason_to_wait(endpoint, call)):
            outage.turns[tenant] = outage.refusals
        return reason

    def reason_to_wait(self, endpoint: Hashable, call: object) -> str | None:
        """Why `call` shouldn't be sent now. If the endpoint is down and it may be sent, it is the probe."""
        if not (outage := self._down(endpoint)) or outage.prober is call:
            return None
        if outage.prober or outage.candidate or time.monotonic() < outage.next_probe_at:
            return outage.reason
        outage.prober = call
        return None

    def is_probe(self, endpoint: Hashable, call: object) -> bool:
        return (outage := self._down(endpoint)) is not None and outage.prober is call

    def has_answered(self, model: str) -> bool:
        return model in self._answered

    def answered(self, endpoint: Hashable, model: str) -> None:
        self._answered.add(model)
        if outage := self._known.pop(endpoint, None):
            _dismiss_candidate(outage)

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

    def _down(self, endpoint: Hashable) -> Outage | None:
        outage = self._known.get(endpoint)
        return outage if outage and outage.refusals >= REFUSALS else None


def _dismiss_candidate(outage: Outage) -> None:
    if outage.candidate:
        outage.candidate.is_dismissed.set()
        outage.candidate = None
