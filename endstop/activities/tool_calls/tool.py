"""One tool call: look up, validate, authorise, execute, normalise. A bad call never reaches its handler."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from pydantic_core import from_json, to_json

from endstop.activities import offering, results
from endstop.activities.job import Job
from endstop.activities.model_calls import replies
from endstop.activities.resources.faults import Fault
from endstop.activities.tool_calls import rehearsal, searching, undone
from endstop.activities.tool_calls.authorise import Arguments, DeniedError, OutOfOrderError, authorise, validate
from endstop.activities.tool_calls.handler import MAY_STILL_RUN, HandlerEnd, execute, uninterrupted
from endstop.activities.usercode.running import describe
from endstop.agent.registry import child_key
from endstop.artifacts import marks
from endstop.records.data import digest
from endstop.records.messages import Call, Status, ToolResult
from endstop.records.outcomes import (
    Delegated,
    HandsOff,
    Invalid,
    Lost,
    Misconfigured,
    NeedsPerson,
    OutOfOrder,
    Returned,
    Ruled,
    Valid,
    WaitBegun,
)
from endstop.records.spec import UndoTarget
from endstop.records.steps import CallStep, CallTool, CheckEdit, Collect, Rehearse, Rule, RunRef, Verify
from endstop.tools.base import Tool
from endstop.tools.context import ToolContext
from endstop.tools.finder import Search, find_tools
from endstop.tools.function import bind_by_name
from endstop.tools.secrets import without_keys
from endstop.tools.unset import edit_as_meant
from endstop.tools.waiting import as_outcome

log = logging.getLogger("endstop")


@dataclass(frozen=True)
class Checked:
    """A valid call that no policy has denied: the arguments as `given`, and as they may run or must be approved."""

    tool: Tool
    given: Arguments
    ruled: Arguments | NeedsPerson


async def rule(job: Job, step: Rule) -> Ruled | Returned | NeedsPerson | OutOfOrder:
    if not isinstance(checked := await _check(job, step, context_of(job, step)), Checked):
        return checked
    if isinstance(checked.ruled, NeedsPerson):
        return checked.ruled
    return Ruled(rewritten=None if checked.ruled is checked.given else checked.ruled.json)


async def _check(job: Job, step: CallStep, ctx: ToolContext) -> Checked | Returned | OutOfOrder:
    try:
        tool = await look_up(job, step.run.key, step.call.name, step.run)
    except Exception as error:
        job.fault = Fault(f"the tool {step.call.name!r}", without_keys(describe(error)), is_ambiguous=True)
        return await _answer(job, step, "not_run", f"The tool can't be reached. {describe(error)}")
    if step.attempt > 1 and not (tool and tool.idempotent):
        return await _answer(job, step, "outcome_unknown", f"Its worker was lost. {MAY_STILL_RUN}")
    if not tool:
        return await _answer(job, step, "unknown_tool", "This tool has been removed.")
    try:
        given = await validate(job, tool, step.call.arguments)
    except Exception as error:
        why = replies.why_invalid(error, tool.schema.parameters, step.schema_digest)
        return await _answer(job, step, "invalid_arguments", why)
    try:
        return Checked(tool, given, await authorise(job, step, tool, ctx, given))
    except DeniedError as denial:
        return await _answer(job, step, "denied", str(denial))
    except OutOfOrderError:
        return OutOfOrder()


async def _answer(job: Job, step: CallStep, status: Status, text: str) -> Returned:
    return Returned(result=await results.make(job, step, status, text), duration_ms=job.elapsed_ms)


async def call_tool(
    job: Job, step: CallTool
) -> Returned | NeedsPerson | OutOfOrder | Delegated | WaitBegun | HandsOff | Lost:
    if not isinstance(checked := await _check(job, step, ctx := context_of(job, step)), Checked):
        return checked
    tool, given, arguments = checked.tool, checked.given, checked.ruled
    if isinstance(step, Rehearse) and (isinstance(arguments, NeedsPerson) or not tool.read_only):
        return Returned(result=await rehearsal.recorded(job, step, tool, given), is_rehearsed=True)
    if isinstance(arguments, NeedsPerson):
        return arguments

    ran = await execute(job, tool, ctx, arguments, step.timeout)
    if isinstance(ran, Lost):
        return ran
    if tool is job.resources.read_artifact and ran.status == "failed":
        job.fault = await results.fault_of_store(job, [arguments.values["artifact"]])
    if isinstance(ran.value, Search):
        return await searching.search(job, step, ran.value.query)
    if isinstance(ran.value, Delegated):
        return ran.value.model_copy(update={"key": child_key(step.run.key, tool.name)})
    rewritten, wait = None if arguments is given else arguments.json, as_outcome(ran.value)
    if isinstance(step, Rehearse) and wait and wait.key is None:
        return Returned(result=await results.make(job, step, "ok", "The time has passed."), is_rehearsed=True)
    if isinstance(step, Rehearse) and (wait or isinstance(ran.value, NeedsPerson)):
        return Returned(result=await rehearsal.recorded(job, step, tool, given), is_rehearsed=True)
    if isinstance(ran.value, NeedsPerson | HandsOff):
        return ran.value
    if wait and step.takes_waits:
        return wait.model_copy(update={"rewritten": rewritten})
    if wait:
        ran = HandlerEnd("failed", "It ran, but this run began on a release that can't wait for it.")
    result = await uninterrupted(_conclude(job, step, tool, ctx, arguments, ran))
    value = await uninterrupted(results.for_undo(job, ran.value if ran.status == "ok" else None)) if tool.undo else None
    untrusted = _untrusted_sources(job, step, tool, arguments)
    return Returned(result=result, duration_ms=job.elapsed_ms, rewritten=rewritten, value=value, untrusted=untrusted)


def _untrusted_sources(job: Job, step: CallTool, tool: Tool, arguments: Arguments) -> tuple[str, ...]:
    """The loop knows which tools were untrusted when the run began. This covers a later deploy, and an artifact.

    An artifact's key doesn't say which tool wrote it, so the reader is named, unless the run knows of a source already.
    """
    if tool is job.resources.read_artifact and not step.untrusted:
        return (tool.name,) if marks.is_marked(arguments.values["artifact"]) else ()
    return (tool.name,) if tool.untrusted else ()


async def look_up(job: Job, key: str, name: str, run: RunRef | None) -> Tool | None:
    if name == job.resources.read_artifact.name:
        return job.resources.read_artifact
    if not (agent := job.resources.registry.get(key)):
        return None
    if tool := agent.derived.tool(name):
        return tool
    if name == find_tools.name:
        return find_tools
    unreachable = None
    for toolset in (each for each in agent.derived.tools if not isinstance(each, Tool)):
        try:
            _, listed = await offering.listing(job, toolset, offering.run_context(job, key, run))
        except Exception as error:
            unreachable = error
            continue
        if tool := next((each for each in listed if name in each.names), None):
            return tool
    if unreachable:
        raise unreachable
    return None


async def check_edit(job: Job, step: CheckEdit) -> Valid | Invalid:
    text = to_json(step.arguments).decode()
    if step.terminal:
        agent = job.resources.registry.get(step.key)
        if agent and step.tool not in agent.derived.shapes and (agent.allow_text or not agent.derived.shapes):
            answer = step.arguments.get("value")
            return Valid(value=answer) if isinstance(answer, str) else Invalid(errors="value: must be a string")
        verdict = await replies.judge(job, step.key, step.tool, text)
        return Invalid(errors=verdict.message) if isinstance(verdict, Misconfigured) else verdict
    try:
        if not (tool := await look_up(job, step.key, step.tool, step.run)):
            return Invalid(errors="This tool has been removed.")
        edit = (await validate(job, tool, text)).json
        if step.stored is not None:
            meant = await job.call(partial(edit_as_meant, tool, edit, step.stored), f"The validator of {tool.name}")
            return Valid(value=None if meant == edit else meant)
    except Exception as error:
        return Invalid(errors=without_keys(replies.why_invalid(error, {}, None)))
    return Valid()


async def verify_lost(job: Job, step: Verify) -> Valid:
    """Run the tool's `verify` for a call whose worker was lost before it could do so."""
    ctx = context_of(job, step)
    with suppress(Exception):
        if tool := await look_up(job, step.run.key, step.call.name, step.run):
            # A policy may have rewritten the arguments, and it is their effect that is in question.
            arguments = await authorise(job, step, tool, ctx, await validate(job, tool, step.call.arguments))
            return Valid(value=isinstance(arguments, Arguments) and await verify(job, tool, ctx, arguments))
    return Valid(value=False)


async def collect(job: Job, step: Collect) -> Returned:
    """A sub-agent's typed error is its parent's tool result, like any other failure."""
    ended = await job.host.result(step.run_id)
    untrusted = (await job.host.final_trail(step.run_id)).untrusted if step.trail_is_missing else ()
    if ended.error:
        status: Status = "cancelled" if ended.error.category == "cancelled" else "failed"
        text = f"The agent ended with {ended.error.category}: {ended.error.message}"
        if ended.undone:
            calls, quoted = await undone.quoted(job, UndoTarget(run_id=step.run_id))
            text += f"\nThese of its calls were then undone: {', '.join(calls or ended.undone)}."
            untrusted = tuple(dict.fromkeys((*untrusted, *quoted)))
        result = await results.make(job, step, status, text, partial=ended.output, is_untrusted=bool(untrusted))
    else:
        several = ended.terminal not in (None, "submit_output")
        answer = {ended.terminal: ended.parsed} if several else ended.parsed
        result = await results.make(job, step, "ok", answer, is_untrusted=bool(untrusted))
    return Returned(
        result=result, duration_ms=ended.duration_ms, usage=ended.usage, untrusted=untrusted, cut_short=ended.cut_short
    )


def idempotency_key(run: RunRef, call: Call) -> str:
    # After a workflow reset the same id may stand for another call, so the key also depends on what is called.
    return f"{run.uid}:{call.id}:{digest((call.name, call.arguments))[:8]}"


def context_of(job: Job, step: CallStep | Verify) -> ToolContext:
    return ToolContext(
        run_id=step.run.id,
        idempotency_key=idempotency_key(step.run, step.call),
        context=step.run.context,
        deps=job.resources.deps.of(step.run.key),
        write=job.output.write_redacted,
        checkpoint=job.output.save_checkpoint,
        last_checkpoint=from_json(step.checkpoint) if isinstance(step, CallTool) and step.checkpoint else None,
    )


async def _conclude(
    job: Job, step: CallTool, tool: Tool, ctx: ToolContext, arguments: Arguments, ran: HandlerEnd
) -> ToolResult:
    verified = ran.status not in ("cancelled", "not_run") and await verify(job, tool, ctx, arguments)
    return await results.make(
        job, step, ran.status, ran.value, partial=ran.partial, verified=verified, is_untrusted=tool.untrusted
    )


async def verify(job: Job, tool: Tool, ctx: ToolContext, arguments: Arguments) -> bool:
    """True confirms that the effect happened. False proves nothing, since the effect may still be on its way."""
    if not tool.verify:
        return False
    try:
        return bool(await job.call(bind_by_name(tool.verify, ctx, arguments.values), f"Verify of {tool.name}"))
    except Exception as error:
        log.warning("The verify function of tool %s raised", tool.name, exc_info=error)
        return False
