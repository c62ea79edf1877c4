"""What both workers are given to do, on the paced provider. Each run's answer is checked."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from benchmarks.support.agents import READER
from benchmarks.support.paced_provider import Job
from endstop import Client

AT_ONCE = 20
REPLY_SECONDS = 10
LABELS = {"tenant": "acme"}


class Work(NamedTuple):
    """How much was done, and so must be in the database."""

    requests: int
    runs: int = 0
    turns: int = 0


async def _run(client: Client, job: Job) -> None:
    run = await client.start(READER.name, job.prompt, id=job.name, labels=LABELS)
    (await run.result()).unwrap()


async def short_runs(client: Client, name: str, size: float) -> Work:
    """Each has a model call, its tool, and an answer."""
    runs = round(200 * size)
    numbers = iter(range(runs))

    async def lane() -> None:
        for number in numbers:
            await _run(client, Job(f"{name}-{number}", (0, 0)))

    await asyncio.gather(*(lane() for _ in range(AT_ONCE)))
    return Work(2 * runs, runs=runs)


async def long_run(client: Client, name: str, size: float) -> Work:
    rounds = round(100 * size)
    await _run(client, Job(name, (0,) * (rounds + 1)))
    return Work(rounds + 1, runs=1)


async def turns(client: Client, name: str, size: float) -> Work:
    """Each turn is one reply, and the conversations stay open."""
    count = max(1, round(15 * size))

    async def talk(id: str) -> None:
        chat = client.conversation(id, READER.name, labels=LABELS)
        for _ in range(count):
            (await (await chat.send(Job(id, (0,)).prompt)).result()).unwrap()

    await asyncio.gather(*(talk(f"{name}-{number}") for number in range(AT_ONCE)))
    return Work(AT_ONCE * count, turns=AT_ONCE * count)


async def paced_runs(client: Client, name: str, size: float) -> Work:
    """They begin one after another, or all their rows would share a few transactions."""
    runs = round(40 * size)

    async def begin(number: int) -> None:
        await asyncio.sleep(REPLY_SECONDS * number / runs)
        await _run(client, Job(f"{name}-{number}", (REPLY_SECONDS, REPLY_SECONDS)))

    await asyncio.gather(*map(begin, range(runs)))
    return Work(2 * runs, runs=runs)


Workload = Callable[[Client, str, float], Awaitable[Work]]
WORKLOADS: dict[str, Workload] = {"short": short_runs, "long": long_run, "turns": turns, "paced": paced_runs}
