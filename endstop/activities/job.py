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
from endstop.loop.data import TEXT_LIMIT
from endstop.loop.events import Event
from endstop.loop.messages import Message
from endstop.loop.outcomes import Inherited
from endstop.loop.result import AgentResult
from endstop.loop.spec import Spec, Tuning
from endstop.loop.steps import Run
from endstop.loop.transcript import Position
from endstop.loop.usage import Usage
from endstop.models.routing import preload
from endstop.tools.base import Tool

# "orphan": the server no longer expects this attempt, which an outage of its own can cause too.
Interruption = Literal["cancel", "drain", "orphan"]


class Host(Protocol):
    """How a step reads runs, and learns why it was interrupted. A read that fails raises `EndstopError`."""

    def interruption(self) -> Interruption: ...

    async def drained(self) -> None:
        """Wait until the worker has shut down, and its time for draining has passed."""

    async def conversation(self, run: Run, position: Position) -> tuple[Spec, Sequence[Message]]: ...

    async def events(self, run: Run, after: int, through: int) -> Sequence[Event]: ...

    async def inheritance(self, run_id: str, start: int) -> Inherited: ...

    async def result(self, run_id: str) -> AgentResult[Any]: ...


@dataclass
class Resources:
    """What a worker's steps share. The user's async code runs on `home`."""

    registry: Registry
    store: ArtifactStore
    read_artifact: Tool
    home: asyncio.AbstractEventLoop
    tuning: Tuning = field(default_factory=Tuning)
    limits: ModelLimits = field(default_factory=ModelLimits)
    # For a model worker: the model that serves each `dispatch/` name.
    dispatched: dict[str, str] = field(default_factory=dict)
    _loaded: set[str] = field(default_factory=set)

    async def load(self, model: str) -> None:
        """Import a model's SDK in a thread. It takes seconds, which would stall every step's heartbeat."""
        if model not in self._loaded:
            await asyncio.to_thread(preload, model)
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
        return usercode.Running(function, name, self.resources.home)

    async def call(self, function: Callable[[], Any], name: str, timeout: float = 30) -> Any:
        """Run some of the user's code. Whatever goes wrong in it is an `Exception` here."""
        running = self.start(function, name)
        try:
            if not await running.wait(timeout):
                raise TimeoutError(f"{name} took more than {timeout:g} s")
            return running.result()
        finally:
            running.cancel()
