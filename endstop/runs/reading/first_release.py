"""What a client has to do differently to read a run that 0.1.0 began.

Such a run recorded less than later ones do, so each function here gets a missing fact from somewhere else. Two other
gaps need no code of their own, because a later run can have them too: a memo that lacks the run's pending items, for
which the inbox asks the run, and a result that lacks the last status, for which the reader replays.
"""

from collections.abc import Mapping
from contextlib import suppress

from temporalio.client import Client, WorkflowExecution, WorkflowExecutionStatus, WorkflowFailureError
from temporalio.common import RawValue

from endstop.loop.state import State
from endstop.records.data import replace
from endstop.records.result import AgentResult
from endstop.records.usage import Usage
from endstop.runs.reading.executions import Execution
from endstop.runs.reading.patience import patiently, unless_refused
from endstop.runs.reading.reader import Reader
from endstop.workflows.view import RunView
from endstop.workflows.wire import unpack

# Its events don't say which tools only read. These are the ones that are known to, because they are Endstop's own.
READ_ONLY_TOOLS = ("read_artifact", "ask_user")


async def usage_from_result(client: Client, execution: WorkflowExecution) -> Usage | None:
    """Its memo has no usage, so that is known only once the run has a result."""
    if execution.status == WorkflowExecutionStatus.COMPLETED:
        handle = client.get_workflow_handle(execution.id, run_id=execution.run_id, result_type=RawValue)
        with suppress(WorkflowFailureError, ValueError), unless_refused(f"read the usage of run {execution.id!r}"):
            return unpack(AgentResult, await patiently(handle.result)).usage
    return None


def is_counted_above(run_id: str, parents: Mapping[str, str | None], from_results: set[str]) -> bool:
    """Whether a sub-agent's usage is in that of a run above it, so that a total must leave it out.

    The usage in a result includes the sub-agents' and doesn't say how much was theirs. `from_results` has the runs
    whose usage was read from there, and `parents` gives each run's parent.
    """
    parent = parents.get(run_id)
    return parent is not None and (parent in from_results or is_counted_above(parent, parents, from_results))


async def state_with_variant(reader: Reader, at: Execution, view: RunView) -> State:
    """It dropped the caller's config from its state once it was under way, so that is read from its first input."""
    state = view.state
    if state.rules.keeps_variant or state.stage != "ready" or at.is_archived:  # The archive has put it back.
        return state
    first = await reader.describe(at.run_id, view.generations[0].execution) if view.generations else at
    variant = (await reader.first_input(first)).variant
    return replace(state, request=state.request.model_copy(update={"variant": variant}))
