"""One read for all the callers that want the same thing.

A request is shared on its callers' event loop, where their codec and interceptors belong. A replay is shared by the
whole process, on a loop of its own. It needs that even with one caller: on its way out `asyncio.run` cancels every
task, including the one that polls for Temporal's replayer, whose shutdown then waits for that poll for ever.
"""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Hashable
from contextlib import nullcontext
from typing import Any, Generic, TypeVar

from endstop import background

T = TypeVar("T")

THREAD = "endstop-reads"
ANY_TIME = 0

_moments = itertools.count(ANY_TIME + 1)
# The latest read of each event loop and key.
_reads: dict[Hashable, "_Read[Any]"] = {}


def now() -> int:
    """Return a number that orders the moments in this process. Unlike the readings of a clock, no two are equal."""
    return next(_moments)


async def share(
    key: Hashable, work: Callable[[], Awaitable[T]], *, since: int, slots: asyncio.Semaphore | None = None
) -> T:
    """What `work` returns or raises, from a call of it that began after the moment `since`.

    A caller that is too late for the read in flight waits for the next, with all the others who are. A read is
    cancelled when its last caller is. With `slots`, it waits for one, and then runs to its end whoever leaves.
    """
    key = (asyncio.get_running_loop(), key)
    read: _Read[T] | None = _reads.get(key)
    if read is None or (read.began and read.began < since):
        read = _reads[key] = _Read(key, work, slots, read.task if read else None)
    return await read.answer()


async def share_apart(
    key: Hashable, work: Callable[[], Awaitable[T]], *, since: int, slots: asyncio.Semaphore | None = None
) -> T:
    """Do as `share` does, but on the event loop that is kept for replays."""
    return await asyncio.wrap_future(background.submit(share(key, work, since=since, slots=slots), thread=THREAD))


class _Read(Generic[T]):
    def __init__(
        self,
        key: Hashable,
        work: Callable[[], Awaitable[T]],
        slots: asyncio.Semaphore | None,
        earlier: asyncio.Task[Any] | None,
    ) -> None:
        self.began: int | None = None
        self._key, self._slots, self._callers = key, slots, 0
        self.task = asyncio.create_task(self._run(work, earlier))
        # If every caller has left, a failure is nobody's concern, and asyncio must not log it.
        self.task.add_done_callback(lambda task: task.cancelled() or task.exception())

    async def answer(self) -> T:
        self._callers += 1
        try:
            return await asyncio.shield(self.task)
        finally:
            self._callers -= 1
            if not self._callers and not (self._slots and self.began):
                self._close()
                self.task.cancel()

    async def _run(self, work: Callable[[], Awaitable[T]], earlier: asyncio.Task[Any] | None) -> T:
        try:
            if earlier:
                await asyncio.wait([earlier])
            async with self._slots or nullcontext():
                self.began = now()
                return await work()
        finally:
            self._close()

    def _close(self) -> None:
        """Take no more callers."""
        if _reads.get(self._key) is self:
            del _reads[self._key]


def abandon() -> None:
    """Halt every read where it stands, at the process's exit."""
    background.freeze(THREAD)
    _reads.clear()
