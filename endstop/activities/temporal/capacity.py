"""How many steps a worker takes from its task queue.

It takes up to `max_concurrent_steps`, but no new one while its event loop runs late. A worker in that state would miss
its heartbeats, so the steps are better left in the queue, where another worker can take them.
"""

import asyncio
import threading
import time

from temporalio.worker import (
    CustomSlotSupplier,
    SlotMarkUsedContext,
    SlotPermit,
    SlotReleaseContext,
    SlotReserveContext,
)

from endstop.workflows import same_process

MEASURE_EVERY = 0.25
# An event loop that runs a timer this many seconds late is short of CPU, or of the GIL.
MOST_LAG = 0.1
# The SDK takes steps from the server before it is ready to begin them, and their heartbeat time-outs are already
# running while they wait. So only this many slots may be reserved and not yet in use.
MOST_NOT_BEGUN = 12


class StepSlots(CustomSlotSupplier):
    """Build it on the worker's event loop. The SDK calls all but `reserve_slot` from threads of its own."""

    def __init__(self, most: int) -> None:
        self._loop, self._lock = asyncio.get_running_loop(), threading.Lock()
        self._most = most
        self._reserved = self._used = self._waiting = 0
        self._changed = asyncio.Event()
        self._next_measure_at: float | None = None
        self._lags = False

    async def reserve_slot(self, ctx: SlotReserveContext) -> SlotPermit:
        self._waiting += 1
        try:
            while not (permit := self._reserve()):
                self._changed.clear()
                await self._changed.wait()
            return permit
        finally:
            self._waiting -= 1

    def try_reserve_slot(self, ctx: SlotReserveContext) -> SlotPermit | None:
        """The SDK calls this for an eager activity, which must not overtake the steps in the task queue."""
        return None if self._waiting else self._reserve()

    def _reserve(self) -> SlotPermit | None:
        with self._lock:
            is_late = self._next_measure_at is not None and time.monotonic() > self._next_measure_at + MOST_LAG
            is_full = self._reserved >= min(self._most, self._used + MOST_NOT_BEGUN)
            if is_full or (self._used and (self._lags or is_late)):
                return None
            self._reserved += 1
            return SlotPermit()

    def mark_slot_used(self, ctx: SlotMarkUsedContext) -> None:
        with self._lock:
            self._used += 1
            if self._next_measure_at is None:
                self._next_measure_at = time.monotonic()
                self._loop.call_soon_threadsafe(self._measure_lag)
        self._wake()

    def release_slot(self, ctx: SlotReleaseContext) -> None:
        with self._lock:
            self._reserved -= 1
            if ctx.slot_info is not None:
                self._used -= 1
        self._wake()

    def _wake(self) -> None:
        if self._waiting:
            self._loop.call_soon_threadsafe(self._changed.set)

    def _measure_lag(self) -> None:
        """Measure the lag, and do so again for as long as steps run. An idle worker sets no timer."""
        with self._lock:
            now = time.monotonic()
            self._lags = bool(self._used) and now > (self._next_measure_at or now) + MOST_LAG
            if self._lags:
                same_process.WORKER_LAG.note()
            self._next_measure_at = now + MEASURE_EVERY if self._used else None
            if self._used:
                self._loop.call_later(MEASURE_EVERY, self._measure_lag)
        self._changed.set()
