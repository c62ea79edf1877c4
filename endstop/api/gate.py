"""What every request passes before it is routed: its host, who it is from, and then the room for its body."""

import re
from collections.abc import Collection, Hashable
from contextlib import closing, suppress

from fastapi import Request
from pydantic_core import from_json
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from endstop.api import paths, room, sending
from endstop.api.ag_ui.body import TIMES_THE_LIMIT, TrimmedBody, count_values
from endstop.api.errors import RefusedError, response_to
from endstop.api.principal import Principal
from endstop.api.room import Room, StalledError, Transfer
from endstop.api.service import Service
from endstop.files import checking
from endstop.records.limits import FILE_LIMIT

# These hold no data. Any other path needs a principal, whether or not it has a route.
OPEN = re.compile(r"/?|/console/.*|/health|/v1/session")
OPEN_BODY_BYTES = 8_000
AG_UI = "/v1/ag-ui/"
# Millions of tiny ones would take the process many seconds to parse. No input that a run can take has more.
MOST_VALUES = 1_000_000
# All bodies that arrive may together take so many times the largest, and all answers so many times the largest file.
BODIES_AT_ONCE = 10
FILES_AT_ONCE = 4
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
        self._incoming = Room(BODIES_AT_ONCE * service.max_body_bytes)
        self._outgoing = Room(FILES_AT_ONCE * FILE_LIMIT)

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

        prefix, path = paths.split(scope)
        routed = {**scope, "path": prefix + path}
        with suppress(ClientDisconnect, StalledError):
            try:
                self._check_host(request := Request(scope))
                if not OPEN.fullmatch(path):
                    routed["endstop.principal"] = await self._service.authenticator.principal(request)
            except (RefusedError, HTTPException) as error:
                await response_to(error)(scope, receive, send_guarded)
            else:
                await self._serve(routed, path, receive, send_guarded)

    async def _serve(self, scope: Scope, path: str, receive: Receive, send: Send) -> None:
        """A body keeps its room until the answer has ended, since the route holds it for that long."""

        async def receive_again() -> Message:
            return {"type": "http.request", "body": unread.pop()} if unread else await receive()

        caller = _caller(principal := scope.get("endstop.principal"))
        checking.sender.set(caller)
        limit = self._service.max_body_bytes if principal else OPEN_BODY_BYTES
        with (
            closing(Transfer(self._incoming, caller, room.LONGEST_SILENCE)) as incoming,
            closing(Transfer(self._outgoing, caller, sending.LONGEST_SILENCE)) as outgoing,
        ):
            try:
                unread = [_checked_json(Request(scope), await _read(Request(scope, receive), path, limit, incoming))]
            except RefusedError as error:
                await response_to(error)(scope, receive, send)
            else:
                scope["endstop.answer"] = outgoing
                await self._app(scope, receive_again, sending.Sender(scope, receive, send, outgoing))

    def _check_host(self, request: Request) -> None:
        """A page on another site can point its own name at this machine."""
        if self._hosts is not None and (host := _host_name(request.headers.get("host", ""))) not in self._hosts:
            raise RefusedError(403, f"This server doesn't answer to the host {host!r:.80}. See --allow-host.")


def _host_name(host: str) -> str:
    return re.sub(r"^(\[.*\]|[^:]*):\d+$", r"\1", host).strip("[]").lower()


def _caller(principal: Principal | None) -> Hashable:
    """Who shares room. As with streams, those who see the same runs do, so that a tenant gains none by its users."""
    if principal is None:
        return None
    if principal.agents is None and not principal.labels:
        return principal.name
    return frozenset(principal.agents or ()), frozenset(principal.labels.items())


async def _read(request: Request, path: str, limit: int, transfer: Transfer) -> bytes:
    """At most `limit` bytes are kept. More of an AG-UI request may arrive, since it repeats its whole thread."""
    body: TrimmedBody | bytearray = bytearray()
    most_received = limit
    if path.startswith(AG_UI):
        body, most_received = TrimmedBody(limit, MOST_VALUES), limit * TIMES_THE_LIMIT
    too_large = RefusedError(413, f"The body is over the limit of {limit:,} bytes.")
    expected = received = 0
    if (declared := request.headers.get("content-length", "")).isdecimal():
        if float(declared) > most_received:
            raise too_large
        await transfer.hold(expected := min(int(float(declared)), limit))
    chunks = request.stream()
    try:
        while (chunk := await transfer.wait_for(anext(chunks, None))) is not None:
            if (received := received + len(chunk)) > most_received:
                raise too_large
            if min(received, limit) > max(expected, room.SMALL):  # Its size is unknown, and so may be the largest.
                await transfer.hold(limit)
            body.extend(chunk)
            if len(body) > limit:
                raise too_large
            transfer.moved(len(chunk))
    except StalledError as error:
        raise RefusedError(408, f"The body {error}.") from None
    await transfer.hold(len(body))
    return bytes(body)


def _checked_json(request: Request, body: bytes) -> bytes:
    if body:
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise RefusedError(422, "Send the body as JSON, with the header `Content-Type: application/json`.")
        if count_values(body) > MOST_VALUES:
            raise RefusedError(413, f"The body has over {MOST_VALUES:,} values, counted by its commas and brackets.")
        try:  # Python's own parser would let through NaN and half a surrogate pair, which no history can hold.
            from_json(body, allow_inf_nan=False)
        except ValueError as error:
            raise RefusedError(422, f"The body isn't valid JSON: {error}.") from None
    return body
