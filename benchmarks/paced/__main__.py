"""What a round costs at a model's real pace: Endstop, and its peers with and without streaming.

Twenty runs at once each get three rounds, of a scripted reply of 10 s and 200 chunks and its tool, and then an
instant answer. Nobody watches. What as many runs of that answer alone cost is taken off, which leaves the rounds.
Each contender is warmed up first. Endstop and the peers that don't stream leave the cores mostly idle, so they run side
by side, each on a server of its own. A peer that streams runs alone. A trial counts only if the provider had one
request for each reply, streamed or not as its row says.

Actions are the server's `action` metric. CPU is a process's user
and system time, and the server's includes what it spends idle.
"""

import argparse
import asyncio
from collections import Counter
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from itertools import product
from statistics import median
from typing import NamedTuple, Self

from benchmarks.compare import contenders
from benchmarks.compare.contenders import ENDSTOP, PEERS, TITLES, Contender
from benchmarks.support import paced_provider
from benchmarks.support.paced_provider import Arrival, Job
from benchmarks.support.process import BenchmarkError, Process
from benchmarks.support.report import figure, machine, progress, spread, table
from benchmarks.support.rig import Rig, launch, open_rig
from benchmarks.support.server import SERVERS

STREAMING = "+streaming"
NAMES = [ENDSTOP, *(name + suffix for name in PEERS for suffix in ("", STREAMING))]
ROUNDS = (10, 10, 10)


class Cost(NamedTuple):
    actions: float
    server_ms: float
    worker_ms: float


async def trial(rig: Rig, provider: Process, contender: Contender, jobs: list[Job], *, streams: bool) -> Cost:
    def totals() -> Cost:
        return Cost(rig.server.actions, 1000 * rig.server.cpu, 1000 * contender.worker.cpu)

    before = totals()
    try:
        async with asyncio.timeout(120):
            await asyncio.gather(*(contender.run(job.name, job.prompt) for job in jobs))
    except Exception as error:
        raise BenchmarkError(f"{contender.name} failed: {error!r}\n{contender.worker.last_words}") from error
    await asyncio.sleep(1.2)  # The server publishes its counts once a second.
    cost = Cost(*((now - then) / len(jobs) for now, then in zip(totals(), before, strict=True)))
    requests = Counter((arrival.job, arrival.is_streamed) for arrival in map(Arrival._make, await provider.ask()))
    if any(requests[job.name, streams] != len(job.replies) for job in jobs):
        raise BenchmarkError(f"{contender.name} didn't make one request for each reply, with stream={streams}.")
    return cost


@dataclass
class Track:
    """A server and a provider for one contender at a time, since even an idle worker's polls cost a server."""

    rig: Rig
    provider: Process

    @classmethod
    async def open(cls, stack: AsyncExitStack, kind: str) -> Self:
        rig = await stack.enter_async_context(open_rig(settings=SERVERS[kind]))
        provider = await rig.spawn(paced_provider.__name__)
        rig.env |= provider.greeting
        return cls(rig, provider)


async def heat(tracks: list[Track], names: list[str], repeat: int, runs: int) -> list[Cost]:
    """One trial of each of these. Their replies end at different moments, so that they seldom want a core at once."""
    together = asyncio.Barrier(len(names))

    async def one(place: int, track: Track, name: str) -> Cost:
        queue = f"{name}-{repeat}"
        contender = await contenders.enter(track.rig, name.removesuffix(STREAMING), queue, streams=STREAMING in name)
        each_run = partial(trial, track.rig, track.provider, contender, streams=name == ENDSTOP or STREAMING in name)

        async def in_turn(jobs: list[Job], span: float) -> Cost:
            await together.wait()
            await asyncio.sleep(span * place / len(names))
            return await each_run(jobs)

        await each_run([Job(f"{queue}-warm-{n}", (0, 0)) for n in range(5)])
        bare = await in_turn([Job(f"{queue}-bare-{n}", (0,)) for n in range(runs)], len(names))
        whole = await in_turn([Job(f"{queue}-{n}", (*ROUNDS, 0)) for n in range(runs)], ROUNDS[0])
        await contender.worker.end()
        return Cost(*((more - less) / len(ROUNDS) for more, less in zip(whole, bare, strict=True)))

    return await asyncio.gather(*map(one, range(len(names)), tracks, names))


async def race(kind: str, options: argparse.Namespace) -> str:
    costs: dict[str, list[Cost]] = {name: [] for name in options.only}
    light = [name for name in costs if STREAMING not in name and not options.alone]
    heats = [*filter(None, [light]), *([name] for name in costs if name not in light)]
    async with AsyncExitStack() as stack:
        tracks = [await Track.open(stack, kind) for _ in heats[0]]
        for repeat, names in product(range(options.repeats), heats):
            for name, cost in zip(names, await heat(tracks, names, repeat, options.runs), strict=True):
                costs[name].append(cost)
                progress(f"{kind}, {name}: {', '.join(map(figure, cost))}")
    return summary(kind, costs)


def summary(kind: str, costs: dict[str, list[Cost]]) -> str:
    ours, rows = costs.get(ENDSTOP), []
    for name, trials in costs.items():
        title = TITLES[name.removesuffix(STREAMING)] + (", streaming" if STREAMING in name else "")
        columns = list(zip(*trials, strict=True))
        ratios = (
            [median(own) / median(its) for own, its in zip(zip(*ours, strict=True), columns, strict=True)]
            if ours
            else []
        )
        rows.append([title, *map(spread, columns), " / ".join(f"{ratio:.2f}" for ratio in ratios)])
    return table(
        [f"a round, {kind} server", "actions", "server CPU (ms)", "worker CPU (ms)", "Endstop's over these"], rows
    )


async def main(options: argparse.Namespace) -> None:
    for kind in options.servers:
        print(await race(kind, options), end="\n\n", flush=True)
    print(f"On {await machine()}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.paced", description=__doc__.partition("\n")[0])
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES, help="the contenders to run")
    parser.add_argument("--servers", nargs="+", choices=SERVERS, default=list(SERVERS))
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--alone", action="store_true", help="run one contender at a time")
    launch(main(parser.parse_args()))
