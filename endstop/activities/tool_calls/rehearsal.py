"""A fork's call to a tool that has effects: it gets what the original run got, and nothing runs."""

from contextlib import suppress

from endstop.activities import results
from endstop.activities.job import Job
from endstop.activities.tool_calls.authorise import Arguments, validate
from endstop.exceptions import RunNotFoundError
from endstop.records.data import clip
from endstop.records.messages import ToolResult
from endstop.records.steps import Rehearse
from endstop.runs.reading import effects
from endstop.tools.base import Tool
from endstop.tools.values import essence

NOT_RECORDED = "This is a rehearsal, in which this tool doesn't run, and the original run made no such call."


async def recorded(job: Job, step: Rehearse, tool: Tool, given: Arguments) -> ToolResult:
    """The result that the original run got for the same call.

    If it made that call several times, this takes the one with the same call id. Failing that, it takes the first from
    the fork's step on, and failing that the last.
    """
    made: list[effects.CallRecord] = []
    with suppress(RunNotFoundError):
        made = [
            each
            for each in await effects.calls_of_family(job.host.journal, step.of.run_id, step.of.after)
            if each.asked.name in tool.names
        ]
    same = [each for each in made if each.result and await _is_same(job, tool, each, given)]
    in_place = [each for each in same if each.asked.id == step.call.id]
    later = [each for each in same if each.started.step >= step.of.step]
    if not (found := next(iter(in_place or later or same[-1:]), None)) or not found.result:
        return ToolResult(call_id=step.call.id, tool=tool.name, status="not_run", content=NOT_RECORDED)
    await results.share_artifacts(job, step.run.id, [found.result])
    content = clip(found.result.content, step.limit)
    return found.result.model_copy(update={"call_id": step.call.id, "tool": step.call.name, "content": content})


async def _is_same(job: Job, tool: Tool, made: effects.CallRecord, given: Arguments) -> bool:
    """Calls are compared after validation too, so that it makes no difference whether a default is written out."""
    with suppress(Exception):
        theirs = await validate(job, tool, made.asked.arguments)
        return theirs.json == given.json or bool(essence(theirs.values) == essence(given.values))
    return False
