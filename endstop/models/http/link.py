"""One open connection, which carries one request at a time."""

import asyncio
import select
from collections.abc import Callable
from typing import cast

import httpx2

from endstop.models.http.incoming import MOST_UNREAD, Incoming

# A request is written in pieces, so that a large one isn't copied whole, and so that each has the write time-out.
PIECE = 2**18


class Link(asyncio.BufferedProtocol):
    """The links of one event loop may share a `buffer`, since each is done with it before the next reads."""

    def __init__(self, buffer: memoryview) -> None:
        self.incoming = Incoming()
        self._buffer, self._loop = buffer, asyncio.get_running_loop()
        self._is_closed = self._is_full = False
        self._waiter: asyncio.Future[bool] | None = None
        # While the reader rests, this says whether more of the body is worth waking it for.
        self._is_urgent: Callable[[], bool] | None = None

    @property
    def is_reusable(self) -> bool:
        if self._is_closed or not self.incoming.keeps_alive or self._transport.get_write_buffer_size():
            return False
        if not hasattr(select, "poll"):
            return True
        # A busy event loop may not have seen yet that the server has hung up.
        (poll := select.poll()).register(self._transport.get_extra_info("socket"), select.POLLIN)
        return not poll.poll(0)

    def renew(self) -> None:
        self.incoming = Incoming()
        self._transport.resume_reading()

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._transport.abort()

    async def write(self, data: bytes, timeout: float | None) -> bool:
        """False if the server has answered or hung up without waiting for the rest."""
        for start in range(0, len(data), PIECE):
            if self.incoming.has_ended or self._transport.is_closing():
                return False
            self._transport.write(data[start : start + PIECE])
            while self._is_full and not self.incoming.has_ended:
                if not await self._wait(timeout):
                    raise httpx2.WriteTimeout(f"The server took nothing for {timeout:g} s.")
        return True

    async def read_headers(self, timeout: float | None) -> None:
        while not self.incoming.status:
            await self._more(timeout)

    async def read(self, timeout: float | None) -> bytes:
        """All of the body that has come, which is nothing only at its end. An error is raised after what preceded it."""
        incoming = self.incoming
        while not incoming.pieces:
            if incoming.has_ended and not incoming.error:
                return b""
            await self._more(timeout)
        if incoming.unread > MOST_UNREAD and not self._is_closed:
            self._transport.resume_reading()
        return incoming.take()

    async def rest(self, seconds: float, is_urgent: Callable[[], bool]) -> None:
        """Let the body gather. This ends early if the body does, if much has come, or if more comes that `is_urgent`."""
        if not self.incoming.has_ended and self.incoming.unread <= MOST_UNREAD:
            self._is_urgent = is_urgent
            try:
                await self._wait(seconds)
            finally:
                self._is_urgent = None

    async def _more(self, timeout: float | None) -> None:
        if self.incoming.error:
            raise self.incoming.error
        if self.incoming.unread > MOST_UNREAD:
            raise httpx2.RemoteProtocolError("The response's headers are too long.")
        if not await self._wait(timeout):
            raise httpx2.ReadTimeout(f"The server sent nothing for {timeout:g} s.")

    async def _wait(self, seconds: float | None) -> bool:
        """Whether something happened within that time."""
        self._waiter = self._loop.create_future()
        timer = None if seconds is None else self._loop.call_later(seconds, self._wake, False)
        try:
            return await self._waiter
        finally:
            if timer:
                timer.cancel()

    def _wake(self, has_news: bool = True) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(has_news)

    # The event loop calls the rest.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        incoming = self.incoming
        incoming.feed(self._buffer[:nbytes])
        if incoming.unread > MOST_UNREAD:
            self._transport.pause_reading()
        elif not incoming.has_ended and self._is_urgent and not self._is_urgent():
            return
        self._wake()

    def connection_lost(self, exc: Exception | None) -> None:
        self._is_closed = True
        self.incoming.disconnect(exc)
        self._wake()

    def pause_writing(self) -> None:
        self._is_full = True

    def resume_writing(self) -> None:
        self._is_full = False
        self._wake()
