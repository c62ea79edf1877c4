"""Where a worker's model calls wait: for the worker's own limits, and for their providers' rate limits.

`pacing/` decides which call goes when. This keeps the clock and the timer.
"""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import asynccontextmanager
from weakref import WeakValueDictionary

from cachetools import LRUCache
from temporalio import activity

from endstop.activities.pacing.bucket import RESERVES
from endstop.activities.pacing.pacer import Pacer, Ticket
from endstop.activities.pacing.queue import CallQueue, WaitingCall
from endstop.records.outcomes import Postponed

# A waiting call takes memory and sends heartbeats. So past this many, the last in the order go back to their runs.
MOST_WAITING = 1_000
DEFAULT_PRIORITY = 3
MOST_ENDPOINTS = 2_000
# A call whose patience is over is looked at this often, while only the worker's own limits hold it.
LOOK_AGAIN = 5.0

FOR_PROVIDER = "Its provider's rate limit is used up."
FOR_WORKER = "The worker is at its own limit on model calls."
CROWDED = "Too many calls wait on its worker."


def place() -> tuple[int, str]:
    """The priority and the tenant of the current step's run."""
    given = activity.info().priority if activity.in_activity() else None
    # A server may be set to have more priorities than Endstop gives out.
    priority = min((given and given.priority_key) or DEFAULT_PRIORITY, max(RESERVES))
    return priority, (given and given.fairness_key) or ""


class ModelLimits:
    def __init__(self, at_once: int | None = None, per_second: float | None = None) -> None:
        self._free = at_once or math.inf
        self._interval = 1 / per_second if per_second else 0
        self._next_at = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._queue = CallQueue()
        self._answers: dict[WaitingCall, asyncio.Future[Ticket | Postponed]] = {}
        # The waiting calls that can't go back to their runs.
        self._staying: set[WaitingCall] = set()
        # A pacer lasts for as long as a call has it, and then for as long as it is among those last used.
        self._pacers = WeakValueDictionary[Hashable, Pacer]()
        self._recent = LRUCache[Hashable, Pacer](MOST_ENDPOINTS)
        # When a call was last served, by its model and its tenant.
        self.served_at = LRUCache[tuple[str, str], float](MOST_ENDPOINTS)

    def pacer(self, endpoint: Hashable) -> Pacer:
        self._recent[endpoint] = self._pacers[endpoint] = pacer = self._pacers.get(endpoint) or Pacer()
        return pacer

    def reason(self, call: WaitingCall) -> str:
        """What a call waits for."""
        return FOR_PROVIDER if self._is_held(call) else FOR_WORKER

    @asynccontextmanager
    async def admitted(
        self, call: WaitingCall, patience: float | None, on_wait: Callable[[], object]
    ) -> AsyncIterator[Ticket | Postponed]:
        """Wait until every limit allows the call, and count it as running until the block ends.

        It is postponed if a rate limit still holds it after `patience` seconds, or if too many calls wait. With None
        for `patience`, it never is.
        """
        began = time.monotonic()
        self._answers[call] = answer = asyncio.get_running_loop().create_future()
        self._queue.add(call)
        if patience is None:
            self._staying.add(call)
        try:
            self.admit()
            if len(self._answers) > MOST_WAITING and (last := self._queue.last()) not in self._staying:
                self._turn_away(last, CROWDED)
            if not answer.done():
                on_wait()
            while not answer.done():
                await asyncio.wait([answer], timeout=patience)
                if not answer.done() and self._is_held(call):
                    self._turn_away(call, FOR_PROVIDER)
                patience = LOOK_AGAIN
            if isinstance(given := answer.result(), Postponed) and given.limited:
                given = given.model_copy(update={"waited": time.monotonic() - began})
            yield given
        finally:
            self._staying.discard(call)
            if not answer.done():
                self._leave(call)
            elif isinstance(ticket := answer.result(), Ticket):  # Also if a cancel came before it could begin.
                self._free += 1
                call.pacer.take_back(ticket, time.monotonic())
            self.admit()

    def admit(self) -> None:
        """Let through the calls that may go now. Call it whenever a pacer has had news."""
        if self._timer:
            self._timer.cancel()
        while self._answers and self._free:
            now = time.monotonic()
            call = self._next_at - now if now < self._next_at else self._queue.pop(now)
            if not isinstance(call, WaitingCall):
                self._timer = asyncio.get_running_loop().call_later(call, self.admit)
                return
            self._free, self._next_at = self._free - 1, now + self._interval
            self._answers.pop(call).set_result(call.pacer.send(call.demand, call.priority, now))

    def _is_held(self, call: WaitingCall) -> bool:
        return call in self._answers and self._queue.is_held(call, time.monotonic())

    def _turn_away(self, call: WaitingCall, reason: str) -> None:
        postponed = Postponed(reason=reason, down=False, limited=self._is_held(call))
        self._leave(call).set_result(postponed)

    def _leave(self, call: WaitingCall) -> asyncio.Future[Ticket | Postponed]:
        self._queue.remove(call)
        return self._answers.pop(call)
