"""The notifications in the database: adding them, lending them to workers, and removing them.

Whoever waits for the locks of several rows takes them in the order of their ids, so that no two can deadlock.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from hashlib import blake2b
from typing import Any, NamedTuple

import sqlalchemy as sql
from pydantic_core import to_json
from sqlalchemy import Connection

from endstop.database import engines
from endstop.database.notification_tables import notifications, subscriptions
from endstop.notifications.records import Notification
from endstop.notifications.subscriptions import Subscription
from endstop.notifications.tries import TIMEOUT, Taken

# A row stays for this long after what it tells of, and nothing older is added. So no repeated write brings one back.
KEPT_FOR = timedelta(days=30)
# For how long a row is left to the worker that took it.
LENT_FOR = timedelta(seconds=TIMEOUT + 10)
TIDIED_AT_ONCE = 5_000
ABANDONED = "No worker has had this receiver for three days."

_rows = notifications.c


class Happening(NamedTuple):
    """Something to tell, whose `notification` has no id yet. Whoever reads the run finds the same `key` for it."""

    uid: str
    task_queue: str
    key: object
    notification: Notification


class Outcome(NamedTuple):
    """How a try went. With no `fault` it was delivered, and with no `due_at` it isn't tried again."""

    taken: Taken
    fault: str | None = None
    due_at: datetime | None = None


def add(connection: Connection, happenings: Iterable[Happening], wanted: Sequence[Subscription]) -> None:
    now = datetime.now(UTC)
    rows = [
        _row(each, subscription.receiver, now)
        for each in happenings
        for subscription in wanted
        if (subscription.task_queue, subscription.type) == (each.task_queue, each.notification.type)
        and each.notification.time >= max(subscription.since, now - KEPT_FOR)
    ]
    if rows:
        insert = engines.insert(connection, notifications).on_conflict_do_nothing()
        connection.execute(insert, sorted(rows, key=lambda row: row["id"]))


def _row(happening: Happening, receiver: str, now: datetime) -> dict[str, Any]:
    uid, task_queue, key, notification = happening
    id = "ntf_" + blake2b(to_json((uid, receiver, notification.type, key)), digest_size=16).hexdigest()
    return {
        "id": id,
        "uid": uid,
        "task_queue": task_queue,
        "receiver": receiver,
        "type": notification.type,
        "body": notification.model_copy(update={"id": id}).model_dump_json(),
        "happened_at": notification.time,
        "queued_at": now,
        "due_at": now,
        "tries": 0,
    }


_is_waiting = sql.and_(
    _rows.task_queue == sql.bindparam("task_queue"),
    _rows.receiver == sql.bindparam("receiver"),
    _rows.type.in_(sql.bindparam("types", expanding=True)),
    _rows.due_at.is_not(None),
)
_is_due = _is_waiting & (_rows.due_at <= sql.bindparam("now"))
_ANY_DUE = sql.select(_rows.id).where(_is_due).order_by(_rows.due_at).limit(1)
_OLDEST = sql.select(sql.func.min(_rows.queued_at)).where(_is_waiting)
_TAKING = (
    sql.select(*(_rows[name] for name in Taken._fields))
    .where(_is_due)
    .order_by(_rows.due_at)
    .limit(sql.bindparam("most"))
    .with_for_update(skip_locked=True)
)
# An update sets whichever columns it is given values for.
_UPDATING = notifications.update().where(_rows.id == sql.bindparam("which"))
# Once a row has been delivered, given up or sent anew, what became of an earlier try no longer matters.
_UPDATING_IF_SAME_TRY = _UPDATING.where(_rows.tries == sql.bindparam("tries_before"), _rows.due_at.is_not(None))


class Outbox:
    """The notifications that wait for one receiver."""

    def __init__(self, task_queue: str, receiver: str, types: Collection[str]) -> None:
        self._which: Mapping[str, object] = {"task_queue": task_queue, "receiver": receiver, "types": list(types)}

    def has_any_due(self, connection: Connection) -> bool:
        return connection.scalar(_ANY_DUE, {**self._which, "now": datetime.now(UTC)}) is not None

    def longest_wait(self, connection: Connection) -> float:
        oldest: datetime | None = connection.scalar(_OLDEST, self._which)
        return (datetime.now(UTC) - oldest).total_seconds() if oldest else 0

    def take(self, connection: Connection, most: int) -> list[Taken]:
        now = datetime.now(UTC)
        taken = [Taken(*row) for row in connection.execute(_TAKING, {**self._which, "now": now, "most": most})]
        if taken:
            connection.execute(_UPDATING, [{"which": each.id, "due_at": now + LENT_FOR} for each in taken])
        return taken


def record(connection: Connection, outcomes: Iterable[Outcome]) -> None:
    for taken, fault, due_at in sorted(outcomes, key=lambda outcome: outcome.taken.id):
        values = {"which": taken.id, "tries": taken.tries + 1, "fault": fault, "due_at": due_at}
        if fault:
            connection.execute(_UPDATING_IF_SAME_TRY, values | {"tries_before": taken.tries})
        else:
            connection.execute(_UPDATING, values | {"body": None})


def give_back(connection: Connection, unfinished: Iterable[Taken]) -> None:
    """So that another worker can take them at once."""
    now = datetime.now(UTC)
    if rows := [{"which": each.id, "tries_before": each.tries, "due_at": now} for each in sorted(unfinished)]:
        connection.execute(_UPDATING_IF_SAME_TRY, rows)


def locked(where: sql.ColumnElement[bool]) -> sql.ColumnElement[bool]:
    """The same rows, which a statement then locks in the order of their ids."""
    return _rows.id.in_(sql.select(_rows.id).where(where).order_by(_rows.id).with_for_update().correlate(None))


def has_subscription() -> sql.ColumnElement[bool]:
    return sql.exists().where(*(column == _rows[column.name] for column in subscriptions.primary_key))


def give_up_the_abandoned(connection: Connection) -> Counter[str]:
    """Return how many there were for each receiver."""
    abandoned = locked(_rows.due_at.is_not(None) & ~has_subscription())
    giving_up = notifications.update().where(abandoned).values(due_at=None, fault=ABANDONED)
    return Counter(connection.scalars(giving_up.returning(_rows.receiver)))


def remove_the_old(connection: Connection) -> bool:
    """Return whether there may be more."""
    is_old = (_rows.happened_at < datetime.now(UTC) - KEPT_FOR) & _rows.due_at.is_(None)
    old = connection.scalars(sql.select(_rows.id).where(is_old).limit(TIDIED_AT_ONCE).with_for_update(skip_locked=True))
    if ids := list(old):
        connection.execute(notifications.delete().where(_rows.id.in_(ids)))
    return len(ids) == TIDIED_AT_ONCE


def forget(connection: Connection, uids: Collection[str]) -> None:
    """Remove all the notifications of these deleted runs, whether or not they have been delivered."""
    connection.execute(notifications.delete().where(locked(_rows.uid.in_(uids))))
