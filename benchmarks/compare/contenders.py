"""Each contender's worker, and how a task is given to it."""

import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from benchmarks.compare.environments import python_of
from benchmarks.compare.workers.serving import WORKFLOW
from benchmarks.support import agents
from benchmarks.support.process import Process
from benchmarks.support.rig import Rig
from benchmarks.support.workload import Task

ENDSTOP, FLOOR = "endstop", "floor"
PEERS = {"pydantic-ai": "pydantic_peer", "openai-agents": "openai_peer"}
TITLES = {ENDSTOP: "Endstop", "pydantic-ai": "Pydantic AI", "openai-agents": "OpenAI Agents", FLOOR: "Floor"}


@dataclass(frozen=True)
class Contender:
    """`run` does a task as a run with the task's name, and gives its answer."""

    name: str
    worker: Process
    run: Callable[[Task], Awaitable[str]]


async def enter(rig: Rig, name: str) -> Contender:
    client = rig.client(name)

    async def as_agent(task: Task) -> str:
        return (await (await client.start(agents.READER, task.prompt(), id=task.name)).result()).unwrap()

    async def as_workflow(task: Task) -> str:
        return str(await rig.temporal.execute_workflow(WORKFLOW, task.prompt(), id=task.name, task_queue=name))

    if name == ENDSTOP:
        return Contender(name, await rig.worker(name, agents.__name__), as_agent)
    rig.env["OPENAI_AGENTS_DISABLE_TRACING"] = "1"
    module, python = (PEERS[name], python_of(name)) if name in PEERS else (FLOOR, sys.executable)
    return Contender(name, await rig.spawn(f"benchmarks.compare.workers.{module}", name, python=python), as_workflow)
