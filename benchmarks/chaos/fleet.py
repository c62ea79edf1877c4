"""The workers, the server, the database and the provider, and what is done to them."""

import asyncio
import json
import random
import signal
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import cycle, islice

from benchmarks.chaos.agents import CURRENT, RELEASES
from benchmarks.chaos.throttle import throttle
from benchmarks.chaos.timeline import (
    DEPLOY,
    DRAIN,
    DRAIN_TIMEOUT,
    FREEZE,
    KILL,
    NO_DATABASE,
    OUTAGE,
    RATE_LIMIT,
    RESTART,
    THROTTLE,
    WRONG_KEY,
    Timeline,
)
from benchmarks.support.process import BenchmarkError, Process
from benchmarks.support.rig import Rig, until
from tests.support.postgres import Postgres

QUEUE = "chaos"
HEARTBEAT_TIMEOUT = 3
RETRY_SPAN = 8
EXIT_TIMEOUT = 90
# An outage of the database that lasts this many seconds has a kill just before and after it, besides the one within.
LONG_OUTAGE = 20
# A run keeps the limit of the worker that opened it: it continues as new at every step, often, or never.
HISTORY_EVENTS = (10, 50, 3_000)


class Fleet:
    def __init__(self, rig: Rig, size: int, seed: int, timeline: Timeline, postgres: Postgres, outage: float) -> None:
        self._postgres, self._outage = postgres, outage
        self.refused_probes = 0
        self._timeline = timeline
        self._other_releases = cycle(name for name in RELEASES if name != CURRENT)
        self.faults: Counter[str] = Counter()
        self.mishaps: list[str] = []
        self._rig, self._size, self._dice = rig, size, random.Random(seed)
        self._workers: dict[int, Process] = {}
        self._unharmed: asyncio.Queue[int] = asyncio.Queue()
        self._server_is_up = asyncio.Lock()

    async def start(self) -> None:
        await asyncio.gather(*map(self._hire, range(self._size)))
        for place in range(self._size):
            self._unharmed.put_nowait(place)

    async def harass(self, faults: int, progress: Callable[[], float]) -> None:
        """Faults may overlap. They are spread over the runs, not time, so a slow machine gets no more."""
        async with asyncio.TaskGroup() as group:
            for number, fault in enumerate(islice(self._deck(), faults)):
                while progress() <= 0.8 * number / faults:
                    await asyncio.sleep(0.05)
                seconds = self._dice.uniform(0.5, 2.5)
                group.create_task(self._inflict(fault, seconds))

    def inspect(self) -> None:
        """Note each worker that exited though it wasn't told to."""
        for place in list(self._workers):
            self._inspect(place)

    def _deck(self) -> Iterator[str]:
        while True:
            yield from self._dice.sample([KILL, DRAIN, FREEZE, RESTART], 4)
            yield from self._dice.sample([THROTTLE, OUTAGE, DEPLOY, RATE_LIMIT, WRONG_KEY], 5)
            yield from self._dice.sample([KILL, KILL, FREEZE, DEPLOY], 4)

    async def _inflict(self, fault: str, seconds: float) -> None:
        if fault in (OUTAGE, RATE_LIMIT):  # The provider reads the timeline. Some are longer than `RETRY_SPAN`.
            self.faults[fault] += 1
            with self._timeline.during(fault):
                await asyncio.sleep((4 if fault == OUTAGE else 10) * seconds)
        elif fault in (RESTART, THROTTLE):
            async with self._server_is_up:
                with self._timeline.during(fault):
                    await (self._restart(seconds) if fault == RESTART else self._throttle(seconds))
        elif fault == KILL and (outage := self._outage):
            self._outage = 0
            await self._stop_database(outage)
        elif fault == WRONG_KEY:
            await self._misconfigure(seconds)
        else:
            await self._harm(fault, seconds)

    async def _stop_database(self, seconds: float) -> None:
        """The worker that dies meanwhile takes rows with it that it couldn't write. The one after is catching up."""
        async with asyncio.TaskGroup() as group:

            async def kill() -> None:
                kills, harming = self.faults[KILL], group.create_task(self._harm(KILL, 0))
                await until(lambda: self.faults[KILL] > kills or harming.done(), None, every=0.05)

            if seconds >= LONG_OUTAGE:
                await kill()
            self.faults[NO_DATABASE] += 1
            await asyncio.to_thread(self._postgres.stop)
            with self._timeline.during(NO_DATABASE):
                await asyncio.sleep(seconds / 2)
                await asyncio.gather(kill(), asyncio.sleep(seconds / 2))
            await asyncio.to_thread(self._postgres.start)
            if seconds >= LONG_OUTAGE:
                await asyncio.sleep(5)
                await kill()

    async def _misconfigure(self, seconds: float) -> None:
        """One more worker joins. It holds a place out of harm meanwhile, so that there is always one with the key."""
        place, extra = await self._unharmed.get(), self._size + self.faults[WRONG_KEY]
        self.faults[WRONG_KEY] += 1
        await self._hire(extra, wrong_key=True)
        await asyncio.sleep(10 * seconds)
        self._inspect(extra)
        if worker := self._workers.pop(extra, None):
            await self._drain(worker)
        self._unharmed.put_nowait(place)

    async def _restart(self, seconds: float) -> None:
        self.faults[RESTART] += await self._rig.server.kill()
        await asyncio.sleep(seconds)
        await self._rig.server.start()

    async def _throttle(self, seconds: float) -> None:
        refused = await throttle(self._rig, HEARTBEAT_TIMEOUT + 2 * seconds)
        self.faults[THROTTLE] += refused > 0
        self.refused_probes += refused

    async def _harm(self, fault: str, seconds: float) -> None:
        place = await self._unharmed.get()
        self._inspect(place)
        if worker := self._workers.pop(place, None):
            self.faults[fault] += 1
            if fault == FREEZE:
                with self._timeline.during(FREEZE, worker.greeting):
                    worker.send(signal.SIGSTOP)
                    # The longer ones outlast the wait for a claim too, so the worker is taken for dead.
                    await asyncio.sleep(HEARTBEAT_TIMEOUT + 2.5 * seconds)
                    worker.send(signal.SIGCONT)
                self._workers[place] = worker
            elif fault == KILL:
                with self._timeline.during(KILL, worker.greeting):
                    await worker.end()
            else:
                await self._drain(worker)
            if fault == DEPLOY:
                await self._hire(place, next(self._other_releases))
                await asyncio.sleep(2 + seconds)
                await self._drain(self._workers.pop(place))
        if place not in self._workers:
            await self._hire(place)
        self._unharmed.put_nowait(place)

    async def _drain(self, worker: Process) -> None:
        with self._timeline.during(DRAIN, worker.greeting), suppress(TimeoutError):
            await asyncio.wait_for(worker.end(signal.SIGTERM), EXIT_TIMEOUT)
        if worker.status != 0:
            how = f"took over {EXIT_TIMEOUT} s" if worker.status is None else f"exited with {worker.status}"
            self.mishaps.append(f"A draining worker {how}: {worker.last_words}")
            await worker.end()

    async def _hire(self, place: int, release: str = CURRENT, *, wrong_key: bool = False) -> None:
        options = {
            "heartbeat_timeout": HEARTBEAT_TIMEOUT,
            "drain_timeout": DRAIN_TIMEOUT,
            "retry_span": RETRY_SPAN,
            "max_history_events": HISTORY_EVENTS[place % len(HISTORY_EVENTS)],
            "wrong_key": wrong_key,
        }
        start = partial(self._rig.spawn, "benchmarks.chaos.worker", QUEUE, release, json.dumps(options))
        try:
            self._workers[place] = await start()
        except BenchmarkError:  # A worker won't start while the server is down.
            async with self._server_is_up:
                self._workers[place] = await start()

    def _inspect(self, place: int) -> None:
        if (worker := self._workers[place]).status is not None:
            self.mishaps.append(f"A worker exited by itself with {worker.status}: {worker.last_words}")
            del self._workers[place]
