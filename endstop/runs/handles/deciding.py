"""Where a decision on an item has to go, and which decisions await a worker. `loop/decisions.py` has the theory."""

from contextlib import suppress
from typing import NamedTuple

from temporalio.client import WorkflowExecutionStatus

from endstop.exceptions import RunNotFoundError
from endstop.records import ids
from endstop.records.events import Decided
from endstop.records.result import GivenDecision, Pending
from endstop.records.signals import Answer, Approval, Cancel, ChatMessage, Denial
from endstop.records.steps import CheckEdit
from endstop.runs.reading.executions import Execution
from endstop.runs.reading.latest_history import page_from_the_end
from endstop.runs.reading.reader import Reader, ReplayError, translated
from endstop.workflows.view import ItemView

# A message may interrupt the turn that asked.
MAY_SETTLE = (Approval.name, Denial.name, Answer.name, Cancel.name, ChatMessage.name)


class Place(NamedTuple):
    """An item as one of the runs that list it has it. `view` is None if there was no need to look."""

    run_id: str
    item_id: str
    view: ItemView | None = None


async def topmost(reader: Reader, run_id: str, item_id: str) -> Place:
    """The run that settles an item, or the highest that has heard of it yet.

    A sub-agent would pass a decision up by itself, but only with a worker. Sent here, it gets its verdict with none.
    """
    place = Place(run_id, item_id)
    if not ids.id_above(run_id):
        return place
    view = await _view(reader, place)
    while view.parent_id:
        above = Place(view.parent_id, view.id_in_parent)
        view = await _view(reader, above)
        if not (view.pending or view.is_settled):
            break
        place = above._replace(view=view)
    return place


async def as_settled_above(reader: Reader, run_id: str, items: list[Pending]) -> list[Pending]:
    """A sub-agent's items, with what the runs above it have taken in and have yet to tell it."""
    found = []
    for item in items:
        if not (view := (await topmost(reader, run_id, item.id)).view):
            found.append(item)
        elif above := view.pending:
            found.append(
                item.model_copy(update={"decision": above.decision or item.decision, "refusal": above.refusal})
            )
    return found


async def awaiting_worker(reader: Reader, at: Execution) -> dict[str, GivenDecision | None]:
    """The decisions that a run's memo doesn't show yet, by their items' ids. An item that was withdrawn has None.

    Only a run that may have one is replayed.
    """
    with suppress(RunNotFoundError, ReplayError):
        if await _has_waiting_decision(reader, at):
            recorded, coming = await reader.replay(at), await reader.replay(at, include_pending_signals=True)
            taken = [event for event in coming.journal[len(recorded.journal) :] if isinstance(event, Decided)]
            given = {event.id: event.given for event in taken}
            given |= {item.pending.id: item.shown.decision for item in coming.state.people.asks}
            withdrawn = dict.fromkeys(event.id for event in taken if event.decision == "withdrawn")
            return {id: decision for id, decision in given.items() if decision} | withdrawn
    return {}


async def _has_waiting_decision(reader: Reader, at: Execution) -> bool:
    """Whether an edit is being checked, or a signal that may settle an item has come since the last workflow task."""
    described = at.description.raw_description
    if any(each.activity_type.name == CheckEdit.activity for each in described.pending_activities):
        return True
    # A workflow that Temporal has paused takes signals, and is given no task for them.
    if not described.HasField("pending_workflow_task") and at.description.status != WorkflowExecutionStatus.PAUSED:
        return False
    with translated(at.run_id):
        newest = await page_from_the_end(reader.client, described.workflow_execution_info.execution)
    for event in newest.history.events:
        if event.HasField("workflow_task_completed_event_attributes"):
            return False
        if event.workflow_execution_signaled_event_attributes.signal_name in MAY_SETTLE:
            return True
    return True  # More has come since then than one page holds.


async def _view(reader: Reader, place: Place) -> ItemView:
    at = await reader.describe(place.run_id)
    return await reader.read(at, ItemView, "item", place.item_id, include_pending_signals=True)
