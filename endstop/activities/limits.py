"""How many model calls one worker makes at once, and how fast."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext

# Each call that waits is held in memory, and heartbeats. Any more go back to their runs.
MOST_WAITING = 1_000


class ModelLimits:
    def __init__(self, at_once: int | None = None, per_second: float | None = None) -> None:
        self._slots = asyncio.Semaphore(at_once) if at_once else None
        self._interval = 1 / per_second if per_second else 0
        self._queue = asyncio.Lock()
        self._next_at = 0.0
        self._waiting = 0

    @property
    def would_wait(self) -> bool:
        is_full = self._slots is not None and self._slots.locked()
        return is_full or self._queue.locked() or time.monotonic() < self._next_at

    @property
    def is_crowded(self) -> bool:
        return self._waiting >= MOST_WAITING

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        self._waiting += (waits := 1)
        try:
            async with self._slots or nullcontext():
                if self._interval:
                    async with self._queue:
                        await asyncio.sleep(self._next_at - time.monotonic())
                        self._next_at = time.monotonic() + self._interval
                self._waiting, waits = self._waiting - 1, 0
                yield
        finally:
            self._waiting -= waits
