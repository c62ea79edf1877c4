"""How many tasks a worker takes from its task queue.

The SDK reserves a slot before each poll, marks it used if the poll brings a task, and releases it when the task is done
or the poll comes back empty. So the slots also show whether a worker is polling at all, which `watchdog.py` reads.

A worker takes up to `max_concurrent_steps`, but no new one while its event loop runs late. A worker in that state would
miss its heartbeats, so the steps are better left in the queue, where another worker can take them.
"""

import asyncio
import threading
import time
from dataclasses import dataclass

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


@dataclass(frozen=True)
class SlotCounts:
    """What a worker's slots of one kind are doing.

    Attributes:
        open_polls: Its polls of the task queue that are open or next in line. Those of its sticky queue don't count.
        polls: How many of those it has ever begun.
        taken: How many tasks it has ever taken.
        finished: How many of them are done.
        is_full: Whether it would take no task now, by its own choice.
        is_resting: Whether it has been told to begin no poll for a while.
    """

    open_polls: int
    polls: int
    taken: int
    finished: int
    is_full: bool
    is_resting: bool


@dataclass
class _Permit(SlotPermit):
    is_sticky: bool


class Slots(CustomSlotSupplier):
    """Build it on the worker's event loop. The SDK calls all but `reserve_slot` from threads of its own."""

    def __init__(self, most: int) -> None:
        self._loop, self._lock = asyncio.get_running_loop(), threading.Lock()
        self._most = most
        self._reserved = self._used = self._waiting = 0
        self._open_polls = self._polls = self._taken = 0
        self._changed = asyncio.Event()
        self._is_resting = False

    def counts(self) -> SlotCounts:
        with self._lock:
            finished = self._taken - self._used
            return SlotCounts(self._open_polls, self._polls, self._taken, finished, self._is_full(), self._is_resting)

    def rest(self, seconds: float) -> None:
        """Begin no poll for so long. Call it on the worker's event loop, and not while it rests."""

        def wake() -> None:
            self._is_resting = False
            self._changed.set()

        self._is_resting = True
        self._loop.call_later(seconds, wake)

    async def reserve_slot(self, ctx: SlotReserveContext) -> SlotPermit:
        self._waiting += 1
        try:
            while not (permit := self._reserve(ctx)):
                self._changed.clear()
                await self._changed.wait()
            return permit
        finally:
            self._waiting -= 1

    def try_reserve_slot(self, ctx: SlotReserveContext) -> SlotPermit | None:
        """The SDK calls this for an eager task, which must not overtake those in the task queue."""
        return None if self._waiting else self._reserve(ctx)

    def mark_slot_used(self, ctx: SlotMarkUsedContext) -> None:
        with self._lock:
            self._used += 1
            self._taken += 1
            self._close_poll(ctx.permit)
        self._wake()

    def release_slot(self, ctx: SlotReleaseContext) -> None:
        with self._lock:
            self._reserved -= 1
            if ctx.slot_info is None:
                self._close_poll(ctx.permit)
            else:
                self._used -= 1
        self._wake()

    def _reserve(self, ctx: SlotReserveContext) -> SlotPermit | None:
        with self._lock:
            if self._is_resting or self._is_full() or self._reserved >= self._most_reserved():
                return None
            self._reserved += 1
            if not ctx.is_sticky:
                self._open_polls += 1
                self._polls += 1
            return _Permit(ctx.is_sticky)

    def _is_full(self) -> bool:
        return self._used >= self._most

    def _most_reserved(self) -> int:
        return self._most

    def _close_poll(self, permit: SlotPermit) -> None:
        if isinstance(permit, _Permit) and not permit.is_sticky:
            self._open_polls -= 1

    def _wake(self) -> None:
        if self._waiting:
            self._loop.call_soon_threadsafe(self._changed.set)


class StepSlots(Slots):
    """Slots that also count as full while steps run and the event loop is late."""

    def __init__(self, most: int) -> None:
        super().__init__(most)
        self._next_measure_at: float | None = None
        self._lags = False

    def mark_slot_used(self, ctx: SlotMarkUsedContext) -> None:
        super().mark_slot_used(ctx)
        with self._lock:
            if self._next_measure_at is None:
                self._next_measure_at = time.monotonic()
                self._loop.call_soon_threadsafe(self._measure_lag)

    def _is_full(self) -> bool:
        is_late = self._next_measure_at is not None and time.monotonic() > self._next_measure_at + MOST_LAG
        return super()._is_full() or (bool(self._used) and (self._lags or is_late))

    def _most_reserved(self) -> int:
        return min(self._most, self._used + MOST_NOT_BEGUN)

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
