"""What every request passes before it is routed: its host, who it is from, and then the size of its body."""

import asyncio
import re
from collections.abc import Collection
from contextlib import suppress

from fastapi import Request
from pydantic_core import from_json
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from endstop.api import paths
from endstop.api.errors import RefusedError, response_to
from endstop.api.service import Service

# These hold no data. Any other path needs a principal, whether or not it has a route.
OPEN = re.compile(r"/?|/console/.*|/health|/v1/session")
OPEN_BODY_BYTES = 8_000
# Millions of tiny ones would take the process many seconds to parse. No input that a run can take has more.
MOST_VALUES = 1_000_000
BODY_SECONDS = 120.0
# For a response that doesn't set its own.
HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'none'; frame-ancestors 'none'; sandbox",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class Gate:
    def __init__(self, app: ASGIApp, service: Service, hosts: Collection[str] | None) -> None:
        self._app, self._service = app, service
        self._hosts = None if hosts is None else {_host_name(host) for host in hosts}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return

        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        async def receive_again() -> Message:
            return {"type": "http.request", "body": unread.pop()} if unread else await receive()

        prefix, path = paths.split(scope)
        routed = {**scope, "path": prefix + path}
        with suppress(ClientDisconnect):
            try:
                self._check_host(request := Request(scope))
                if not (is_open := OPEN.fullmatch(path)):
                    routed["endstop.principal"] = await self._service.authenticator.principal(request)
                limit = OPEN_BODY_BYTES if is_open else self._service.max_body_bytes
                unread = [await _read_json(Request(scope, receive), limit)]
            except (RefusedError, HTTPException) as error:
                await response_to(error)(scope, receive, send_guarded)
            else:
                await self._app(routed, receive_again, send_guarded)

    def _check_host(self, request: Request) -> None:
        """A page on another site can point its own name at this machine."""
        if self._hosts is not None and (host := _host_name(request.headers.get("host", ""))) not in self._hosts:
            raise RefusedError(403, f"This server doesn't answer to the host {host!r:.80}. See --allow-host.")


def _host_name(host: str) -> str:
    return re.sub(r"^(\[.*\]|[^:]*):\d+$", r"\1", host).strip("[]").lower()


async def _read_json(request: Request, limit: int) -> bytes:
    too_large = RefusedError(413, f"The body is over the limit of {limit:,} bytes.")
    if (declared := request.headers.get("content-length", "")).isdecimal() and float(declared) > limit:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                if len(body) + len(chunk) > limit:
                    raise too_large
                body += chunk
    except TimeoutError:
        raise RefusedError(408, f"The body didn't arrive within {BODY_SECONDS:g} seconds.") from None
    if body:
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise RefusedError(422, "Send the body as JSON, with the header `Content-Type: application/json`.")
        if sum(map(body.count, b"[{,")) > MOST_VALUES:
            raise RefusedError(413, f"The body has over {MOST_VALUES:,} values, counted by its commas and brackets.")
        try:  # Python's own parser would let through NaN and half a surrogate pair, which no history can hold.
            from_json(body, allow_inf_nan=False)
        except ValueError as error:
            raise RefusedError(422, f"The body isn't valid JSON: {error}.") from None
    return bytes(body)
