"""Workers in processes of their own, to be killed. Run as a module, this is that process.

The first release runs this file too, so it may use only that release's public names.
"""

import asyncio
import importlib
import json
import sys

from endstop import AgentConfig, Client, Worker
from tests.support.process import Parent, Process


class WorkerProcess(Process):
    """Serves the agents of `module`, or with the option `dispatch=[name, model]` a model."""

    def __init__(self, module, folder, options, release=None):
        super().__init__([__name__, module or "", json.dumps(options)], folder, release)


async def main(module, options):
    parent = Parent()
    client = await Client.connect()
    if dispatch := options.pop("dispatch", None):
        worker = Worker.for_model(client, *dispatch, **options)
    else:
        agents = [each for each in vars(importlib.import_module(module)).values() if isinstance(each, AgentConfig)]
        worker = Worker(client, agents, **options)
    serving = asyncio.create_task(worker.run())
    while not worker.is_running and not serving.done():
        await asyncio.sleep(0.01)
    parent.ready()
    await serving


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], json.loads(sys.argv[2])))
