"""What receivers are told of an update.

A sub-agent is a part of the run above it, whose journal has its items too, and so is an undo that a run started. A
rehearsal must have no effect. So none of those is told of.
"""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any

from sqlalchemy import Connection

from endstop.loop import conversation
from endstop.notifications import outbox, subscriptions
from endstop.notifications.outbox import Happening
from endstop.notifications.records import Notification
from endstop.records.events import Asked, Decided, TurnEnded
from endstop.runs.archiving.updates import Update
from endstop.runs.reading.executions import imposed_ending


def write(connection: Connection, updates: Sequence[Update]) -> None:
    told = [update for update in updates if _is_told(update)]
    if told and (wanted := subscriptions.to(connection, {update.at.description.task_queue for update in told})):
        outbox.add(connection, (each for update in told for each in _happenings(update)), wanted)


def _is_told(update: Update) -> bool:
    run, request = update.listed.run, update.view and update.view.state.request
    is_part = run.parent_id or (run.kind == "undo" and update.at.description.parent_id) or (request and request.parent)
    return not (is_part or run.is_rehearsal or (request and request.rehearses))


def _happenings(update: Update) -> Iterator[Happening]:
    """A run that was reset has other events under the same cursors, so a key also says what happened."""
    at, run = update.at, update.listed.run
    # Temporal terminates the execution that it resets, and the run goes on in another.
    was_replaced = bool(imposed_ending(at) and at.description.raw_description.workflow_extended_info.reset_run_id)
    closed_at = at.description.close_time or at.description.start_time

    def happening(key: object, time: datetime, **fields: Any) -> Happening:
        about = {"id": "", "time": time, "run_id": run.id, "kind": run.kind, "agent": run.agent, "labels": run.labels}
        return Happening(update.uid, at.description.task_queue, key, Notification.model_validate(about | fields))

    for event in update.events:
        match event:
            case Asked(pending=item):
                yield happening((event.cursor, item.id), event.time, type="asked", item_id=item.id, item_kind=item.kind)
            case Decided(id=id, decision=decision):
                is_imposed = _came_of_an_imposed_end(update, event)
                if not (is_imposed and was_replaced):
                    time = closed_at if is_imposed else event.time
                    yield happening((event.cursor, id, decision), time, type="settled", item_id=id, decision=decision)
            case TurnEnded(ids=ids, result=result):
                key = event.cursor, ids, result.ending
                yield happening(key, event.time, type="ended", kind="turn", message_ids=ids, ending=result.ending)
    if update.has_ended and not was_replaced:
        ending = _ending(update)
        for ids in _unanswered(update):
            yield happening((at.id, ids), closed_at, type="ended", kind="turn", message_ids=ids, ending=ending)
        yield happening(at.id, closed_at, type="ended", ending=ending)


def _came_of_an_imposed_end(update: Update, event: Decided) -> bool:
    """A reader withdraws the items of a terminated run, and gives that the time of the last thing that the run did."""
    last = update.events[-1]
    return event.decision == "withdrawn" and event.time == last.time and bool(imposed_ending(update.at))


def _ending(update: Update) -> str:
    """A run that has listed no ending, and whose state has none, crashed before it had a state."""
    if imposed := imposed_ending(update.at):
        return imposed.category
    return update.listed.run.ending or (update.view and update.view.status().ending) or "internal_error"


def _unanswered(update: Update) -> list[tuple[str, ...]]:
    """The turns that a conversation's end cut short or never began. No event tells of those."""
    if not update.view:
        return []
    running = update.view.state.chat.in_turn
    waiting = [(message.id,) for message in conversation.waiting(update.view.state) if message.id not in running]
    return [ids for ids in (running, *waiting) if ids]
