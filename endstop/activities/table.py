"""Which function does each step."""

from collections.abc import Awaitable, Callable
from typing import Any

from endstop import telemetry
from endstop.activities import model, prepare, replies, review, stores, tool
from endstop.activities.job import Job
from endstop.records import steps as do
from endstop.records.data import Data
from endstop.records.outcomes import Done, Outcome
from endstop.records.transcript import Position
from endstop.workflows.perform import Read


async def run_step(job: Job, step: Data) -> Outcome:
    with telemetry.observe(step) as record:
        outcome = await STEPS[type(step)](job, step)
        record(outcome)
        return outcome


async def _read(job: Job, step: Read) -> Outcome:
    spec, _ = await job.host.conversation(step.run, Position())
    return await replies.read(job, step.run, spec, step.replied)


async def _measure(job: Job, step: do.Measure) -> Outcome:
    telemetry.close_run(step)
    return Done()


STEPS: dict[type[Data], Callable[[Job, Any], Awaitable[Outcome]]] = {
    do.Prepare: prepare.prepare,
    do.Inherit: prepare.inherit,
    do.CallModel: model.call_model,
    do.Summarise: model.call_model,
    Read: _read,
    do.CallTool: tool.call_tool,
    do.Verify: tool.verify_lost,
    do.CheckEdit: tool.check_edit,
    do.Collect: tool.collect,
    do.Review: review.review,
    do.Grade: review.grade,
    do.Report: review.report,
    do.Remember: stores.remember,
    do.Measure: _measure,
}
