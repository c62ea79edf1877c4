"""The provider's rate limit, and the promise that it ends no run."""

import time
from collections.abc import Iterable, Iterator
from typing import Any

from benchmarks.chaos.timeline import RATE_LIMIT, Timeline
from endstop import AgentMaxLLMRetriesError, AgentResult, Budget
from endstop.records.budget import seconds
from tests.support.provider import RateLimit, Request
from tests.support.provider_limits import MARK

PROMISE = "no run or turn was ended by the rate limit"
# For each model, far less than the runs in flight ask for.
TOKENS_A_MINUTE = 120_000
# The sabotage's own model, which is always at its limit.
SCARCE = "compat/scarce"


class Limits:
    """In each spell, every model has a limit that is used up when the spell begins."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._limits: dict[tuple[float, str], RateLimit] = {}
        self._scarce = RateLimit(requests=1)

    def __call__(self, request: Request) -> RateLimit | None:
        if SCARCE.endswith(f"/{request.model}"):
            return self._scarce
        if not (spells := self._timeline.between(now := time.time(), now, RATE_LIMIT)):
            return None
        return self._limits.setdefault((spells[0].start, request.model), RateLimit(TOKENS_A_MINUTE, full=0))


def ended_none(results: Iterable[AgentResult[Any] | None], budget: Budget | None = None) -> Iterator[str]:
    """Only `max_outage` is short enough here to end a wait, and a run must have lasted that long."""
    for result in filter(None, results):
        if not (error := result.error) or (MARK not in error.message and "rate limit" not in error.message):
            continue
        may_give_up = budget and budget.max_outage and result.duration_ms >= 1000 * seconds(budget.max_outage) - 100
        if not (may_give_up and isinstance(error, AgentMaxLLMRetriesError)):
            yield f"It ended with {error.category}: {error.message}"
