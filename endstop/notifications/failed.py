"""Listing the notifications that failed, and sending them again."""

import re
from collections.abc import AsyncIterator, Collection
from datetime import UTC, datetime, timedelta

import sqlalchemy as sql
from pydantic_core import from_json

from endstop.database import Database
from endstop.database.notification_tables import notifications
from endstop.exceptions import ConfigError
from endstop.notifications import outbox
from endstop.notifications.records import FailedNotification

PAGE = 500
MOST_IDS = 10_000
EPOCH, MICROSECOND = datetime.fromtimestamp(0, UTC), timedelta(microseconds=1)

_rows = notifications.c


async def every(database: Database, receiver: str | None) -> AsyncIterator[FailedNotification]:
    cursor = None
    while True:
        found, cursor = await page(database, receiver, PAGE, cursor)
        for each in found:
            yield each
        if not cursor:
            return


async def page(
    database: Database, receiver: str | None, limit: int, cursor: str | None
) -> tuple[list[FailedNotification], str | None]:
    """Return the latest, and the cursor of the next page if there is one."""
    facts = _rows.receiver, _rows.task_queue, _rows.tries, _rows.fault, _rows.due_at.label("next_try_at")
    query = sql.select(_rows.body, *facts).where(_has_failed(receiver))
    if cursor is not None:
        if not (last := re.fullmatch(r"([0-9]{1,17})-(ntf_[0-9a-f]{32})", cursor)):
            raise ConfigError(f"A cursor is the `next` of the page before, not {cursor!r:.80}.")
        query = query.where(sql.tuple_(_rows.happened_at, _rows.id) < (EPOCH + int(last[1]) * MICROSECOND, last[2]))
    query = query.order_by(_rows.happened_at.desc(), _rows.id.desc()).limit(limit + 1)
    rows = await database.read(lambda connection: connection.execute(query).all())
    found = [FailedNotification.model_validate(from_json(row.body) | row._asdict()) for row in rows[:limit]]
    return found, f"{(found[-1].time - EPOCH) // MICROSECOND}-{found[-1].id}" if len(rows) > limit else None


async def resend(database: Database, ids: Collection[str] | None, receiver: str | None) -> int:
    """Each keeps its fault, and so stays listed until it is delivered. Asking again before its try changes nothing."""
    awaits_its_try = (_rows.tries == 0) & _rows.due_at.is_not(None)
    which = _has_failed(receiver) & outbox.has_subscription() & ~awaits_its_try
    if ids is not None:
        if isinstance(ids, str) or not isinstance(ids, Collection) or not all(map(_is_name, ids)):
            raise ConfigError(f"Give the ids of notifications as a list of text, not {ids!r:.80}.")
        if len(ids) > MOST_IDS:
            raise ConfigError(f"Give at most {MOST_IDS:,} ids at once, or none to send all of a receiver's.")
        which &= _rows.id.in_(list(ids))
    now = datetime.now(UTC)
    anew = notifications.update().where(outbox.locked(which)).values(queued_at=now, due_at=now, tries=0)
    return await database.write(lambda connection: connection.execute(anew).rowcount)


def _has_failed(receiver: str | None) -> sql.ColumnElement[bool]:
    if receiver is None:
        return _rows.fault.is_not(None)
    if not _is_name(receiver):
        raise ConfigError(f"A receiver is given by its name, not as {receiver!r:.80}.")
    return _rows.fault.is_not(None) & (_rows.receiver == receiver)


def _is_name(given: object) -> bool:
    return isinstance(given, str) and given != "" and given.isprintable()
