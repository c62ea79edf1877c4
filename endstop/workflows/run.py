"""The one workflow, which serves every agent."""

import asyncio
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from temporalio import workflow
from temporalio.common import RawValue, VersioningBehavior

from endstop.live import board
from endstop.loop import closing, core, trail
from endstop.loop.versions import VERSIONS
from endstop.records.beat import Watched
from endstop.records.data import clip
from endstop.records.errors import AgentInternalError
from endstop.records.result import AgentResult, RunStatus
from endstop.records.steps import Finish, Wait
from endstop.workflows import carry, claims, display, final_status, index, inputs, same_process, undecodable, versioning
from endstop.workflows.inbox import AheadOfHistoryError, Inbox
from endstop.workflows.marks import Marks
from endstop.workflows.view import LOCAL_RUNS, RunView
from endstop.workflows.wire import WORKFLOW, pack

NO_INPUT = pack(None)


# With none of the user's code there is nothing for a sandbox to catch. A TypeError can only come from a
# start with several arguments, which would otherwise fail its first task for ever.
@workflow.defn(name=WORKFLOW, sandboxed=False, failure_exception_types=[TypeError])
class AgentRun:
    def __init__(self) -> None:
        self.view: RunView | None = None
        self.marks: Marks | None = None  # A reader that replays the run sets this.
        self._listener: Callable[[index.News], None] | None = None
        self._rules = VERSIONS[1]
        self._inbox = Inbox()
        self._baseline = (0, 0)
        self._history_is_full = False
        self._index = index.Index()
        same_process.introduce(self)

    @workflow.run
    async def run(self, request: RawValue = NO_INPUT) -> RawValue:
        undecodable.leave_to_others(request)
        try:
            self.view = await self._open(request)
            self.view.marks = self.marks
            result = await self._drive(self.view)
        except (AheadOfHistoryError, versioning.NewerRunError):
            raise
        except Exception as error:
            workflow.logger.exception("The run hit a fault in Endstop")
            result = self._crash(error)
        except BaseException as error:
            # It is being evicted, or continues as new. The SDK keeps the error, whose frames hold the run's data.
            traceback.clear_frames(error.__traceback__)
            raise
        if not self.view:
            return final_status.attach(pack(result), None)
        handed = trail.for_parent(self.view.state) if self.view.state.kind == "sub_agent" else None
        returned = final_status.attach(pack(result), self.view.status(), handed)
        self._tell(self._show(self.view, is_last=True), returned)
        return returned

    async def _drive(self, view: RunView) -> AgentResult[Any]:
        await self._take_in(view)
        while not isinstance(step := core.next_step(view.state, crowded=carry.is_crowded(view)), Finish):
            if self._history_is_full and carry.is_possible(view):
                await self._continue_as_new(view)
            elif isinstance(step, Wait):
                await self._wait(view, step.until)
            elif upgraded := versioning.upgrade(view.state):
                view.learn(upgraded, workflow.time())
            else:
                view.learn(core.Started(step), workflow.time())
                self._inbox.start(step, view.state, self.marks.requests_sent if self.marks else None)
        return step.result

    @workflow.signal(dynamic=True)
    def signal(self, name: str, payloads: Sequence[RawValue]) -> None:
        received = inputs.receive(name, payloads, workflow.payload_converter())
        if claim := claims.read(received):
            if claim.outcome and self.marks:
                self.marks.requests_sent.end(claim.step_id, claim.outcome)
            self._inbox.claim(claim)
        else:
            self._inbox.signals.append(received)

    # `signal` would take these too, but the Temporal UI offers only those that are named.
    steer, pause, resume, cancel = map(inputs.named, ("steer", "pause", "resume", "cancel"))
    approve, deny, answer = map(inputs.named, ("approve", "deny", "answer"))
    deliver, message, close = map(inputs.named, ("deliver", "message", "close"))

    # Each query answers null while the state is still being carried over from the last execution.

    @workflow.query
    def status(self) -> RawValue:
        return pack(self.view and self._status(self.view))

    @workflow.query
    def pending(self, start: int = 0) -> RawValue:
        return pack(self.view and self.view.pending(start))

    @workflow.query
    def item(self, id: str) -> RawValue:
        return pack(self.view and self.view.item(id))

    @workflow.query
    def steering(self, id: str) -> RawValue:
        return pack(self.view and self.view.steering(id))

    @workflow.query
    def events(self, after: int = 0) -> RawValue:
        return pack(self.view and self.view.events(after))

    @workflow.query
    def transcript(self, length: int = 0, digest: str = "") -> RawValue:
        return pack(self.view and self.view.transcript(length, digest))

    @workflow.query(name="trail")
    def trail_page(self, execution: str = "", start: int = 0) -> RawValue:
        own = workflow.info().run_id
        return pack(
            self.view and self.view.trail(start if execution == own else 0).model_copy(update={"execution": own})
        )

    @workflow.query(name="message")
    def message_stage(self, id: str) -> RawValue:
        return pack(self.view and self.view.message(id))

    @workflow.query
    def spec(self) -> RawValue:
        return pack(self.view and self.view.spec())

    @workflow.query(name=claims.QUERY)
    def standing(self, step_id: str) -> RawValue:
        return pack(claims.Standing(wish=self._inbox.expectation(step_id)))

    @workflow.query(name=claims.DECLINED_QUERY)
    def declined(self, step_id: str) -> RawValue:
        return pack(claims.Declined(was_done_elsewhere=self._inbox.searches.done_elsewhere.get(step_id)))

    @workflow.query(name=board.QUERY)
    def watch(self, renew: bool) -> RawValue:
        uid = self.view.state.run.uid if self.view else workflow.info().first_execution_run_id
        if renew:
            board.lease(uid, workflow.info().run_id)
        return pack(Watched(watched=board.is_leased(uid)))

    # For the worker's cache: see `same_process.RunInMemory`.

    def contents(self) -> tuple[object, ...]:
        return self.view, self._inbox.signals

    def has_work_before(self, time: float) -> bool:
        return not self.view or self._inbox.has_work_before(time)

    def tell_news_to(self, listener: Callable[[index.News], None]) -> None:
        self._listener, self.marks = listener, Marks()

    def let_go(self) -> None:
        self.view, self.marks, self._inbox = None, None, Inbox()

    async def _open(self, request: RawValue) -> RunView:
        info = workflow.info()
        if not (info.continued_run_id and (continuation := carry.continuation(request))):
            self._rules = versioning.record()
            await self._inbox.until(lambda: True)  # A cancel may have come with the start.
            started_at, uid = info.workflow_start_time.timestamp(), info.original_execution_run_id
            converter = workflow.payload_converter()
            return inputs.first_view(self._rules, request, converter, info.workflow_id, uid, started_at)
        self._rules = versioning.record(continuation.version)
        restoring = asyncio.create_task(carry.restore(continuation, self._rules))
        while not restoring.done():
            await self._inbox.until(restoring.done)
        # What was carried in doesn't count, or a large transcript would continue as new for ever.
        self._baseline = carry.history()
        return restoring.result()

    async def _wait(self, view: RunView, until: float | None) -> None:
        if not workflow.unsafe.is_replaying():
            LOCAL_RUNS[view.state.run.uid] = view
        self._tell(self._show(view))
        await self._inbox.wait(until)
        # Around a local activity, a replay may see another length of history.
        self._history_is_full = not self._inbox.awaits_local_step and carry.is_full(view, self._baseline)
        await self._take_in(view)

    async def _take_in(self, view: RunView) -> None:
        while (most := view.state.rules.most_signals_at_once) and len(self._inbox.signals) > most:
            for signal in self._inbox.take_signals(view.state, most):
                _learn(view, signal, workflow.time())
            await self._inbox.next_task()
        facts, now = self._inbox.take(view.state)
        for fact in facts:
            _learn(view, fact, now)

    async def _continue_as_new(self, view: RunView) -> None:
        if self._inbox.task_is_complete:
            if view.state.rules.marks_news and view.state.spec.tuning.database:
                self._tell(self._show(view, is_last=True))
            carry.continue_as_new(view)
        # Temporal's cancel may be next in this task, and it would not reach the new execution.
        await self._wait(view, until=0)

    def _status(self, view: RunView) -> RunStatus:
        """The loop never hears that a step was handed back, so the search for another worker is added here."""
        status, cause = view.status(), self._inbox.declined_for
        if not cause or status.state == "ended":
            return status
        return status.model_copy(update={"waiting_for": view.state.words.waiting_for_worker.format(cause=cause)})

    def _show(self, view: RunView, *, is_last: bool = False) -> index.News | None:
        status = self._status(view)
        workflow.set_current_details(display.details(view.state, status))
        return self._index.update(view, status, is_last=is_last)

    def _tell(self, news: index.News | None, result: RawValue | None = None) -> None:
        if news and self._listener and not workflow.unsafe.is_replaying():
            self._listener(replace(news, result=result))

    def _crash(self, cause: Exception) -> AgentResult[Any]:
        rules = self.view.state.rules if self.view else self._rules
        error = AgentInternalError(message=clip(rules.words.crashed.format(cause=cause), rules.largest_reason))
        if not self.view:
            return AgentResult(run_id=workflow.info().workflow_id, error=error)
        with suppress(Exception):  # The state may be what is broken.
            self.view.cut_short(error)
        changes = {"error": error, "parsed": None, "terminal": None}
        return closing.result(self.view.state).model_copy(update=changes)


def _learn(view: RunView, fact: core.Fact, now: float) -> None:
    if upgraded := versioning.upgrade_for(view.state, fact):
        view.learn(upgraded, now)
    view.learn(fact, now)


# A versioned worker with no default of its own demands a behaviour, and an unversioned one refuses any. A run suits
# every later deploy, so nothing need pin it.
@workflow.defn(
    name=WORKFLOW,
    sandboxed=False,
    failure_exception_types=[TypeError],
    versioning_behavior=VersioningBehavior.AUTO_UPGRADE,
)
class UpgradingRun(AgentRun):
    @workflow.run
    async def run(self, request: RawValue = NO_INPUT) -> RawValue:
        return await super().run(request)
