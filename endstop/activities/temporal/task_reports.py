"""Telling a run's watchers which events each of its workflow tasks made, so that they needn't ask by query.

A worker never learns whether the server took a task. So a report names its task, and a watcher holds it until the
history shows that very task as completed: see `runs/reading/follower.py`.
"""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial

from pydantic_core import to_json
from temporalio.bridge.proto.workflow_activation import WorkflowActivation
from temporalio.bridge.proto.workflow_completion import WorkflowActivationCompletion
from temporalio.client import Client

from endstop.live import board
from endstop.live.valkey import Channel, Publisher
from endstop.records.beat import Report
from endstop.records.events import Event
from endstop.workflows.view import RunView

# Larger events are left to a query, so that one run can't hold up a connection that many share.
MOST_BYTES = 200_000
# The SDK may answer one of these itself, and then the same task goes on in another activation.
CANCELS = {
    "request_cancel_activity",
    "request_cancel_local_activity",
    "cancel_child_workflow_execution",
    "cancel_signal_workflow",
}


class TaskReporter:
    """One execution's. It is shown each activation, on the workflow's thread. `loop` is the publisher's."""

    def __init__(
        self, client: Client, publisher: Publisher | None, loop: asyncio.AbstractEventLoop, run_id: str, execution: str
    ) -> None:
        self._execution, self._loop = execution, loop
        self._send = publisher and partial(publisher.send, Channel(client, run_id, execution))
        self._task = (0, 0)
        self._is_in_parts = False
        self._local_activities: set[int] = set()
        self._events_told = 0

    def note(self, activation: WorkflowActivation, done: WorkflowActivationCompletion, view: RunView | None) -> None:
        if any(job.HasField("query_workflow") for job in activation.jobs) or not done.HasField("successful"):
            return
        # A local activity moves the workflow's clock, so only a task's first activation has the task's time.
        if activation.history_length != self._task[0]:
            self._task, self._is_in_parts = (activation.history_length, activation.timestamp.ToNanoseconds()), False
        if self._local_activities:
            self._local_activities -= {job.resolve_activity.seq for job in activation.jobs}
        for command in done.successful.commands:
            if (kind := command.WhichOneof("variant")) == "schedule_local_activity":
                self._local_activities.add(command.schedule_local_activity.seq)
            self._is_in_parts |= kind in CANCELS
        if self._local_activities or not view:
            return
        told, self._events_told = self._events_told, len(view.journal)
        if not activation.is_replaying and (self._send or board.WATCHERS.of(self._execution)):
            events = None if self._is_in_parts else view.journal[told:]
            self._tell(cache(partial(_report, *self._task, view.state.journal.cursor, events)))
        self._is_in_parts = True

    def _tell(self, report: Callable[[], Report]) -> None:
        for tell in board.WATCHERS.of(self._execution):
            tell(report())
        if self._send:
            with suppress(RuntimeError):  # The worker's loop has closed.
                self._loop.call_soon_threadsafe(self._send, report)


def _report(task: int, began: int, through: int, events: Sequence[Event] | None) -> Report:
    if events is None or len(written := to_json(events, inf_nan_mode="null")) > MOST_BYTES:
        return Report(task=task, began=began)
    return Report(task=task, began=began, after=through - len(events), through=through, events=written.decode())
