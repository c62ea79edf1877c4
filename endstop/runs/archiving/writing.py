"""The one transaction in which the database learns what runs have done."""

from collections.abc import Callable, Collection, Sequence
from functools import cache
from typing import Any, NamedTuple

import sqlalchemy as sql
from sqlalchemy import Connection
from sqlalchemy.dialects import postgresql, sqlite

from endstop.database import engines, tables
from endstop.database.columns import NAME
from endstop.records.events import TurnEnded
from endstop.runs.archiving import telling
from endstop.runs.archiving.updates import Update
from endstop.runs.billing import from_archive
from endstop.runs.finding.summaries import news_of

Row = dict[str, Any]


class Kept(NamedTuple):
    """What the database has of an execution. It `is_complete` once that has closed and all of it is there."""

    through: int = 0
    news: str = ""
    is_complete: bool = False


_IDS = sql.bindparam("ids", expanding=True, type_=NAME)
_kept = tables.executions.c
_KEPT = sql.select(_kept.id, _kept.through, _kept.news, _kept.snapshot.is_not(None)).where(_kept.id.in_(_IDS))
_ERASED = sql.select(tables.erased.c.uid).where(tables.erased.c.uid.in_(_IDS))


def kept(connection: Connection, executions: Collection[str]) -> dict[str, Kept]:
    found = connection.execute(_KEPT, {"ids": list(executions)}) if executions else ()
    return {id: Kept(through, news, is_complete) for id, through, news, is_complete in found}


def erased_among(connection: Connection, uids: Collection[str]) -> set[str]:
    """Return those of these runs that have been deleted. No other is deleted before this transaction ends."""
    engines.lock(connection, engines.Lock.ERASING, is_shared=True)
    return set(connection.scalars(_ERASED, {"ids": list(uids)}))


def write(connection: Connection, updates: Sequence[Update]) -> None:
    erased = erased_among(connection, {update.uid for update in updates})
    from_archive.write(connection, updates, erased)
    # Two workers that lock their rows in the same order can't deadlock.
    updates = sorted((each for each in updates if each.uid not in erased), key=lambda each: (each.uid, _age(each)))
    latest = {update.uid: update for update in updates}.values()
    turns = {(row["uid"], row["message_id"]): row for update in updates for row in _turns(update)}
    statements = _statements(connection.dialect.name)
    for statement, rows in (
        (statements.runs, [_run(update) for update in latest]),
        (statements.labels, [row for update in latest for row in _labels(update)]),
        (statements.executions, [_execution(update) for update in updates if update.view]),
        (statements.unread_executions, [_execution(update) for update in updates if not update.view]),
        (statements.events, [row for update in updates for row in _stretches(update)]),
        (statements.turns, list(turns.values())),
    ):
        if rows:
            connection.execute(statement, rows)
    telling.write(connection, updates)


class _Statements(NamedTuple):
    runs: sql.Executable
    labels: sql.Executable
    executions: sql.Executable
    unread_executions: sql.Executable
    events: sql.Executable
    turns: sql.Executable


@cache
def _statements(dialect: str) -> _Statements:
    """Each adds a row, or replaces one that knew less. Building one costs more than running it."""
    insert: Any = postgresql.insert if dialect == "postgresql" else sqlite.insert

    def upsert(table: sql.Table, is_later: Callable[[Any, Any], Any], *only: str) -> Any:
        adding = insert(table)
        names = only or [column.name for column in table.columns if not column.primary_key]
        changes, where = {name: adding.excluded[name] for name in names}, is_later(adding.excluded, table.c)
        return adding.on_conflict_do_update(index_elements=list(table.primary_key), set_=changes, where=where)

    def age(run: Any) -> sql.Tuple:
        return sql.tuple_(run.started_at, run.history_length)

    return _Statements(
        runs=upsert(tables.runs, lambda new, old: age(new) >= age(old)),
        # A run that was reset ends twice.
        labels=upsert(tables.labels, lambda new, old: new.ended_at > old.ended_at),
        executions=upsert(tables.executions, lambda new, old: old.snapshot.is_(None) & (new.through >= old.through)),
        unread_executions=upsert(
            tables.executions, lambda new, old: new.history_length > old.history_length, "description", "history_length"
        ),
        events=insert(tables.events).on_conflict_do_nothing(),
        turns=upsert(tables.turns, lambda new, old: new.ended_at >= old.ended_at),
    )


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


def _labels(update: Update) -> list[Row]:
    run = update.listed.run
    labels = run.labels.items() if update.has_ended else ()
    return [{"uid": update.uid, "name": name, "value": value, "ended_at": run.ended_at} for name, value in labels]


def _stretches(update: Update) -> list[Row]:
    return [{"execution": update.at.id, "through": through, "events": sealed} for through, sealed in update.stretches]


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
