"""Workers in processes of their own, to be killed. Run as a module, this is that process."""

import asyncio
import importlib
import json
import os
import signal
import sys
from pathlib import Path

from endstop import AgentConfig, Client, Worker

ROOT = Path(__file__).parents[2]


class WorkerProcess:
    """Serves the agents of `module`, or with the option `dispatch=[name, model]` a model.

    It inherits the environment, and `TEST_FOLDER` names `folder`.
    """

    def __init__(self, module, folder, options):
        self._arguments = [module or "", json.dumps(options)]
        self._env = os.environ | {"TEST_FOLDER": str(folder)}
        self.process = None

    @property
    def pid(self):
        return self.process.pid

    async def start(self):
        command = [sys.executable, "-m", __name__, *self._arguments]
        self.process = await asyncio.create_subprocess_exec(
            *command, cwd=ROOT, env=self._env, stdout=asyncio.subprocess.PIPE
        )
        assert await self.process.stdout.readline() == b"polling\n"
        return self

    async def kill(self, how=signal.SIGKILL):
        """Its exit status."""
        if self.process and self.process.returncode is None:
            self.process.send_signal(how)
        return self.process and await self.process.wait()


async def main(module, options):
    client = await Client.connect()
    if dispatch := options.pop("dispatch", None):
        worker = Worker.for_model(client, *dispatch, **options)
    else:
        agents = [each for each in vars(importlib.import_module(module)).values() if isinstance(each, AgentConfig)]
        worker = Worker(client, agents, **options)
    serving = asyncio.create_task(worker.run())
    while not worker.is_running and not serving.done():
        await asyncio.sleep(0.01)
    print("polling", flush=True)
    await serving


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], json.loads(sys.argv[2])))
