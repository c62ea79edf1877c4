"""Noticing that a run is kept in another database than this process has."""

import logging
import time
from contextlib import suppress

from temporalio.common import RawValue

from endstop.database import Database
from endstop.database.urls import VARIABLE
from endstop.runs.reading.executions import Execution
from endstop.workflows.index import MEMO, Entry
from endstop.workflows.wire import unpack

log = logging.getLogger("endstop.database")

# A look decodes a memo, so it is made only once in so many seconds, and more seldom once it has found a mismatch.
LOOK_EVERY = 1.0
WARN_EVERY = 600.0


class MismatchWatch:
    def __init__(self, database: Database | None) -> None:
        self._database, self._next_look_at = database, 0.0

    async def look_at(self, at: Execution) -> None:
        """Reading such a run works for as long as Temporal has it, so this only warns."""
        if time.monotonic() < self._next_look_at:
            return
        self._next_look_at = time.monotonic() + LOOK_EVERY
        if mismatch := await self.find(at):
            self._next_look_at = time.monotonic() + WARN_EVERY
            log.warning("%s", mismatch)

    async def find(self, at: Execution) -> str | None:
        """Return a message if the run is known to have another database."""
        entry, own = Entry(), self._database
        with suppress(Exception):  # A codec may raise anything, and whoever reads the run will be told of that.
            entry = unpack(Entry, await at.description.memo_value(MEMO, type_hint=RawValue))
        if not entry.database:
            return None
        if own and not own.id:
            await own.read_if_there(lambda _: None)
        if own and not (own.id and entry.is_of_another_database(own.id)):
            return None
        has = f"has another, {own.name}" if own else "has none"
        return f"Run {at.run_id!r} is kept in a database, and this process {has}. Set {VARIABLE} as its workers do."
