"""The one workflow, which serves every agent."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from temporalio import workflow
from temporalio.common import RawValue

from endstop.loop import closing, core, signals
from endstop.loop.data import REASON_LIMIT, clip
from endstop.loop.errors import AgentInternalError
from endstop.loop.outcomes import Outcome, Unstarted
from endstop.loop.result import AgentResult
from endstop.loop.steps import Finish, Interrupt, Wait, Work
from endstop.workflows import carry, display, inputs
from endstop.workflows.perform import INTERRUPTED, interruptible, perform
from endstop.workflows.view import NEARBY, View
from endstop.workflows.wire import WORKFLOW, pack

NO_INPUT = pack(None)


# With none of the user's code there is nothing for a sandbox to catch. A TypeError can only come from a
# start with several arguments, which would otherwise fail its first task for ever.
@workflow.defn(name=WORKFLOW, sandboxed=False, failure_exception_types=[TypeError])
class AgentRun:
    def __init__(self) -> None:
        self.view: View | None = None
        self._signals: list[signals.Signal] = []
        self._in_flight: list[tuple[Work, asyncio.Task[Outcome]]] = []
        self._alarm: tuple[float, asyncio.Task[None]] | None = None
        self._indexed: str | None = None
        self._history_is_certain = False

    @workflow.run
    async def run(self, request: RawValue = NO_INPUT) -> RawValue:
        try:
            self.view = await self._open(request)
            result = await self._drive(self.view)
        except Exception as error:
            workflow.logger.exception("The run hit a fault in Endstop")
            result = self._crash(error)
        if self.view:
            self._show(self.view)
        return pack(result)

    async def _drive(self, view: View) -> AgentResult[Any]:
        baseline = carry.baseline()
        await self._until(lambda: True)
        self._take_in(view)
        while not isinstance(step := core.next_step(view.state), Finish):
            if self._history_is_certain and carry.is_due(view, baseline):
                carry.continue_as_new(view)
            elif isinstance(step, Wait):
                await self._wait(view, step.until)
                self._take_in(view)
            else:
                self._start(view, step)
        return step.result

    @workflow.signal(dynamic=True)
    def signal(self, name: str, payloads: Sequence[RawValue]) -> None:
        self._signals.append(inputs.read_signal(name, payloads, workflow.payload_converter()))

    # Each answers null while the state is still being carried over from the last execution.

    @workflow.query
    def status(self) -> RawValue:
        return pack(self.view and self.view.status())

    @workflow.query
    def pending(self, start: int = 0) -> RawValue:
        return pack(self.view and self.view.pending(start))

    @workflow.query
    def events(self, after: int = 0) -> RawValue:
        return pack(self.view and self.view.events(after))

    @workflow.query
    def transcript(self, length: int = 0, digest: str = "") -> RawValue:
        return pack(self.view and self.view.transcript(length, digest))

    @workflow.query
    def spec(self) -> RawValue:
        return pack(self.view and self.view.spec())

    async def _open(self, request: RawValue) -> View:
        info = workflow.info()
        if not (info.continued_run_id and (continuation := carry.continuation(request))):
            started_at, converter = info.workflow_start_time.timestamp(), workflow.payload_converter()
            uid = info.original_execution_run_id
            return inputs.first_view(request, converter, info.workflow_id, uid, started_at)
        restoring = asyncio.create_task(carry.restore(continuation))
        while not restoring.done():
            await self._until(restoring.done)
        return restoring.result()

    def _start(self, view: View, step: Work | Interrupt) -> None:
        view.learn(core.Started(step), workflow.time())
        if not isinstance(step, Interrupt):
            self._in_flight.append((step, asyncio.create_task(perform(step, view.state.spec))))
            return
        for work, task in self._in_flight:
            if work.lane in step.lanes and interruptible(work):
                task.cancel()

    async def _wait(self, view: View, until: float | None) -> None:
        if not workflow.unsafe.is_replaying():
            NEARBY[view.state.run.uid] = view
        self._show(view)
        self._set_alarm(until)
        tasks = [task for _, task in self._in_flight] + ([self._alarm[1]] if self._alarm else [])
        await self._until(lambda: bool(self._signals) or any(task.done() for task in tasks))

    async def _until(self, condition: Callable[[], bool]) -> None:
        """Wait for `condition`, or for Temporal's own cancel, which becomes the same signal as ours."""
        try:
            await workflow.wait_condition(condition)
        except asyncio.CancelledError:
            # This lets what ended in the same task report first. If the cancel was an eviction, it raises.
            await workflow.wait_condition(lambda: True)
            self._signals.append(
                signals.Cancel(reason=clip(workflow.cancellation_reason() or "", REASON_LIMIT))
            )

    def _take_in(self, view: View) -> None:
        """Signals come first, so that steering overtakes an answer that arrived with it."""
        # Around the local activity that opens a run, a replay may see another length of history.
        self._history_is_certain = view.state.stage != "prepare"
        facts: list[core.Fact] = [*self._signals]
        for step, task in self._in_flight:
            if task.done():
                facts.append(
                    core.Ended(step, Unstarted(reason=INTERRUPTED) if task.cancelled() else task.result())
                )
        self._signals, self._in_flight = (
            [],
            [(step, task) for step, task in self._in_flight if not task.done()],
        )
        now = workflow.time()
        if self._alarm and self._alarm[1].done():
            now, self._alarm = max(now, self._alarm[0]), None
        for fact in facts or [core.Tick()]:
            view.learn(fact, now)

    def _set_alarm(self, at: float | None) -> None:
        """One timer lasts as long as its time stands, so a deadline adds nothing to each step's history."""
        if self._alarm and self._alarm[0] != at:
            self._alarm[1].cancel()
            self._alarm = None
        if at is not None and not self._alarm:
            delay = max(at - workflow.time(), 0.001)
            self._alarm = (at, asyncio.create_task(workflow.sleep(delay, summary="backoff or time limit")))

    def _show(self, view: View) -> None:
        state, status = view.state, view.status()
        workflow.set_current_details(display.details(state, status))
        if status.state != self._indexed and (state.model or status.ending):
            self._indexed = status.state
            display.index(status, searchable=state.spec.tuning.searchable)

    def _crash(self, cause: Exception) -> AgentResult[Any]:
        error = AgentInternalError(message=clip(f"A fault in Endstop ended the run: {cause!r}", REASON_LIMIT))
        if not self.view:
            return AgentResult(run_id=workflow.info().workflow_id, error=error)
        with suppress(Exception):  # The state may be what is broken.
            self.view.cut_short(error)
        return closing.result(self.view.state).model_copy(
            update={"error": error, "parsed": None, "terminal": None}
        )
