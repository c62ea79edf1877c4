"""Running a tool's handler to its end, its time-out or an interruption, and saying truthfully which it was."""

import asyncio
import logging
import time
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from endstop.activities import results
from endstop.activities.job import Job
from endstop.activities.processes.parent import KilledError, call_in_process
from endstop.activities.tool_calls.authorise import Arguments
from endstop.activities.usercode.running import NotStartedError, RunningCode, describe
from endstop.records.data import clip
from endstop.records.limits import TEXT_LIMIT
from endstop.records.messages import Status
from endstop.records.outcomes import Lost
from endstop.tools.base import OutcomeUnknownError, Tool, ToolError
from endstop.tools.context import ToolContext
from endstop.tools.secrets import without_keys

T = TypeVar("T")

log = logging.getLogger("endstop")

# How long an interrupted handler gets to stop.
GRACE = 1.0
SHUT_DOWN = "Its worker shut down."
MAY_STILL_RUN = "It may have taken effect, and it may still be running. Check before you try it again."


@dataclass(frozen=True)
class HandlerEnd:
    """`value` is what the handler returned, or else the words for what went wrong. `partial` is what it wrote."""

    status: Status
    value: Any
    partial: str = ""


async def execute(job: Job, tool: Tool, ctx: ToolContext, arguments: Arguments, timeout: float) -> HandlerEnd | Lost:
    handler, name, deadline = tool.bind(ctx, arguments.values), f"Tool {tool.name}", time.monotonic() + timeout
    if tool.process:
        try:
            async with asyncio.timeout(timeout):
                await job.resources.processes.acquire()
        except TimeoutError:
            return HandlerEnd("not_run", f"Its worker had no process free for {timeout:g} s.")
        running = job.start(partial(call_in_process, name, handler, ctx), name)
        running.when_ended(job.resources.processes.release)
    else:
        # The tool is listed before it starts, since it may crash the process before `job.start` has returned.
        unlist = job.resources.running_tools.add(tool.name, ctx.run_id)
        running = job.start(handler, name)
        running.when_ended(unlist)
    ending = asyncio.create_task(running.wait(deadline - time.monotonic()))
    try:
        while not ending.done():
            try:
                await asyncio.wait([ending])
            except asyncio.CancelledError:
                # If the run has merely gone on without this call, a tool that isn't idempotent is left to finish:
                # a side effect that is cut in half is worse than a late one.
                if not ending.done() and (job.supervisor.interruption != "orphan" or tool.idempotent):
                    return await uninterrupted(_interrupt(job, tool, ctx, running))
    finally:
        ending.cancel()
    if ending.result():
        return _ended(job, tool, running)
    return await uninterrupted(_stop(job, ctx, running, "timed_out", f"It took more than {timeout:g} s."))


async def _interrupt(job: Job, tool: Tool, ctx: ToolContext, running: RunningCode) -> HandlerEnd | Lost:
    if (why := job.supervisor.interruption) == "cancel":
        return await _stop(job, ctx, running, "cancelled", "The run was interrupted.")
    stopped = await _stop(job, ctx, running, "outcome_unknown", SHUT_DOWN)
    if not tool.idempotent:
        return stopped
    return Lost(
        reason=SHUT_DOWN,
        text=clip(stopped.partial, TEXT_LIMIT),
        drained=why == "drain",
        checkpoint=job.output.checkpoint,
    )


def _ended(job: Job, tool: Tool, running: RunningCode) -> HandlerEnd:
    try:
        return HandlerEnd("ok", running.result())
    except OutcomeUnknownError as error:
        return HandlerEnd("outcome_unknown", f"{error} {MAY_STILL_RUN}", job.output.text)
    except NotStartedError as error:
        return HandlerEnd("not_run", str(error))
    except ToolError as error:
        return HandlerEnd("failed", str(error) or describe(error), job.output.text)
    except Exception as error:
        log.warning("Tool %s raised", tool.name, exc_info=error)
        if isinstance(error, ExceptionGroup) and error.subgroup(OutcomeUnknownError):
            return HandlerEnd("outcome_unknown", f"{describe(error)} {MAY_STILL_RUN}", job.output.text)
        return HandlerEnd("failed", describe(error), job.output.text)


async def _stop(job: Job, ctx: ToolContext, running: RunningCode, status: Status, why: str) -> HandlerEnd:
    ctx.cancelled.set()
    running.cancel()
    stopped = await running.wait(GRACE)
    try:
        last = without_keys(results.as_content(running.result()).text) if stopped else ""
    except KilledError:
        why, last = f"{why} Its process was killed.", ""
    except Exception:
        last = ""
    # What a handler began elsewhere may go on after the handler itself has stopped.
    advice = "It may have taken effect." if stopped and status == "cancelled" else MAY_STILL_RUN
    return HandlerEnd(status, f"{why} {advice}", "\n".join(filter(None, (job.output.text, last))))


async def uninterrupted(work: Awaitable[T]) -> T:
    """Await `work` to its end, through any cancel.

    Once a handler has started, its call must get a result. Without one, the run would take it not to have run.
    """
    results.step_task.set(asyncio.current_task())
    task = asyncio.ensure_future(work)
    while not task.done():
        with suppress(asyncio.CancelledError):
            await asyncio.wait([task])
    return task.result()
