"""The runs that wait for more money, and marking those that may now have it. Any worker then signals them."""

from collections.abc import Collection, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

import sqlalchemy as sql
from sqlalchemy import ColumnElement, Connection

from endstop.database import engines
from endstop.database.quota_tables import waiters

AT_ONCE = 200
# For how long a row is left to the worker that took it.
LENT_FOR = timedelta(seconds=30)

_rows = waiters.c
_DUE = sql.select(_rows.uid).where(_rows.due_at <= sql.bindparam("now")).order_by(_rows.due_at)
_ANY_DUE = _DUE.limit(1)


class Waiter(NamedTuple):
    uid: str
    run_id: str
    due_at: datetime


def add(connection: Connection, rows: Sequence[dict[str, Any]]) -> None:
    insert = engines.insert(connection, waiters)
    changes = {"allowance": insert.excluded.allowance, "until": insert.excluded.until, "due_at": None}
    connection.execute(insert.on_conflict_do_update(index_elements=["uid"], set_=changes), rows)


def mark(connection: Connection, which: ColumnElement[bool]) -> None:
    connection.execute(waiters.update().where(which).values(due_at=datetime.now(UTC)))


def has_any_due(connection: Connection) -> bool:
    return connection.scalar(_ANY_DUE, {"now": datetime.now(UTC)}) is not None


def take(connection: Connection) -> list[Waiter]:
    now = datetime.now(UTC)
    uids = connection.scalars(_DUE.limit(AT_ONCE).with_for_update(skip_locked=True), {"now": now}).all()
    lending = waiters.update().where(_rows.uid.in_(uids)).values(due_at=now + LENT_FOR)
    return [Waiter(*row) for row in connection.execute(lending.returning(_rows.uid, _rows.run_id, _rows.due_at))]


def remove(connection: Connection, woken: Sequence[Waiter]) -> None:
    """A run that has begun to wait again meanwhile keeps its row."""
    as_lent = sql.select(_rows.uid).where(_rows.uid.in_([each.uid for each in woken]), _rows.due_at == woken[0].due_at)
    uids = connection.scalars(as_lent.with_for_update(skip_locked=True)).all()
    forget(connection, uids)


def forget(connection: Connection, uids: Collection[str]) -> None:
    connection.execute(waiters.delete().where(_rows.uid.in_(uids)))
