"""The bytes that all requests together may hold, and how long a caller may take to send or to read them.

A body takes room for its whole size before it is read, so that one which has begun can always finish. A caller may
take more only if as much stays free as it holds already. So one caller gets about half of the room, the next a
quarter, and some is left for a caller that has none. Small bodies take no room, and so never wait.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Hashable
from typing import TypeVar

from endstop.api.errors import RefusedError

T = TypeVar("T")

SMALL = 64_000
MOST_WAITING = 256
LONGEST_WAIT = 60.0
# A body may stand still for this long. If others wait for its room, it gets only the second.
LONGEST_SILENCE = 30.0
SILENCE_IN_A_CROWD = 3.0
# A body has these seconds, and one more for each so many bytes that have moved.
GRACE, SLOWEST_RATE = 120.0, 8_000
LOOK_EVERY = 0.5


class StalledError(TimeoutError):
    """The caller has stopped sending or reading. The message completes "The body ..."."""


class Room:
    def __init__(self, size: int) -> None:
        self.size = size
        self._held: Counter[Hashable] = Counter()
        # The oldest first, each with its caller and the size that it wants.
        self._waiting: dict[asyncio.Future[bool], tuple[Hashable, int]] = {}

    @property
    def used(self) -> int:
        return self._held.total()

    async def take(self, caller: Hashable, size: int, patience: float) -> bool:
        """Whether the room was given within `patience` seconds."""
        given: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._waiting[given] = caller, size
        self._admit()
        try:
            if not given.done():
                await asyncio.wait([given], timeout=patience)
        except asyncio.CancelledError:
            if given.done() and given.result():
                self.give_back(caller, size)
            raise
        finally:
            self._waiting.pop(given, None)
        return given.done() and given.result()

    def give_back(self, caller: Hashable, size: int) -> None:
        self._held -= Counter({caller: size})
        self._admit()

    def is_wanted_from(self, caller: Hashable) -> bool:
        """Whether someone waits who holds no more than this caller. So a greedy one can't have others' bodies cut."""
        return any(self._held[other] <= self._held[caller] for other, _ in self._waiting.values())

    def _admit(self) -> None:
        """Callers that hold less go first. Then the newest does, which would else wait behind all that have stalled."""
        newest_first = reversed(self._waiting)
        for given in sorted(newest_first, key=lambda each: self._held[self._waiting[each][0]]):
            caller, size = self._waiting[given]
            if self._held[caller] + size <= self.size - self.used:
                self._held[caller] += size
                del self._waiting[given]
                given.set_result(True)
        if len(self._waiting) > MOST_WAITING:
            [(greediest, _)] = Counter(caller for caller, _ in self._waiting.values()).most_common(1)
            oldest = next(given for given, (caller, _) in self._waiting.items() if caller == greediest)
            del self._waiting[oldest]
            oldest.set_result(False)


class Transfer:
    """One body on its way in or out, with the room that it holds. `close` it when its bytes are no longer held."""

    def __init__(self, room: Room, caller: Hashable, longest_silence: float) -> None:
        self._room, self._caller, self._longest_silence = room, caller, longest_silence
        self._held = 0
        self._seconds_left = GRACE

    async def hold(self, size: int, patience: float | None = None) -> None:
        """Have room for this many bytes from now on. Raises `RefusedError` if there is none in time."""
        size = 0 if size <= SMALL else min(size, self._room.size // 2)
        if size > self._held:
            self.close()  # Bodies that each kept a part while they waited for the rest could all wait for ever.
            if not await self._room.take(self._caller, size, LONGEST_WAIT if patience is None else patience):
                raise RefusedError(503, "This server holds as many large bodies as it can. Try again soon.")
        elif size < self._held:
            self._room.give_back(self._caller, self._held - size)
        self._held = size

    def close(self) -> None:
        if self._held:
            self._room.give_back(self._caller, self._held)
            self._held = 0

    def moved(self, size: int) -> None:
        self._seconds_left += size / SLOWEST_RATE

    async def wait_for(self, piece: Awaitable[T]) -> T:
        """Await the caller's sending or reading of a piece. Only time that is spent here counts against it."""
        loop, began, fault = asyncio.get_running_loop(), time.monotonic(), None
        timer: asyncio.TimerHandle

        def look() -> None:
            nonlocal timer, fault
            if fault := self._fault(time.monotonic() - began):
                limit.reschedule(loop.time())
            else:
                timer = loop.call_later(LOOK_EVERY, look)

        timer = loop.call_later(LOOK_EVERY, look)
        try:
            async with asyncio.timeout(None) as limit:
                result = await piece
        except TimeoutError:
            raise StalledError(fault) from None
        finally:
            timer.cancel()
            self._seconds_left -= time.monotonic() - began
        if self._seconds_left < 0:
            raise StalledError(f"came at under {SLOWEST_RATE:,} bytes a second")
        return result

    def _fault(self, silence: float) -> str | None:
        if silence > self._longest_silence:
            return f"stood still for {self._longest_silence:g} seconds"
        if self._held and silence > SILENCE_IN_A_CROWD and self._room.is_wanted_from(self._caller):
            return f"stood still for {SILENCE_IN_A_CROWD:g} seconds, while others waited"
        return None
