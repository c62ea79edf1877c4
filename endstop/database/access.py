"""`Database`: transactions that any event loop can await, in bounded time, on a database that is known to be ours."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, TypeVar
from weakref import WeakKeyDictionary

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode, ServiceClient

from endstop.database import urls
from endstop.exceptions import ConfigError, DatabaseError, EndstopError, ServerError
from endstop.threads import LOADING, Threads

if TYPE_CHECKING:
    from sqlalchemy import Connection

T = TypeVar("T")
Work = Callable[["Connection"], T]

log = logging.getLogger("endstop.database")

CONNECTIONS = 6
THREADS = Threads("endstop-database", most=3 * CONNECTIONS, most_for_one=CONNECTIONS)

# All in seconds. A caller that can do without the database waits less, and after a failure doesn't try for a while.
PATIENCE = 30.0
SHORT_PATIENCE = 2.0
# This outlasts the driver's own wait for a connection, so the driver says whether the server is away.
LONGER_PATIENCE = 6.0
# The first use also loads the driver, and may have to migrate the schema.
FIRST_PATIENCE = 20.0
SHUNNED_FOR = 10.0
# Another process may upgrade the schema at any time.
CHECK_EVERY = 60.0
COMPLAIN_EVERY = 60.0


class Database:
    """One database, as the clients of one Temporal namespace use it.

    The first transaction brings its schema up to date, and makes sure that it is this namespace's. Each method raises a
    `ConfigError` if it is another's or its schema is newer, and a `DatabaseError` if it fails or can't be reached.

    A `work` runs in a thread, as one transaction. It is called again if its connection turns out to be dead, and it
    may commit after its caller has given up. So doing it twice must be harmless.
    """

    def __init__(self, url: str, service: ServiceClient, namespace: str) -> None:
        self.url, self.name, self.namespace = url, urls.name_of(url), namespace
        # Drawn when the database was made, and known here from the first transaction on.
        self.id = ""
        self._service = service.workflow_service
        self._namespace_id: str | None = None
        self._is_loaded = False
        self._checked_at = self._failed_at = self._away_at = self._complained_at = -math.inf

    @property
    def is_shunned(self) -> bool:
        """Whether `read_if_there` has just failed, so that its None doesn't mean that nothing was found."""
        return time.monotonic() < self._failed_at + SHUNNED_FOR

    async def read(self, work: Work[T], *, patience: float = PATIENCE) -> T:
        return await self._transact(work, patience, writes=False)

    async def write(self, work: Work[T], *, patience: float = PATIENCE) -> T:
        return await self._transact(work, patience, writes=True)

    async def read_if_there(self, work: Work[T], *, is_patient: bool = False) -> T | None:
        """For a caller that can do without. It gets None, and soon, while the database is unusable.

        One that `is_patient` loses something by that. So it waits longer, and isn't put off by another's short wait.
        """
        if time.monotonic() < (self._away_at if is_patient else self._failed_at) + SHUNNED_FOR:
            return None
        patience = LONGER_PATIENCE if is_patient else SHORT_PATIENCE
        if not self.id and self._failed_at == -math.inf:
            patience = FIRST_PATIENCE
        try:
            return await self.read(work, patience=patience)
        except EndstopError as error:
            self._failed_at = time.monotonic()
            if patience > SHORT_PATIENCE or not isinstance(error.__context__, TimeoutError):
                self._away_at = self._failed_at
            self.complain(error)
            return None

    async def check(self, *, patience: float = PATIENCE) -> None:
        await self.read(lambda _: None, patience=patience)

    async def scrub(self) -> bool:
        """After a deletion: see `engines.scrub`. PostgreSQL's files are its own to vacuum, and no dump has them."""
        from endstop.database import engines

        return not self.url.startswith(urls.SQLITE) or await THREADS.run(partial(engines.scrub, self.url), self.url)

    def complain(self, error: Exception) -> None:
        """Log a failure that no caller will hear of. One line in a while is enough for an outage."""
        if time.monotonic() > self._complained_at + COMPLAIN_EVERY:
            self._complained_at = time.monotonic()
            log.warning("%s", error, exc_info=None if isinstance(error, EndstopError) else error)

    async def namespace_id(self) -> str:
        """Two servers may each have a namespace of this name. It is empty if this client may not ask."""
        if self._namespace_id is None:
            try:
                request = DescribeNamespaceRequest(namespace=self.namespace)
                self._namespace_id = (await self._service.describe_namespace(request, retry=True)).namespace_info.id
            except RPCError as error:
                if error.status != RPCStatusCode.PERMISSION_DENIED:
                    raise ServerError(f"The Temporal server can't describe its namespace: {error.message}") from error
                self._namespace_id = ""
        return self._namespace_id

    async def _transact(self, work: Work[T], patience: float, *, writes: bool) -> T:
        if not self._is_loaded:
            await LOADING.run(partial(import_module, "endstop.database.schema"))
            self._is_loaded = True
        from endstop.database import engines, schema

        try:
            async with asyncio.timeout(patience):
                if time.monotonic() > self._checked_at + CHECK_EVERY:
                    prepare = partial(schema.prepare, self.url, self.namespace, await self.namespace_id())
                    self.id, self._checked_at = await THREADS.run(prepare, self.url), time.monotonic()
                value = await THREADS.run(partial(engines.transact, self.url, work, writes=writes), self.url)
        except TimeoutError:
            raise DatabaseError(f"The database {self.name} gave no answer within {patience:g} seconds.") from None
        self._failed_at = self._away_at = -math.inf
        return value


_known: WeakKeyDictionary[Client, dict[str, Database]] = WeakKeyDictionary()


def database_of(client: Client, url: str | None = None) -> Database | None:
    """Return the database that `url`, the variable or the local server gives. This doesn't connect to it."""
    if (url := urls.chosen(client, url)) is None:
        return None
    return _known.setdefault(client, {}).setdefault(url, Database(url, client.service_client, client.namespace))


def needed(database: Database | None, what: str) -> Database:
    """Return the database, or raise a `ConfigError` that begins with `what`."""
    if database is None:
        raise ConfigError(f"{what} needs a database. Set {urls.VARIABLE} to {urls.FORMS}, or pass database=.")
    return database
