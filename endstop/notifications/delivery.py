"""Delivering one receiver's notifications. Each receiver has a courier of its own, so none holds up another."""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from datetime import UTC, datetime

from sqlalchemy import Connection

from endstop.database import Database
from endstop.exceptions import EndstopError
from endstop.notifications import outbox, tries
from endstop.notifications.outbox import Outbox, Outcome
from endstop.notifications.tries import Fault, Taken
from endstop.telemetry import meters

log = logging.getLogger("endstop.notifications")

Send = Callable[[Taken], Awaitable[Fault | None]]

AT_ONCE = 16
# All in seconds. Tries that end together are recorded together, since a transaction costs far more than a row does.
GATHER_FOR = 0.05
# A receiver that asks for a pause is sent no other notification either, for at most this long.
LONGEST_HOLD = 60.0
PAUSE_WITHOUT_DATABASE = 2.0
# What a stopping worker gives its last notifications, and then the database.
LAST_PATIENCE = 3.0
LAST_WRITE_PATIENCE = 1.0
COMPLAIN_EVERY = 60.0


class Courier:
    def __init__(self, database: Database, task_queue: str, name: str, types: Collection[str], send: Send) -> None:
        self.name, self.types, self.outbox = name, types, Outbox(task_queue, name, types)
        self._database, self._send = database, send
        self._sending: dict[asyncio.Task[None], Taken] = {}
        # What became of the tries that the database has yet to hear of.
        self._outcomes: list[Outcome] = []
        self._woken, self._is_stopping = asyncio.Event(), False
        self._held_until = 0.0
        self._complained_at = {"retried": -math.inf, "failed": -math.inf}
        self._serving = asyncio.create_task(self._serve())
        meters.notifications_ended(name, Counter(delivered=0, retried=0, failed=0))  # An alert needs a first value.

    def wake(self) -> None:
        """Something may be due."""
        self._woken.set()

    async def stop(self) -> None:
        """Deliver what is due for a moment longer, and give back the rest."""
        self._is_stopping = True
        self.wake()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._serving, LAST_PATIENCE)
        outcomes, unfinished = list(self._outcomes), list(self._sending.values())
        for task in self._sending:
            task.cancel()

        def leave(connection: Connection) -> None:
            outbox.record(connection, outcomes)
            outbox.give_back(connection, unfinished)

        if outcomes or unfinished:
            with suppress(EndstopError):  # They were only lent, so they are sent again anyway.
                await self._database.write(leave, patience=LAST_WRITE_PATIENCE)

    async def _serve(self) -> None:
        while self._sending or self._woken.is_set() or not self._is_stopping:
            await self._woken.wait()
            if self._sending:
                await asyncio.wait(self._sending, timeout=GATHER_FOR)
            self._woken.clear()
            try:
                await self._record_and_take()
            except Exception as error:
                self._database.complain(error)
                if self._outcomes and not self._is_stopping:
                    await asyncio.sleep(PAUSE_WITHOUT_DATABASE)
                    self.wake()

    async def _record_and_take(self) -> None:
        outcomes = list(self._outcomes)
        room = 0 if time.monotonic() < self._held_until else AT_ONCE - len(self._sending)

        def exchange(connection: Connection) -> list[Taken]:
            outbox.record(connection, outcomes)
            return self.outbox.take(connection, room) if room else []

        if outcomes or room:
            for taken in await self._database.write(exchange):
                self._sending[asyncio.create_task(self._try(taken))] = taken
            del self._outcomes[: len(outcomes)]

    async def _try(self, taken: Taken) -> None:
        fault = await self._send(taken)
        due_at = tries.next_try_at(taken, fault, datetime.now(UTC)) if fault else None
        how = "delivered" if not fault else "retried" if due_at else "failed"
        meters.notifications_ended(self.name, Counter([how]))
        if fault:
            self._held_until = max(self._held_until, time.monotonic() + min(fault.retry_after, LONGEST_HOLD))
            self._complain(taken, fault, how)
        self._sending = {task: other for task, other in self._sending.items() if other is not taken}
        self._outcomes.append(Outcome(taken, fault.reason if fault else None, due_at))
        self.wake()

    def _complain(self, taken: Taken, fault: Fault, how: str) -> None:
        if time.monotonic() > self._complained_at[how] + COMPLAIN_EVERY:
            self._complained_at[how] = time.monotonic()
            fate = "will be tried again" if how == "retried" else "has been given up"
            message = "The receiver %s didn't take notification %s, which %s. %s See `endstop notifications failed`."
            log.warning(message, self.name, taken.id, fate, fault.reason, exc_info=fault.error)
