"""A worker's part in quotas, besides reserving. It has no poll of its own: its archiver calls it at each look."""

import asyncio
import os
import time
from contextlib import suppress
from functools import partial

from pydantic import TypeAdapter
from sqlalchemy import Connection
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from endstop.database import Database
from endstop.database.access import PATIENCE
from endstop.folders import data_folder
from endstop.quotas import book, reserving, waking
from endstop.quotas.book import Book
from endstop.quotas.records import Quota
from endstop.quotas.waking import Waiter
from endstop.records.data import digest
from endstop.records.signals import QuotaChanged
from endstop.threads import LOADING

TIDY_EVERY = 300.0

_QUOTAS = TypeAdapter(list[Quota])


class Upkeep:
    """It keeps a copy of the quotas in a file, so that a worker that starts while the database is away knows them."""

    def __init__(self, client: Client, database: Database) -> None:
        self._client, self._database = client, database
        self._file = data_folder() / "quotas" / f"{digest((database.name, database.namespace))}.json"
        self._copy: Book | None = None
        self._has_runs_to_wake = False
        self._tidy_at = 0.0

    @property
    def book(self) -> Book | None:
        return book.KNOWN.get(self._database.id, self._copy)

    async def load(self) -> None:
        with suppress(OSError, ValueError):
            self._copy = Book("of the file", _QUOTAS.validate_json(await LOADING.run(self._file.read_bytes)))

    async def refresh(self, *, patience: float = PATIENCE) -> None:
        await self._database.read(book.read, patience=patience)
        await self._save()

    def look(self, connection: Connection) -> None:
        """With no edition there has never been a quota, and so no run can be waiting."""
        self._has_runs_to_wake = bool(book.read(connection).edition) and waking.has_any_due(connection)

    async def after_look(self) -> None:
        await self._save()
        while self._has_runs_to_wake and (taken := await self._database.write(waking.take)):
            await asyncio.gather(*map(self._wake, taken))
            await self._database.write(partial(waking.remove, woken=taken))
        if self.book and self.book.edition and time.monotonic() >= self._tidy_at:
            self._tidy_at = time.monotonic() + TIDY_EVERY
            await self._database.write(reserving.tidy)

    async def _wake(self, waiter: Waiter) -> None:
        try:
            await self._client.get_workflow_handle(waiter.run_id).signal(QuotaChanged.name)
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:  # It may have ended since.
                raise

    async def _save(self) -> None:
        if (latest := self.book) and latest is not self._copy:
            self._copy = latest
            with suppress(OSError):  # A worker's disk may be read-only.
                await LOADING.run(partial(self._write, list(latest.quotas.values())))

    def _write(self, quotas: list[Quota]) -> None:
        if not quotas:
            self._file.unlink(missing_ok=True)
            return
        self._file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = self._file.with_suffix(f".{os.getpid()}-{id(self)}")
        draft.write_bytes(_QUOTAS.dump_json(quotas))
        draft.replace(self._file)
