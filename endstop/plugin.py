"""`EndstopPlugin`: Endstop's workflow and activities, on any Temporal worker."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any, TypedDict, Unpack

from temporalio.plugin import SimplePlugin
from temporalio.worker import Worker, WorkerConfig, WorkflowRunner
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner

from endstop.activities.job import TOOL_PROCESSES, Resources
from endstop.activities.lifecycle import prepare
from endstop.activities.resources import crashes
from endstop.activities.resources.attachments import FILE_MEMORY
from endstop.activities.resources.limits import ModelLimits
from endstop.activities.temporal import definitions, run_cache
from endstop.activities.temporal.bookkeeping import Bookkeeping
from endstop.activities.temporal.codecs import CodecCheck
from endstop.activities.temporal.host import TemporalHost
from endstop.activities.temporal.keeper import Keeper
from endstop.activities.temporal.peers import TemporalPeers
from endstop.activities.temporal.run_cache import MAX_CACHED_BYTES, RunCache
from endstop.activities.temporal.task_reports import TaskReporter
from endstop.agent.config import AgentConfig
from endstop.agent.registry import Registry
from endstop.artifacts import Artifacts, open_store
from endstop.database import database_of
from endstop.exceptions import ConfigError
from endstop.folders import data_folder
from endstop.notifications import receivers
from endstop.notifications.receivers import Webhook
from endstop.notifications.records import Notification
from endstop.records.budget import Duration, count, seconds
from endstop.records.spec import Tuning
from endstop.runs.finding import listing
from endstop.runs.reading import codec
from endstop.runs.reading.reader import Reader
from endstop.runs.starting.plain_text import HAS_CODEC
from endstop.threads import LOADING
from endstop.workflows import undecodable
from endstop.workflows.activity import NotEagerAgain
from endstop.workflows.forget import Forgetting, UpgradingForgetting
from endstop.workflows.run import AgentRun, UpgradingRun

HEARTBEAT_INTERVAL = 4.0
HEARTBEAT_TIMEOUT = 8.0
WAIT_FOR_CODE = 30.0
# How long the server waits for a dead worker before it gives that worker's runs to another.
STICKY_TIMEOUT = timedelta(seconds=2)
# Far enough below the server's 51,200 events and 50 MB for a whole batch of calls and a carried transcript.
MOST_HISTORY_EVENTS = 20_000
MOST_HISTORY_BYTES = 16_000_000


class WorkerOptions(TypedDict, total=False):
    """The options that `Worker` and `EndstopPlugin` share.

    Attributes:
        heartbeat_interval: How often a step sends a heartbeat. A cancel from another worker lags by up to this.
        heartbeat_timeout: How long a step may send none before its worker has to claim it.
        max_concurrent_model_calls: The most model calls at once on this worker. Waiting isn't part of a time-out.
        model_calls_per_second: The most model calls that this worker starts in a second.
        max_tool_processes: The most calls of tools with `process=True` at once on this worker.
        retry_span: How long a model call's tries are spread over when its provider says "later".
        wait_for_code: How long a step looks for another worker when this one lacks its agent or its tool.
        artifacts: A folder or `s3://bucket/prefix` for files and large results. Clients must use the same.
        database: The URL of the database, as for `Client`. A `Worker` has its client's by default.
        notify: Webhooks, and sync or async functions, that are told when a run on this task queue asks for a person,
            when that is settled, and when a run or a turn ends. It needs a database.
        file_memory: The bytes that this worker spends on the files that it sends to models.
        max_cached_bytes: The memory for the runs that this worker keeps. Any other is replayed when it wakes.
        max_history_events: A run continues as new once its history has grown by this many events.
        max_history_bytes: It also does so once its history has grown by this many bytes.
    """

    heartbeat_interval: Duration
    heartbeat_timeout: Duration
    max_concurrent_model_calls: int | None
    model_calls_per_second: float | None
    max_tool_processes: int
    retry_span: Duration
    wait_for_code: Duration
    artifacts: str | None
    database: str | None
    notify: Sequence[Webhook | Callable[[Notification], object]]
    file_memory: int
    max_cached_bytes: int
    max_history_events: int
    max_history_bytes: int


class EndstopPlugin(SimplePlugin):
    """Serves agents on your own Temporal worker: pass it in `plugins=`. A `Replayer` needs it too, with no agents.

    Raises:
        ConfigError: An option is unknown or invalid, an agent isn't an `AgentConfig`, or two agents share a name.
    """

    def __init__(self, agents: Iterable[AgentConfig[Any]] = (), **options: Unpack[WorkerOptions]) -> None:
        super().__init__("endstop", workflows=[AgentRun, Forgetting], workflow_runner=_pass_endstop_through)
        if unknown := options.keys() - WorkerOptions.__annotations__.keys():
            raise ConfigError(f"A worker has no option {min(unknown)!r}.")
        self._registry = Registry(agents)
        self._store = open_store(options.get("artifacts"))
        self._database_url = options.get("database")
        self._receivers = receivers.by_name(options.get("notify", ()))
        self._file_memory = count(options.get("file_memory", FILE_MEMORY), "file_memory")
        self._cached_bytes = count(options.get("max_cached_bytes", MAX_CACHED_BYTES), "max_cached_bytes")
        self._interval, timeout = _heartbeats(options)
        self._tuning = _tuning(options, timeout)
        self._wait_for_code = _seconds_or_zero(options.get("wait_for_code", WAIT_FOR_CODE), "wait_for_code")
        at_once, rate = options.get("max_concurrent_model_calls"), options.get("model_calls_per_second")
        self._limits = (
            None if at_once is None else count(at_once, "max_concurrent_model_calls"),
            None if rate is None else seconds(rate, "model_calls_per_second"),
        )
        self._processes = count(options.get("max_tool_processes", TOOL_PROCESSES), "max_tool_processes")
        # Where the user's async code runs, if not on the worker's own loop, and what a model worker serves.
        self._user_loop: asyncio.AbstractEventLoop | None = None
        self._dispatched: dict[str, str] = {}
        self._caches: dict[str, RunCache] = {}
        self._workers: dict[str, tuple[Resources, Keeper, CodecCheck]] = {}
        self._bookkeeping: dict[str, Bookkeeping] = {}

    def configure_worker(self, config: WorkerConfig) -> WorkerConfig:
        config = super().configure_worker(config)
        is_ours_alone = set(config["workflows"]) <= {AgentRun, Forgetting}
        self._caches[config["task_queue"]] = run_cache.take_over(
            config, self._cached_bytes, is_ours_alone=is_ours_alone
        )
        resources = Resources(
            registry=self._registry,
            artifacts=Artifacts(self._store, codec.for_any_loop(config["client"]), config["client"].namespace),
            file_memory=self._file_memory,
            user_loop=self._user_loop or asyncio.get_running_loop(),
            tuning=self._tuning,
            limits=ModelLimits(*self._limits),
            processes=asyncio.Semaphore(self._processes),
            dispatched=self._dispatched,
            wait_for_code=self._wait_for_code,
        )
        database = database_of(config["client"], self._database_url)
        reader = Reader(config["client"], config.get("interceptors", ()), database)
        self._bookkeeping[config["task_queue"]] = Bookkeeping(
            reader, resources, self._caches[config["task_queue"]], config["task_queue"], self._receivers
        )
        host = TemporalHost(reader)
        self._caches[config["task_queue"]].describe = partial(prepare.on_the_spot, resources, host)
        identity = None
        if not config.get("identity"):  # Two containers may well have the same process id and host name.
            mark = HAS_CODEC if config["client"].data_converter.payload_codec else ""
            identity = config["identity"] = f"{config['client'].identity}/{secrets.token_hex(4)}{mark}"
        keeper = Keeper(config["client"], self._interval, config["graceful_shutdown_timeout"].total_seconds(), identity)
        queue, client = config["task_queue"], config["client"]
        self._caches[queue].reporter_for = partial(TaskReporter, client, keeper.publisher, asyncio.get_running_loop())
        resources.peers = peers = TemporalPeers(client, queue, config["identity"] or "", resources.faults)
        undecodable.WORKERS.add(codec_check := CodecCheck(client, queue, peers, resources.faults))
        config["client"] = codec_check.client_for_worker()
        self._workers[queue] = resources, keeper, codec_check
        config["activities"] = [
            *config.get("activities", ()),
            *definitions.define(resources, host, keeper, codec_check),
        ]
        config["interceptors"] = [*config.get("interceptors", ()), NotEagerAgain()]
        deployment = config.get("deployment_config")
        if deployment and deployment.use_worker_versioning and not deployment.default_versioning_behavior:
            upgrading: dict[type, type] = {AgentRun: UpgradingRun, Forgetting: UpgradingForgetting}
            config["workflows"] = [upgrading.get(each, each) for each in config["workflows"]]
        sticky = config["sticky_queue_schedule_to_start_timeout"]
        config["sticky_queue_schedule_to_start_timeout"] = min(sticky, STICKY_TIMEOUT)
        return config

    async def run_worker(self, worker: Worker, next: Callable[[Worker], Awaitable[None]]) -> None:
        resources, keeper, codec_check = self._workers[worker.task_queue]
        await LOADING.run(partial(crashes.report, lists := data_folder() / "running"))
        resources.running_tools = crashes.RunningTools(lists)
        for model in (*self._registry.models, *self._dispatched.values()):
            await resources.load(model)
        with suppress(Exception):  # The worker's own start says what is wrong with the server.
            states, labels = await listing.registered(worker.client)
            resources.tuning = self._tuning.model_copy(update={"searchable": states, "labels_searchable": labels})
        with closing(resources.running_tools):
            async with self._bookkeeping[worker.task_queue].running(), resources.deps.entered(resources.user_loop):
                evicting = asyncio.create_task(self._caches[worker.task_queue].keep_within_limits(worker))
                try:
                    await next(worker)
                finally:
                    evicting.cancel()
                    undecodable.WORKERS.discard(codec_check)
                    await keeper.close()
                    resources.peers.close()
                    await self._close_toolsets(resources.user_loop)

    async def _close_toolsets(self, user_loop: asyncio.AbstractEventLoop) -> None:
        for toolset in self._registry.toolsets:
            with suppress(Exception):
                await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(toolset.close(), user_loop))


def _heartbeats(options: WorkerOptions) -> tuple[float, float]:
    """The interval and the time-out. Either one, given alone, moves the other as far as it must."""
    interval = seconds(options.get("heartbeat_interval", HEARTBEAT_INTERVAL), "heartbeat_interval")
    if "heartbeat_timeout" not in options:
        return interval, max(HEARTBEAT_TIMEOUT, 2 * interval)
    timeout = seconds(options["heartbeat_timeout"], "heartbeat_timeout")
    if timeout < 2 * interval and "heartbeat_interval" in options:
        raise ConfigError("heartbeat_timeout must be at least twice heartbeat_interval.")
    return min(interval, timeout / 2), timeout


def _tuning(options: WorkerOptions, heartbeat_timeout: float) -> Tuning:
    default = Tuning()
    events = count(options.get("max_history_events", default.max_history_events), "max_history_events")
    size = count(options.get("max_history_bytes", default.max_history_bytes), "max_history_bytes")
    if events > MOST_HISTORY_EVENTS or size > MOST_HISTORY_BYTES:
        raise ConfigError(f"A history may grow by {MOST_HISTORY_EVENTS:,} events and {MOST_HISTORY_BYTES:,} bytes.")
    span = _seconds_or_zero(options.get("retry_span", default.retry_span), "retry_span")
    return Tuning(
        heartbeat_timeout=heartbeat_timeout, max_history_events=events, max_history_bytes=size, retry_span=span
    )


def _seconds_or_zero(duration: Duration, what: str) -> float:
    return 0 if duration in (0, timedelta()) else seconds(duration, what)


def _pass_endstop_through(runner: WorkflowRunner | None) -> WorkflowRunner:
    """Let the user's workflows import Endstop without the sandbox loading it again for each run."""
    runner = runner or SandboxedWorkflowRunner()
    if not isinstance(runner, SandboxedWorkflowRunner):
        return runner
    modules = ("endstop", "pydantic_core", "annotated_types", "typing_extensions")
    return replace(runner, restrictions=runner.restrictions.with_passthrough_modules(*modules))
