"""The HTTP side of a model call: what a server that is dead, or that never stops sending, may cost."""

import re
import sys
from collections.abc import AsyncIterator
from contextvars import ContextVar
from typing import Any
from urllib.request import getproxies

import httpx2

from endstop.models.http.transport import DirectTransport
from endstop.models.meter import Meter
from endstop.records.limits import PAYLOAD_LIMIT

# What may be held of one reply while it streams. Its pieces, and events that repeat it, take more than the reply.
HELD_LIMIT = 6 * PAYLOAD_LIMIT
ERROR_LIMIT = 1_000_000
CONNECT_TIMEOUT = 10.0
# A model may think in silence for minutes.
SHORTEST_IDLE_TIMEOUT = 300.0

# The meter of the request that this task is making. The SDKs pass nothing of ours on to their HTTP client.
SENDING: ContextVar[Meter | None] = ContextVar("sending", default=None)


def client_options(base_url: str) -> dict[str, Any]:
    """For an SDK's HTTP client. A proxy from the environment can't reach this machine's own servers."""
    host = httpx2.URL(base_url).host
    mounts: dict[str, None] = {}
    if re.fullmatch(r"(.+\.)?localhost|127(\.\d+){3}|0\.0\.0\.0|::1", host):
        mounts[f"all://[{host}]" if ":" in host else f"all://{host}"] = None
    return {"event_hooks": {"request": [note_leaving], "response": [cut_error_short]}, "mounts": mounts}


def model_client_options(base_url: str) -> dict[str, Any]:
    """The same, on our own transport unless the way may lead through a proxy."""
    options = client_options(base_url)
    if sys.platform == "win32":  # Its event loop can't watch a socket.
        return options
    if not getproxies().keys() & {"http", "https", "all"}:
        return options | {"transport": DirectTransport()}
    return options | {"mounts": {local: DirectTransport() for local in options["mounts"]}}


def timeouts(model_timeout: float) -> httpx2.Timeout:
    idle = max(SHORTEST_IDLE_TIMEOUT, model_timeout / 2)
    return httpx2.Timeout(connect=CONNECT_TIMEOUT, read=idle, write=idle, pool=None)


async def note_leaving(request: httpx2.Request) -> None:
    """A request hook. A call that is stopped while it still connects has cost nothing, and must not be billed."""
    if (meter := SENDING.get()) is None:
        return

    async def trace(event: str, _: object) -> None:
        if event.endswith("send_request_body.started"):
            meter.is_unsent = False

    request.extensions["trace"] = trace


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
