"""What one attempt at a step has to work with. Nothing here knows of Temporal, so tests can do without it."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Protocol

from endstop.activities.output import Output
from endstop.activities.resources.attachments import FILE_MEMORY, Attachments
from endstop.activities.resources.crashes import RunningTools
from endstop.activities.resources.deps import Deps
from endstop.activities.resources.faults import Fault, Faults, GaveWay, Peers
from endstop.activities.resources.limits import ModelLimits
from endstop.activities.resources.outages import Outages
from endstop.activities.usercode.running import RunningCode
from endstop.agent.registry import Registry
from endstop.artifacts import Artifacts
from endstop.models.prices import context_window
from endstop.models.routing import preload
from endstop.records.events import Event
from endstop.records.ledger import Line, Payer
from endstop.records.messages import Message
from endstop.records.outcomes import Inherited
from endstop.records.result import AgentResult
from endstop.records.spec import RunInput, Spec, Tuning
from endstop.records.steps import Inherit, RunRef
from endstop.records.trail import Trail, TrailPage
from endstop.records.transcript import Position
from endstop.records.usage import Usage
from endstop.runs.reading.cache import SizedCache
from endstop.threads import LOADING
from endstop.tools.artifact import artifact_reader

if TYPE_CHECKING:
    from endstop.quotas.gatekeeper import Gatekeeper

# Why a step is told to stop: its run asked for that, its worker is stopping, or its run has gone on without it.
Interruption = Literal["cancel", "drain", "orphan"]

TOOL_PROCESSES = max(4, os.cpu_count() or 1)


class Host(Protocol):
    """How a step reads runs. A read that fails raises `EndstopError`."""

    async def conversation(self, run: RunRef, position: Position) -> tuple[Spec, Sequence[Message]]: ...

    async def events(self, run: RunRef, after: int, through: int) -> Sequence[Event]: ...

    async def inheritance(self, step: Inherit) -> Inherited: ...

    async def final_request(self, run_id: str) -> RunInput:
        """The request of an ended run, with the restrictions that it inherited or would have."""

    async def trail(self, run_id: str, uid: str = "", progress: int | None = None) -> TrailPage:
        """All of an open run's trail as it is now. A caller that knows its `uid` and `progress` may save a query."""

    async def final_trail(self, run_id: str) -> Trail:
        """The trail of a sub-agent that didn't hand it over."""

    def journal(self, run_id: str, after: int) -> AsyncIterator[Event]: ...

    async def identity(self, run_id: str, after: int) -> RunRef:
        """Whose the run's steps were at its end, or those of the turn whose events come `after` a cursor."""

    async def result(self, run_id: str) -> AgentResult[Any]: ...


@dataclass
class Resources:
    """What a worker's steps share. The user's async code runs on `user_loop`."""

    registry: Registry
    artifacts: Artifacts
    user_loop: asyncio.AbstractEventLoop
    tuning: Tuning = field(default_factory=Tuning)
    limits: ModelLimits = field(default_factory=ModelLimits)
    outages: Outages = field(default_factory=Outages)
    processes: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(TOOL_PROCESSES))
    faults: Faults = field(default_factory=Faults)
    peers: Peers = field(default_factory=Peers)
    # The toolsets that this worker has listed, which are therefore expected back if they go away.
    listed_toolsets: set[str] = field(default_factory=set)
    running_tools: RunningTools = field(default_factory=RunningTools)
    # If this worker lacks a step's code, the run looks for another worker for this many seconds.
    wait_for_code: float = 0
    # For a model worker: the model that serves each `dispatch/` name.
    dispatched: dict[str, str] = field(default_factory=dict)
    file_memory: int = FILE_MEMORY
    # When a model last refused a set of strict schemas, by the monotonic clock.
    strict_refused_at: SizedCache[float] = field(default_factory=lambda: SizedCache(1_000))
    # Takes a line for the ledger, and a function that gives its usage. With no database it does nothing.
    record: Callable[[Line, Callable[[], Usage | None]], None] = field(default=lambda line, measure: None)
    gatekeeper: "Gatekeeper | None" = None
    _loaded: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.read_artifact = artifact_reader(self.artifacts)
        self.attachments = Attachments(self.artifacts, self.file_memory)
        self.deps = Deps(self.registry)

    def tuning_for(self, labels: Mapping[str, str], fixed: Mapping[str, str] | None) -> Tuning:
        is_held = self.gatekeeper and self.gatekeeper.holds(labels, fixed)
        return self.tuning.model_copy(update={"is_under_quota": True}) if is_held else self.tuning

    def has_loaded(self, model: str) -> bool:
        return model in self._loaded

    async def load(self, model: str) -> None:
        """Import a model's SDK and the price catalogue in a thread, since that takes seconds."""
        if model not in self._loaded:
            await LOADING.run(partial(preload, model))
            await LOADING.run(partial(context_window, model))
            self._loaded.add(model)


class Supervisor:
    """What a step's work can ask of whatever runs it, and tell it. On Temporal that is a `RunningStep`.

    This base does nothing, which suits a step that runs in memory or as a local activity.
    """

    @property
    def interruption(self) -> Interruption:
        """Why the step's task was cancelled. Ask only after it has been."""
        return "cancel"

    @property
    def run_takes_claims(self) -> bool:
        """Only a run that takes claims understands the outcomes `HandedBack` and `Postponed`."""
        return False

    def join_queue(self, reason: Callable[[], str], *, frees_slot: bool) -> None:
        """The step's model call is about to wait, unsent. `reason` says what for, whenever it is asked."""

    async def leave_queue(self) -> None:
        """The step has reached the front of that queue. It counts as begun once this returns."""


@dataclass
class Job:
    """One attempt at a step.

    It is interrupted by cancelling its task, and `supervisor.interruption` then says why.
    """

    resources: Resources
    host: Host
    supervisor: Supervisor = field(default_factory=Supervisor)
    output: Output = field(default_factory=Output)
    # A few steps, such as `Inherit`, carry no reference to their own run, and find its id here.
    run_id: str = ""
    began: float = field(default_factory=time.monotonic)
    # Why the step failed, if another worker may do better: see `handing_back.py`.
    fault: Fault | None = None
    may_give_way: bool = False
    # Whom the ledger bills, when each request to a provider was sent, and what the last has used: see `metering.py`.
    payer: Payer | None = None
    sent: tuple[float, ...] = ()
    last_usage: Callable[[], Usage] = field(default=Usage)

    @property
    def elapsed_ms(self) -> int:
        return round((time.monotonic() - self.began) * 1000)

    def give_way(self, fault: Fault) -> None:
        """Stop the step, so that another worker can do it in full. If none can, this returns."""
        if self.may_give_way:
            raise GaveWay(fault)

    def start(self, function: Callable[[], Any], name: str) -> RunningCode:
        return RunningCode(function, name, self.resources.user_loop)

    async def call(self, function: Callable[[], Any], name: str, timeout: float = 30) -> Any:
        """Run some of the user's code. Whatever goes wrong in it is an `Exception` here."""
        running = self.start(function, name)
        try:
            if not await running.wait(timeout):
                raise TimeoutError(f"{name} took more than {timeout:g} s")
            return running.result()
        finally:
            running.cancel()
