"""A workflow execution as it was described, and as it was replayed."""

from dataclasses import dataclass

from pydantic_core import to_json
from temporalio import client as temporal
from temporalio.client import WorkflowExecutionStatus as Status

from endstop.records.errors import AgentError, AgentInternalError, AgentTerminatedError
from endstop.workflows.view import RunView

# What an event takes in memory beyond its JSON, roughly.
EVENT_OVERHEAD = 2_000


@dataclass(frozen=True)
class Execution:
    """One workflow execution of a run. A run that continued as new has several.

    `asked_at` is the moment, by `sharing.now`, at which the server was asked for the description. If the execution
    `is_archived`, the server no longer has it, and the description is the archive's. A watcher that has
    since seen the history grow gives the length that it has `grown_to`, and the moment at which it saw that.
    """

    run_id: str
    description: temporal.WorkflowExecutionDescription
    asked_at: int
    is_archived: bool = False
    grown_to: int = 0

    @property
    def id(self) -> str:
        return self.description.run_id

    @property
    def history_length(self) -> int:
        return max(self.description.history_length, self.grown_to)

    @property
    def is_open(self) -> bool:
        """Whether the run goes on, in this execution or in a later one."""
        return self.description.status in (Status.RUNNING, Status.PAUSED, Status.CONTINUED_AS_NEW)

    @property
    def is_closed(self) -> bool:
        """Whether nothing more can happen in this execution."""
        return self.description.status not in (Status.RUNNING, Status.PAUSED)

    @property
    def version(self) -> tuple[str, int]:
        """A value that changes whenever anything happens in the run, so that a watcher knows when to read again."""
        return self.id, self.history_length


@dataclass(frozen=True)
class Replayed:
    """A run as its history records it, and as it will be once it has taken in the signals that wait."""

    history_length: int
    is_cut_short: bool
    recorded: RunView
    with_pending_signals: RunView

    def covers(self, at: Execution) -> bool:
        """Whether this replay includes all that had happened when `at` was described."""
        return self.history_length >= at.history_length and (self.is_cut_short or not imposed_ending(at))

    @property
    def size(self) -> int:
        """Roughly the bytes that it takes in memory. Its history's size won't do, since a codec may compress that."""
        view = self.with_pending_signals
        return len(view.carried("")) + len(to_json(view.journal)) + EVENT_OVERHEAD * len(view.journal)


def imposed_ending(at: Execution) -> AgentError | None:
    """The error of a run that Temporal ended from outside, so that it had no chance to record an ending itself."""
    match at.description.status:
        case Status.TERMINATED:
            return AgentTerminatedError(message="The run was terminated from outside.")
        case Status.TIMED_OUT:
            return AgentTerminatedError(message="The workflow's time-out passed. Use the budget's deadline.")
        case Status.FAILED | Status.CANCELED:
            return AgentInternalError(message="The workflow failed. Its history in the Temporal UI says why.")
        case _:
            return None
