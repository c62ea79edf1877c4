"""One workload on one contender: measured, then checked."""

import asyncio
import itertools
import time
from dataclasses import dataclass
from typing import NamedTuple

from temporalio.api.enums.v1 import EventType

from benchmarks.compare.contenders import FLOOR, Contender
from benchmarks.support.history import history_bytes
from benchmarks.support.process import BenchmarkError
from benchmarks.support.provider import ProviderProcess
from benchmarks.support.rig import Rig
from benchmarks.support.workload import Task

TIME_LIMIT = 300

_serials = itertools.count(1)


class Load(NamedTuple):
    runs: int
    steps: int


@dataclass(frozen=True)
class Trial:
    """Totals over the load's runs, which all start at once."""

    contender: str
    load: Load
    seconds: float
    worker_cpu: float
    provider_cpu: float
    history_bytes: int


async def measure(rig: Rig, provider: ProviderProcess, contender: Contender, load: Load) -> Trial:
    tasks = [Task(f"{contender.name}-{next(_serials)}", load.steps) for _ in range(load.runs)]

    def clocks() -> tuple[float, float, float]:
        return time.perf_counter(), contender.worker.cpu, provider.process.cpu

    before = clocks()
    try:
        async with asyncio.timeout(TIME_LIMIT):
            answers = await asyncio.gather(*(contender.run(task.name, task.prompt()) for task in tasks))
    except Exception as error:
        raise BenchmarkError(f"{contender.name} failed: {error!r}\n{contender.worker.last_words}") from error
    seconds, worker_cpu, provider_cpu = (now - then for now, then in zip(clocks(), before, strict=True))

    for task, answer in zip(tasks, answers, strict=True):
        worked = _ran_activities(rig, task) if contender.name == FLOOR else provider.saw_every_page(task)
        if not await worked or answer != task.answer:
            raise BenchmarkError(f"{task.name} didn't do exactly the work asked. It answered {answer!r}.")
    history = sum([await history_bytes(rig.temporal, task.name) for task in tasks])
    return Trial(contender.name, load, seconds, worker_cpu, provider_cpu, history)


async def _ran_activities(rig: Rig, task: Task) -> bool:
    events = (await rig.temporal.get_workflow_handle(task.name).fetch_history()).events
    completed = sum(event.event_type == EventType.EVENT_TYPE_ACTIVITY_TASK_COMPLETED for event in events)
    return completed == 2 * task.steps + 1
