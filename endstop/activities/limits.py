"""How many model calls one worker makes at once, and how fast."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext


class ModelLimits:
    def __init__(self, at_once: int | None = None, per_second: float | None = None) -> None:
        self._slots = asyncio.Semaphore(at_once) if at_once else nullcontext()
        self._interval = 1 / per_second if per_second else 0
        self._queue = asyncio.Lock()
        self._next_at = 0.0

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        async with self._slots:
            if self._interval:
                async with self._queue:
                    await asyncio.sleep(self._next_at - time.monotonic())
                    self._next_at = time.monotonic() + self._interval
            yield
