"""Finding the runs that a client with no codec started among workers that have one. It takes no key."""

from temporalio.client import Client, WorkflowExecution

from endstop.runs.reading.decoding import STANDARD
from endstop.workflows.index import MEMO
from endstop.workflows.wire import JSON, WORKFLOW

# Each run takes a request, so only the newest are looked at.
MOST_RUNS = 100


async def plain_starts(client: Client, task_queue: str) -> dict[str, str]:
    """The identity of the client that started each such run, by the run's id.

    A worker writes a run's memo, so one that is encoded shows that the worker had a codec. That tells these runs from
    those of the time before the team had one.
    """
    quoted = task_queue.replace("\\", "\\\\").replace("'", "\\'")
    runs = client.list_workflows(f"WorkflowType = '{WORKFLOW}' AND TaskQueue = '{quoted}'", limit=MOST_RUNS)
    found = {}
    async for run in runs:
        memo = run.raw_info.memo.fields.get(MEMO)
        is_encoded = memo is not None and memo.metadata.get("encoding", JSON) not in STANDARD
        if is_encoded and (starter := await _plain_starter(client, run)) is not None:
            found[run.id] = starter
    return found


async def _plain_starter(client: Client, run: WorkflowExecution) -> str | None:
    events = client.get_workflow_handle(run.id, run_id=run.run_id).fetch_history_events(page_size=1)
    started = (await anext(events)).workflow_execution_started_event_attributes
    is_plain = any(each.metadata.get("encoding", JSON) in STANDARD for each in started.input.payloads)
    return started.identity if is_plain else None
