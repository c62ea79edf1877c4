"""What a run's steps last said in their heartbeats. The server keeps that beside the history, so the run can't tell."""

from temporalio.common import RawValue
from temporalio.converter import ActivitySerializationContext

from endstop.records.beat import Beat
from endstop.records.result import RunStatus
from endstop.runs.reading.executions import Execution
from endstop.runs.reading.reader import Reader
from endstop.workflows.wire import WORKFLOW, unpack


async def beats(reader: Reader, at: Execution) -> list[Beat]:
    found = []
    for pending in at.description.raw_description.pending_activities:
        if payloads := pending.heartbeat_details.payloads:
            context = ActivitySerializationContext(
                namespace=reader.client.namespace,
                workflow_id=at.run_id,
                workflow_type=WORKFLOW,
                activity_type=pending.activity_type.name,
                activity_id=pending.activity_id,
                activity_task_queue=pending.activity_options.task_queue.name or at.description.task_queue,
                is_local=False,
            )
            [raw] = await reader.client.data_converter.with_context(context).decode(payloads, [RawValue])
            found.append(unpack(Beat, raw))
    return found


async def status(reader: Reader, at: Execution) -> RunStatus:
    """The run's status, with what its model call waits for if that is in a worker's queue."""
    own = await reader.status(at)
    if own.retry_at or own.state == "ended":
        return own
    reasons = (beat.waiting_for for beat in await beats(reader, at) if beat.waiting_for)
    return own.model_copy(update={"waiting_for": next(reasons, own.waiting_for)})
