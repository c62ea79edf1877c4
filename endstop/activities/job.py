"""What one attempt at a step has to work with. Nothing here knows of Temporal, so tests can do without it."""

import asyncio
import os
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from endstop.activities import usercode
from endstop.activities.crashes import RunningTools
from endstop.activities.limits import ModelLimits
from endstop.activities.outages import Outages
from endstop.agent.registry import Registry
from endstop.artifacts import ArtifactStore
from endstop.models.meter import Meter
from endstop.models.prices import context_window
from endstop.models.routing import preload
from endstop.records.data import clean
from endstop.records.events import Event
from endstop.records.limits import TEXT_LIMIT
from endstop.records.messages import Message
from endstop.records.outcomes import Inherited
from endstop.records.result import AgentResult
from endstop.records.spec import Spec, Tuning
from endstop.records.steps import RunRef
from endstop.records.transcript import Position
from endstop.records.usage import Usage
from endstop.tools.base import Tool
from endstop.tools.secrets import Redactor

# "orphan": the run has gone on without this step.
Interruption = Literal["cancel", "drain", "orphan"]

TOOL_PROCESSES = max(4, os.cpu_count() or 1)


class Host(Protocol):
    """How a step reads runs. A read that fails raises `EndstopError`."""

    async def conversation(self, run: RunRef, position: Position) -> tuple[Spec, Sequence[Message]]: ...

    async def events(self, run: RunRef, after: int, through: int) -> Sequence[Event]: ...

    async def inheritance(self, run_id: str, start: int) -> Inherited: ...

    async def result(self, run_id: str) -> AgentResult[Any]: ...


@dataclass
class Resources:
    """What a worker's steps share. The user's async code runs on `user_loop`."""

    registry: Registry
    store: ArtifactStore
    read_artifact: Tool
    user_loop: asyncio.AbstractEventLoop
    tuning: Tuning = field(default_factory=Tuning)
    limits: ModelLimits = field(default_factory=ModelLimits)
    outages: Outages = field(default_factory=Outages)
    processes: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(TOOL_PROCESSES))
    running_tools: RunningTools = field(default_factory=RunningTools)
    # How long a step looks for another worker, if this one lacks its code.
    wait_for_code: float = 0
    # For a model worker: the model that serves each `dispatch/` name.
    dispatched: dict[str, str] = field(default_factory=dict)
    _loaded: set[str] = field(default_factory=set)

    async def load(self, model: str) -> None:
        """Import a model's SDK and the price catalogue in a thread, since that takes seconds."""
        if model not in self._loaded:
            await asyncio.to_thread(preload, model)
            await asyncio.to_thread(context_window, model)
            self._loaded.add(model)


class Output:
    """What a step has streamed. Only the end of a long text is kept, which begins at `offset`."""

    def __init__(self) -> None:
        self.usage = Usage()
        self.meter: Meter | None = None
        self.timeout = 0.0
        self._lock = threading.Lock()
        self._redactor, self._redacting = Redactor(), threading.RLock()
        self._parts: list[str] = []
        self._kept = self._offset = 0
        self._half_pair = ""
        # Called at each sign that the reply is coming.
        self.on_progress: Callable[[], object] = lambda: None
        self.on_write: Callable[[], object] = lambda: None
        self.is_watched: Callable[[], bool] = lambda: False

    @property
    def watched(self) -> bool:
        return self.is_watched()

    @property
    def length(self) -> int:
        return self._offset + self._kept

    def write(self, text: str) -> None:
        with self._lock:
            # Half a surrogate pair waits for the other, so that an offset means the same in every beat.
            text = self._half_pair + str(text)
            self._half_pair = text[-1] if "\ud800" <= text[-1:] <= "\udbff" else ""
            self._parts.append(text := clean(text.removesuffix(self._half_pair)))
            self._kept += len(text)
            if self._kept > 2 * TEXT_LIMIT:
                self._offset += self._kept - TEXT_LIMIT
                self._parts, self._kept = ["".join(self._parts)[-TEXT_LIMIT:]], TEXT_LIMIT
        self.on_write()
        self.on_progress()

    def write_redacted(self, text: str) -> None:
        with self._redacting:
            self.write(self._redactor.feed(str(text)))

    def attach(self, meter: Meter) -> None:
        self.meter = meter

    def count(self, usage: Usage) -> None:
        self.on_progress()
        self.usage = usage

    def tail(self, length: int) -> tuple[int, str]:
        """The last `length` characters, and where they begin."""
        with self._lock:
            self._parts = ["".join(self._parts)]
            text = self._parts[0][-length:]
            return self._offset + self._kept - len(text), text

    @property
    def text(self) -> str:
        offset, text = self.tail(2 * TEXT_LIMIT)
        text += self._redactor.held
        return f"[... {offset} characters left out ...]\n{text}" if offset else text


class Keeping:
    """What holds a step for its run. This one does nothing, which suits a step that can't be lost."""

    interruption: Interruption = "cancel"
    # Whether the run knows of `HandedBack` and `Postponed`.
    may_hand_back = False

    def join_queue(self, *, frees_slot: bool) -> None:
        """The step is about to wait for a limit."""

    async def leave_queue(self) -> None:
        """Its turn has come. It counts as begun once this returns."""


@dataclass
class Job:
    """A step is interrupted by cancelling its task, and `keeping.interruption` then says why."""

    resources: Resources
    host: Host
    keeping: Keeping = field(default_factory=Keeping)
    output: Output = field(default_factory=Output)
    began: float = field(default_factory=time.monotonic)

    @property
    def elapsed_ms(self) -> int:
        return round((time.monotonic() - self.began) * 1000)

    def start(self, function: Callable[[], Any], name: str) -> usercode.Running:
        return usercode.Running(function, name, self.resources.user_loop)

    async def call(self, function: Callable[[], Any], name: str, timeout: float = 30) -> Any:
        """Run some of the user's code. Whatever goes wrong in it is an `Exception` here."""
        running = self.start(function, name)
        try:
            if not await running.wait(timeout):
                raise TimeoutError(f"{name} took more than {timeout:g} s")
            return running.result()
        finally:
            running.cancel()
