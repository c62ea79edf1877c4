"""The real loop and the real steps, driven in memory. Nothing here is durable, and backoff takes no time."""

import asyncio
import inspect
import tempfile
import time
import uuid
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from endstop.activities.job import Job, Resources
from endstop.activities.table import run_step
from endstop.agent.config import AgentConfig
from endstop.agent.registry import Registry
from endstop.artifacts import Artifacts, open_store
from endstop.exceptions import ConfigError, RunNotFoundError
from endstop.files.content import Content
from endstop.loop import closing, core, opening, trail
from endstop.loop.versions import latest
from endstop.records import signals
from endstop.records import steps as do
from endstop.records.events import Asked, Event, WaitStarted
from endstop.records.messages import Message
from endstop.records.outcomes import Done, Inherited, Outcome, Unstarted
from endstop.records.result import AgentResult, Pending
from endstop.records.spec import RunInput, Spec
from endstop.records.trail import Trail, TrailPage
from endstop.records.transcript import Position
from endstop.runs.reading import answer_types
from endstop.runs.starting import new_run
from endstop.runs.starting.new_run import Input
from endstop.workflows.perform import interruptible
from endstop.workflows.view import RunView

T = TypeVar("T")
In = TypeVar("In")


async def run_in_memory(
    agent: AgentConfig[T, In],
    input: Input[In],
    *,
    context: Mapping[str, Any] | None = None,
    allowed_tools: Sequence[str] | None = None,
    decide: Callable[[Pending], bool | str] = lambda pending: False,
    on_event: Callable[[Event], object] = lambda event: None,
    deliver: Callable[[str], Any] = lambda key: None,
) -> AgentResult[T]:
    """Run `agent` with no server, for a test, and return its result. Backoff, sleeps and waits take no time.

    Args:
        decide: Stands in for a person. True approves and False denies. Text answers a question, and for
            anything else is the reason for a denial. To approve more budget gives the run as much again.
        deliver: Given the key of a `WaitFor`, returns its payload. With None, the wait times out.
        on_event: Receives each event of the journal.

    Raises:
        ConfigError: An argument is malformed, or `decide` is async or returns anything but a bool or text.
    """
    if not callable(decide) or inspect.iscoroutinefunction(decide):
        raise ConfigError("`decide` is a plain function of the pending item, such as `lambda item: True`.")
    driver = partial(Runs, decide=decide, on_event=on_event, deliver=deliver)
    result = await run_with(driver, agent, new_run.content_of(agent, input), context, allowed_tools)
    return answer_types.typed(result, answer_types.shapes_of(agent))


async def run_with(
    driver: Callable[[Resources], "Runs"],
    agent: AgentConfig[Any],
    content: Content,
    context: Mapping[str, Any] | None,
    allowed_tools: Sequence[str] | None,
) -> AgentResult[Any]:
    request = new_run.from_arguments(agent, content, {"context": context, "allowed_tools": allowed_tools}).request
    async with resources_for(agent) as resources:
        await content.store(resources.artifacts, "")
        return await driver(resources).run(f"{agent.name}-in-memory", request)


@asynccontextmanager
async def resources_for(agent: AgentConfig[Any]) -> AsyncIterator[Resources]:
    """What a worker would hold for the agent: its deps, its toolsets, and a temporary artifact store."""
    registry = Registry([agent])
    with tempfile.TemporaryDirectory() as folder:
        resources = Resources(registry, Artifacts(open_store(folder)), asyncio.get_running_loop())
        async with resources.deps.entered(resources.user_loop):
            try:
                yield resources
            finally:
                for toolset in registry.toolsets:
                    await toolset.close()


class Runs:
    """A run and its sub-agents' runs. It is also the `Host` of their steps."""

    def __init__(
        self,
        resources: Resources,
        decide: Callable[[Pending], bool | str] = lambda pending: False,
        on_event: Callable[[Event], object] = lambda event: None,
        deliver: Callable[[str], Any] = lambda key: None,
    ) -> None:
        self._deliver = deliver
        self.resources, self._decide, self._on_event = resources, decide, on_event
        self._views: dict[str, RunView] = {}
        self._mail: dict[str, asyncio.Queue[core.Fact | Exception]] = {}
        self._tasks: dict[tuple[str, str], tuple[do.Work, asyncio.Task[Outcome]]] = {}
        # The runs that wait for their next fact, each with the time at which it will go on without one.
        self._waiting: dict[str, float | None] = {}
        self._skipped = 0.0

    async def run(self, id: str, request: RunInput) -> AgentResult[Any]:
        view = self._views[id] = RunView(opening.begin(latest(), request, id, str(uuid.uuid4()), self._now()))
        self._mail[id] = asyncio.Queue()
        try:
            while not isinstance(step := core.next_step(view.state), do.Finish):
                fact = await self._wait(id, step) if isinstance(step, do.Wait) else self._start(id, step)
                view.learn(fact, self._now())
                for event in view.state.journal.events:
                    key = event.wait.key if isinstance(event, WaitStarted) else None
                    if key and (payload := self._deliver(key)) is not None:
                        self._mail[id].put_nowait(signals.Delivery(key=key, payload=payload))
                for event in () if request.kind in ("sub_agent", "undo") else view.state.journal.events:
                    self.observe(event)
                    if isinstance(event, Asked) and (decision := self.decision(event.pending)):
                        self.post(id, decision)
        finally:
            for (owner, _), (_, task) in list(self._tasks.items()):
                if owner == id:
                    task.cancel()
        return step.result

    def observe(self, event: Event) -> None:
        self._on_event(event)

    def decision(self, pending: Pending) -> signals.Decision | None:
        """With None, the item stays open until a decision is posted."""
        return _decision(pending, self._decide(pending))

    def post(self, id: str, signal: signals.Signal) -> None:
        self._mail[id].put_nowait(signal)

    def on_wait(self) -> None:
        """A run has done all that it can for now."""
        self.skip_idle_time()

    def skip_idle_time(self) -> None:
        """If no run has anything to do but wait, move the clock on to the first of their timers."""
        timers = [until for until in self._waiting.values() if until]
        if timers and all(map(self._is_idle, self._waiting)):
            self._skipped += max(min(timers) - self._now(), 0)
            for id in self._waiting:
                self._mail[id].put_nowait(core.Tick())

    def _is_idle(self, id: str) -> bool:
        """A step that only awaits another run is no work, as long as that run is waiting too."""
        in_flight = (self._tasks[id, lane][0] for lane in self._views[id].state.lanes)
        return self._mail[id].empty() and all(
            isinstance(step, do.RunChild | do.RunUndo) and step.run_id in self._waiting for step in in_flight
        )

    def _now(self) -> float:
        return time.time() + self._skipped

    def _start(self, id: str, step: do.Work | do.Interrupt) -> core.Started:
        if isinstance(step, do.Interrupt):
            for work, task in (self._tasks[id, lane] for lane in step.lanes):
                if isinstance(work, do.RunChild) and work.run_id in self._mail:
                    self._mail[work.run_id].put_nowait(signals.Cancel())
                elif interruptible(work):
                    task.cancel()
            return core.Started(step)
        task = asyncio.create_task(self.perform(step))
        task.add_done_callback(lambda _: self._mail[id].put_nowait(_ended(step, task)))
        self._tasks[id, step.lane] = (step, task)
        return core.Started(step)

    async def perform(self, step: do.Work) -> Outcome:
        if isinstance(step, do.RunChild):
            await self.run(step.run_id, step.request)
            return Done(trail=trail.for_parent(self._views[step.run_id].state))
        if isinstance(step, do.RunUndo):
            if step.run_id not in self._views:
                await self.run(step.run_id, step.request)
            return await run_step(Job(self.resources, self), do.AwaitUndo(run_id=step.run_id))
        if isinstance(step, do.Send):
            self._mail[step.run_id].put_nowait(step.signal)
            return Done()
        return await run_step(Job(self.resources, self), step)

    async def _wait(self, id: str, wait: do.Wait) -> core.Fact:
        self._waiting[id] = wait.until
        fact: core.Fact | Exception = core.Tick()
        try:
            self.on_wait()
            with suppress(TimeoutError):
                async with asyncio.timeout(wait.until and wait.until - self._now()):
                    fact = await self._mail[id].get()
        finally:
            del self._waiting[id]
        if isinstance(fact, Exception):
            raise fact
        return fact

    async def conversation(self, run: do.RunRef, position: Position) -> tuple[Spec, Sequence[Message]]:
        state = self._views[run.id].state
        return state.spec, state.transcript.messages[: position.length]

    async def events(self, run: do.RunRef, after: int, through: int) -> Sequence[Event]:
        return self._views[run.id].journal[after:through]

    async def inheritance(self, step: do.Inherit) -> Inherited:
        state = self._views[step.run_id].state
        messages = state.transcript.messages[step.start :]
        return Inherited(messages=messages, more=False, untrusted=state.conduct.all_untrusted)

    async def final_request(self, run_id: str) -> RunInput:
        return self._views[run_id].state.request

    async def trail(self, run_id: str, uid: str = "", progress: int | None = None) -> TrailPage:
        return self._views[run_id].trail(whole=True)

    async def final_trail(self, run_id: str) -> Trail:
        return self._views[run_id].whole_trail()

    async def journal(self, run_id: str, after: int) -> AsyncIterator[Event]:
        if run_id not in self._views:
            raise RunNotFoundError(f"There is no run {run_id!r}.")
        for event in self._views[run_id].journal[after:]:
            yield event

    async def identity(self, run_id: str, after: int) -> do.RunRef:
        return self._views[run_id].state.run

    async def result(self, run_id: str) -> AgentResult[Any]:
        return closing.result(self._views[run_id].state)


def _ended(step: do.Work, task: asyncio.Task[Outcome]) -> core.Ended | Exception:
    if task.cancelled():
        return core.Ended(step, Unstarted(reason=latest().words.interrupted))
    return error if isinstance(error := task.exception(), Exception) else core.Ended(step, task.result())


def _decision(pending: Pending, said: bool | str) -> signals.Decision:
    if not isinstance(said, bool | str):
        raise ConfigError(f"`decide` must return True, False or text, not {said!r:.80}.")
    if isinstance(said, str) and pending.kind == "question":
        return signals.Answer(id=pending.id, text=said, by="test")
    if said is True and pending.kind != "question":
        return signals.Approval(id=pending.id, by="test")
    return signals.Denial(id=pending.id, reason=said if isinstance(said, str) else "", by="test")
