"""A worker takes what it can carry: a number of steps at once, and no more while its event loop lags."""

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

LOOK_EVERY = 0.25
# A loop that is this late for a timer is short of CPU, or of the GIL.
LAG = 0.1
# The SDK polls ahead of what it has begun, and a step's time-out runs while it waits there.
MOST_NOT_BEGUN = 12


class Slots(CustomSlotSupplier):
    """Build it on the worker's event loop. The SDK calls all but `reserve_slot` from threads of its own."""

    def __init__(self, most: int) -> None:
        self._loop, self._lock = asyncio.get_running_loop(), threading.Lock()
        self._most = most
        self._reserved = self._used = self._waiting = 0
        self._changed = asyncio.Event()
        self._next_look_at: float | None = None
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
        """For an eager activity, which must not pass those that wait in the task queue."""
        return None if self._waiting else self._reserve()

    def _reserve(self) -> SlotPermit | None:
        with self._lock:
            is_late = self._next_look_at is not None and time.monotonic() > self._next_look_at + LAG
            is_full = self._reserved >= min(self._most, self._used + MOST_NOT_BEGUN)
            if is_full or (self._used and (self._lags or is_late)):
                return None
            self._reserved += 1
            return SlotPermit()

    def mark_slot_used(self, ctx: SlotMarkUsedContext) -> None:
        with self._lock:
            self._used += 1
            if self._next_look_at is None:
                self._next_look_at = time.monotonic()
                self._loop.call_soon_threadsafe(self._look)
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

    def _look(self) -> None:
        """Measure the lag for as long as steps run, so that an idle worker does nothing."""
        with self._lock:
            now = time.monotonic()
            self._lags = bool(self._used) and now > (self._next_look_at or now) + LAG
            if self._lags:
                same_process.WORKER_LAG.note()
            self._next_look_at = now + LOOK_EVERY if self._used else None
            if self._used:
                self._loop.call_later(LOOK_EVERY, self._look)
        self._changed.set()
