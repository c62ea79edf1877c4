"""Whether a worker is there. The server lists a dead one for minutes, so its list alone can't say."""

import asyncio
import shlex
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from datetime import timedelta

from temporalio.api.enums.v1 import PendingWorkflowTaskState
from temporalio.client import WorkflowExecutionStatus
from temporalio.service import RPCError, RPCStatusCode

from endstop.client import Client
from endstop.records import ids
from endstop.runs.finding.summaries import summarise
from endstop.runs.starting.plain_text import STALE, pollers

# Longer than the server waits for a run's last worker before it offers the run to the others.
PATIENCE = 3.5
FIRST_LOOK = 1.0
NEXT_LOOK = 10.0


async def recent_pollers(client: Client, task_queue: str) -> dict[str, timedelta]:
    """The workers that may be alive, and how long ago each began a poll."""
    ages = await pollers(client.temporal, task_queue)
    return {identity: age for identity, age in ages.items() if age < STALE}


async def absence(client: Client, run_id: str) -> str | None:
    """What to tell the user if this run is open and no worker serves it."""
    try:
        queue = await _unserved_queue(client, run_id)
    except RPCError as error:  # Of any other fault, the command's own calls say more.
        is_down = error.status == RPCStatusCode.UNAVAILABLE
        return "The Temporal server can't be reached, so the run waits for it." if is_down else None
    if queue is None:
        return None
    if queue.startswith(ids.RUN_QUEUE):
        fix = f"Its `endstop run` has gone: run that command again with --id {shlex.quote(run_id)}"
    elif queue.startswith(ids.CHAT_QUEUE):
        fix = f"Its `endstop chat` has gone: run `endstop chat FILE --id {shlex.quote(run_id)}`"
    elif queue.startswith(ids.BATCH_QUEUE):
        fix = "Its `endstop batch` has gone: run that command again"
    else:
        fix = "Start one: endstop worker FILE"
        if queue != "endstop":
            fix += f" --task-queue {shlex.quote(queue)}"
    return f"No worker is polling the task queue {queue!r}, so the run waits. {fix}"


@asynccontextmanager
async def lookout(client: Client, run_id: str, tell: Callable[[str], None]) -> AsyncIterator[None]:
    """While the block lasts, `tell` whenever the run is newly left with no worker."""

    async def look() -> None:
        await asyncio.sleep(FIRST_LOOK)
        before = None
        while True:
            if (now := await absence(client, run_id)) and not before:
                tell(now)
            before = now
            await asyncio.sleep(NEXT_LOOK)

    looking = asyncio.create_task(look())
    try:
        yield
    finally:
        looking.cancel()


async def _unserved_queue(client: Client, run_id: str) -> str | None:
    """The run's task queue, if nobody has polled it lately or nobody takes the workflow task on it."""
    handle, clock = client.temporal.get_workflow_handle(run_id), asyncio.get_running_loop().time
    give_up_at = clock() + PATIENCE
    while (run := await handle.describe()).status == WorkflowExecutionStatus.RUNNING:
        has_task = run.raw_description.HasField("pending_workflow_task")
        if not has_task and (await summarise(run)).state == "idle":  # It needs no worker until its next message.
            break
        if not await recent_pollers(client, run.task_queue):
            return run.task_queue
        task = run.raw_description.pending_workflow_task
        if task.state != PendingWorkflowTaskState.PENDING_WORKFLOW_TASK_STATE_SCHEDULED:
            break
        if clock() > give_up_at:
            return run.task_queue
        await asyncio.sleep(0.25)
    return None
