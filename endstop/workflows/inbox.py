"""Everything that the workflow waits for: signals, the ends of its steps, and one timer."""

import asyncio
import logging
from collections.abc import Callable
from typing import NamedTuple

from temporalio import workflow

from endstop.loop import core
from endstop.loop.state import State
from endstop.records import signals
from endstop.records.outcomes import Outcome, Unstarted
from endstop.records.steps import Interrupt, Prepare, RunChild, RunUndo, Send, Work
from endstop.workflows.claims import Claim, Expectation, Searches, StepTracker
from endstop.workflows.describing import Describer
from endstop.workflows.perform import interruptible, is_local, perform
from endstop.workflows.requests import Requests


class AheadOfHistoryError(Exception):
    """A query to a worker that had to replay has brought events that no workflow task has been given yet.

    The SDK would keep what they led to, though a later replay takes them in together with whatever follows,
    and may then decide otherwise. Raising this fails the query and drops that state. Events around a task that
    was begun and lost can't be told from a real task's: there the SDK's own check fails one task, and replays.
    """


def _is_worth_logging(record: logging.LogRecord) -> bool:
    is_a_race = record.exc_info and isinstance(record.exc_info[1], AheadOfHistoryError)
    return not is_a_race or logging.getLogger(record.name).isEnabledFor(logging.DEBUG)


# The SDK logs a traceback for each such query. Nothing is wrong and its reader asks again, so it is for debugging.
logging.getLogger("temporalio.worker._workflow_instance").addFilter(_is_worth_logging)


class InFlight(NamedTuple):
    step: Work
    tracker: StepTracker
    task: asyncio.Task[Outcome]


class Inbox:
    """The SDK hands a workflow task over in two parts: first its signals, then all else."""

    def __init__(self) -> None:
        self.signals: list[signals.Received | signals.Cancel | core.Late | core.Tick] = []
        # Whether the last facts were the end of their workflow task, as every replay sees it.
        self.task_is_complete = False
        self._steps: list[InFlight] = []
        self.searches, self._describer = Searches(), Describer()
        self._alarm: tuple[float, asyncio.Task[None]] | None = None
        self._seen: tuple[tuple[int, int], int] | None = None

    @property
    def awaits_local_step(self) -> bool:
        return any(is_local(each.step) for each in self._steps)

    def has_work_before(self, time: float) -> bool:
        """Another run doesn't count as work, since it may itself wait for days. Any thread may ask."""
        alarm, awaits_activity = self._alarm, any(not isinstance(each.step, RunChild | RunUndo) for each in self._steps)
        return awaits_activity or bool(alarm and alarm[0] < time)

    @property
    def declined_for(self) -> str:
        """Why a step in flight is looking for another worker, if one is."""
        return next((each.tracker.declined_for for each in self._steps if each.tracker.declined_for), "")

    def start(self, step: Work | Interrupt, state: State, requests: Requests | None) -> None:
        if not isinstance(step, Interrupt):
            tracker = StepTracker(self.searches, requests, self._wake)
            self._steps.append(InFlight(step, tracker, asyncio.create_task(self._perform(step, state, tracker))))
            return
        self.task_is_complete = False  # A step that hadn't been sent yet ends within this task.
        for work, tracker, task in self._steps:
            if work.lane in step.lanes and interruptible(work):
                tracker.cancel()
                if tracker.after_timeout != "awaiting_claim":
                    task.cancel()

    async def _perform(self, step: Work, state: State, tracker: StepTracker) -> Outcome:
        if isinstance(step, Send) and isinstance(step.signal, signals.Pause | signals.Resume):
            # Every other signal to a sub-agent answers one from it. This one would be lost if it overtook the start.
            await workflow.wait_condition(lambda: not self._is_starting(step.run_id))
        if isinstance(step, Prepare) and (outcome := self._describer.as_known(step, state)):
            tracker.took_no_time = True
            return outcome
        return await perform(step, state, tracker)

    def _wake(self) -> None:
        self.signals.append(core.Tick())

    def _is_starting(self, run_id: str) -> bool:
        return any(
            isinstance(step, RunChild) and step.run_id == run_id and not (tracker.child_exists or task.done())
            for step, tracker, task in self._steps
        )

    def claim(self, claim: Claim) -> None:
        if claim.is_slow:
            self._wake()
        elif tracker := self._tracker_of(claim.step_id):
            tracker.receive(claim)
        elif claim.outcome:
            self.signals.append(core.Late(claim.step_id, claim.outcome))

    def expectation(self, step_id: str) -> Expectation:
        tracker = self._tracker_of(step_id)
        return "given_up" if not tracker else "cancelled" if tracker.is_cancelled else "awaited"

    def _tracker_of(self, step_id: str) -> StepTracker | None:
        return next((each for _, each, task in self._steps if each.step_id == step_id and not task.done()), None)

    async def wait(self, until: float | None) -> None:
        self._set_alarm(until)
        tasks = [each.task for each in self._steps] + ([self._alarm[1]] if self._alarm else [])
        was_cancelled = await self.until(lambda: bool(self.signals) or any(task.done() for task in tasks))
        ended_by_signal = any(tracker.after_timeout == "claimed" and task.done() for _, tracker, task in self._steps)
        ended_at_once = any(each.tracker.took_no_time for each in self._steps)
        self.task_is_complete = len(self.signals) == was_cancelled and not (ended_by_signal or ended_at_once)

    async def next_task(self) -> None:
        """End this workflow task, and go on in the next."""
        timer = asyncio.create_task(workflow.sleep(0.001, summary="more signals wait"))
        while not timer.done():
            await self.until(timer.done)
        self.task_is_complete = False

    async def until(self, condition: Callable[[], bool]) -> bool:
        """Wait for `condition`. True if Temporal's own cancel came, which becomes our signal."""

        def is_met() -> bool:  # The SDK asks after every hand-over, also one that ends no wait.
            self._refuse_events_without_a_task()
            return condition()

        try:
            await workflow.wait_condition(is_met)
        except asyncio.CancelledError:
            # This lets what ended in the same task be taken in first. If the cancel was an eviction, it raises.
            await workflow.wait_condition(lambda: True)
            self._refuse_events_without_a_task()
            self.signals.append(signals.Abort(reason=workflow.cancellation_reason() or ""))
            return True
        return False

    def take_signals(self, state: State, most: int | None = None) -> list[core.Fact]:
        taken, self.signals = self.signals[:most], self.signals[most:] if most else []
        return [
            signals.Abort(reason=state.brief(each.reason)) if isinstance(each, signals.Cancel) else each
            for each in taken
        ]

    def take(self, state: State) -> tuple[list[core.Fact], float]:
        """What has come, and the time. Signals are first, so that steering overtakes an answer."""
        ended: list[core.Fact] = [
            core.Ended(step, Unstarted(reason=state.words.interrupted) if task.cancelled() else task.result())
            for step, _, task in self._steps
            if task.done()
        ]
        facts = [*self.take_signals(state), *(ended or [core.Tick()])]
        self._steps = [each for each in self._steps if not each.task.done()]
        now = workflow.time()
        if self._alarm and self._alarm[1].done():
            now, self._alarm = max(now, self._alarm[0]), None
        return facts, now

    def _set_alarm(self, at: float | None) -> None:
        """One timer lasts as long as its time stands, so a deadline adds nothing to each step's history."""
        if self._alarm and self._alarm[0] != at:
            self._alarm[1].cancel()
            self._alarm = None
        if at is not None and not self._alarm:
            delay = max(at - workflow.time(), 0.001)
            self._alarm = (at, asyncio.create_task(workflow.sleep(delay, summary="backoff or time limit")))

    def _refuse_events_without_a_task(self) -> None:
        """The time and the history's size move with each workflow task, and its length with each event."""
        info = workflow.info()
        task, length = (workflow.time_ns(), info.get_current_history_size()), info.get_current_history_length()
        last, self._seen = self._seen, (task, length)
        if last and last[0] == task and last[1] != length and not self.awaits_local_step:
            raise AheadOfHistoryError("A query raced with new events. Ask again; the run is unharmed.")
