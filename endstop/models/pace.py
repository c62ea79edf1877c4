"""Reading a stream that nobody watches in gulps, since waking for each chunk costs more than parsing it."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable

# In seconds. A watcher may be known only once there is text, so the first gulps are short, and they double.
SHORTEST = 0.03
# The text and the estimate in a heartbeat are at most this old.
LONGEST = 0.5

Rest = Callable[[float, Callable[[], bool]], Awaitable[None]]


async def in_gulps(chunks: AsyncIterator[bytes], rest: Rest, is_urgent: Callable[[], bool]) -> AsyncIterator[bytes]:
    """`rest` waits for so many seconds, but not past the response's end, nor past a chunk that `is_urgent`."""
    calm_since = time.monotonic()
    async for chunk in chunks:
        yield chunk
        if is_urgent():
            calm_since = time.monotonic()
        else:
            await rest(min(max(time.monotonic() - calm_since, SHORTEST), LONGEST), is_urgent)
