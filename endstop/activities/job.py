"""What one attempt at a step has to work with. Nothing here knows of Temporal, so tests can do without it."""

import asyncio
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from endstop.activities import usercode
from endstop.activities.limits import ModelLimits
from endstop.agent.registry import Registry
from endstop.artifacts import ArtifactStore
from endstop.models.prices import context_window
from endstop.models.routing import preload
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

# "orphan": the server no longer expects this attempt, which an outage of its own can cause too.
Interruption = Literal["cancel", "drain", "orphan"]


class Host(Protocol):
    """How a step reads runs, and learns why it was interrupted. A read that fails raises `EndstopError`."""

    def interruption(self) -> Interruption: ...

    async def drained(self) -> None:
        """Wait until the worker has shut down, and its time for draining has passed."""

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
        self._lock = threading.Lock()
        self._parts: list[str] = []
        self._kept = self._offset = 0

    def write(self, text: str) -> None:
        with self._lock:
            self._parts.append(text := str(text))
            self._kept += len(text)
            if self._kept > 2 * TEXT_LIMIT:
                self._offset += self._kept - TEXT_LIMIT
                self._parts, self._kept = ["".join(self._parts)[-TEXT_LIMIT:]], TEXT_LIMIT

    def count(self, usage: Usage) -> None:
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
        return f"[... {offset} characters left out ...]\n{text}" if offset else text


@dataclass
class Job:
    resources: Resources
    host: Host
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
