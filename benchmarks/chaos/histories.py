"""Every history that the storm left, replayed as a fresh worker would."""

from collections import Counter
from dataclasses import dataclass, field

from temporalio.api.enums.v1 import WorkflowTaskFailedCause
from temporalio.client import Client
from temporalio.worker import Replayer

from endstop import EndstopPlugin
from endstop.workflows import claims
from endstop.workflows.activity import AGAIN

NON_DETERMINISM = WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_NON_DETERMINISTIC_ERROR


@dataclass
class Histories:
    """`retaken` counts the tasks that a worker failed because its cached state differed from the history."""

    continued: Counter[str] = field(default_factory=Counter)
    retaken: int = 0
    sent_again: int = 0
    claims: int = 0
    unreplayable: list[tuple[str, str]] = field(default_factory=list)


async def examine(client: Client) -> Histories:
    found, replayer = (
        Histories(),
        Replayer(workflows=[], plugins=[EndstopPlugin()], data_converter=client.data_converter),
    )
    async with replayer.workflow_replay_iterator(client.list_workflows().map_histories()) as replays:
        async for replay in replays:
            events = replay.history.events
            if events[-1].HasField("workflow_execution_continued_as_new_event_attributes"):
                found.continued[replay.history.workflow_id] += 1
            found.retaken += sum(each.workflow_task_failed_event_attributes.cause == NON_DETERMINISM for each in events)
            for each in events:
                found.sent_again += each.activity_task_scheduled_event_attributes.activity_id.endswith(AGAIN)
                found.claims += each.workflow_execution_signaled_event_attributes.signal_name == claims.SIGNAL
            if replay.replay_failure:
                found.unreplayable.append((replay.history.workflow_id.partition("/")[0], str(replay.replay_failure)))
    return found
