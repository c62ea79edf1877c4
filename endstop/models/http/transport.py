"""The transport that an SDK's HTTP client is given. It raises the same errors as the one that it replaces."""

import asyncio
import re
import socket
import time
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, suppress
from functools import partial

import httpx2
from aiohappyeyeballs import start_connection

from endstop.models.http.link import Link
from endstop.models.http.lookout import Lookout

# The extension of a response that holds `Body.rest`.
REST = "endstop.rest"
PORTS = {"http": 80, "https": 443}
# Many servers close a connection that has been idle for longer than this many seconds.
LONGEST_IDLE = 5.0
# The head start of each of a host's addresses over the next, as RFC 8305 advises.
NEXT_ADDRESS_AFTER = 0.25
# Probes keep a gateway from forgetting a connection on which a model thinks in silence.
PROBES = {"TCP_KEEPIDLE": 60, "TCP_KEEPALIVE": 60, "TCP_KEEPINTVL": 60, "TCP_KEEPCNT": 5}
BUFFER = 2**16
NAME, FORBIDDEN = re.compile(rb"[\w!#$%&'*+.^`|~-]+"), re.compile(rb"[\0\r\n]")

Origin = tuple[str, str, int]


class DirectTransport(httpx2.AsyncBaseTransport):
    """Use it on one event loop, for requests whose length is known. The worker bounds how many there are at once."""

    def __init__(self) -> None:
        self._tls = httpx2.create_ssl_context()
        self._tls.set_alpn_protocols(["http/1.1"])
        self._lookout, self._buffer = Lookout(), memoryview(bytearray(BUFFER))
        # Each with the time at which it fell idle, the oldest first.
        self._idle: defaultdict[Origin, deque[tuple[float, Link]]] = defaultdict(deque)

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        url, head, timeouts = request.url, _head(request), request.extensions.get("timeout", {})
        if url.scheme not in PORTS:
            raise httpx2.UnsupportedProtocol(f"An address can't begin with {url.scheme!r}.")
        origin = url.scheme, url.raw_host.decode(), url.port or PORTS[url.scheme]
        tls_name = request.extensions.get("sni_hostname")
        link = self._reuse(origin) or await self._connect(origin, tls_name, timeouts.get("connect"))
        try:
            if trace := request.extensions.get("trace"):
                await trace("http11.send_request_body.started", {"request": request})
            is_sent = await _send(link, head, request, timeouts.get("write"))
            await link.read_headers(timeouts.get("read"))
        except BaseException:
            link.close()
            raise
        body = Body(link, timeouts.get("read"), partial(self._release, origin) if is_sent else Link.close)
        incoming = link.incoming
        return httpx2.Response(incoming.status, headers=incoming.headers, stream=body, extensions={REST: body.rest})

    async def aclose(self) -> None:
        for idle in self._idle.values():
            while idle:
                idle.pop()[1].close()

    def _reuse(self, origin: Origin) -> Link | None:
        idle = self._idle[origin]
        while idle and idle[0][0] < time.monotonic() - LONGEST_IDLE:
            idle.popleft()[1].close()
        while idle:
            if (link := idle.pop()[1]).renew():
                return link
            link.close()
        return None

    def _release(self, origin: Origin, link: Link) -> None:
        self._idle[origin].append((time.monotonic(), link))

    async def _connect(self, origin: Origin, tls_name: str | None, timeout: float | None) -> Link:
        scheme, host, port = origin
        try:
            with ExitStack() as unless_made:
                async with asyncio.timeout(timeout):
                    addresses = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
                    opened = await start_connection(addresses, happy_eyeballs_delay=NEXT_ADDRESS_AFTER)
                    link = Link(opened, self._lookout, self._buffer)
                    unless_made.callback(link.close)
                    _tune(opened)
                    if scheme == "https":
                        await link.secure(self._tls, tls_name or host)
                unless_made.pop_all()
        except TimeoutError as error:
            raise httpx2.ConnectTimeout("No connection was made in time.") from error
        except (OSError, UnicodeError) as error:
            raise httpx2.ConnectError(str(error)) from error
        return link


class Body(httpx2.AsyncByteStream):
    """`release` is given the link if the response was read to its end."""

    def __init__(self, link: Link, timeout: float | None, release: Callable[[Link], None]) -> None:
        self._link: Link | None = link
        self._timeout, self._release, self._is_read = timeout, release, False

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while self._link and (data := await self._link.read(self._timeout)):
            yield data
        self._is_read = True

    async def rest(self, seconds: float, is_urgent: Callable[[], bool]) -> None:
        if self._link:
            await self._link.rest(seconds, is_urgent)

    async def aclose(self) -> None:
        link, self._link = self._link, None
        if link and self._is_read and link.incoming.keeps_alive:
            self._release(link)
        elif link:
            link.close()


def _tune(opened: socket.socket) -> None:
    with suppress(OSError):
        opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        opened.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name in filter(partial(hasattr, socket), PROBES):
            opened.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), PROBES[name])


def _head(request: httpx2.Request) -> bytes:
    lines = [b"%s %s HTTP/1.1" % (request.method.encode(), request.url.raw_path)]
    for name, value in request.headers.raw:
        if not NAME.fullmatch(name) or FORBIDDEN.search(value):  # The value isn't shown, since it may be a key.
            raise httpx2.LocalProtocolError(f"The header {name.decode(errors='replace')!r} has an illegal character.")
        lines.append(name + b": " + value)
    return b"\r\n".join([*lines, b"", b""])


async def _send(link: Link, head: bytes, request: httpx2.Request, timeout: float | None) -> bool:
    """Whether all of it was sent. A server may refuse a request that it has only begun to read."""
    assert isinstance(request.stream, httpx2.AsyncByteStream)
    async for piece in request.stream:
        if not await link.write(head + piece, timeout):
            return False
        head = b""
    return await link.write(head, timeout)
