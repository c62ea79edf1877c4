"""The measurements. Each gives figures that were taken once in each trial."""

import argparse
import asyncio
import random
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from uuid import uuid4

from benchmarks.chat.deployment import Deployment
from benchmarks.compare.workers.serving import WORKFLOW
from benchmarks.support.paced_provider import Arrival
from benchmarks.support.process import BenchmarkError, Process
from benchmarks.support.relay import Relay
from benchmarks.support.report import progress
from benchmarks.support.rig import Rig
from benchmarks.support.workload import Task

BARE_QUEUE = "bare"
WAYS = ("Python", "serve")
WARM_UP = 3
# All in seconds. A pause of chance length comes before each timed message, so that none is in step with a poll.
PAUSES = (0.02, 0.1)
# The server publishes its counts once a second.
UNTIL_COUNTED = 1.3
# A stream isn't idle until what its last turn set off has died down.
UNTIL_IDLE = 2.0


@dataclass
class Measures:
    """`figures` are by what was measured, the deployment, and how it was watched. Times are in milliseconds."""

    rig: Rig
    provider: Process
    options: argparse.Namespace
    figures: defaultdict[tuple[str, ...], list[float]] = field(default_factory=lambda: defaultdict(list))
    kinds: defaultdict[tuple[str, ...], Counter[str]] = field(default_factory=lambda: defaultdict(Counter))

    async def round_trips(self, callers: dict[str, Process]) -> None:
        """The bare workflow, and the first text for each of `callers`. They take turns, so that a load slows all."""
        for repeat in range(self.options.repeats):
            chats = {(name, way): f"text-{way}-{repeat}" for name in callers for way in self.options.ways}
            for (name, way), id in chats.items():
                await callers[name].ask(["begin", [id], way])
            bare, texts = [], defaultdict(list)
            for number in range(1, 1 + WARM_UP + self.options.messages):
                await asyncio.sleep(random.uniform(*PAUSES))
                bare.append(await self._bare())
                for (name, way), id in chats.items():
                    await asyncio.sleep(random.uniform(*PAUSES))
                    texts[name, way].append(1000 * await callers[name].ask(["first_text", id, f"{id}-{number}"]))
            self.figures["bare",].append(statistics.median(bare[WARM_UP:]))
            for key, id in chats.items():
                await callers[key[0]].ask(["leave", [id]])
                times = texts[key][WARM_UP:]
                self.figures["median", *key].append(statistics.median(times))
                self.figures["p90", *key].append(statistics.quantiles(times, n=10, method="inclusive")[8])
            progress(f"Round trips, trial {repeat + 1}")

    async def bare_actions(self) -> None:
        async with self._counting(self.rig.temporal.namespace, ("instant", "a bare workflow"), 1):
            await self._bare()

    async def instant_replies(self, deployment: Deployment, caller: Process, repeat: int) -> None:
        await caller.ask(["begin", ids := [f"instant-{repeat}"], None])
        async with self._counting(deployment.namespace, ("instant", deployment.name), self.options.messages):
            for number in range(1, self.options.messages + 1):
                await caller.ask(["ask", ids, number, 0, False])
                await asyncio.sleep(random.uniform(*PAUSES))

    async def long_replies(self, deployment: Deployment, caller: Process, repeat: int, *, is_watched: bool) -> None:
        kind, seconds = "watched" if is_watched else "unwatched", self.options.reply_seconds
        ids = [f"{kind}-{deployment.namespace}-{repeat}-{number}" for number in range(self.options.replies)]
        await caller.ask(["begin", ids, "Python" if is_watched else None])
        async with self._counting(deployment.namespace, (kind, deployment.name), len(ids)):
            came_at = await caller.ask(["ask", ids, 1, seconds, is_watched])
        await caller.ask(["leave", ids])
        arrivals = [each for each in map(Arrival._make, await self.provider.ask()) if each.job in came_at]
        if len(arrivals) != len(ids):
            raise BenchmarkError(f"{len(ids)} messages made {len(arrivals)} requests.")
        lags = [came_at[each.job] - (each.time + seconds) for each in arrivals]
        self.figures["result", deployment.name, kind].append(1000 * statistics.median(lags))
        progress(f"Replies of {seconds:g} s, {kind}, {deployment.name}, trial {repeat + 1}")

    @asynccontextmanager
    async def idle_streams(self, deployment: Deployment) -> AsyncIterator[None]:
        """Count while the block runs, and for the rest of `idle_seconds`. Each trial is a stream, side by side.

        The streams have processes of their own, which reach Temporal through relays.
        """
        address = self.rig.server.address
        async with Relay(address).running() as python, Relay(address).running() as serve:
            relays = {"Python": python, "serve": serve}
            through = {way: relay.address for way, relay in relays.items()}
            caller = await deployment.caller(with_serve="serve" in self.options.ways, through=through)
            ids = {way: [f"idle-{way}-{each}" for each in range(self.options.repeats)] for way in self.options.ways}
            for way in ids:
                await caller.ask(["begin", ids[way], way])
            await asyncio.sleep(UNTIL_IDLE)
            before, began = {way: relays[way].requests for way in ids}, time.monotonic()
            yield
            await asyncio.sleep(began + self.options.idle_seconds - time.monotonic())
            minutes = (time.monotonic() - began) / 60
            for way in ids:
                each = (relays[way].requests - before[way]) / len(ids[way]) / minutes
                self.figures["idle", deployment.name, way].append(each)
            for id in (id for way in ids for id in ids[way]):  # A stream that has died would make no request either.
                await caller.ask(["first_text", id, f"{id}-1"])

    async def _bare(self) -> float:
        task, began = Task(uuid4().hex, steps=0), time.time()
        answer = await self.rig.temporal.execute_workflow(WORKFLOW, task.prompt(), id=task.name, task_queue=BARE_QUEUE)
        if answer != task.answer:
            raise BenchmarkError(f"The bare workflow ended with {answer!r}.")
        return 1000 * (time.time() - began)

    @asynccontextmanager
    async def _counting(self, namespace: str, key: tuple[str, ...], messages: int) -> AsyncIterator[None]:
        async def counts() -> Counter[str]:
            await asyncio.sleep(UNTIL_COUNTED)
            return await asyncio.to_thread(self.rig.server.actions_by_kind, namespace)

        before = await counts()
        yield
        made = await counts() - before
        self.figures[key].append(made.total() / messages)
        self.kinds[key].update({kind: count / messages / self.options.repeats for kind, count in made.items()})
