"""Many watchers of one run. They are in a process of their own, so that its memory is theirs alone."""

import asyncio
import sys
import time
from typing import NamedTuple

import psutil

from benchmarks.support import child
from benchmarks.support.agents import READER, check_answer
from benchmarks.support.process import BenchmarkError
from benchmarks.support.provider import ProviderProcess
from benchmarks.support.rig import Rig
from benchmarks.support.workload import Task
from endstop import Client
from endstop.records.events import AnswerDelta, TextDelta, TextReset

QUEUE = "watched"
STEPS = 100


class Watched(NamedTuple):
    """`lag` is the seconds from the run's end to that of its last watcher, and `memory` their process's peak bytes."""

    lag: float
    memory: int


async def measure(rig: Rig, watchers: int, repeats: int) -> list[Watched]:
    """Each repeat has a new process, whose watchers follow a run from its start."""
    env = dict(rig.env)
    provider = await ProviderProcess.start(rig)
    worker = await rig.worker(QUEUE, "benchmarks.support.agents")
    found = []
    for repeat in range(repeats):
        process = await rig.spawn(__name__, f"watched-{repeat}", str(watchers))
        found.append(Watched(*process.greeting))
        await process.end()
    await asyncio.gather(worker.end(), provider.process.end())
    rig.env = env
    return found


async def watch(id: str, watchers: int) -> Watched:
    client, task, peak = await Client.connect(task_queue=QUEUE), Task(id, STEPS), 0
    run = await client.start(READER, task.prompt(), id=id)

    async def follow() -> tuple[list[int], float]:
        events = Client(client.temporal).get(id).events()
        return [
            event.cursor async for event in events if not isinstance(event, TextDelta | AnswerDelta | TextReset)
        ], time.time()

    following = asyncio.gather(*(follow() for _ in range(watchers)))
    while not following.done():
        await asyncio.wait([following], timeout=0.05)
        peak = max(peak, psutil.Process().memory_info().rss)
    check_answer(task, await run.result())
    journal = list(range(1, (await run.status()).cursor + 1))
    if any(cursors != journal for cursors, _ in following.result()):
        raise BenchmarkError("A watcher didn't see every event once and in order.")
    ended_at = (await client.temporal.get_workflow_handle(id).describe()).close_time
    assert ended_at, "the run has a result"
    return Watched(max(done_at for _, done_at in following.result()) - ended_at.timestamp(), peak)


if __name__ == "__main__":
    child.ready(asyncio.run(watch(sys.argv[1], int(sys.argv[2]))))
