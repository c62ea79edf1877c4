"""Each situation in which finished work could be thrown away. All have one worker on its defaults, but the deploy."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from benchmarks.pressure import agents
from benchmarks.support import agents as other_agents
from benchmarks.support import server, tool_log
from benchmarks.support.paced_provider import ENDLESS, Arrival, Job
from benchmarks.support.process import Process
from benchmarks.support.rig import Rig, until
from endstop import Budget, RunHandle

QUEUE = "pressure"
[AGENT] = agents.AGENTS


@dataclass
class Finding:
    text: str
    is_sound: bool


@dataclass
class Stage:
    rig: Rig
    provider: Process
    began: float = 0
    jobs: list[Job] = field(default_factory=list)

    async def worker(self, module: str = agents.__name__) -> Process:
        return await self.rig.worker(QUEUE, module)

    async def start(self, runs: int, *script: Any, agent: Any = AGENT.name) -> list[RunHandle[Any]]:
        self.began, client = self.began or time.monotonic(), self.rig.client(QUEUE)
        self.jobs += (jobs := [Job(f"run-{len(self.jobs) + n}", *script) for n in range(runs)])
        return await asyncio.gather(*(client.start(agent, job.prompt, id=job.name) for job in jobs))

    async def judge(self, runs: list[RunHandle[Any]]) -> Finding:
        """From the provider's log and the tools' own: each reply was asked for once, and each result reached it."""
        endings = Counter(result.ending for result in await asyncio.gather(*(run.result() for run in runs)))
        seconds = time.monotonic() - self.began
        arrivals = [Arrival(*each) for each in await self.provider.ask()]
        answered = [each for each in arrivals if each.status == 200]
        needed = sum(len(job.replies) for job in self.jobs)
        lost = len({each.job for each in answered if any(result != agents.DONE for result in each.results)})
        is_sound = (endings["success"], len(answered), lost) == (len(runs), needed, 0)
        is_sound &= len(tool_log.read(self.rig.folder)) == needed - len(runs)
        refused = f", {len(arrivals) - len(answered)} refused" if len(arrivals) > len(answered) else ""
        counts = f"{len(answered):,} requests for {needed:,}{refused}; {lost} results lost; {seconds:.0f} s"
        return Finding(f"{endings['success']} of {len(runs)} succeed; {counts}", is_sound)


async def computing(stage: Stage) -> Finding:
    await stage.worker()
    return await stage.judge(await stage.start(20, (2, 2), 20, "compute"))


async def streaming(runs: int, stage: Stage) -> Finding:
    await stage.worker()
    return await stage.judge(await stage.start(runs, (20, 10), 40, "quick"))


async def server_away(seconds: float, stage: Stage) -> Finding:
    """It goes while ten tools and ten replies run."""
    await stage.worker()
    runs = await stage.start(10, (0, 1), 20, "slow") + await stage.start(10, (12, 1), 20, "quick")
    await until(lambda: len(tool_log.read(stage.rig.folder)) == 10)
    await asyncio.sleep(3.5)  # So that it is away when the first heartbeats are due.
    await stage.rig.server.kill()
    await asyncio.sleep(seconds)
    await stage.rig.server.start()
    return await stage.judge(runs)


async def provider_down(seconds: float, budget: Budget | None, stage: Stage) -> Finding:
    await stage.worker()
    await stage.provider.ask(seconds)
    agent = AGENT.with_(budget=budget) if budget else AGENT.name
    return await stage.judge(await stage.start(50, (1, 1), 20, "quick", agent=agent))


async def throttled(stage: Stage) -> Finding:
    await stage.worker()
    return await stage.judge(await stage.start(60, (10, 2), 20, "slow"))


async def rolling_deploy(stage: Stage) -> Finding:
    await asyncio.gather(stage.worker(other_agents.__name__), stage.worker())
    return await stage.judge(await stage.start(10, (1, 1), 20, "quick"))


async def signals(stage: Stage) -> Finding:
    [run] = await stage.start(1, (1,))
    handle = stage.rig.temporal.get_workflow_handle(run.id)
    for number in range(9_500):
        await handle.signal("steer", f"Message {number}.")
    await run.cancel()
    await stage.worker()
    began = time.monotonic()
    async with asyncio.timeout(90):
        ending = (await run.result()).ending
    return Finding(f"{ending} after {time.monotonic() - began:.0f} s", ending == "cancelled")


async def endless(stage: Stage) -> Finding:
    worker = await stage.worker()
    idle = peak = worker.memory
    [run] = await stage.start(1, (ENDLESS,))
    ended = asyncio.create_task(run.result())
    while not ended.done() and peak - idle < 1e9:
        peak = max(peak, worker.memory)
        await asyncio.sleep(0.02)
    ending = "still running" if ended.cancel() else ended.result().ending
    return Finding(f"{ending}; the worker grew by {(peak - idle) / 1e6:.0f} MB", ending == "output_truncated")


@dataclass(frozen=True)
class Situation:
    """One that mostly `waits` can run beside the others that do."""

    title: str
    play: Callable[[Stage], Awaitable[Finding]]
    settings: Mapping[str, str] = field(default_factory=lambda: server.DEFAULT)
    waits: bool = False


LOAD = "runs stream 40 chunks a second for 20 s, then a tool and a 10 s reply"
SITUATIONS = {
    "computing": Situation("20 sync tools, each 0.6 s of plain Python", computing),
    "200": Situation(f"200 {LOAD}", partial(streaming, 200)),
    "200-tuned": Situation("the same, on the tuned server", partial(streaming, 200), server.TUNED),
    "600": Situation("the same, with 600 runs", partial(streaming, 600)),
    "signals": Situation("9,500 signals and a cancel wait for a worker", signals),
    "endless": Situation("an endless reply", endless),
    "deploy": Situation("one of two workers lacks the agent", rolling_deploy, waits=True),
    "throttled": Situation(
        "the namespace gets 20 requests a second", throttled, server.DEFAULT | {"frontend.namespaceRPS": "20"}, True
    ),
    "away-4": Situation("the server is away for 4 s", partial(server_away, 4), waits=True),
    "away-60": Situation("the server is away for 60 s", partial(server_away, 60), waits=True),
    "down-10": Situation("the provider answers 503 for 10 s", partial(provider_down, 10, None), waits=True),
    "down-60": Situation("the provider answers 503 for 60 s", partial(provider_down, 60, None), waits=True),
    "down-600": Situation(
        "503 for ten minutes, under `max_outage`", partial(provider_down, 600, Budget(max_outage=900)), waits=True
    ),
}
