"""Closing the connections that uvicorn would keep for good: the silent, the never finished and the never read.

An app sees only requests, so this part is done for our own server alone. The rest is in `room.py`.
"""

import asyncio
import time
from contextlib import suppress
from typing import Any, cast

from uvicorn.protocols.http.h11_impl import H11Protocol

from endstop.api import room, sending

# From its opening or its last answer, a connection has this many seconds to send a request's whole head.
LONGEST_IDLE = 10.0
# Besides those of streams. Each takes a file descriptor, and up to some 400 KB while its body waits for room.
MOST_CONNECTIONS = 1_000
LOOK_EVERY = 1.0


def most_connections(streams: int) -> int:
    """Connections get half of the descriptors that the process may have, since a request may open files too."""
    most = MOST_CONNECTIONS + streams
    with suppress(ImportError, ValueError, OSError):  # Windows has no such limit.
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if soft != resource.RLIM_INFINITY and soft < 2 * most:
            soft = 2 * most if hard == resource.RLIM_INFINITY else min(2 * most, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
            most = soft // 2
    return most


class Connection(H11Protocol):
    """If the server has `most` already, the connection that has kept it waiting the longest makes way for a new one."""

    most = MOST_CONNECTIONS

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.heard_at = self._idle_since = self._read_at = time.monotonic()
        self._unread = 0
        self._timer = self.loop.call_later(LOOK_EVERY, self._look)
        if len(self.connections) > self.most:
            others = cast(set[Connection], self.connections)
            silent = min((each for each in others if each.awaits_caller), key=lambda each: each.heard_at)
            others.discard(silent)  # At once, since more may come before it has closed.
            silent.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self.heard_at = time.monotonic()
        super().data_received(data)

    def on_response_complete(self) -> None:
        self._idle_since = time.monotonic()
        super().on_response_complete()

    def resume_writing(self) -> None:
        self._read_at = time.monotonic()
        super().resume_writing()

    @property
    def awaits_caller(self) -> bool:
        """Whether it has no whole request to work on."""
        return self._is_idle or (self.cycle.more_body and not self.cycle.response_started)

    @property
    def _is_idle(self) -> bool:
        cycle: Any = self.cycle
        return cycle is None or bool(cycle.response_complete)

    def _look(self) -> None:
        now, unread = time.monotonic(), self.transport.get_write_buffer_size()
        if not unread or unread < self._unread:
            self._read_at = now
        self._unread = unread
        if unread:
            # An ordinary close, as after the app has given up, would wait for those bytes to be read.
            is_over = now - self._read_at > sending.LONGEST_SILENCE
        elif self._is_idle:
            # A caller whose body was refused may read the answer only once it has sent the rest, and so gets longer.
            is_sending = self.cycle and self.cycle.more_body and now - self.heard_at < LONGEST_IDLE
            is_over = now - self._idle_since > (room.GRACE if is_sending else LONGEST_IDLE)
        else:
            is_over = False
        if is_over:
            self.transport.abort()
        else:
            self._timer = self.loop.call_later(LOOK_EVERY, self._look)
