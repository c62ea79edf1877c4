"""The one transaction in which the database learns what runs have done."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sql
from sqlalchemy import Connection

from endstop.database import engines, tables
from endstop.records.events import TurnEnded
from endstop.runs.archiving import telling
from endstop.runs.archiving.updates import Update, news_of
from endstop.runs.billing import from_archive

Row = dict[str, Any]


class Kept(NamedTuple):
    """What the database has of an execution. It `is_complete` once that has closed and all of it is there."""

    through: int = 0
    news: str = ""
    is_complete: bool = False


def kept(connection: Connection, executions: Collection[str]) -> dict[str, Kept]:
    table = tables.executions.c
    query = sql.select(table.id, table.through, table.news, table.snapshot.is_not(None)).where(table.id.in_(executions))
    return {id: Kept(through, news, is_complete) for id, through, news, is_complete in connection.execute(query)}


def erased_among(connection: Connection, uids: Collection[str]) -> set[str]:
    """Return those of these runs that have been deleted. No other is deleted before this transaction ends."""
    engines.lock(connection, engines.Lock.ERASING, is_shared=True)
    return set(connection.scalars(sql.select(tables.erased.c.uid).where(tables.erased.c.uid.in_(uids))))


def write(connection: Connection, updates: Sequence[Update]) -> None:
    erased = erased_among(connection, {update.uid for update in updates})
    from_archive.write(connection, updates, erased)
    # Two workers that lock their rows in the same order can't deadlock.
    updates = sorted((each for each in updates if each.uid not in erased), key=lambda each: (each.uid, _age(each)))
    _write_runs(connection, list({update.uid: update for update in updates}.values()))
    _write_executions(connection, updates)
    stretches = [
        {"execution": update.at.id, "through": through, "events": sealed}
        for update in updates
        for through, sealed in update.stretches
    ]
    if stretches:
        connection.execute(engines.insert(connection, tables.events).on_conflict_do_nothing(), stretches)
    if turns := list({(row["uid"], row["message_id"]): row for each in updates for row in _turns(each)}.values()):
        insert = engines.insert(connection, tables.turns)
        is_later = insert.excluded.ended_at >= tables.turns.c.ended_at
        connection.execute(_or_update(insert, tables.turns, is_later), turns)
    telling.write(connection, updates)


def _write_runs(connection: Connection, updates: Sequence[Update]) -> None:
    if not updates:
        return
    insert, old = engines.insert(connection, tables.runs), tables.runs.c
    new = insert.excluded
    is_later = sql.tuple_(new.started_at, new.history_length) >= sql.tuple_(old.started_at, old.history_length)
    connection.execute(_or_update(insert, tables.runs, is_later), [_run(update) for update in updates])
    labels = [
        {"uid": update.uid, "name": name, "value": value, "ended_at": update.listed.run.ended_at}
        for update in updates
        for name, value in update.listed.run.labels.items()
        if update.has_ended
    ]
    if labels:
        insert = engines.insert(connection, tables.labels)
        is_later = insert.excluded.ended_at > tables.labels.c.ended_at  # A run that was reset ends twice.
        connection.execute(_or_update(insert, tables.labels, is_later), labels)


def _write_executions(connection: Connection, updates: Sequence[Update]) -> None:
    table = tables.executions
    if read := [_execution(update) for update in updates if update.view]:
        insert = engines.insert(connection, table)
        new = insert.excluded
        is_later = table.c.snapshot.is_(None) & (new.through >= table.c.through)
        connection.execute(_or_update(insert, table, is_later), read)
    if unread := [_execution(update) for update in updates if not update.view]:
        insert = engines.insert(connection, table)
        described = {"description": insert.excluded.description, "history_length": insert.excluded.history_length}
        is_longer = insert.excluded.history_length > table.c.history_length
        connection.execute(insert.on_conflict_do_update(index_elements=["id"], set_=described, where=is_longer), unread)


def _or_update(insert: Any, table: sql.Table, where: sql.ColumnElement[bool]) -> Any:
    changes = {column.name: insert.excluded[column.name] for column in table.columns if not column.primary_key}
    return insert.on_conflict_do_update(index_elements=list(table.primary_key), set_=changes, where=where)


def _age(update: Update) -> tuple[Any, ...]:
    return update.at.description.start_time, update.at.description.history_length


def _run(update: Update) -> Row:
    run = update.listed.run
    return {
        "uid": update.uid,
        "id": run.id,
        "execution": update.at.id,
        "history_length": update.at.description.history_length,
        "agent": run.agent,
        "kind": run.kind,
        "is_rehearsal": run.is_rehearsal,
        "parent_id": run.parent_id,
        "labels": run.labels,
        "usage": run.usage and run.usage.model_dump(),
        "ending": run.ending if update.has_ended else None,
        "started_at": run.started_at,
        "ended_at": run.ended_at if update.has_ended else None,
    }


def _execution(update: Update) -> Row:
    length = update.at.description.history_length
    return {
        "id": update.at.id,
        "uid": update.uid,
        "run_id": update.at.run_id,
        "history_length": length,
        "description": update.description,
        "generations": [[each.execution, each.through] for each in update.view.generations] if update.view else [],
        "through": update.through,
        "whole_at": length if update.is_whole else None,
        "news": news_of(update.listed) if update.view else "",
        "snapshot": update.snapshot,
        "result": update.result,
    }


def _turns(update: Update) -> list[Row]:
    ended = [event for event in update.events if isinstance(event, TurnEnded)]
    if not (ended and update.view):
        return []
    began_after: dict[int, int] = {}
    for _, after, through in reversed(update.view.state.chat.answered):
        if through < ended[0].cursor:
            break
        began_after[through] = after
    return [
        {
            "uid": update.uid,
            "message_id": id,
            "after": began_after[event.cursor],
            "through": event.cursor,
            "ending": event.result.ending,
            "ended_at": event.time,
        }
        for event in ended
        for id in event.ids
        if event.cursor in began_after
    ]
