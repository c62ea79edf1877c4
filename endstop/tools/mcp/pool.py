"""One server's connections, one for each set of headers. It all runs on the sessions' event loop."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from endstop.files.content import Content
from endstop.tools.base import Tool
from endstop.tools.mcp.session import Connection, Offer
from endstop.tools.mcp.target import Endpoint, Program

MOST_IDLE = 32


@dataclass
class _Entry:
    connection: Connection
    users: int = 0
    listed: tuple[Offer, Sequence[Tool]] | None = None


class Pool:
    """Callers hold a target and never a connection, so none can reopen one that the pool has let go of."""

    def __init__(self, build: Callable[[Program | Endpoint, Offer], Sequence[Tool]]) -> None:
        self._build = build
        self.begin_empty()

    def begin_empty(self) -> None:
        """Have no connection, and close none. A forked child leaves its parent's to the parent."""
        # The one that was used longest ago is first.
        self._entries: dict[object, _Entry] = {}
        self._closing: set[asyncio.Task[None]] = set()

    async def listed(self, target: Program | Endpoint) -> tuple[Offer, Sequence[Tool]]:
        with self._using(target) as entry:
            offer = await entry.connection.offer()
            if not entry.listed or entry.listed[0] is not offer:
                entry.listed = (offer, self._build(target, offer))
            return entry.listed

    async def call(self, target: Program | Endpoint, tool: str, arguments: dict[str, Any]) -> str | Content:
        with self._using(target) as entry:
            return await entry.connection.call(tool, arguments)

    async def close(self) -> None:
        await asyncio.gather(*self._closing, *(entry.connection.close() for entry in self._entries.values()))

    @contextlib.contextmanager
    def _using(self, target: Program | Endpoint) -> Iterator[_Entry]:
        key = frozenset(target.headers.items()) if isinstance(target, Endpoint) else None
        entry = self._entries.setdefault(key, _Entry(Connection(target)))
        entry.users += 1
        try:
            yield entry
        finally:
            entry.users -= 1
            self._entries[key] = self._entries.pop(key)
            self._trim()

    def _trim(self) -> None:
        idle = [key for key, entry in self._entries.items() if not entry.users]
        for key in idle[:-MOST_IDLE]:
            # No caller waits for the closing of another's session.
            self._closing.add(task := asyncio.create_task(self._entries.pop(key).connection.close()))
            task.add_done_callback(self._closing.discard)
