"""How much history a run left on the server."""

from collections.abc import Sequence
from typing import NamedTuple

from temporalio.client import Client


class Execution(NamedTuple):
    started_at: float
    size: int
    events: int
    id: str


async def executions(client: Client, run_id: str, known: Sequence[Execution] = ()) -> list[Execution]:
    """Each of a run's, the first one first. `size` is the server's own count, which its limits apply to.

    `known` are the first ones, if they have ended and were read before.
    """
    found: list[Execution] = []
    execution = None
    while execution != (known[-1].id if known else ""):
        handle = client.get_workflow_handle(run_id, run_id=execution)
        info = (await handle.describe()).raw_info
        # By its own id, in case it has continued as new meanwhile.
        handle = client.get_workflow_handle(run_id, run_id=info.execution.run_id)
        first = await anext(handle.fetch_history_events(page_size=1))
        started_at = first.event_time.ToNanoseconds() / 1e9
        found.insert(0, Execution(started_at, info.history_size_bytes, info.history_length, info.execution.run_id))
        execution = first.workflow_execution_started_event_attributes.continued_execution_run_id
    return [*known, *found]


async def history_bytes(client: Client, run_id: str) -> int:
    return sum(execution.size for execution in await executions(client, run_id))
