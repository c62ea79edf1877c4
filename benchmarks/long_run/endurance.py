"""One long run, with its worker killed along the way."""

import asyncio
import time
from dataclasses import dataclass
from itertools import pairwise

from benchmarks.long_run import agents
from benchmarks.support.agents import check_answer
from benchmarks.support.history import executions
from benchmarks.support.process import BenchmarkError
from benchmarks.support.provider import Arrival, ProviderProcess
from benchmarks.support.report import figure, table
from benchmarks.support.rig import open_rig
from benchmarks.support.workload import Task

QUEUE = "endurance"
SAMPLE_EVERY = 0.1
LONGEST_SILENCE = 120


@dataclass(frozen=True)
class Endurance:
    """`seconds` is from the first request to the last, and `paused` is the part that recoveries took."""

    steps: int
    seconds: float
    paused: float
    history_bytes: int
    peak_memory: int
    kills: int
    executions: int
    summaries: int


async def endure(steps: int, steps_per_kill: int, window: int) -> Endurance:
    task, kills = Task("endurance", steps), steps // steps_per_kill
    # All fall in the first half. Spread evenly, they would keep every worker too young to show a leak.
    kill_at = [number * steps_per_kill // 2 for number in range(kills, 0, -1)]
    arrivals: list[Arrival] = []
    outages: list[tuple[float, float]] = []
    async with open_rig() as rig:
        provider = await ProviderProcess.start(rig, window)
        worker, peak, began = await rig.worker(QUEUE, agents.__name__), 0, time.time()
        agent = agents.READER.with_(context_window=window)
        run = await rig.client(QUEUE).start(agent, task.prompt(), id=task.name)
        result = asyncio.create_task(run.result())
        while not result.done():
            await asyncio.wait([result], timeout=SAMPLE_EVERY)
            arrivals += await provider.arrivals(task, len(arrivals))
            peak = max(peak, worker.memory)
            if time.time() - (arrivals[-1].time if arrivals else began) > LONGEST_SILENCE:
                raise BenchmarkError(f"The run stalled after {len(arrivals)} requests.\n{worker.last_words}")
            if kill_at and arrivals and arrivals[-1].page >= kill_at[-1]:
                kill_at.pop()
                await worker.end()
                killed_at, worker = time.time(), await rig.worker(QUEUE, agents.__name__)
                outages.append((killed_at, time.time()))
        check_answer(task, result.result())
        chain = await executions(rig.temporal, task.name)

    if kill_at or {arrival.page for arrival in arrivals if not arrival.is_summary} != set(range(steps + 1)):
        raise BenchmarkError("The run skipped a page, or ended before its kills.")
    gaps = pairwise(arrival.time for arrival in arrivals)
    return Endurance(
        steps=steps,
        seconds=arrivals[-1].time - arrivals[0].time,
        paused=sum(end - start for start, end in gaps if any(start < up and end > down for down, up in outages)),
        history_bytes=sum(execution.size for execution in chain),
        peak_memory=peak,
        kills=len(outages),
        executions=len(chain),
        summaries=sum(arrival.is_summary for arrival in arrivals),
    )


def compare(short: Endurance, long: Endurance) -> str:
    def judged(run: Endurance) -> dict[str, float]:
        return {
            "Time a step, without recoveries (ms)": 1000 * (run.seconds - run.paused) / run.steps,
            "Time a step, with recoveries (ms)": 1000 * run.seconds / run.steps,
            "History a step, over all executions (KB)": run.history_bytes / 1000 / run.steps,
            "Worker's peak memory (MB)": run.peak_memory / 1e6,
        }

    rows = []
    for (title, base), value in zip(judged(short).items(), judged(long).values(), strict=True):
        rows.append([title, figure(base), figure(value), figure(value / base)])
    for count in ("kills", "executions", "summaries"):
        rows.append([count.capitalize(), f"{getattr(short, count):,}", f"{getattr(long, count):,}", ""])
    return table(["", f"{short.steps:,} steps", f"{long.steps:,} steps", "Ratio"], rows)
