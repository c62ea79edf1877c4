"""Telling whether this client's codec opens a run. Without that, a replay would take ciphertext for bad input."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from google.protobuf.message import Message
from temporalio.api.common.v1 import Payload
from temporalio.api.history.v1 import ActivityTaskScheduledEventAttributes
from temporalio.client import Client, WorkflowExecution, WorkflowHistory
from temporalio.common import RawValue
from temporalio.converter import ActivitySerializationContext, DataConverter, WorkflowSerializationContext
from temporalio.exceptions import TemporalError

from endstop.exceptions import CodecError, EndstopError
from endstop.workflows.index import MEMO
from endstop.workflows.wire import JSON, WORKFLOW

# What Temporal's own converters write, in any language.
STANDARD = (JSON, b"binary/null", b"binary/plain", b"json/protobuf", b"binary/protobuf")


@contextmanager
def by_codec(converter: DataConverter, what: str) -> Iterator[None]:
    """Wrap a call that decodes, to turn whatever a codec with the wrong key raises into a `CodecError`."""
    try:
        yield
    except (EndstopError, TemporalError, OSError, TimeoutError):  # A codec's own service may be away for a moment.
        raise
    except Exception as error:
        if not converter.payload_codec:
            raise
        raise CodecError(
            f"{what} can't be decoded: the codec raised {type(error).__name__}. "
            "Check its key, and that --codec or ENDSTOP_CODEC names the codec of the workers."
        ) from error


def checked(raw: RawValue, what: str) -> RawValue:
    """Return one of our payloads, or raise a `CodecError` if it is still encoded. Once decoded, they are all JSON."""
    if (encoding := raw.payload.metadata.get("encoding", b"")) != JSON:
        raise CodecError(
            f"{what} is encrypted or encoded, as {encoding.decode(errors='replace')!r:.60}, and its codec wasn't "
            "given. Name it with --codec MODULE:OBJECT or ENDSTOP_CODEC."
        )
    return raw


async def opened(converter: DataConverter, payload: Payload, what: str) -> RawValue:
    with by_codec(converter, what):
        [raw] = await converter.decode([payload], [RawValue])
    return checked(raw, what)


async def memo_opens(execution: WorkflowExecution) -> bool:
    """Whether the codec opens the run's memo, which takes no further request.

    False proves nothing, since a run that was started from another language may have no memo.
    """
    if payload := execution.raw_info.memo.fields.get(MEMO):
        with suppress(CodecError):
            return bool(await opened(execution.data_converter, payload, ""))
    return False


def check_input(raw: RawValue, converter: DataConverter, what: str) -> None:
    """Raise a `CodecError` if the run's input is still encoded.

    An input that is only malformed passes, and so does one that a team's own converter wrote and can read.
    """
    if raw.payload.metadata.get("encoding", JSON) not in STANDARD:
        with suppress(Exception):
            converter.payload_converter.from_payload(raw.payload)
            return
        checked(raw, what)


async def check_history(client: Client, history: WorkflowHistory, what: str) -> None:
    """Raise a `CodecError` unless the codec opens the last payload that a worker wrote.

    The input won't do for this, since the worker may have a codec that whoever started the run lacked.
    """
    id = history.workflow_id
    for event in reversed(history.events):
        step = event.activity_task_scheduled_event_attributes
        if payloads := event.workflow_execution_completed_event_attributes.result.payloads:
            await opened(of_run(client, id), payloads[0], what)
            return
        if step.activity_type.name.startswith("endstop.") and step.input.payloads:
            await opened(of_step(client, id, step), step.input.payloads[0], what)
            return


async def is_all_plain(client: Client, execution: WorkflowExecution) -> bool:
    """Whether nobody who wrote to this execution had a codec. As a rule the memo shows one, and saves the history."""
    if _has_encoded(execution.raw_info.memo):
        return False
    async for event in client.get_workflow_handle(execution.id, run_id=execution.run_id).fetch_history_events():
        if _has_encoded(event):
            return False
    return True


def _has_encoded(part: object) -> bool:
    match part:
        case Payload():
            return part.metadata.get("encoding") not in STANDARD
        case Message():
            return any(_has_encoded(value) for _, value in part.ListFields())
        case str() | bytes():
            return False
        case Mapping():
            return any(map(_has_encoded, part.values()))
        case Sequence():
            return any(map(_has_encoded, part))
    return False


def of_run(client: Client, run_id: str) -> DataConverter:
    context = WorkflowSerializationContext(namespace=client.namespace, workflow_id=run_id)
    return client.data_converter.with_context(context)


def of_step(client: Client, run_id: str, step: ActivityTaskScheduledEventAttributes) -> DataConverter:
    context = ActivitySerializationContext(
        namespace=client.namespace,
        workflow_id=run_id,
        workflow_type=WORKFLOW,
        activity_type=step.activity_type.name,
        activity_id=step.activity_id,
        activity_task_queue=step.task_queue.name,
        is_local=False,
    )
    return client.data_converter.with_context(context)
