"""Keeping a server that never stops sending from filling the worker's memory."""

from collections.abc import AsyncIterator

import httpx2

from endstop.records.limits import PAYLOAD_LIMIT

# What may be held of one reply while it streams. Its pieces, and events that repeat it, take more than the reply.
HELD_LIMIT = 6 * PAYLOAD_LIMIT
ERROR_LIMIT = 1_000_000


async def cut_error_short(response: httpx2.Response) -> None:
    """A response hook. The SDKs read an error's body whole."""
    if response.status_code >= 300 and isinstance(response.stream, httpx2.AsyncByteStream):
        response.stream = _Start(response.stream)


class _Start(httpx2.AsyncByteStream):
    def __init__(self, stream: httpx2.AsyncByteStream) -> None:
        self._stream = stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        room = ERROR_LIMIT
        async for chunk in self._stream:
            yield chunk
            if (room := room - len(chunk)) <= 0:
                return

    async def aclose(self) -> None:
        await self._stream.aclose()
