"""A Temporal server with a database of its own, and the processes around it. All end with the benchmark."""

import asyncio
import itertools
import json
import os
import signal
import sys
import tempfile
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from contextlib import asynccontextmanager, nullcontext
from pathlib import Path
from typing import Any, NoReturn

from temporalio import client as temporal
from temporalio.runtime import Runtime, TelemetryConfig

from benchmarks.support.process import BenchmarkError, Process
from benchmarks.support.server import TUNED, MeasuredServer
from endstop import Client

# No process may find the user's own keys, server, collector or proxy.
FOREIGN = ("ANTHROPIC_", "OPENAI_", "TEMPORAL_", "ENDSTOP_", "OTEL_", "LOGFIRE_")


class Rig:
    """`env` is the environment of each process that is started from now on."""

    def __init__(self, folder: Path, server: MeasuredServer, client: temporal.Client) -> None:
        self.folder, self.server, self.temporal = folder, server, client
        (profiles := folder / "temporal.toml").touch()
        self.env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(FOREIGN) and not name.upper().endswith("_PROXY")
        } | {
            "TEMPORAL_ADDRESS": server.address,
            "TEMPORAL_CONFIG_FILE": str(profiles),
            "ENDSTOP_HOME": str(folder),
            "BENCHMARK_FOLDER": str(folder),
        }
        self._processes: list[Process] = []
        self._serials = itertools.count(1)

    def client(self, queue: str) -> Client:
        return Client(self.temporal, task_queue=queue)

    async def spawn(
        self, module: str, *arguments: str, python: Path | str = sys.executable, env: Mapping[str, str] | None = None
    ) -> Process:
        """`env` is added for this process alone."""
        log = self.folder / f"{next(self._serials):03}-{module.rpartition('.')[2]}.log"
        process = await Process.start([str(python), "-m", module, *arguments], {**self.env, **(env or {})}, log)
        self._processes.append(process)
        return process

    async def worker(self, queue: str, agents: str, *, env: Mapping[str, str] | None = None, **options: Any) -> Process:
        """An Endstop worker for the `AGENTS` of the module that `agents` names."""
        return await self.spawn("benchmarks.support.worker", queue, agents, json.dumps(options), env=env)

    async def end_processes(self) -> None:
        await asyncio.gather(*(process.end() for process in self._processes))


@asynccontextmanager
async def open_rig(keep: Path | None = None, settings: Mapping[str, str] = TUNED) -> AsyncIterator[Rig]:
    """The database and the logs are removed afterwards, unless `keep` names a folder for them."""
    if keep:
        keep.mkdir(parents=True, exist_ok=True)
        if any(keep.iterdir()):
            raise BenchmarkError(f"{keep} isn't empty. Name a new folder.")
    with nullcontext(keep) if keep else tempfile.TemporaryDirectory(prefix="endstop-benchmark-") as place:
        folder = Path(place).resolve()
        server, rig = MeasuredServer(folder / "server", settings), None
        try:
            await server.start()
            yield (rig := Rig(folder, server, await temporal.Client.connect(server.address)))
        finally:
            if rig:
                await rig.end_processes()
            await server.kill()


async def until(condition: Callable[[], object], timeout: float | None = 120, every: float = 0.02) -> None:
    async with asyncio.timeout(timeout):
        while not condition():
            await asyncio.sleep(every)


def launch(benchmark: Coroutine[Any, Any, int | None]) -> NoReturn:
    """Run a benchmark as this process's whole work, and exit with its status."""

    async def interruptible() -> int | None:
        task = asyncio.ensure_future(benchmark)
        for number in (signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        return await task

    # In an outage the SDK would bury the report under a warning for each request that it retries.
    Runtime.set_default(Runtime(telemetry=TelemetryConfig(logging=None)))
    try:
        sys.exit(asyncio.run(interruptible()))
    except BenchmarkError as error:
        sys.exit(str(error))
    except (KeyboardInterrupt, asyncio.CancelledError):
        sys.exit("Interrupted.")
