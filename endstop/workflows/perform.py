"""Each step as Temporal does it: an activity, a child workflow or a signal. Every step gives an outcome."""

import asyncio
from contextlib import suppress
from functools import partial
from typing import assert_never

from temporalio import workflow
from temporalio.common import RawValue, WorkflowIDReusePolicy
from temporalio.exceptions import FailureError

from endstop.loop.state import State
from endstop.records import steps as do
from endstop.records.data import clip
from endstop.records.models import DISPATCH
from endstop.records.outcomes import Done, Failed, Lost, Misconfigured, Outcome, Replied, Unstarted
from endstop.workflows import final_status
from endstop.workflows.activity import Activity, run_locally
from endstop.workflows.claims import StepTracker
from endstop.workflows.display import label, title
from endstop.workflows.index import may_go_unlisted, memo_at_start
from endstop.workflows.wire import WORKFLOW, pack

VERIFY_TIMEOUT = 60.0


def model_queue(model: str) -> str | None:
    """The task queue of a dispatched model. Any other is called on the run's own."""
    prefix, _, name = model.partition("/")
    return f"endstop-model:{name}" if prefix == DISPATCH else None


def is_local(step: do.Work) -> bool:
    """It takes no time and runs none of the user's code, so a local activity can save two round trips.

    That is safe only at a workflow's very start and end, where no signal can change which step comes next.
    """
    is_last = isinstance(step, do.Measure) and not step.run.turn
    return is_last or (isinstance(step, do.Prepare) and not step.thorough)


def interruptible(step: do.Work) -> bool:
    """The rest are brief, or are owed however the run ends."""
    return not (
        is_local(step)
        or isinstance(step, do.Measure | do.Inherit | do.UndoCall | do.RunUndo | do.Collect | do.Send | do.RunHooks)
    )


def as_sent(step: do.Work, state: State) -> do.Payload:
    """The loop knows no difference between a call and its rehearsal."""
    if isinstance(step, do.CallTool) and state.request.rehearses:
        return do.Rehearse(**dict(step), of=state.request.rehearses)
    return step


async def perform(step: do.Work, state: State, tracker: StepTracker) -> Outcome:
    activity = partial(Activity, as_sent(step, state), state, tracker)
    match step:
        case do.Prepare() | do.Measure() if is_local(step):
            return await run_locally(step, state)
        case do.CallModel() | do.Summarise():
            return await _call_model(step, state, tracker)
        case do.UndoCall(effect=effect):
            return await activity(label("undo", effect.call.name), effect.timeout, effect.task_queue).run()
        case do.RunUndo():
            await _run_undo(step)
            reading = do.AwaitUndo(run_id=step.run_id)
            return await Activity(reading, state, tracker, "read the undo", repeatable=True).run()
        case do.CallTool():
            return await activity(label("tool", step.call.name), step.timeout, _queue(step, state)).run()
        case do.Rule():
            return await activity(
                label("rule on", step.call.name), step.timeout, _queue(step, state), repeatable=True
            ).run()
        case do.Verify():
            return await activity(label("verify", step.call.name), VERIFY_TIMEOUT, _queue(step, state)).run()
        case do.RunChild():
            return await _run_child(step, state, tracker)
        case do.Send():
            return await _send(step)
        case do.Collect():
            return await activity(label("result", step.call.name), repeatable=True).run()
        case (
            do.Prepare() | do.ReadInput() | do.ListUndo() | do.Inherit() | do.CheckEdit() | do.Review() | do.Remember()
        ):
            return await activity(step.activity.removeprefix("endstop.").lower(), repeatable=True).run()
        case do.Measure():
            return await activity("measure").run()
        case do.Grade() | do.RunHooks():
            return await activity("hooks" if isinstance(step, do.RunHooks) else "grade").run()
        case _:
            assert_never(step)


async def _call_model(step: do.CallModel | do.Summarise, state: State, tracker: StepTracker) -> Outcome:
    summary = label("summary" if isinstance(step, do.Summarise) else "trial" if step.trial else "model", step.model)
    queue = model_queue(step.model)
    if may_go_unlisted(state):
        step = step.model_copy(update={"slow_after": state.rules.list_turn_after})
    outcome = await Activity(step, state, tracker, summary, state.spec.settings.model_timeout, queue).run()
    if not (isinstance(step, do.CallModel) and isinstance(outcome, Replied)) or step.trial:
        return outcome
    # A worker of another deploy may have the code that this one lacked.
    if not (queue or (state.rules.takes_claims and isinstance(outcome.verdict, Misconfigured))):
        return outcome
    try:
        reading = do.ReadReply(run=step.run, replied=outcome)
        read = await Activity(reading, state, tracker, "read the reply", repeatable=True).run()
    except asyncio.CancelledError:
        read = Unstarted(reason=state.words.interrupted)
    if not isinstance(read, Lost | Unstarted):
        return read
    # The call was made and paid for, so it must not be refunded as one that never began.
    text = clip(outcome.reply.turn.text, state.rules.largest_text)
    return Failed(kind="transient", message=read.reason, text=text, usage=outcome.reply.usage)


def _queue(step: do.CallStep | do.Verify, state: State) -> str | None:
    return tool.task_queue if (tool := state.spec.tool(step.call.name)) else None


async def _send(step: do.Send) -> Outcome:
    with suppress(FailureError):  # The other run may have ended, and then it no longer needs to know.
        await workflow.get_external_workflow_handle(step.run_id).signal(step.signal.name, pack(step.signal))
    return Done()


async def _run_child(step: do.RunChild, state: State, tracker: StepTracker) -> Outcome:
    starting = asyncio.ensure_future(
        workflow.start_child_workflow(
            WORKFLOW,
            pack(step.request),
            id=step.run_id,
            result_type=RawValue,
            memo=memo_at_start(step.request),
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
    tracker.child_exists = True
    # However the child ended, the next step reads that from its history.
    with suppress(FailureError):
        return Done(trail=final_status.read_trail(await child))
    return Done()


async def _run_undo(step: do.RunUndo) -> None:
    """It goes on whatever becomes of this run. If its id is taken, it has been started from elsewhere."""
    with suppress(FailureError):
        await workflow.execute_child_workflow(
            WORKFLOW,
            pack(step.request),
            id=step.run_id,
            id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
            result_type=RawValue,
            memo=memo_at_start(step.request),
            static_summary=title(step.request.agent, step.request.input),
            parent_close_policy=workflow.ParentClosePolicy.ABANDON,
        )
