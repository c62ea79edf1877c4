"""Each step as Temporal does it: an activity, a child workflow or a signal. Every step gives an outcome."""

import asyncio
from contextlib import suppress
from datetime import timedelta
from typing import Any, assert_never

from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError, CancelledError, FailureError, TimeoutType
from temporalio.exceptions import TimeoutError as TemporalTimeoutError

from endstop.loop.state import State
from endstop.records import steps as do
from endstop.records.data import clip
from endstop.records.models import DISPATCH
from endstop.records.outcomes import Done, Failed, Lost, Outcome, Replied, Unstarted
from endstop.workflows.display import MEMO, label, title
from endstop.workflows.wire import WORKFLOW, pack, unpack_outcome

# Each activity enforces its own time-out, and heartbeats find a dead worker. Temporal's limit is a backstop,
# with room for validation, a policy, `verify` and a wait for a rate limit.
MARGIN = 3_600.0
# For steps that are safe to repeat. All others get one attempt, and the loop decides what follows.
ATTEMPTS = 5
VERIFY_TIMEOUT = 60.0


def model_queue(model: str) -> str | None:
    """The task queue of a dispatched model. Any other is called on the run's own."""
    prefix, _, name = model.partition("/")
    return f"endstop-model:{name}" if prefix == DISPATCH else None


def is_local(step: do.Work) -> bool:
    """It takes no time and runs none of the user's code, so a local activity can save two round trips."""
    return isinstance(step, do.Measure) or (isinstance(step, do.Prepare) and not step.thorough)


def interruptible(step: do.Work) -> bool:
    """The rest are brief, or are owed however the run ends."""
    return not (is_local(step) or isinstance(step, do.Inherit | do.Collect | do.Send | do.RunHooks))


async def perform(step: do.Work, state: State) -> Outcome:
    match step:
        case do.Prepare(thorough=False) | do.Measure():
            return await _local_activity(step, state)
        case do.CallModel() | do.Summarise():
            return await _call_model(step, state)
        case do.CallTool():
            return await _tool_activity(step, state, "tool", step.timeout)
        case do.Verify():
            return await _tool_activity(step, state, "verify", VERIFY_TIMEOUT)
        case do.RunChild():
            return await _run_child(step, state)
        case do.Send():
            return await _send(step)
        case do.Collect():
            return await _activity(step, state, label("result", step.call.name), attempts=ATTEMPTS)
        case do.Prepare() | do.Inherit() | do.CheckEdit() | do.Review() | do.Remember():
            return await _activity(step, state, step.activity.removeprefix("endstop.").lower(), attempts=ATTEMPTS)
        case do.Grade() | do.RunHooks():
            return await _activity(step, state, "hooks" if isinstance(step, do.RunHooks) else "grade")
        case _:
            assert_never(step)


async def _call_model(step: do.CallModel | do.Summarise, state: State) -> Outcome:
    summary = label("model" if isinstance(step, do.CallModel) else "summary", step.model)
    queue = model_queue(step.model)
    outcome = await _activity(step, state, summary, timeout=state.spec.settings.model_timeout, queue=queue)
    if not (queue and isinstance(step, do.CallModel) and isinstance(outcome, Replied)):
        return outcome
    try:
        read = await _activity(do.ReadReply(run=step.run, replied=outcome), state, "read the reply", attempts=ATTEMPTS)
    except asyncio.CancelledError:
        read = Unstarted(reason=state.words.interrupted)
    if not isinstance(read, Lost | Unstarted):
        return read
    # The call was made and paid for, so it must not be refunded as one that never began.
    text = clip(outcome.reply.turn.text, state.rules.largest_text)
    return Failed(kind="transient", message=read.reason, text=text, usage=outcome.reply.usage)


async def _tool_activity(step: do.CallTool | do.Verify, state: State, kind: str, timeout: float) -> Outcome:
    queue = tool.task_queue if (tool := state.spec.tool(step.call.name)) else None
    return await _activity(step, state, label(kind, step.call.name), timeout=timeout, queue=queue)


async def _activity(
    step: do.Payload, state: State, summary: str, *, timeout: float = 0, queue: str | None = None, attempts: int = 1
) -> Outcome:
    try:
        raw = await workflow.execute_activity(
            step.activity,
            pack(step),
            result_type=RawValue,
            summary=summary,
            task_queue=queue,
            # On the run's own queue a step waits for a worker for as long as that takes.
            schedule_to_start_timeout=timedelta(seconds=timeout) if queue else None,
            start_to_close_timeout=timedelta(seconds=timeout + MARGIN),
            heartbeat_timeout=timedelta(seconds=state.spec.tuning.heartbeat_timeout),
            retry_policy=RetryPolicy(maximum_attempts=attempts),
            cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
        )
    except ActivityError as error:
        cause = error.cause
        if isinstance(cause, TemporalTimeoutError) and cause.type == TimeoutType.SCHEDULE_TO_START:
            reason = state.words.not_taken.format(queue=queue, timeout=timeout)
            is_tool = isinstance(step, do.CallTool | do.Verify)
            return Unstarted(reason=reason) if is_tool else Failed(kind="transient", message=reason)
        return _without_result(state, cause or error)
    return unpack_outcome(raw)


async def _local_activity(step: do.Payload, state: State) -> Outcome:
    try:
        raw = await workflow.execute_local_activity(
            step.activity,
            pack(step),
            result_type=RawValue,
            start_to_close_timeout=timedelta(seconds=60),
            retry_policy=RetryPolicy(maximum_attempts=1),
        )
    except FailureError as error:
        return _without_result(state, error.cause or error)
    return unpack_outcome(raw)


def _without_result(state: State, cause: BaseException) -> Lost | Unstarted:
    # An activity that has begun its work answers a cancel with a result, so this one hadn't.
    if isinstance(cause, CancelledError):
        return Unstarted(reason=state.words.interrupted)
    if isinstance(cause, TemporalTimeoutError):
        beat: Any = next(iter(cause.last_heartbeat_details), None)
        return Lost(reason=state.words.worker_lost, text=beat.get("text", "") if isinstance(beat, dict) else "")
    if isinstance(cause, ApplicationError) and cause.type == "NotFoundError":
        return Unstarted(reason=state.words.not_our_worker)
    return Lost(reason=state.brief(state.words.worker_failed.format(cause=cause)))


async def _send(step: do.Send) -> Outcome:
    with suppress(FailureError):  # The other run may have ended, and then it no longer needs to know.
        await workflow.get_external_workflow_handle(step.run_id).signal(step.signal.name, pack(step.signal))
    return Done()


async def _run_child(step: do.RunChild, state: State) -> Outcome:
    starting = asyncio.ensure_future(
        workflow.start_child_workflow(
            WORKFLOW,
            pack(step.request),
            id=step.run_id,
            result_type=RawValue,
            memo={MEMO: pack({"agent": step.request.agent})},
            static_summary=title(step.request.agent, step.request.input),
            parent_close_policy=workflow.ParentClosePolicy.REQUEST_CANCEL,
        )
    )
    try:
        try:
            child = await asyncio.shield(starting)
        except asyncio.CancelledError:  # A child can only be cancelled once it exists.
            child = await starting
            child.cancel()
    except FailureError as error:
        return Unstarted(reason=state.brief(state.words.child_not_started.format(cause=error)))
    # However the child ended, the next step reads that from its history.
    with suppress(FailureError):
        await child
    return Done()
