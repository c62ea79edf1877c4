"""A run tells of a sub-agent as it asks Temporal to start it. So for a moment, a caller has an id of nothing yet."""

import asyncio
import time

from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.service import RPCError, RPCStatusCode

from endstop.records import ids
from endstop.runs.reading.patience import PATIENCE, patiently

LOOK_EVERY = 0.1


async def may_exist_by_now(client: Client, run_id: str) -> bool:
    """For an id that the server didn't know: wait while a parent is starting it, and say whether to ask again."""
    if not ((parent_id := ids.id_above(run_id)) and ids.is_sub_agent_of(run_id, parent_id)):
        return False
    give_up_at = time.monotonic() + PATIENCE
    while True:
        try:
            parent = await patiently(client.get_workflow_handle(parent_id).describe)
        except RPCError as error:
            if error.status == RPCStatusCode.NOT_FOUND:
                return False
            raise
        children = parent.raw_description.pending_children
        is_starting = any(child.workflow_id == run_id and not child.run_id for child in children)
        if not (is_starting and parent.status == WorkflowExecutionStatus.RUNNING) or time.monotonic() > give_up_at:
            return True
        await asyncio.sleep(LOOK_EVERY)
