"""Keeping a client that has no codec from storing plain text among workers that have one.

A new run has nothing that such a client could fail to decode. So a worker that has a codec says so at the end of its
identity, which the server lists for whoever asks about the task queue.
"""

import time
from datetime import UTC, datetime, timedelta
from functools import partial

from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
from temporalio.client import Client

from endstop.exceptions import CodecError
from endstop.records import ids
from endstop.runs.reading import sharing
from endstop.runs.reading.patience import patiently, reconnecting, unless_refused

HAS_CODEC = "+codec"
# A live worker begins a new poll at least once a minute.
STALE = timedelta(seconds=75)
# For so many seconds, a client that found no codec on a queue doesn't ask again.
ASK_EVERY = 10


async def pollers(
    client: Client,
    task_queue: str,
    kind: TaskQueueType.ValueType = TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,
    *,
    within: timedelta | None = None,
    retry: bool = False,
) -> dict[str, timedelta]:
    """How long ago each worker began a poll. The server lists a dead one for some minutes."""
    request = DescribeTaskQueueRequest(
        namespace=client.namespace,
        task_queue=TaskQueue(name=task_queue),
        task_queue_type=kind,
    )
    ask = partial(client.workflow_service.describe_task_queue, request, timeout=within, retry=retry)
    listed = (await (ask() if retry else reconnecting(ask))).pollers
    return {each.identity: datetime.now(UTC) - each.last_access_time.ToDatetime(UTC) for each in listed}


def lacks_codec(client: Client, workers: dict[str, timedelta]) -> bool:
    """The live workers decide. If there is none, as in the middle of a deploy, those that were there last do."""
    alive = [identity for identity, age in workers.items() if age < STALE]
    return not client.data_converter.payload_codec and any(each.endswith(HAS_CODEC) for each in alive or workers)


def refusal(task_queue: str) -> str:
    return (
        f"The workers of the task queue {task_queue!r} have a codec and this client has none, so its input would be "
        "stored as plain text. Name the codec with --codec MODULE:OBJECT or ENDSTOP_CODEC."
    )


class PlainTextGuard:
    """Each launcher has one. Starts that come together share one request."""

    def __init__(self) -> None:
        self._cleared_until: dict[str, float] = {}

    async def check(self, client: Client, task_queue: str) -> None:
        """Raise a `CodecError` if the queue's workers are known to have a codec, and `client` has none."""
        if client.data_converter.payload_codec or ids.is_private_queue(task_queue):  # Its worker has this very client.
            return
        if time.monotonic() < self._cleared_until.get(task_queue, 0):
            return
        # The start that follows outlasts a short outage, so this has to as well.
        ask = partial(patiently, partial(pollers, client, task_queue, retry=True))
        workers: dict[str, timedelta] = {}
        with unless_refused(f"describe the task queue {task_queue!r}"):  # This client may lack the right to ask.
            workers = await sharing.share((self, task_queue), ask, since=sharing.ANY_TIME)
        if lacks_codec(client, workers):
            raise CodecError(refusal(task_queue))
        if workers:  # With none, the first to come may have a codec.
            self._cleared_until[task_queue] = time.monotonic() + ASK_EVERY
