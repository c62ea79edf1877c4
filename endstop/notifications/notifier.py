"""A worker's part in notifications. It has no poll of its own: its archiver calls it after each write and each look."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from datetime import UTC, datetime

from sqlalchemy import Connection

from endstop.database import Database
from endstop.database.access import PATIENCE
from endstop.notifications import outbox, subscriptions
from endstop.notifications.delivery import Courier
from endstop.telemetry import meters

log = logging.getLogger("endstop.notifications")

# In seconds.
RENEW_EVERY = 60.0
TIDY_EVERY = 600.0


class Notifier:
    """A worker with no receiver has one too, since the last receiver to be removed leaves rows behind."""

    def __init__(self, database: Database, task_queue: str, couriers: Sequence[Courier]) -> None:
        self._database, self._task_queue, self._couriers = database, task_queue, couriers
        self._started_at = datetime.now(UTC)
        self._renew_at = self._tidy_at = 0.0
        self._longest_waits: dict[str, float] = {}

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        try:
            with meters.NOTIFICATION_DELAY.read_from(lambda: self._longest_waits):
                yield
        finally:
            await asyncio.gather(*(courier.stop() for courier in self._couriers))

    async def subscribe(self, *, patience: float = PATIENCE) -> None:
        """Call this before archiving anything, or a new receiver wouldn't hear of that. It seldom has work to do."""

        def renew(connection: Connection) -> None:
            types = {courier.name: courier.types for courier in self._couriers}
            subscriptions.renew(connection, self._task_queue, types, self._started_at)

        def measure(connection: Connection) -> dict[str, float]:
            return {courier.name: courier.outbox.longest_wait(connection) for courier in self._couriers}

        if self._couriers and time.monotonic() >= self._renew_at:
            await self._database.write(renew, patience=patience)
            self._longest_waits = await self._database.read(measure, patience=patience)
            self._renew_at = time.monotonic() + RENEW_EVERY

    def with_work(self, connection: Connection) -> list[Courier]:
        return [courier for courier in self._couriers if courier.outbox.has_any_due(connection)]

    def wake(self) -> None:
        for courier in self._couriers:
            courier.wake()

    async def tidy(self) -> None:
        """Forget the receivers that have gone, and old notifications. This too seldom has work to do."""

        def work(connection: Connection) -> tuple[Counter[str], bool]:
            subscriptions.end_the_stale(connection)
            return outbox.give_up_the_abandoned(connection), outbox.remove_the_old(connection)

        if time.monotonic() < self._tidy_at:
            return
        self._tidy_at = time.monotonic() + TIDY_EVERY
        abandoned, has_more = await self._database.write(work)
        if has_more:
            self._tidy_at = 0
        for name, count in abandoned.items():
            meters.notifications_ended(name, Counter(abandoned=count))
            log.warning("Notifications for %s have been given up: %d. %s", name, count, outbox.ABANDONED)
