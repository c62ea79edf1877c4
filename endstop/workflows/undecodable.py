"""A run that this worker can't read for want of the codec. `activities/temporal/codecs.py` has the worker's side."""

from typing import Protocol
from weakref import WeakSet

from temporalio import workflow
from temporalio.common import RawValue

from endstop import forks
from endstop.workflows import inputs
from endstop.workflows.wire import JSON

# The type of the failure by which a worker declines a step that it can't decode.
FAILURE = "EndstopUndecodable"


class NoCodecError(Exception):
    """Raising this fails the workflow task, so that a worker with the codec gets the run."""


class LocalWorker(Protocol):
    # Its namespace and its task queue.
    queue: tuple[str, str]

    def another_may_read(self) -> bool: ...


WORKERS: WeakSet[LocalWorker] = WeakSet()
forks.in_child(WORKERS.clear)


def leave_to_others(request: RawValue) -> None:
    """Raise `NoCodecError` if the run's input is still encoded, and another worker may have the codec.

    A failed task leaves no command in the history, so this may depend on what the server says just now.
    """
    if request.payload.metadata.get("encoding", JSON) == JSON:
        return
    try:
        inputs.decode(request, workflow.payload_converter())
    except ValueError:
        info = workflow.info()
        if any(each.another_may_read() for each in list(WORKERS) if each.queue == (info.namespace, info.task_queue)):
            raise NoCodecError("This worker lacks the run's codec, and leaves it to another.") from None
