"""How many model calls one worker makes at once, and how fast.

Calls that have to wait are ordered as Temporal orders a task queue: by priority, and then fairly among tenants.
"""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from temporalio import activity

# A waiting call takes memory and sends heartbeats. So past this many, calls go back to their runs to wait there.
MOST_WAITING = 1_000
DEFAULT_PRIORITY = 3


class FairQueue:
    """The best priority goes first. Within one, the fairness keys take turns."""

    def __init__(self) -> None:
        self._queues: dict[int, dict[str, deque[asyncio.Future[None]]]] = {}

    def __bool__(self) -> bool:
        return bool(self._queues)

    def add(self, priority: int, key: str, waiter: asyncio.Future[None]) -> None:
        self._queues.setdefault(priority, {}).setdefault(key, deque()).append(waiter)

    def pop(self) -> asyncio.Future[None]:
        queues = self._queues[priority := min(self._queues)]
        queue = queues.pop(key := next(iter(queues)))
        waiter = queue.popleft()
        while queue and waiter.cancelled():
            waiter = queue.popleft()
        if queue:
            queues[key] = queue
        if not queues:
            del self._queues[priority]
        return waiter


class ModelLimits:
    def __init__(self, at_once: int | None = None, per_second: float | None = None) -> None:
        self._free = at_once or float("inf")
        self._interval = 1 / per_second if per_second else 0
        self._queue = FairQueue()
        self._next_at = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._waiting = 0

    @property
    def would_wait(self) -> bool:
        return bool(self._queue) or not self._free or time.monotonic() < self._next_at

    @property
    def is_crowded(self) -> bool:
        return self._waiting >= MOST_WAITING

    @asynccontextmanager
    async def admitted(self) -> AsyncIterator[None]:
        """Wait until both limits allow a call, and count it as running until the block ends."""
        place = activity.info().priority if activity.in_activity() else None
        waiter = asyncio.get_running_loop().create_future()
        self._queue.add(
            (place and place.priority_key) or DEFAULT_PRIORITY, (place and place.fairness_key) or "", waiter
        )
        self._admit()
        try:
            self._waiting += 1
            try:
                await waiter
            finally:
                self._waiting -= 1
            yield
        finally:
            if not waiter.cancelled():  # It was admitted, even if a cancel came before it could begin.
                self._free += 1
                self._admit()

    def _admit(self) -> None:
        if self._timer:
            self._timer.cancel()
        while self._queue and self._free:
            if (wait := self._next_at - time.monotonic()) > 0:
                self._timer = asyncio.get_running_loop().call_later(wait, self._admit)
                return
            if not (waiter := self._queue.pop()).cancelled():
                self._free, self._next_at = self._free - 1, time.monotonic() + self._interval
                waiter.set_result(None)
