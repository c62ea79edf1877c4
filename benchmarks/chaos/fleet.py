"""The workers and the server, and what is done to them."""

import asyncio
import random
import signal
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice

from benchmarks.support.process import BenchmarkError, Process
from benchmarks.support.rig import Rig

QUEUE = "chaos"
HEARTBEAT_TIMEOUT = 3
DRAIN_TIMEOUT = 1
EXIT_TIMEOUT = 90
# A run keeps the limit of the worker that opened it: it continues as new at every step, often, or never.
HISTORY_EVENTS = (10, 50, 3_000)

KILL, DRAIN, FREEZE, RESTART = "worker killed", "worker drained", "worker frozen", "server restarted"


class Fleet:
    def __init__(self, rig: Rig, size: int, seed: int) -> None:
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
                group.create_task(self._restart(seconds) if fault == RESTART else self._harm(fault, seconds))

    def inspect(self) -> None:
        """Note each worker that exited though it wasn't told to."""
        for place in list(self._workers):
            self._inspect(place)

    def _deck(self) -> Iterator[str]:
        while True:
            yield from self._dice.sample([KILL, DRAIN, FREEZE, RESTART], 4)
            yield from self._dice.sample([KILL, KILL, DRAIN, FREEZE], 4)

    async def _restart(self, seconds: float) -> None:
        async with self._server_is_up:
            self.faults[RESTART] += await self._rig.server.kill()
            await asyncio.sleep(seconds)
            await self._rig.server.start()

    async def _harm(self, fault: str, seconds: float) -> None:
        place = await self._unharmed.get()
        self._inspect(place)
        if worker := self._workers.pop(place, None):
            self.faults[fault] += 1
            if fault == FREEZE:
                worker.send(signal.SIGSTOP)
                await asyncio.sleep(HEARTBEAT_TIMEOUT + 1 + seconds)
                worker.send(signal.SIGCONT)
                self._workers[place] = worker
            elif fault == DRAIN:
                await self._drain(worker)
            else:
                await worker.end()
        if place not in self._workers:
            await self._hire(place)
        self._unharmed.put_nowait(place)

    async def _drain(self, worker: Process) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(worker.end(signal.SIGTERM), EXIT_TIMEOUT)
        if worker.status != 0:
            how = f"took over {EXIT_TIMEOUT} s" if worker.status is None else f"exited with {worker.status}"
            self.mishaps.append(f"A draining worker {how}: {worker.last_words}")
            await worker.end()

    async def _hire(self, place: int) -> None:
        start = partial(
            self._rig.worker,
            QUEUE,
            "benchmarks.chaos.agents",
            heartbeat_timeout=HEARTBEAT_TIMEOUT,
            drain_timeout=DRAIN_TIMEOUT,
            max_history_events=HISTORY_EVENTS[place % len(HISTORY_EVENTS)],
        )
        try:
            self._workers[place] = await start()
        except BenchmarkError:  # A worker won't start while the server is down.
            async with self._server_is_up:
                self._workers[place] = await start()

    def _inspect(self, place: int) -> None:
        if (worker := self._workers[place]).status is not None:
            self.mishaps.append(f"A worker exited by itself with {worker.status}: {worker.last_words}")
            del self._workers[place]
