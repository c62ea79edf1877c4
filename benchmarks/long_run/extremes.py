"""Runs at the edges of size and of placement. Each says in a sentence how it went."""

import asyncio
import time
from collections import Counter

from benchmarks.long_run import counting_worker
from benchmarks.support import agents
from benchmarks.support.history import executions, history_bytes
from benchmarks.support.process import BenchmarkError
from benchmarks.support.provider import ProviderProcess
from benchmarks.support.report import figure
from benchmarks.support.rig import Rig
from benchmarks.support.workload import Task

TIME_LIMIT = 600
# Just under the size past which the model would get an excerpt.
LARGE_PAGE = 30_000


async def large_prompt(rig: Rig, provider: ProviderProcess, steps: int, size: int) -> str:
    task = Task("prompt", steps)
    await rig.worker(task.name, agents.__name__)
    seconds = await _finish(rig, provider, task, size)
    if min(arrival.size for arrival in await provider.arrivals(task)) < size:
        raise BenchmarkError("A request lacked part of the prompt.")
    history = await history_bytes(rig.temporal, task.name)
    return (
        f"A prompt of {size // 1000:,} KB, then {steps} steps: {figure(seconds)} s, "
        f"{figure(history / 1e6)} MB of history."
    )


async def carried_transcript(rig: Rig, provider: ProviderProcess, size: int) -> str:
    # History grows a little faster than the transcript, and the run needs some steps after it has continued.
    task = Task("carry", steps=size * 13 // 10 // LARGE_PAGE + 3, page_bytes=LARGE_PAGE)
    await rig.worker(task.name, agents.__name__, max_history_bytes=size * 12 // 10)
    seconds = await _finish(rig, provider, task)
    chain, arrivals = await executions(rig.temporal, task.name), await provider.arrivals(task)
    before = [arrival for arrival in arrivals if arrival.time < chain[-1].started_at]
    if not before or before[-1].size < size:
        raise BenchmarkError(f"The run never continued as new with {size:,} bytes.")
    last, first = arrivals[len(before) - 1 : len(before) + 1]
    return (
        f"A transcript of {figure(last.size / 1e6)} MB crossed continue-as-new whole, with "
        f"{figure(first.time - last.time)} s between two requests. {task.steps} steps: {figure(seconds)} s, "
        f"{figure(sum(execution.size for execution in chain) / 1e6)} MB of history."
    )


async def two_workers(rig: Rig, provider: ProviderProcess, steps: int, dispatch: str) -> str:
    task = Task(dispatch, steps)
    workers = await asyncio.gather(*(rig.spawn(counting_worker.__name__, task.name, dispatch) for _ in range(2)))
    seconds = await _finish(rig, provider, task)
    first, second = [Counter(await worker.ask()) for worker in workers]
    both, history = first + second, await history_bytes(rig.temporal, task.name)
    shares = [requests["RespondActivityTaskCompleted"] for requests in (first, second)]
    if not any(shares):
        raise BenchmarkError("The workers' requests weren't counted.")
    return (
        f"{steps} steps on two workers with {dispatch} activities, split {shares[0]} to {shares[1]}: "
        f"{figure(seconds)} s, {figure(history / 1e6)} MB of history, "
        f"{both['QueryWorkflow'] / steps:.2f} "
        f"queries and {both['RecordActivityTaskHeartbeat'] / steps:.2f} heartbeats a step."
    )


async def _finish(rig: Rig, provider: ProviderProcess, task: Task, prompt_size: int = 0) -> float:
    """The seconds that the task takes on the queue of its own name."""
    began = time.perf_counter()
    run = await rig.client(task.name).start(agents.READER, task.prompt(prompt_size), id=task.name)
    agents.check_answer(task, await asyncio.wait_for(run.result(), TIME_LIMIT))
    seconds = time.perf_counter() - began
    if not await provider.saw_every_page(task):
        raise BenchmarkError(f"Task {task.name} didn't send each result in full, in one request a step.")
    return seconds
