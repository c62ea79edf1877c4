"""An answer on its way out: in pieces, within the server's room, and only for as long as its caller reads."""

import asyncio

from starlette.datastructures import Headers
from starlette.types import Message, Receive, Scope, Send

from endstop.api.errors import RefusedError, response_to
from endstop.api.room import StalledError, Transfer

# A server keeps whatever it is given until the caller has read it, and makes the sender wait only for the next piece.
PIECE = 64_000
# The system's buffers hide a slow reader's progress for a while, so this is longer than for a body that arrives.
LONGEST_SILENCE = 60.0
# An answer that has been made already takes its memory while it waits for room, so it mustn't wait long.
SHORT_WAIT = 5.0


class Sender:
    """Stands in for a request's `send`. Once the caller has stopped reading, it raises `StalledError`."""

    def __init__(self, scope: Scope, receive: Receive, send: Send, transfer: Transfer) -> None:
        self._scope, self._receive, self._send, self._transfer = scope, receive, send, transfer
        self._was_refused = False
        self._is_broken = False
        # A stream's keep-alive must not land between two pieces of an event.
        self._turn = asyncio.Lock()

    async def __call__(self, message: Message) -> None:
        async with self._turn:
            if self._is_broken:
                raise StalledError("was broken off")
            if message["type"] == "http.response.start":
                await self._start(message)
            elif not self._was_refused:
                await self._in_pieces(message)

    async def _in_pieces(self, message: Message) -> None:
        if len(body := message.get("body", b"")) <= PIECE:
            await self._pass_on(message)
            return
        self._is_broken = True  # It stays so after a cancel, since nothing can follow half of an event.
        for start in range(0, len(body), PIECE):
            has_more = start + PIECE < len(body) or message.get("more_body", False)
            await self._pass_on({**message, "body": body[start : start + PIECE], "more_body": has_more})
        self._is_broken = False

    async def _start(self, message: Message) -> None:
        try:
            if self._scope["method"] == "GET":  # Any other request has had its effect, and must be told so.
                await self._transfer.hold(int(Headers(scope=message).get("content-length", 0)), SHORT_WAIT)
        except RefusedError as error:
            self._was_refused = True
            await response_to(error)(self._scope, self._receive, self._pass_on)
        else:
            await self._pass_on(message)

    async def _pass_on(self, message: Message) -> None:
        self._transfer.moved(len(message.get("body", b"")))
        try:
            await self._transfer.wait_for(self._send(message))
        except StalledError:
            self._is_broken = True
            raise
