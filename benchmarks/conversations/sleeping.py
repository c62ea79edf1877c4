"""What runs cost while they sleep, against the same worker and server with no runs."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from benchmarks.conversations.agents import SLEEPER
from benchmarks.support.process import BenchmarkError, Process
from benchmarks.support.report import progress, table
from benchmarks.support.rig import Rig

T = TypeVar("T")

QUEUE = "sleeping"
WATCH_SECONDS = 20
# The server checks on each task once its time-out has passed, though the task has long since ended.
SETTLE_SECONDS = 15
AT_ONCE = 20


async def sleeping_runs(rig: Rig, count: int) -> str:
    worker, client = await rig.worker(QUEUE, "benchmarks.conversations.agents"), rig.client(QUEUE)
    rows = [await _watch(rig, worker, [])]

    async def put_to_sleep(id: str) -> None:
        run = await client.start(SLEEPER.name, "Sleep for a day.", id=id)
        while (status := await run.status()).state != "waiting" or not status.waits:
            if status.state == "ended":
                raise BenchmarkError(f"{id} ended with {status.ending}.")
            await asyncio.sleep(0.5)

    await for_each(put_to_sleep, ids := [f"sleeper-{number}" for number in range(count)])
    progress(f"{count:,} runs are asleep")
    rows.append(await _watch(rig, worker, ids))
    await worker.end()
    head = ("runs asleep", "events", "events added", "worker's CPU s", "server's CPU s", "worker's MB")
    return f"Runs in `sleep`, over {WATCH_SECONDS} s\n\n{table(head, rows)}"


async def _watch(rig: Rig, worker: Process, ids: Sequence[str]) -> list[str]:
    async def length(id: str) -> int:
        return (await rig.temporal.get_workflow_handle(id).describe()).history_length

    # The events are counted outside the time that is watched, since counting them keeps the server busy.
    events = sum(await for_each(length, ids))
    await asyncio.sleep(SETTLE_SECONDS)
    worker_cpu, server_cpu = worker.cpu, rig.server.cpu
    await asyncio.sleep(WATCH_SECONDS)
    used = [f"{seconds:.2f}" for seconds in (worker.cpu - worker_cpu, rig.server.cpu - server_cpu)]
    added = sum(await for_each(length, ids)) - events
    return [f"{len(ids):,}", f"{events:,}", f"{added:,}", *used, f"{worker.memory / 1e6:.0f}"]


async def for_each(work: Callable[[str], Awaitable[T]], ids: Sequence[str]) -> list[T]:
    places = asyncio.Semaphore(AT_ONCE)

    async def do(id: str) -> T:
        async with places:
            return await work(id)

    return await asyncio.gather(*map(do, ids))
