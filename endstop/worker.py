"""`Worker`: serves agents from a task queue."""

import asyncio
import faulthandler
import gc
import logging
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Future
from contextlib import AsyncExitStack, suppress
from datetime import timedelta
from typing import Any, NamedTuple, Self, Unpack

from temporalio import worker as temporal

from endstop import background, interrupts, telemetry
from endstop.activities.temporal import watchdog
from endstop.activities.temporal.capacity import Slots, StepSlots
from endstop.agent.config import AgentConfig
from endstop.client import Client
from endstop.exceptions import ConfigError
from endstop.models.routing import check_model, split
from endstop.plugin import EndstopPlugin, WorkerOptions
from endstop.records.budget import Duration, count, seconds
from endstop.records.models import DISPATCH
from endstop.server.forked import ensure_connected
from endstop.workflows.perform import model_queue

log = logging.getLogger("endstop.worker")

# The slots for workflow tasks and for local activities. This is the SDK's own default.
OTHER_SLOTS = 100
# The seconds that the SDK gets to shut down, beyond the drain. It would wait for ever for a task that it has mislaid.
SHUTDOWN_PATIENCE = 30.0
# The SDK's workers that didn't shut down in time. They are held, since a task that is collected logs errors.
_left_behind: set[asyncio.Future[None]] = set()


class ModelWorkerOptions(WorkerOptions, total=False):
    """What `Worker.for_model` takes: all of a worker's options but its task queue, which comes from the name."""

    drain_timeout: Duration
    max_concurrent_steps: int
    max_cached_runs: int
    deployment_config: temporal.WorkerDeploymentConfig | None


class _Problem(NamedTuple):
    """Something that is wrong with a worker: a `state` for its health check, and a `reason` in whole sentences."""

    state: str
    reason: str


class _WorkerPlugin(EndstopPlugin):
    """The plugin, with what only our own `Worker` sets."""

    def __init__(self, agents: Iterable[AgentConfig[Any]], **options: Unpack[WorkerOptions]) -> None:
        super().__init__(agents, **options)
        # Set it on the worker's event loop, to stop waiting for the SDK to shut down.
        self.given_up = asyncio.Event()

    async def run_worker(self, worker: temporal.Worker, next: Callable[[temporal.Worker], Awaitable[None]]) -> None:
        async def until_given_up(worker: temporal.Worker) -> None:
            serving, giving_up = asyncio.ensure_future(next(worker)), asyncio.create_task(self.given_up.wait())
            await asyncio.wait([serving, giving_up], return_when=asyncio.FIRST_COMPLETED)
            giving_up.cancel()
            if serving.done():
                return serving.result()
            log.error("Temporal's worker didn't shut down, and is left behind. Other workers will take its runs.")
            _left_behind.add(serving)
            serving.add_done_callback(_left_behind.discard)
            return None

        await super().run_worker(worker, until_given_up)

    def faults(self) -> list[str]:
        return [reason for resources, _, _ in self._workers.values() for reason in resources.faults.reasons]

    def let_rest(self, workflow_slots: Slots) -> None:
        for _, _, codec_check in self._workers.values():
            codec_check.workflow_slots = workflow_slots

    def activations(self) -> int:
        return sum(cache.activations for cache in self._caches.values())

    def serve_model(self, dispatched_name: str, model: str) -> None:
        self._dispatched[dispatched_name] = model

    def run_user_code_on(self, loop: asyncio.AbstractEventLoop) -> None:
        self._user_loop = loop


class Worker:
    """Serves agents. Use `async with Worker(client, agents):`, or `await worker.run()` in a process of its own.

    It polls and heartbeats from a thread of its own. Async tools run on the event loop that started it, where
    the application's connections live. A tool that blocks that loop doesn't stop the heartbeats.

    Args:
        drain_timeout: How long running steps get to finish when the worker stops.
        max_concurrent_steps: Model calls, tool calls and other activities at once.
        max_cached_runs: Runs kept in memory, within `max_cached_bytes`. Any other is replayed when it wakes.
        deployment_config: Temporal's worker versioning. Runs move to the current version unless its default pins them.
        options: As for `EndstopPlugin`. See `WorkerOptions`.

    Raises:
        ConfigError: An option is unknown or invalid, an agent isn't an `AgentConfig`, or two agents share a name.
    """

    def __init__(
        self,
        client: Client,
        agents: Iterable[AgentConfig[Any]],
        *,
        task_queue: str | None = None,
        drain_timeout: Duration = 30,
        max_concurrent_steps: int = 200,
        max_cached_runs: int = 1000,
        deployment_config: temporal.WorkerDeploymentConfig | None = None,
        **options: Unpack[WorkerOptions],
    ) -> None:
        self.task_queue = task_queue or client.task_queue
        self._client = client
        options["artifacts"] = options.get("artifacts") or client.artifacts
        options["database"] = options.get("database") or client.database
        self._plugin = _WorkerPlugin(agents, **options)
        self._config: dict[str, Any] = {
            "graceful_shutdown_timeout": timedelta(seconds=seconds(drain_timeout, "drain_timeout")),
            "max_cached_workflows": count(max_cached_runs, "max_cached_runs", least=2),
        }
        # The default build id is a hash of every loaded module, which takes a while and which nothing here reads.
        self._config |= {"deployment_config": deployment_config} if deployment_config else {"build_id": "endstop"}
        self._most_steps = count(max_concurrent_steps, "max_concurrent_steps")
        self._worker: temporal.Worker | None = None
        self._serving: Future[None] | None = None
        self._watchdog: watchdog.Watchdog | None = None
        self._watching: Future[None] | None = None

    @classmethod
    def for_model(cls, client: Client, name: str, model: str, **options: Unpack[ModelWorkerOptions]) -> Self:
        """Return a worker with no agent, which serves the calls to `dispatch/NAME` by calling `model`.

        Raises:
            ConfigError: `name` or an option is invalid, or `model` is unknown or is itself dispatched.
        """
        check_model(served := f"{DISPATCH}/{name}")
        check_model(model)
        if split(model)[0] == DISPATCH:
            raise ConfigError(f"A model worker needs a model of its own to call, such as 'compat/{name}'.")
        if options.get("notify"):
            raise ConfigError("A model worker has no runs to tell of. Give `notify` to the workers of the agents.")
        worker = cls(client, [], task_queue=model_queue(served), **options)
        worker._plugin.serve_model(served, model)
        return worker

    @property
    def is_running(self) -> bool:
        """Whether it is polling: it has started, and has neither failed nor begun to drain."""
        return bool(self._worker and self._worker.is_running and self._serving and not self._serving.done())

    def _problems(self) -> list[_Problem]:
        """What is wrong with this worker, the worst first. Any thread may ask, and it never waits."""
        stall = self._watchdog and self._watchdog.reason
        faults = [_Problem("misconfigured", reason) for reason in self._plugin.faults()]
        return [_Problem("stalled", stall), *faults] if stall else faults

    async def run(self) -> None:
        """Serve until SIGTERM or SIGINT, and return once running steps have had `drain_timeout` to finish.

        It raises `ConfigError` if this worker has run before, and Temporal's own error if polling fails for good.
        """
        loop, stop = asyncio.get_running_loop(), asyncio.Event()
        if not faulthandler.is_enabled():
            with suppress(OSError, RuntimeError):  # There is no stderr.
                faulthandler.enable(2)
        async with AsyncExitStack() as serving:
            # The earlier handlers are restored before the drain, so that a second signal ends the process at once.
            with interrupts.handled(lambda *_: loop.call_soon_threadsafe(stop.set)):
                await serving.enter_async_context(self)
                # The SDKs' many classes live for good, and each full collection would walk them all again.
                gc.freeze()
                # Collecting young objects less often saves CPU. The other two thresholds are lowered to match, because
                # only a full collection frees the runs that have ended.
                gc.set_threshold(10_000, 1, 1)
                assert self._serving
                self._serving.add_done_callback(lambda _: loop.call_soon_threadsafe(stop.set))
                await stop.wait()

    async def __aenter__(self) -> Self:
        """Return the worker once it is polling. It raises what `run` does."""
        if self._serving:
            raise ConfigError("A worker runs once. Make a new one.")
        telemetry.configure()
        self._plugin.run_user_code_on(asyncio.get_running_loop())
        self._worker = await background.run(self._build())
        self._serving = background.submit(self._worker.run())
        try:
            while not self._worker.is_running and not self._serving.done():
                await asyncio.sleep(0.005)
        except asyncio.CancelledError:
            await self.__aexit__()
            raise
        if self._serving.done():
            self._serving.result()
        assert self._watchdog
        self._watching = background.submit(self._watchdog.run(), thread=watchdog.THREAD)
        return self

    async def __aexit__(self, *_: object) -> None:
        """Stop polling, and give running steps `drain_timeout` to finish. If the worker failed, raise its error."""
        assert self._serving
        worker, self._worker = self._worker, None
        if self._watching:
            self._watching.cancel()
        if worker and not self._serving.done():
            background.submit(self._shut_down(worker))
        await asyncio.shield(asyncio.wrap_future(self._serving))

    async def _shut_down(self, worker: temporal.Worker) -> None:
        patience = self._config["graceful_shutdown_timeout"].total_seconds() + SHUTDOWN_PATIENCE
        try:
            await asyncio.wait_for(worker.shutdown(), patience)
        except TimeoutError:
            self._plugin.given_up.set()

    async def _build(self) -> temporal.Worker:
        await ensure_connected(self._client.temporal)
        others = temporal.FixedSizeSlotSupplier(OTHER_SLOTS)
        workflow_slots, step_slots = Slots(OTHER_SLOTS), StepSlots(self._most_steps)
        tuner = temporal.WorkerTuner.create_composite(
            workflow_supplier=workflow_slots,
            activity_supplier=step_slots,
            local_activity_supplier=others,
            nexus_supplier=others,
        )
        worker = temporal.Worker(
            self._client.temporal, task_queue=self.task_queue, plugins=[self._plugin], tuner=tuner, **self._config
        )
        self._plugin.let_rest(workflow_slots)
        self._watchdog = watchdog.Watchdog(worker, workflow_slots, step_slots, self._plugin.activations)
        return worker
