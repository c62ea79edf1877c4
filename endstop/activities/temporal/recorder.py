"""A worker's way to the ledger: its steps hand lines in, and never wait for them to be written."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from itertools import islice
from typing import NamedTuple

from sqlalchemy import Connection

from endstop.activities.resources.limits import place
from endstop.database import Database
from endstop.database.gathering import Gathering
from endstop.records.ledger import Line, Source
from endstop.records.usage import Usage
from endstop.runs.archiving.writing import erased_among
from endstop.runs.billing import rows

log = logging.getLogger("endstop.database")

# The seconds for which lines gather, and those in a busy worker. A request that is quicker is written only once.
GATHER_FOR = 1.0
BUSY_GATHER_FOR = 4.0
AT_ONCE = 500
# A line takes about a kilobyte. One that finds no room is written from its run's history.
MOST_WAITING = 50_000
# The seconds that a stopping worker gives its last lines.
LAST_PATIENCE = 5.0


class _Waiting(NamedTuple):
    """A request that is under way is estimated by `measure` only when its line is written, which it often isn't."""

    line: Line
    fairness_key: str
    measure: Callable[[], Usage | None] | None


class Recorder:
    """Build it and use it on the worker's event loop."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._waiting: dict[tuple[str, str, int], _Waiting] = {}
        self._has_lines, self._is_stopping = asyncio.Event(), asyncio.Event()

    def record(self, line: Line, measure: Callable[[], Usage | None]) -> None:
        """Call it within the step's activity. `measure` gives the line's usage."""
        if len(self._waiting) >= MOST_WAITING and line.key not in self._waiting:
            return
        if line.source is Source.SETTLED:  # `measure` would keep the request's messages in memory.
            self._waiting[line.key] = _Waiting(line._replace(usage=measure()), place()[1], None)
        else:
            self._waiting[line.key] = _Waiting(line, place()[1], measure)
        self._has_lines.set()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        writing = asyncio.create_task(self._keep_writing())
        try:
            yield
        finally:
            self._is_stopping.set()
            self._has_lines.set()
            with suppress(TimeoutError):
                await asyncio.wait_for(writing, LAST_PATIENCE)
            if self._waiting:
                log.warning("Model calls that the ledger will get from their runs' histories: %d.", len(self._waiting))

    async def _keep_writing(self) -> None:
        is_last, gathering = False, Gathering(promptly=GATHER_FOR, every=BUSY_GATHER_FOR)
        while not is_last:
            await self._has_lines.wait()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._is_stopping.wait(), gathering.seconds())
            is_last = self._is_stopping.is_set()
            try:
                for _ in range(0, len(self._waiting), AT_ONCE):
                    await self._write_oldest()
            except Exception as error:
                self._database.complain(error)
            if not (self._waiting or self._is_stopping.is_set()):
                self._has_lines.clear()

    async def _write_oldest(self) -> None:
        batch = list(islice(self._waiting.values(), AT_ONCE))
        lines = [(line._replace(usage=measure()) if measure else line, key) for line, key, measure in batch]
        await self._database.write(partial(_write, lines=lines))
        for each in batch:
            if self._waiting[each.line.key] is each:  # Otherwise its request has ended meanwhile.
                del self._waiting[each.line.key]


def _write(connection: Connection, lines: list[tuple[Line, str]]) -> None:
    rows.write(connection, lines, erased_among(connection, {line.payer.uid for line, _ in lines}))
