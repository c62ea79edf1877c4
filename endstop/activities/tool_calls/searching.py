"""A call to `find_tools`. It searches the run's own list, which holds only what the run is allowed."""

from functools import partial

from endstop.activities.job import Job
from endstop.exceptions import EndstopError
from endstop.records.data import clip
from endstop.records.messages import ToolResult
from endstop.records.outcomes import Lost, Returned
from endstop.records.steps import CallTool
from endstop.records.transcript import Position
from endstop.threads import COMPUTING
from endstop.tools import finder


async def search(job: Job, step: CallTool, query: str) -> Returned | Lost:
    try:
        spec, _ = await job.host.conversation(step.run, Position())
    except EndstopError:
        return Lost(reason="The run's list of tools couldn't be fetched.")
    text, found = await COMPUTING.run(partial(finder.answer, spec.deferred, query, step.limit))
    content = clip(text, step.limit)
    result = ToolResult(call_id=step.call.id, tool=step.call.name, status="ok", content=content, found=found)
    return Returned(result=result, duration_ms=job.elapsed_ms)
