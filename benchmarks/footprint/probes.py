"""The measurements that need a server. One worker on the default settings serves at a time."""

import asyncio
import itertools
import random
import time

from benchmarks.footprint import agents
from benchmarks.footprint.agents import IDLER, MODEL_CALL, Model
from benchmarks.support import tool_log
from benchmarks.support.process import BenchmarkError, Process
from benchmarks.support.rig import Rig, until
from endstop import RunHandle
from tests.support.provider import Provider

QUEUE = "footprint"
WAVE = 50
PATIENCE = 120


class Probes:
    def __init__(self, rig: Rig, provider: Provider, model: Model, worker: Process) -> None:
        self._rig, self._provider, self._model, self._worker = rig, provider, model, worker
        self._serials, self._dice = itertools.count(1), random.Random(0)

    async def memory(self, runs: int) -> tuple[int, int]:
        """The worker's bytes when it is idle but warm, and with so many runs waiting for approval."""
        await self._finish(await self._waiting(), approve=True)
        idle, waiting = self._worker.memory, []
        for start in range(0, runs, WAVE):
            waiting += await asyncio.gather(*(self._waiting() for _ in range(min(WAVE, runs - start))))
        loaded = self._worker.memory
        # The oldest is the likeliest to have left the worker's cache.
        await self._finish(waiting[0], approve=True)
        return idle, loaded

    async def recovery(self, step: str) -> float:
        """Seconds from SIGKILL to the run's next request, or its tool's second start, on another worker."""
        run = await self._stuck_in(step)
        doomed, self._worker = self._worker, await self._rig.worker(QUEUE, agents.__name__)
        await self._vary_phase()
        began = time.perf_counter()
        await doomed.end()
        await until(lambda: self._model.requests[run.id] > 1 or self._logged(run, "started") > 1)
        seconds = time.perf_counter() - began
        if self._logged(run, "started") > 1:
            if step != agents.idempotent_tool.name:
                raise BenchmarkError(f"{step} started twice.")
            await run.cancel()
            await self._finish(run, "cancelled")
        else:
            await self._finish(run)
        return seconds

    async def cancellation(self, step: str) -> float:
        """Seconds from calling `cancel()` to the provider's losing its client, or to the handler's exit."""
        run = await self._stuck_in(step)
        await self._vary_phase()
        disconnects, began = len(self._provider.disconnects), time.perf_counter()
        await run.cancel()
        await until(lambda: len(self._provider.disconnects) > disconnects or self._logged(run, "ended"), every=0.005)
        seconds = time.perf_counter() - began
        await self._finish(run, "cancelled")
        return seconds

    async def _start(self, step: str) -> RunHandle[str]:
        id = f"run-{next(self._serials)}"
        return await self._rig.client(QUEUE).start(IDLER, f"{step} {id}", id=id)

    async def _stuck_in(self, step: str) -> RunHandle[str]:
        run = await self._start(step)
        await until(lambda: self._model.requests[run.id] if step == MODEL_CALL else self._logged(run, "started"))
        return run

    async def _waiting(self) -> RunHandle[str]:
        run = await self._start(agents.gated_tool.name)
        await until(lambda: self._model.requests[run.id])
        async with asyncio.timeout(PATIENCE):
            while (await run.status()).state != "needs_approval":
                await asyncio.sleep(0.5)
        return run

    async def _finish(self, run: RunHandle[str], ending: str = "success", *, approve: bool = False) -> None:
        if approve:
            await run.approve((await run.pending())[0].id)
        if (result := await asyncio.wait_for(run.result(), PATIENCE)).ending != ending:
            raise BenchmarkError(f"{run.id} should have ended with {ending}, not {result.ending}.")

    async def _vary_phase(self) -> None:
        """Both delays depend on how long ago the last heartbeat was."""
        await asyncio.sleep(self._dice.uniform(0.1, 4.1))

    def _logged(self, run: RunHandle[str], event: str) -> int:
        return sum((line.ticket, line.event) == (run.id, event) for line in tool_log.read(self._rig.folder))
