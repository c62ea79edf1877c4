"""Which runs a worker keeps in memory. Any other is replayed from its history when it wakes, so nothing is ever lost.

The SDK has a cache of its own, but it only counts workflows, whatever they weigh. It evicts a run that is in use as
readily as an idle one, and it works on no more tasks at once than the cache has places. So this module does the
evicting, and the SDK gets a limit well above ours.

A run over the limits is let go only once it has rested, since one in use would be replayed at once. The runs that have
no step under way go first, and the least recently used among them.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, cast

from temporalio.bridge.proto.workflow_activation import WorkflowActivation
from temporalio.bridge.proto.workflow_completion import Success, WorkflowActivationCompletion
from temporalio.worker import Worker, WorkerConfig, WorkflowInstance, WorkflowInstanceDetails, WorkflowRunner

from endstop.activities.temporal.task_reports import TaskReporter
from endstop.activities.temporal.weighing import give_back_memory, weigh
from endstop.workflows import describing, same_process
from endstop.workflows.index import News
from endstop.workflows.same_process import RunInMemory
from endstop.workflows.wire import WORKFLOW

log = logging.getLogger("endstop.worker")

MAX_CACHED_BYTES = 256_000_000
# The seconds for which a run must have rested before it is let go, without and with a step under way.
IDLE_REST = 2.0
BUSY_REST = 60.0
SWEEP_EVERY = 0.25
# With this many runs more than its limit, a worker lets go of runs that haven't rested.
MOST_EXTRA_RUNS = 200
# The SDK's limit is higher still by this much, for the runs that come while others are on their way out.
SDK_HEADROOM = 1_000

# What a run takes that can't be weighed: the SDK's instance, and what its core keeps of each event.
BYTES_OF_A_RUN = 60_000
BYTES_OF_AN_EVENT = 500
# The SDK keeps this many copies of a run's first activation, which has its input and a conversation's first message.
COPIES_OF_THE_START = 3
# Between two weighings, a run is taken to grow by this multiple of what it is sent, and by this for each activation.
GROWTH = 3
GROWTH_OF_AN_ACTIVATION = 4_000
# A run is weighed once it may have grown by a quarter, and by at least this.
LEAST_GROWTH_TO_WEIGH = 100_000
# One that stays small is weighed too, once it has been in memory for so many seconds. Many have ended by then.
AGE_TO_WEIGH = 10.0
# The SDK's copies outlive an eviction until a full collection, which Python schedules by objects and not by bytes.
MOST_GARBAGE = 32_000_000
# A collection stops every thread, so these get only this share of the time.
MOST_TIME_COLLECTING = 0.05

EVICTION_TRIES = 3
# They are held for good. If one were collected, its `finally` blocks could run inside another workflow.
_never_torn_down: list[WorkflowInstance] = []


@dataclass(eq=False)
class CachedRun:
    """One workflow execution. Its activations write here, one at a time, and the cache reads on the event loop."""

    execution: str
    run: RunInMemory | None = None
    came_at: float = field(default_factory=time.monotonic)
    used_at: float = field(default_factory=time.monotonic)
    events: int = 0
    start_bytes: int = 0
    # Its guessed growth since it began, and what that was when it was last weighed.
    growth: int = 0
    growth_when_weighed: int = 0
    weighed: int = 0

    @property
    def size(self) -> int:
        in_sdk = BYTES_OF_A_RUN + BYTES_OF_AN_EVENT * self.events + self.start_bytes
        return in_sdk + self.weighed + self.growth - self.growth_when_weighed

    @property
    def needs_weighing(self) -> bool:
        if not self.weighed and time.monotonic() > self.came_at + AGE_TO_WEIGH:
            return True
        return self.growth - self.growth_when_weighed > max(LEAST_GROWTH_TO_WEIGH, self.weighed / 4)

    @property
    def is_busy(self) -> bool:
        return bool(self.run and self.run.has_work_before(time.time() + BUSY_REST))


class RunCache(WorkflowRunner):
    """Stands in for a worker's runner of unsandboxed workflows, and so sees each activation of each run.

    Build it on the worker's event loop, and await `keep_within_limits` there.
    """

    def __init__(self, runner: WorkflowRunner, most_bytes: int, most_runs: int | None) -> None:
        # It only grows, and two threads may lose a count between them.
        self.activations = 0
        # If the worker has a database, its runs tell their news here.
        self.listener: Callable[[News], None] | None = None
        # How its conversations learn whether their agent has changed.
        self.describe: describing.Describe | None = None
        # Gives the reporter of an execution, by the run's id and its own.
        self.reporter_for: Callable[[str, str], TaskReporter] | None = None
        self._runner, self._most_bytes, self._most_runs = runner, most_bytes, most_runs
        self._loop, self._has_changed = asyncio.get_running_loop(), asyncio.Event()
        self._runs: dict[str, CachedRun] = {}
        self._garbage, self._next_collection_at = 0, 0.0

    def prepare_workflow(self, defn: Any) -> None:
        self._runner.prepare_workflow(defn)

    def set_worker_level_failure_exception_types(self, types: Any) -> None:
        self._runner.set_worker_level_failure_exception_types(types)

    def create_instance(self, det: WorkflowInstanceDetails) -> WorkflowInstance:
        instance = self._runner.create_instance(det)
        if det.defn.name != WORKFLOW:
            return instance
        self._runs[det.info.run_id] = cached = CachedRun(det.info.run_id)
        reporter = self.reporter_for(det.info.workflow_id, det.info.run_id) if self.reporter_for else None
        return cast(WorkflowInstance, _Instance(instance, self, cached, reporter))

    def note(self, cached: CachedRun, activation: WorkflowActivation) -> None:
        """Any thread may call it."""
        self.activations += 1
        cached.used_at, cached.events = time.monotonic(), activation.history_length
        if not any(job.HasField("query_workflow") for job in activation.jobs):
            size = activation.ByteSize()
            cached.start_bytes = cached.start_bytes or COPIES_OF_THE_START * size
            cached.growth += GROWTH * size + GROWTH_OF_AN_ACTIVATION
        self._wake()

    def forget(self, cached: CachedRun) -> None:
        """Any thread may call it."""
        self._runs.pop(cached.execution, None)
        if cached.run:
            cached.run.let_go()
        self._garbage += cached.start_bytes
        self._wake()

    async def keep_within_limits(self, worker: Worker) -> None:
        """It runs until it is cancelled, and sets no timer while the worker is idle and within its limits."""
        if not (evict := _evictor(worker)):
            log.warning("This version of temporalio can't be told to let a run go, so max_cached_bytes has no effect.")
            return
        while True:
            await self._has_changed.wait()
            await asyncio.sleep(SWEEP_EVERY)
            self._has_changed.clear()
            all_are_weighed = await self._weigh_what_has_grown()
            if not (self._evict_what_is_over(evict) and all_are_weighed):
                self._has_changed.set()
            if self._garbage > MOST_GARBAGE and (began := time.monotonic()) > self._next_collection_at:
                give_back_memory()
                self._garbage, self._next_collection_at = 0, began + (time.monotonic() - began) / MOST_TIME_COLLECTING

    async def _weigh_what_has_grown(self) -> bool:
        """False if it ran out of time. On a busy event loop weighing is slow, and it must not put evictions off."""
        stop_at = time.monotonic() + SWEEP_EVERY
        grown = [each for each in list(self._runs.values()) if each.needs_weighing]
        for cached in sorted(grown, key=lambda each: each.growth_when_weighed - each.growth):
            growth, contents = cached.growth, cached.run.contents() if cached.run else ()
            cached.weighed, cached.growth_when_weighed = await weigh(contents), growth
            await asyncio.sleep(0)
            if time.monotonic() > stop_at:
                return False
        return True

    def _wake(self) -> None:
        if not self._has_changed.is_set():
            self._loop.call_soon_threadsafe(self._has_changed.set)

    def _evict_what_is_over(self, evict: Callable[[str], None]) -> bool:
        """False if the runs that are over the limits haven't all rested yet."""
        runs = list(self._runs.values())
        extra_bytes = sum(each.size for each in runs) - self._most_bytes
        extra_runs = len(runs) - self._most_runs if self._most_runs else 0
        if extra_bytes <= 0 and extra_runs <= 0:
            return True
        # The latest stays, even if it alone is over the limit. Otherwise each of its messages would need a replay.
        runs.remove(max(runs, key=lambda each: each.used_at))
        now, all_have_rested = time.monotonic(), True
        for cached in sorted(runs, key=lambda each: (each.is_busy, each.used_at)):
            if extra_bytes <= 0 and extra_runs <= 0:
                return True
            if now - cached.used_at < (BUSY_REST if cached.is_busy else IDLE_REST) and extra_runs <= MOST_EXTRA_RUNS:
                all_have_rested = False
                continue
            self._runs.pop(cached.execution, None)
            extra_bytes, extra_runs = extra_bytes - cached.size, extra_runs - 1
            evict(cached.execution)
        return all_have_rested


class _Instance:
    """Passes everything on to the SDK's instance of a workflow, including any method that a later SDK adds."""

    def __init__(
        self, instance: WorkflowInstance, cache: RunCache, cached: CachedRun, reporter: TaskReporter | None = None
    ) -> None:
        self._instance, self._cache, self._cached, self._reporter = instance, cache, cached, reporter
        # When the SDK has given up on a slow activation, it may begin the run's next one while that still runs.
        self._one_at_a_time = threading.Lock()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._instance, name)

    def activate(self, activation: WorkflowActivation) -> WorkflowActivationCompletion:
        with (
            self._one_at_a_time,
            same_process.run_is_introduced_to(self._meet),
            describing.done_by(self._cache.describe),
        ):
            if any(job.HasField("remove_from_cache") for job in activation.jobs):
                return self._evict(activation)
            completion = self._instance.activate(activation)
            self._cache.note(self._cached, activation)
            if self._reporter and self._cached.run:
                self._reporter.note(activation, completion, self._cached.run.view)
            return completion

    def _evict(self, activation: WorkflowActivation) -> WorkflowActivationCompletion:
        """It always succeeds.

        If a task of the workflow's won't end, the SDK tries again for ever. Each later task and query of that run then
        waits in a slot, until the worker has none left to poll with.
        """
        for tries_left in reversed(range(EVICTION_TRIES)):
            try:
                self._instance.activate(activation)
                break
            except Exception as error:
                if not tries_left:
                    log.error("A workflow can't be torn down, and stays in memory. Its run is unharmed. %s", error)
                    _never_torn_down.append(self._instance)
        self._cache.forget(self._cached)
        return WorkflowActivationCompletion(run_id=activation.run_id, successful=Success())

    def get_thread_id(self) -> None:
        """With no thread to aim at, the SDK fails an activation that takes over 2 s, but lets it run to its end.

        It would otherwise raise an exception in that thread, wherever it stands. That may be in the middle of asyncio's
        bookkeeping, and then a task is never woken again. A run's workflow has none of the user's code, so it is never
        deadlocked: it is only slow, on a machine that is busy or was paused.
        """

    def _meet(self, run: RunInMemory) -> None:
        self._cached.run = run
        if self._cache.listener:
            run.tell_news_to(self._cache.listener)


def take_over(config: WorkerConfig, most_bytes: int, *, is_ours_alone: bool) -> RunCache:
    """Put a cache in a worker's `config`.

    If the worker also has workflows of the user's, their number can't be kept down from here. So its
    `max_cached_workflows` stays as it is, and only the runs' bytes are bounded.
    """
    most_runs = config["max_cached_workflows"] if is_ours_alone else None
    if most_runs:
        config["max_cached_workflows"] = most_runs + MOST_EXTRA_RUNS + SDK_HEADROOM
    cache = RunCache(config["unsandboxed_workflow_runner"], most_bytes, most_runs)
    config["unsandboxed_workflow_runner"] = cache
    return cache


def _evictor(worker: Worker) -> Callable[[str], None] | None:
    """The SDK's core can evict one run, but the SDK has no public name for that."""
    core = getattr(worker, "_bridge_worker", None)
    if not (request := getattr(core, "request_workflow_eviction", None)):
        return None

    def evict(execution: str) -> None:
        with suppress(AttributeError):  # The worker has just shut down.
            request(execution)

    return evict
