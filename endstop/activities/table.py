"""Which function does each step."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import lru_cache, partial
from typing import Any

from endstop import telemetry
from endstop.activities.deploys import lacking_code
from endstop.activities.handing_back import do_or_hand_back
from endstop.activities.job import Job
from endstop.activities.lifecycle import intake, prepare, review, stores
from endstop.activities.model_calls import model, revisions
from endstop.activities.tool_calls import tool, undo
from endstop.records import steps as do
from endstop.records.outcomes import Done, HandedBack, Outcome, Prepared

log = logging.getLogger("endstop")

# If no other worker polls, a step that is handed back returns at once. This pause keeps the two sides from spinning.
HAND_BACK_DELAY = 0.3


async def run_step(job: Job, step: do.Payload) -> Outcome:
    """Do a step, unless this worker lacks its code or has a fault, and the run can still look for another."""
    if (patience := job.resources.wait_for_code) and not step.last_resort:
        if isinstance(step, do.Prepare) and not step.thorough and await lacking_code(job, step):
            # This quick try is a local activity. If it declines, the run sends a thorough one, to any worker.
            return Prepared(spec=None)
        if job.supervisor.run_takes_claims and (lacking := await lacking_code(job, step)):
            _warn_once(lacking, agent=getattr(getattr(step, "run", None), "agent", ""))
            await asyncio.sleep(min(HAND_BACK_DELAY, patience))
            return HandedBack(patience=patience)
    return await do_or_hand_back(job, step, partial(_observed, job, step))


async def _observed(job: Job, step: do.Payload) -> Outcome:
    with telemetry.observe(step) as record:
        outcome = await STEPS[type(step)](job, step)
        record(outcome)
        return outcome


@lru_cache(maxsize=1_000)
def _warn_once(lacking: str, agent: str) -> None:
    whose = f" of the agent {agent!r}" if agent else ""
    log.warning("This worker lacks %s, and hands back the steps%s that need it.", lacking, whose)


async def _measure(job: Job, step: do.Measure) -> Done:
    telemetry.close_run(step)
    return Done()


STEPS: dict[type[do.Payload], Callable[[Job, Any], Awaitable[Outcome]]] = dict(
    [
        do.Prepare.done_by(prepare.prepare),
        do.ReadInput.done_by(intake.read_input),
        do.Inherit.done_by(intake.inherit),
        do.CallModel.done_by(model.call_model),
        do.Summarise.done_by(model.call_model),
        do.ReadReply.done_by(revisions.read_reply),
        do.Rule.done_by(tool.rule),
        do.CallTool.done_by(tool.call_tool),
        do.Rehearse.done_by(tool.call_tool),
        do.ListUndo.done_by(undo.list_undo),
        do.ListRestOfUndo.done_by(undo.list_undo),
        do.UndoCall.done_by(undo.undo_call),
        do.AwaitUndo.done_by(undo.await_undo),
        do.Verify.done_by(tool.verify_lost),
        do.CheckEdit.done_by(tool.check_edit),
        do.Collect.done_by(tool.collect),
        do.Review.done_by(review.review),
        do.Grade.done_by(review.grade),
        do.RunHooks.done_by(review.run_hooks),
        do.Remember.done_by(stores.remember),
        do.Measure.done_by(_measure),
    ]
)
