"""Reading a stream that nobody watches in gulps, since waking for each chunk costs more than parsing it."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable

# A gulp delays the reply's end, so it lasts only this share of the reply so far.
SHARE = 0.08
SHORTEST = 0.03
LONGEST = 0.5
# A chunk that took longer than this to come wasn't there yet, so the reader has caught up.
WAITED = 0.001


async def in_gulps(chunks: AsyncIterator[bytes], is_urgent: Callable[[], bool]) -> AsyncIterator[bytes]:
    began = asked = time.monotonic()
    async for chunk in chunks:
        now = time.monotonic()
        yield chunk
        if now - asked > WAITED and (pause := min((now - began) * SHARE, LONGEST)) > SHORTEST and not is_urgent():
            await asyncio.sleep(pause)
        asked = time.monotonic()
