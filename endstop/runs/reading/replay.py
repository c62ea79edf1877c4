"""Rebuilding a run's state from its history, in this process and with no worker."""

from collections.abc import Sequence
from typing import Any

from temporalio import workflow
from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import Client, WorkflowHistory
from temporalio.common import RawValue
from temporalio.converter import WorkflowSerializationContext
from temporalio.worker import (
    ExecuteWorkflowInput,
    Interceptor,
    Replayer,
    UnsandboxedWorkflowRunner,
    WorkflowInboundInterceptor,
    WorkflowInterceptorClassInput,
)

from endstop.loop.versions import VERSIONS, latest
from endstop.records import signals
from endstop.workflows import carry, claims, inputs
from endstop.workflows.marks import Marks
from endstop.workflows.run import NO_INPUT, AgentRun
from endstop.workflows.view import RunView


async def replay(client: Client, history: WorkflowHistory, interceptors: Sequence[Interceptor] = ()) -> RunView | str:
    """Return the run as its last workflow task left it.

    If it has continued as new and no worker has carried its state over yet, return the id of the execution before.
    """
    start = history.events[0]
    raw = await input_of(client, history.workflow_id, start)
    continuation = carry.continuation(raw)
    if continuation and continuation.version not in VERSIONS:
        raise workflow.NondeterminismError(f"The run is on version {continuation.version} of the loop.")
    seen = _split(history.events)[0]
    if seen and (view := (await _run(client, WorkflowHistory(history.workflow_id, seen), interceptors)).view):
        return view
    if continuation:
        return continuation.continues
    attributes = start.workflow_execution_started_event_attributes
    converter, uid = client.data_converter.payload_converter, attributes.original_execution_run_id
    view = inputs.first_view(latest(), raw, converter, history.workflow_id, uid, start.event_time.ToNanoseconds() / 1e9)
    view.marks = Marks()
    return view


async def input_of(client: Client, run_id: str, start: HistoryEvent) -> RawValue:
    payloads = start.workflow_execution_started_event_attributes.input.payloads
    return next(iter(await _decode(client, run_id, payloads)), NO_INPUT)


async def waiting_signals(client: Client, history: WorkflowHistory) -> list[tuple[signals.Received, float]]:
    """The signals that no worker has taken in yet, each with the time at which it came."""
    waiting: list[tuple[signals.Received, float]] = []
    for event in _split(history.events)[1]:
        if event.HasField("workflow_execution_signaled_event_attributes"):
            sent = event.workflow_execution_signaled_event_attributes
            payloads = await _decode(client, history.workflow_id, sent.input.payloads)
            signal = inputs.receive(sent.signal_name, payloads, client.data_converter.payload_converter)
            if not claims.read(signal):  # That is for the workflow, and the loop would refuse it.
                waiting.append((signal, event.event_time.ToNanoseconds() / 1e9))
    return waiting


def settled_length(history: WorkflowHistory) -> int:
    """How many events the last completed workflow task covers. The server may yet drop some of those after it."""
    return len(_split(history.events)[0])


def _split(events: Sequence[HistoryEvent]) -> tuple[Sequence[HistoryEvent], Sequence[HistoryEvent]]:
    """The events through the last completed workflow task's commands, and those that no task has seen."""
    end = 0
    for index, event in enumerate(events, start=1):
        kind = str(event.WhichOneof("attributes"))
        is_command = getattr(getattr(event, kind, None), "workflow_task_completed_event_id", 0)
        if is_command or kind == "workflow_task_completed_event_attributes":
            end = index
    return events[:end], events[end:]


async def _run(client: Client, history: WorkflowHistory, interceptors: Sequence[Interceptor]) -> AgentRun:
    instances: list[AgentRun] = []

    class Capture(WorkflowInboundInterceptor):
        async def execute_workflow(self, input: ExecuteWorkflowInput) -> Any:
            instances.append(workflow.instance())
            instances[-1].marks = Marks()
            return await super().execute_workflow(input)

    class Capturing(Interceptor):
        def workflow_interceptor_class(self, input: WorkflowInterceptorClassInput) -> type[Capture]:
            return Capture

    await Replayer(
        workflows=[AgentRun],
        workflow_runner=UnsandboxedWorkflowRunner(),
        namespace=client.namespace,
        data_converter=client.data_converter,
        interceptors=[*interceptors, Capturing()],
        build_id="endstop-reader",
        debug_mode=True,  # A busy reader must not be taken for a deadlocked workflow.
    ).replay_workflow(history)
    return instances[-1]


async def _decode(client: Client, run_id: str, payloads: Any) -> list[RawValue]:
    context = WorkflowSerializationContext(namespace=client.namespace, workflow_id=run_id)
    converter = client.data_converter.with_context(context)
    return await converter.decode(payloads, [RawValue] * len(payloads))
