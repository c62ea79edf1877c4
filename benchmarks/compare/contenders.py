"""Each contender's worker, and how a task is given to it."""

import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from benchmarks.compare.environments import python_of
from benchmarks.compare.workers.serving import WORKFLOW
from benchmarks.support import agents
from benchmarks.support.process import Process
from benchmarks.support.rig import Rig

ENDSTOP, FLOOR = "endstop", "floor"
PEERS = {"pydantic-ai": "pydantic_peer", "openai-agents": "openai_peer"}
TITLES = {ENDSTOP: "Endstop", "pydantic-ai": "Pydantic AI", "openai-agents": "OpenAI Agents", FLOOR: "Floor"}


@dataclass(frozen=True)
class Contender:
    """`run` takes a run's id and its prompt, and gives its answer."""

    name: str
    worker: Process
    run: Callable[[str, str], Awaitable[str]]


async def enter(rig: Rig, name: str, queue: str | None = None, *, streams: bool = False) -> Contender:
    """Endstop always streams. A peer does so only if it is told to."""
    client = rig.client(queue := queue or name)

    async def as_agent(id: str, prompt: str) -> str:
        return (await (await client.start(agents.READER, prompt, id=id)).result()).unwrap()

    async def as_workflow(id: str, prompt: str) -> str:
        return str(await rig.temporal.execute_workflow(WORKFLOW, prompt, id=id, task_queue=queue))

    if name == ENDSTOP:
        return Contender(name, await rig.worker(queue, agents.__name__), as_agent)
    rig.env |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "BENCHMARK_STREAMS": "1" if streams else ""}
    module, python = (PEERS[name], python_of(name)) if name in PEERS else (FLOOR, sys.executable)
    return Contender(name, await rig.spawn(f"benchmarks.compare.workers.{module}", queue, python=python), as_workflow)
