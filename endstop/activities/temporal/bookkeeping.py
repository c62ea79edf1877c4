"""All that a worker does with its database, in the background, for as long as it runs."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from importlib import import_module

from endstop.activities.job import Resources
from endstop.activities.temporal.run_cache import RunCache
from endstop.artifacts.errors import StoreError
from endstop.database import Database, needed
from endstop.exceptions import DatabaseError, EndstopError, ServerError
from endstop.notifications.receivers import Receiver
from endstop.records.spec import UNREACHED
from endstop.runs.reading.reader import Reader
from endstop.threads import LOADING

# The seconds that a starting worker waits for its database, and those between its later tries.
START_PATIENCE = 5.0
TRY_EVERY = 2.0


class Bookkeeping:
    def __init__(
        self, reader: Reader, resources: Resources, cache: RunCache, task_queue: str, receivers: Mapping[str, Receiver]
    ) -> None:
        self._reader, self._resources, self._cache = reader, resources, cache
        self._task_queue, self._receivers = task_queue, receivers
        if receivers:
            needed(reader.database, "`notify`")

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """A database that is the wrong one raises a `ConfigError`. One that is only away stops nothing."""
        if not (database := self._reader.database):
            yield
            return
        await LOADING.run(partial(import_module, "endstop.runs.archiving.archiver"))
        from endstop.activities.temporal.notifying import notifying
        from endstop.activities.temporal.recorder import Recorder
        from endstop.quotas.gatekeeper import Gatekeeper
        from endstop.quotas.upkeep import Upkeep
        from endstop.runs.archiving.archiver import Archiver

        async with AsyncExitStack() as stack:
            # It stops after the archiver, and so can still tell of the last runs.
            notifier = await stack.enter_async_context(
                notifying(database, self._task_queue, self._receivers, self._resources.user_loop)
            )
            await (quotas := Upkeep(self._reader.client, database)).load()
            try:
                await quotas.refresh(patience=START_PATIENCE)
                await notifier.subscribe(patience=START_PATIENCE)
                notifier.wake()
            except (DatabaseError, ServerError) as error:
                database.complain(error)
            self._tell_runs_of(database)
            stack.callback(asyncio.create_task(self._reach(database)).cancel)
            archiver = Archiver(self._reader, database, notifier, quotas)
            self._cache.listener = archiver.hear
            await stack.enter_async_context(archiver.running())
            self._resources.record = (recorder := Recorder(database)).record
            await stack.enter_async_context(recorder.running())
            self._resources.gatekeeper = Gatekeeper(database, quotas)
            await stack.enter_async_context(self._resources.gatekeeper.running())
            yield

    async def _reach(self, database: Database) -> None:
        while not database.id:
            await asyncio.sleep(TRY_EVERY)
            try:
                await database.check()
            except EndstopError as error:
                database.complain(error)
        self._tell_runs_of(database)
        with suppress(StoreError):  # A run that needs the store will say what is wrong with it.
            await self._resources.artifacts.holds.note_archive(database.id)

    def _tell_runs_of(self, database: Database) -> None:
        self._resources.tuning = self._resources.tuning.model_copy(update={"database": database.id or UNREACHED})
