"""A step as an activity: sent again if a worker hands it back, and claimed by its worker if it times out."""

from dataclasses import dataclass, field
from datetime import timedelta
from http import HTTPStatus
from typing import Any

from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError, CancelledError, FailureError, TimeoutType
from temporalio.exceptions import TimeoutError as TemporalTimeoutError
from temporalio.worker import (
    Interceptor,
    StartActivityInput,
    WorkflowInboundInterceptor,
    WorkflowInterceptorClassInput,
    WorkflowOutboundInterceptor,
)

from endstop.live import board
from endstop.loop.state import State
from endstop.records import steps as do
from endstop.records.ledger import Billed, Payer
from endstop.records.outcomes import Failed, HandedBack, Lost, Outcome, Unstarted
from endstop.records.usage import SoFar
from endstop.workflows import undecodable
from endstop.workflows.claims import ID_PREFIX, StepTracker
from endstop.workflows.requests import Attempt, account_of
from endstop.workflows.same_process import ask_workers_about
from endstop.workflows.wire import pack, unpack_outcome

# Each activity enforces its own time-out, and heartbeats find a dead worker. Temporal's limit is a backstop,
# with room for validation, a policy, `verify` and a wait for a rate limit.
MARGIN = 3_600.0
# Ends the id of an activity that isn't its step's first.
AGAIN = "-again"


@dataclass
class _Search:
    """For a worker without a fault. `declined` has the activity in which each worker first declined the step."""

    began: float = 0
    declined: list[str] = field(default_factory=list)
    failure: Failed | None = None

    def most_telling(self, last: Outcome) -> Outcome:
        """The last worker to fail may merely lack its key, and would hide what the provider said to the others."""
        is_own = isinstance(last, Failed) and (last.kind == "config" or last.status == HTTPStatus.UNAUTHORIZED)
        return self.failure if is_own and self.failure else last


@dataclass
class Activity:
    """`repeatable` is for a step that is safe to do again. Any other gets one attempt, and the loop decides."""

    step: do.Payload
    state: State
    tracker: StepTracker
    summary: str
    timeout: float = 0
    queue: str | None = None
    repeatable: bool = False

    async def run(self) -> Outcome:
        rules = self.state.rules
        attempts = rules.most_safe_attempts if self.repeatable else 1
        if rules.takes_claims:
            return await self._until_a_worker_does_it(attempts)
        return await self._attempt(None, attempts=attempts)

    async def _until_a_worker_does_it(self, attempts: int) -> Outcome:
        # A call that comes back from one worker's queue tries any worker, so that all hear of a call that gets no turn.
        patience = self.step.patience if isinstance(self.step, do.CallModel | do.Summarise) else None
        seeking_since, is_first = None, not (patience and patience.has_waited)
        search = _Search()
        # A worker of 0.2.0 doesn't know these steps, and can't hand back what it doesn't know.
        is_new = isinstance(self.step, do.Rule | do.ListRestOfUndo)
        strangers_left = self.state.rules.most_tries_for_a_newer_worker if is_new else 0
        while not self.tracker.is_cancelled:
            if self.summary in self.tracker.searches.not_found:
                self.step = self.step.model_copy(update={"last_resort": True})
            outcome = await self._attempt(self.tracker.next_activity_id("" if is_first else AGAIN))
            is_first, now = False, workflow.time()
            if isinstance(outcome, Lost) and (attempts := attempts - 1):
                continue
            if strangers_left and outcome == Unstarted(reason=self.state.words.not_our_worker):
                strangers_left -= 1
                continue
            if not isinstance(outcome, HandedBack):
                if search.declined and not isinstance(outcome, Lost | Unstarted):
                    self.tracker.searches.conclude(search.declined, was_done=not self.step.last_resort)
                self.tracker.declined_for = ""
                return search.most_telling(outcome) if self.state.rules.prefers_shared_failure else outcome
            if self.step.slow_after:  # The search may be long, although no one worker has the step for long.
                self.step = self.step.model_copy(update={"slow_after": 0})
                self.tracker.wake_run()
            if outcome.reason:
                if given_up := await self._look_for_another(outcome, search):
                    return given_up
            elif outcome.patience is not None and now - (seeking_since := seeking_since or now) >= outcome.patience:
                self.tracker.searches.not_found.add(self.summary)
        return Unstarted(reason=self.state.words.interrupted)

    async def _look_for_another(self, declined: HandedBack, search: _Search) -> Outcome | None:
        """After a worker's own fault. An outcome comes of it only if no worker can even read the step."""
        rules, tracker = self.state.rules, self.tracker
        search.began = search.began or workflow.time()
        elapsed, tracker.declined_for = workflow.time() - search.began, declined.reason
        if not declined.worker:  # It can't know that it has had the step before, so the run does the pausing.
            if elapsed >= (self.timeout if self.queue else rules.longest_search_for_codec):
                return self._not_taken(declined.reason)
            if pause := min(elapsed * rules.look_share, rules.longest_search_pause):
                await workflow.sleep(pause, summary="look for a worker with the codec")
            return None
        search.failure = declined.failure or search.failure
        times = self.step.declined_by.get(declined.worker, 0) + 1
        if times == 1 and tracker.step_id:
            search.declined.append(tracker.step_id)
        is_over = elapsed >= (declined.patience or 0)
        declined_by = self.step.declined_by | {declined.worker: times}
        self.step = self.step.model_copy(update={"declined_by": declined_by, "last_resort": is_over})
        return None

    def _not_taken(self, reason: str) -> Unstarted | Failed:
        is_model_call = isinstance(self.step, do.CallModel | do.Summarise)
        return Failed(kind="transient", message=reason, sent=()) if is_model_call else Unstarted(reason=reason)

    async def _attempt(self, id: str | None, *, attempts: int = 1) -> Outcome:
        step, state, requests = self.step, self.state, self.tracker.requests
        # A replay never compares an activity's input, so that may depend on what this process keeps.
        is_kept = requests or state.spec.tuning.database
        if is_kept and isinstance(step, Billed) and (state.spec.grader == "model" or not isinstance(step, do.Grade)):
            account = account_of(state, step, id)
            self.step = step.model_copy(update={"account": account})
            if requests:
                requests.begin(Attempt(Payer.of(step, account), step, state, workflow.time()))
        outcome = await self._execute(id, attempts)
        self._note(outcome)
        return outcome

    def _note(self, outcome: Outcome) -> None:
        if self.tracker.requests and self.step.account:
            self.tracker.requests.end(self.step.account.attempt, outcome)

    async def _execute(self, id: str | None, attempts: int) -> Outcome:
        state, scheduled_at = self.state, workflow.time()
        heartbeat_timeout = state.spec.tuning.heartbeat_timeout
        is_watched = board.is_leased(state.run.uid)
        try:
            raw = await workflow.execute_activity(
                self.step.activity,
                pack(self.step.model_copy(update={"watched": True}) if is_watched else self.step),
                activity_id=id,
                result_type=RawValue,
                summary=self.summary,
                task_queue=self.queue,
                priority=workflow.info().priority,  # An eager activity isn't told one that it inherits.
                # On the run's own queue a step waits for a worker for as long as that takes.
                schedule_to_start_timeout=timedelta(seconds=self.timeout) if self.queue else None,
                start_to_close_timeout=timedelta(seconds=self.timeout + MARGIN),
                heartbeat_timeout=timedelta(seconds=heartbeat_timeout),
                retry_policy=RetryPolicy(maximum_attempts=attempts),
                cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
            )
            return unpack_outcome(raw)
        except ActivityError as error:
            cause, started_event_id = error.cause or error, error.started_event_id
        if state.rules.looks_for_codec and isinstance(cause, ApplicationError) and cause.type == undecodable.FAILURE:
            return HandedBack(reason=state.words.undecodable)
        if not isinstance(cause, TemporalTimeoutError):
            return _failed(state, cause)
        if cause.type == TimeoutType.SCHEDULE_TO_START:
            return self._not_taken(state.words.not_taken.format(queue=self.queue, timeout=self.timeout))
        beat = _last_beat(cause)
        so_far = SoFar.model_validate(beat["so_far"]) if "so_far" in beat else None
        if beat.get("queued"):  # Its worker sends nothing until a heartbeat has said otherwise.
            sent = so_far.sent if so_far else ()
            return HandedBack(sent=sent) if id else Unstarted(reason=state.words.worker_lost, sent=sent)
        lost = Lost(reason=state.words.worker_lost, text=beat.get("text", ""), step_id=id, so_far=so_far)
        self._note(lost)  # The run may end while it waits for a claim.
        if id and not beat:
            ask_workers_about(id, started_event_id)
        overdue = workflow.time() - max(beat.get("at", 0), scheduled_at) - heartbeat_timeout
        if id and (claimed := await self.tracker.claimed_outcome(state.rules, overdue)):
            return claimed
        return lost.model_copy(update={"checkpoint": self.tracker.checkpoint or beat.get("checkpoint", "")})


class NotEagerAgain(Interceptor):
    """An eager activity would go straight back to the worker that handed it back. Only an interceptor can say no."""

    def workflow_interceptor_class(self, input: WorkflowInterceptorClassInput) -> type[WorkflowInboundInterceptor]:
        return _Inbound


class _Inbound(WorkflowInboundInterceptor):
    def init(self, outbound: WorkflowOutboundInterceptor) -> None:
        super().init(_Outbound(outbound))


class _Outbound(WorkflowOutboundInterceptor):
    def start_activity(self, input: StartActivityInput) -> workflow.ActivityHandle[Any]:
        if (id := input.activity_id or "").startswith(ID_PREFIX) and id.endswith(AGAIN):
            input.disable_eager_execution = True
        return super().start_activity(input)


async def run_locally(step: do.Payload, state: State) -> Outcome:
    try:
        raw = await workflow.execute_local_activity(
            step.activity,
            pack(step),
            result_type=RawValue,
            start_to_close_timeout=timedelta(seconds=60),
            retry_policy=RetryPolicy(maximum_attempts=1),
        )
    except FailureError as error:
        return _failed(state, error.cause or error)
    return unpack_outcome(raw)


def _last_beat(timeout: TemporalTimeoutError) -> dict[str, Any]:
    beat = next(iter(timeout.last_heartbeat_details), None)
    return beat if isinstance(beat, dict) else {}


def _failed(state: State, cause: BaseException) -> Lost | Unstarted:
    # An activity that has begun its work answers a cancel with a result, so this one hadn't.
    if isinstance(cause, CancelledError):
        return Unstarted(reason=state.words.interrupted)
    if isinstance(cause, TemporalTimeoutError):
        return Lost(reason=state.words.worker_lost)
    if isinstance(cause, ApplicationError) and cause.type == "NotFoundError":
        return Unstarted(reason=state.words.not_our_worker)
    return Lost(reason=state.brief(state.words.worker_failed.format(cause=cause)))
