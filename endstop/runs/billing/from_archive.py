"""What the archive's transaction adds to the ledger: the lines that histories give, and the runs that have ended."""

from collections.abc import Collection, Iterator, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import sqlalchemy as sql
from sqlalchemy import Connection
from sqlalchemy.dialects import postgresql, sqlite

from endstop.database.ledger import tallies
from endstop.models.prices import priced
from endstop.records.ledger import Line
from endstop.records.usage import Usage
from endstop.runs.billing import rows

if TYPE_CHECKING:
    from endstop.runs.archiving.updates import Update


def write(connection: Connection, updates: Sequence["Update"], erased: Collection[str]) -> None:
    """A run that has been deleted is billed all the same."""
    lines = [(_priced(line), _fairness_key(update)) for update in updates for line in _lines(update)]
    rows.write(connection, lines, erased)
    ended = {
        update.uid: _tally(update)
        for update in updates
        if update.has_ended and update.uid not in erased and update.listed.run.kind != "undo"
    }
    if ended:
        connection.execute(_upsert(connection.dialect.name), [ended[uid] for uid in sorted(ended)])


def _lines(update: "Update") -> Iterator[Line]:
    """Those from before the update's first event were written with the events before it."""
    if not (update.view and update.view.marks):
        return
    requests = update.view.marks.requests_sent
    yield from requests.since(update.events[0].cursor - 1 if update.events else update.through)
    if update.at.is_closed:
        for activity in update.at.description.raw_description.pending_activities:
            if activity.HasField("last_started_time"):
                yield from requests.if_lost(activity.activity_id)


def _priced(line: Line) -> Line:
    """A run of an earlier release has no list prices in its spec, so its estimates come without a cost."""
    if line.model and line.usage and line.usage.estimated_calls and line.usage.unpriced_calls:
        return line._replace(usage=priced(line.model, line.usage, None))
    return line


def _fairness_key(update: "Update") -> str:
    return update.at.description.raw_info.priority.fairness_key


def _tally(update: "Update") -> dict[str, Any]:
    run, tenant = rows.billed_run(update.listed, _fairness_key(update))
    own_labels = update.listed.run.labels
    whole, delegated = run.usage or Usage(), update.listed.entry.delegated
    if update.view:  # The memo of a run that was terminated lags behind.
        chat, spent = update.view.state.chat, update.view.state.spent
        whole, delegated = chat.total_usage + spent.usage, chat.total_delegated + spent.delegated
    return tenant | {
        "started_at": run.started_at,
        "tool_calls": whole.tool_calls - delegated.tool_calls,
        "delegated_tool_calls": delegated.tool_calls,
        "is_sub_agent": run.parent_id is not None,
        "is_unknown": update.view is None,
        "ending": run.ending,
        "run_id": run.id,
        "uid": update.uid,
        "agent": run.agent or None,
        "labels": run.labels,
        "run_labels": None if own_labels == run.labels else own_labels,
    }


@cache
def _upsert(dialect: str) -> sql.Executable:
    """A run that was reset ends twice."""
    insert = postgresql.insert(tallies) if dialect == "postgresql" else sqlite.insert(tallies)
    changes = {column.name: insert.excluded[column.name] for column in tallies.columns if not column.primary_key}
    is_later = insert.excluded.started_at >= tallies.c.started_at
    return insert.on_conflict_do_update(index_elements=["uid"], set_=changes, where=is_later)
