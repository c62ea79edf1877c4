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

from endstop.loop import signals
from endstop.workflows import carry, inputs
from endstop.workflows.run import NO_INPUT, AgentRun
from endstop.workflows.view import View


async def replay(client: Client, history: WorkflowHistory) -> View | str:
    """The run as its last workflow task left it, or the id of the earlier execution that still holds it."""
    seen = _split(history.events)[0]
    if seen and (view := (await _run(client, WorkflowHistory(history.workflow_id, seen))).view):
        return view
    start = history.events[0]
    attributes = start.workflow_execution_started_event_attributes
    raw = next(iter(await _decode(client, history.workflow_id, attributes.input.payloads)), NO_INPUT)
    if continuation := carry.continuation(raw):
        return continuation.continues
    converter, uid = client.data_converter.payload_converter, attributes.original_execution_run_id
    return inputs.first_view(raw, converter, history.workflow_id, uid, start.event_time.ToNanoseconds() / 1e9)


async def waiting_signals(client: Client, history: WorkflowHistory) -> list[signals.Signal]:
    """The signals that no worker has taken in yet."""
    waiting: list[signals.Signal] = []
    for event in _split(history.events)[1]:
        if event.HasField("workflow_execution_signaled_event_attributes"):
            signal = event.workflow_execution_signaled_event_attributes
            payloads = await _decode(client, history.workflow_id, signal.input.payloads)
            waiting.append(
                inputs.read_signal(signal.signal_name, payloads, client.data_converter.payload_converter)
            )
    return waiting


def _split(events: Sequence[HistoryEvent]) -> tuple[Sequence[HistoryEvent], Sequence[HistoryEvent]]:
    """The events to replay, and those that came after the last completed workflow task."""
    done = [i for i, event in enumerate(events) if event.HasField("workflow_task_completed_event_attributes")]
    if not done:
        return [], events
    tail = range(done[-1], len(events))
    end = next(
        (i for i in tail if events[i].HasField("workflow_task_scheduled_event_attributes")), len(events)
    )
    return events[:end], events[done[-1] :]


async def _run(client: Client, history: WorkflowHistory) -> AgentRun:
    instances: list[AgentRun] = []

    class Capture(WorkflowInboundInterceptor):
        async def execute_workflow(self, input: ExecuteWorkflowInput) -> Any:
            instances.append(workflow.instance())
            return await super().execute_workflow(input)

    class Capturing(Interceptor):
        def workflow_interceptor_class(self, input: WorkflowInterceptorClassInput) -> type[Capture]:
            return Capture

    await Replayer(
        workflows=[AgentRun],
        workflow_runner=UnsandboxedWorkflowRunner(),
        namespace=client.namespace,
        data_converter=client.data_converter,
        interceptors=[Capturing()],
        build_id="endstop-reader",
        debug_mode=True,  # A busy reader must not be taken for a deadlocked workflow.
    ).replay_workflow(history)
    return instances[-1]


async def _decode(client: Client, run_id: str, payloads: Any) -> list[RawValue]:
    context = WorkflowSerializationContext(namespace=client.namespace, workflow_id=run_id)
    converter = client.data_converter.with_context(context)
    return await converter.decode(payloads, [RawValue] * len(payloads))
