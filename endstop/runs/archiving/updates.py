"""`Update`: what the database is to learn of one execution, already passed through the codec."""

from dataclasses import dataclass, field

from temporalio.api.workflowservice.v1 import DescribeWorkflowExecutionResponse
from temporalio.client import Client
from temporalio.client import WorkflowExecutionStatus as Status
from temporalio.common import RawValue

from endstop.records.events import Event
from endstop.runs.finding.summaries import ListedRun
from endstop.runs.reading import snapshots
from endstop.runs.reading.executions import Execution
from endstop.workflows import index
from endstop.workflows.view import RunView
from endstop.workflows.wire import pack


@dataclass
class Update:
    """`events` are those that the database lacked. With no `view`, the run couldn't be read, and is only listed.

    The view may have gone on since, with what isn't committed yet. So take from it only what `events` tell of.
    """

    at: Execution
    listed: ListedRun
    view: RunView | None = None
    events: list[Event] = field(default_factory=list)
    through: int = 0
    is_whole: bool = False
    stretches: list[tuple[int, bytes]] = field(default_factory=list)
    snapshot: bytes | None = None
    result: bytes | None = None

    @property
    def uid(self) -> str:
        return self.view.state.run.uid if self.view else self.at.description.raw_info.first_run_id or self.at.id

    @property
    def has_ended(self) -> bool:
        """Whether the whole run has, and not just this execution."""
        return not self.at.is_open

    @property
    def description(self) -> bytes:
        """Temporal's description, without anything that has the run's text in it."""
        raw = DescribeWorkflowExecutionResponse(workflow_execution_info=self.at.description.raw_info)
        info, entry = raw.workflow_execution_info, self.listed.entry
        info.ClearField("auto_reset_points")
        info.memo.Clear()
        plain = entry.model_copy(update={"awaited": (), "usage": self.listed.run.usage})
        info.memo.fields[index.MEMO].CopyFrom(pack(plain).payload)
        return raw.SerializeToString()


async def build(
    client: Client,
    update: Update,
    view: RunView,
    *,
    after: int,
    through: int,
    is_whole: bool,
    result: RawValue | None = None,
) -> Update:
    """Fill an update from a view that is committed `through` a cursor. The database has its events up to `after`.

    If the view `is_whole`, it has all that the described execution has. That of a closed one is then kept itself.
    """
    run_id, first = update.at.run_id, view.journal[0].cursor if view.journal else 0
    update.view, update.through, update.is_whole = view, max(through, after), is_whole
    update.events = view.journal[max(0, after + 1 - first) : through + 1 - first]
    for last, stretch in snapshots.stretches_of(update.events):
        update.stretches.append((last, await snapshots.seal(client, run_id, stretch)))
    if is_whole and update.at.is_closed:
        update.snapshot = await snapshots.seal(client, run_id, snapshots.snapshot_of(view))
    if result and update.at.description.status == Status.COMPLETED:
        update.result = await snapshots.seal(client, run_id, result.payload.data)
    return update
