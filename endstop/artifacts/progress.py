"""Telling a slow store from a dead one.

No one time-out suits both a mark and a file of 50 MB on a slow link. So an operation says whenever it has moved, and is
given up once it has been silent for too long. Callers therefore need no time-out of their own, and should set none.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from endstop.artifacts.errors import StoreUnavailableError

LONGEST_SILENCE = 15.0
# For one artifact, however steadily it moves. That is 50 MB at a quarter of a megabit a second.
LONGEST_TRANSFER = 1_800.0


class Progress:
    """One operation's signs of life. A thread may report them."""

    def __init__(self) -> None:
        self.moved_at = time.monotonic()
        self._is_over = False

    def moved(self) -> None:
        """It raises once nobody waits for the operation, so that a thread that comes back late does no more."""
        if self._is_over:
            raise TimeoutError
        self.moved_at = time.monotonic()

    def end(self) -> None:
        self._is_over = True


@asynccontextmanager
async def watched(store: str, *, is_endless: bool = False) -> AsyncIterator[Progress]:
    """Interrupt the block with `StoreUnavailableError` if it stops moving, or takes too long and isn't endless."""
    loop, progress = asyncio.get_running_loop(), Progress()
    timer: asyncio.TimerHandle

    def look() -> None:
        nonlocal timer
        if (left := progress.moved_at + LONGEST_SILENCE - time.monotonic()) > 0:
            timer = loop.call_later(left, look)
        else:
            silence.reschedule(loop.time())

    whole, silence = asyncio.timeout(None if is_endless else LONGEST_TRANSFER), asyncio.timeout(None)
    timer = loop.call_later(LONGEST_SILENCE, look)
    try:
        async with whole, silence:
            yield progress
    except TimeoutError:
        if silence.expired():
            raise StoreUnavailableError(f"The artifact store {store} was silent for {LONGEST_SILENCE:g} s.") from None
        if whole.expired():
            raise StoreUnavailableError(f"The artifact store {store} took over {LONGEST_TRANSFER:g} s.") from None
        raise
    finally:
        timer.cancel()
        progress.end()
