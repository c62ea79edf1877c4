"""One open connection, which carries one request at a time.

It reads its socket itself, since a transport of asyncio's would wake the event loop for every chunk.
"""

import asyncio
import socket
import ssl
from collections.abc import Callable

import httpx2

from endstop.models.http.incoming import Incoming
from endstop.models.http.lookout import Lookout

NOT_NOW = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
# Longer rests end on multiples of this many seconds, so that one waking serves many.
BEAT = 0.1


class Link:
    """The links of one event loop share a `lookout`, and a `buffer` that each is done with before the next reads."""

    def __init__(self, opened: socket.socket, lookout: Lookout, buffer: memoryview) -> None:
        self.incoming = Incoming()
        self._socket, self._lookout, self._buffer = opened, lookout, buffer
        self._loop = asyncio.get_running_loop()

    async def secure(self, context: ssl.SSLContext, name: str) -> None:
        self._socket = secured = context.wrap_socket(self._socket, server_hostname=name, do_handshake_on_connect=False)
        while True:
            try:
                return secured.do_handshake()
            except NOT_NOW as wish:
                await self._ready(None, or_writable=isinstance(wish, ssl.SSLWantWriteError))

    def renew(self) -> bool:
        """Make it ready for another request. False if the server has hung up or said more since its response."""
        self.incoming = Incoming()
        self._receive()
        return not (self.incoming.unread or self.incoming.has_ended)

    def close(self) -> None:
        self._socket.close()

    async def write(self, data: bytes, timeout: float | None) -> bool:
        """False if the server has answered or hung up without waiting for the rest."""
        unsent = memoryview(data)
        while unsent:
            try:
                unsent = unsent[self._socket.send(unsent) :]
            except NOT_NOW as wish:
                if not await self._ready(timeout, or_writable=not isinstance(wish, ssl.SSLWantReadError)):
                    raise httpx2.WriteTimeout(f"The server took nothing for {timeout:g} s.") from None
                self._receive()
                if self.incoming.needs_reader:
                    return False
            except OSError:
                return False  # Reading finds its answer, or else the error.
        return True

    async def read_headers(self, timeout: float | None) -> None:
        while not self.incoming.status:
            await self._more(timeout)

    async def read(self, timeout: float | None) -> bytes:
        """All of the body that has come, which is nothing only at its end. What came before an error is given first."""
        while not self.incoming.pieces:
            if self.incoming.has_ended and not self.incoming.error:
                return b""
            await self._more(timeout)
        return self.incoming.take()

    async def rest(self, seconds: float, is_urgent: Callable[[], bool]) -> None:
        """Let the body gather. This ends early if the body does, if much has come, or if more comes that is urgent."""
        if self.incoming.needs_reader:
            return
        over: asyncio.Future[bool] = self._loop.create_future()

        def look() -> None:
            self._receive()
            if self.incoming.needs_reader or is_urgent():
                _settle(over, True)

        until = self._loop.time() + seconds
        timer = self._loop.call_at(until - until % BEAT if seconds > 2 * BEAT else until, _settle, over, False)
        try:
            with self._lookout.watching(self._socket.fileno(), look):
                await over
        finally:
            timer.cancel()

    async def _more(self, timeout: float | None) -> None:
        if self.incoming.error:
            raise self.incoming.error
        if self.incoming.needs_reader:
            raise httpx2.RemoteProtocolError("The response's headers are too long.")
        is_ready = await self._ready(timeout)
        self._receive()
        if not (is_ready or self.incoming.pieces or self.incoming.has_ended):
            raise httpx2.ReadTimeout(f"The server sent nothing for {timeout:g} s.")

    def _receive(self) -> None:
        """Take what has arrived. The buffer holds a whole TLS record, so none is left where a poll can't see it."""
        incoming = self.incoming
        while not incoming.needs_reader:
            try:
                count = self._socket.recv_into(self._buffer)
            except NOT_NOW:
                return
            except OSError as error:
                incoming.disconnect(error)
            else:
                if count:
                    incoming.feed(self._buffer[:count])
                else:
                    incoming.disconnect(None)

    async def _ready(self, timeout: float | None, *, or_writable: bool = False) -> bool:
        """Whether the socket could be read within that time."""
        ready: asyncio.Future[bool] = self._loop.create_future()
        number = self._socket.fileno()
        self._loop.add_reader(number, _settle, ready, True)
        if or_writable:
            self._loop.add_writer(number, _settle, ready, True)
        timer = None if timeout is None else self._loop.call_later(timeout, _settle, ready, False)
        try:
            return await ready
        finally:
            if timer:
                timer.cancel()
            self._loop.remove_reader(number)
            if or_writable:
                self._loop.remove_writer(number)


def _settle(future: asyncio.Future[bool], value: bool) -> None:
    if not future.done():
        future.set_result(value)
