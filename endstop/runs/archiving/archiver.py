"""A worker's part in keeping the database up to date: the quick way for its own runs, and its share of the sure way."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from sqlalchemy import Connection

from endstop.database import Database
from endstop.database.gathering import Gathering
from endstop.exceptions import RunNotFoundError
from endstop.notifications.delivery import Courier
from endstop.notifications.notifier import Notifier
from endstop.quotas.upkeep import Upkeep
from endstop.runs.archiving import backlog, sweeps, updates, writing
from endstop.runs.archiving.lag import Lag
from endstop.runs.archiving.updates import Update
from endstop.runs.finding import summaries
from endstop.runs.reading.reader import Reader
from endstop.telemetry import meters
from endstop.workflows.index import NEWSWORTHY, News

log = logging.getLogger("endstop.database")

# The seconds for which news gathers before it is written, and those in a busy worker.
GATHER_FOR = 0.25
BUSY_GATHER_FOR = 2.0
AT_ONCE = 100
# Whatever is dropped at these limits is found by a sweep.
MOST_WAITING = 2_000
MOST_LOOKS = 8
# The seconds between two looks for shared work, and those that a stopping worker gives its last news.
LOOK_EVERY = 2.0
LAST_PATIENCE = 3.0


@dataclass
class _Waiting:
    """One execution's news, oldest first, and how often the server has been found not to show any of it yet."""

    news: list[News] = field(default_factory=list)
    looks: int = 0

    @property
    def may_be_partly_kept(self) -> bool:
        """Most runs have no news but their end, so it isn't worth asking what the database has of them."""
        return any(isinstance(event, NEWSWORTHY) for event in self.news[-1].view.journal)


class Archiver:
    """Build it on the worker's event loop."""

    def __init__(self, reader: Reader, database: Database, notifier: Notifier, quotas: Upkeep) -> None:
        self._quotas = quotas
        self._reader, self._database, self._notifier = reader, database, notifier
        self._lag = Lag()
        self._loop, self._has_news = asyncio.get_running_loop(), asyncio.Event()
        self._waiting: dict[str, _Waiting] = {}
        self._stop = asyncio.Event()

    def hear(self, news: News) -> None:
        """A workflow calls this, from its own thread, in a task that may yet fail."""
        self._loop.call_soon_threadsafe(self._add, news)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        quick, sure = asyncio.create_task(self._write_news()), asyncio.create_task(self._catch_up())
        try:
            with meters.DATABASE_LAG.read_from(self._lag.seconds):
                yield
        finally:
            sure.cancel()
            self._stop.set()
            self._has_news.set()
            with suppress(TimeoutError):
                await asyncio.wait_for(quick, LAST_PATIENCE)

    def _add(self, news: News) -> None:
        if len(self._waiting) < MOST_WAITING or news.execution in self._waiting:
            waiting = self._waiting.setdefault(news.execution, _Waiting())
            waiting.news, waiting.looks = [*waiting.news[-MOST_LOOKS:], news], 0
            self._has_news.set()

    async def _write_news(self) -> None:
        gathering = Gathering(promptly=GATHER_FOR, every=BUSY_GATHER_FOR)
        while self._waiting or not self._stop.is_set():
            await self._has_news.wait()
            with suppress(TimeoutError):  # A script that has its result doesn't wait for more news.
                await asyncio.wait_for(self._stop.wait(), gathering.seconds())
            executions = list(self._waiting)
            for start in range(0, len(executions), AT_ONCE):
                await self._guarded(partial(self._write, executions[start : start + AT_ONCE]))
            if not (self._waiting or self._stop.is_set()):
                self._has_news.clear()

    async def _write(self, executions: list[str]) -> None:
        try:
            await self._notifier.subscribe()
            asked = [each for each in executions if self._waiting[each].may_be_partly_kept]
            kept = await self._database.read(partial(writing.kept, executions=asked)) if asked else {}
        except Exception:
            for each in executions:  # Each holds a whole run in memory, and the outage may be long.
                del self._waiting[each]
            raise
        made = await asyncio.gather(
            *(self._guarded(partial(self._if_committed, each, kept.get(each, writing.Kept()))) for each in executions)
        )
        if committed := [update for update in made if update]:
            await self._database.write(partial(writing.write, updates=committed))
            self._notifier.wake()

    async def _if_committed(self, execution: str, kept: writing.Kept) -> Update | None:
        """Return an update from the news whose mark the server shows. Later news goes on waiting."""
        waiting = self._waiting[execution]
        try:
            at = await self._reader.describe(waiting.news[0].view.state.run.id, execution)
            listed = await summaries.read(at.description)
        except Exception as error:
            del self._waiting[execution]
            if isinstance(error, RunNotFoundError):  # It has been deleted.
                return None
            raise
        news = next((each for each in waiting.news if each.mark == listed.entry.news), None)
        waiting.looks += 1
        if news:
            del waiting.news[: waiting.news.index(news) + 1]
        if not waiting.news or waiting.looks > MOST_LOOKS or at.is_closed:
            del self._waiting[execution]
        if not news or (at.is_closed and not news.is_last):  # It was ended from outside, which takes a replay.
            return None
        raw = at.description.raw_description  # A quick turn is listed as idle, also while its last task waits.
        is_at_rest = listed.run.state == "idle" and not (
            raw.pending_activities or raw.HasField("pending_workflow_task")
        )
        is_whole = news.is_last or (is_at_rest and news.view.state.journal.cursor == news.cursor)
        return await updates.build(
            self._reader.client,
            Update(at, listed),
            news.view,
            after=kept.through,
            through=news.cursor,
            is_whole=is_whole,
            result=news.result,
        )

    async def _look(self) -> tuple[list[str], list[backlog.Missed]]:
        """Return the sweeps and the backlog that are due. All else that a worker polls for shares this transaction."""

        def shared_work(connection: Connection) -> tuple[list[str], list[backlog.Missed], list[Courier]]:
            self._lag.measure(connection)
            self._quotas.look(connection)
            return sweeps.due(connection), backlog.due(connection), self._notifier.with_work(connection)

        await self._notifier.subscribe()
        names, missed, couriers = await self._database.read(shared_work)
        for courier in couriers:
            courier.wake()
        await self._guarded(self._quotas.after_look)
        await self._guarded(self._notifier.tidy)
        return names, missed

    async def _catch_up(self) -> None:
        sweeping: dict[str, asyncio.Task[Any]] = {}
        pause = LOOK_EVERY
        try:
            while True:
                await asyncio.sleep(pause)
                began = time.monotonic()
                names, missed = await self._guarded(self._look) or ([], [])
                for name in names:
                    if name not in sweeping or sweeping[name].done():
                        sweep = partial(sweeps.make, self._reader.client, self._database, name)
                        sweeping[name] = asyncio.create_task(self._guarded(sweep))
                for each in missed:
                    await self._guarded(partial(backlog.work_on, self._reader, self._database, each))
                # Replays get half of the time at most, since the worker has runs to serve.
                pause = min(time.monotonic() - began, LOOK_EVERY) if missed else LOOK_EVERY
        finally:
            for task in sweeping.values():
                task.cancel()

    async def _guarded(self, work: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
        """No failure here may stop the worker, and none loses anything."""
        try:
            return await work()
        except Exception as error:
            self._database.complain(error)
            return None
