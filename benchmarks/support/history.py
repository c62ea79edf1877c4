"""How much history a run left on the server."""

from typing import NamedTuple

from temporalio.client import Client


class Execution(NamedTuple):
    started_at: float
    size: int


async def executions(client: Client, run_id: str) -> list[Execution]:
    """Each of a run's, the first one first. `size` is the server's own count, which its limits apply to."""
    found: list[Execution] = []
    execution = None
    while execution != "":
        handle = client.get_workflow_handle(run_id, run_id=execution)
        info = (await handle.describe()).raw_info
        first = await anext(handle.fetch_history_events(page_size=1))
        found.insert(0, Execution(first.event_time.ToNanoseconds() / 1e9, info.history_size_bytes))
        execution = first.workflow_execution_started_event_attributes.continued_execution_run_id
    return found


async def history_bytes(client: Client, run_id: str) -> int:
    return sum(execution.size for execution in await executions(client, run_id))
