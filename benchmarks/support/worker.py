"""An Endstop worker as a process. Its arguments: a task queue, a module with `AGENTS`, options as JSON."""

import asyncio
import importlib
import json
import sys
from importlib.metadata import version
from typing import Any

from benchmarks.support import child
from endstop import Client, Worker
from endstop.models.routing import preload


async def serve(queue: str, module: str, options: dict[str, Any]) -> None:
    agents = importlib.import_module(module).AGENTS
    # The worker would load its SDKs after it has begun to run, and so be announced before it polls.
    for agent in agents:
        preload(agent.model)
    worker = Worker(await Client.connect(task_queue=queue), agents, **options)
    serving = asyncio.create_task(worker.run())
    while not worker.is_running and not serving.done():
        await asyncio.sleep(0.01)
    if not serving.done():
        child.ready({name: version(name) for name in ("endstop", "temporalio", "openai")})
    await serving


if __name__ == "__main__":
    asyncio.run(serve(sys.argv[1], sys.argv[2], json.loads(sys.argv[3])))
