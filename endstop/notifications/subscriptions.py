"""Which receivers want to hear of which task queue's runs.

A receiver that a deploy has removed can't be told from one whose workers are all down. So notifications gather for it
until no worker has had it for as long as one is tried.
"""

from collections.abc import Collection, Mapping
from datetime import UTC, datetime
from typing import NamedTuple

import sqlalchemy as sql
from sqlalchemy import Connection

from endstop.database import engines
from endstop.database.notification_tables import subscriptions
from endstop.notifications.tries import TRIED_FOR


class Subscription(NamedTuple):
    task_queue: str
    receiver: str
    type: str
    since: datetime


_OF_QUEUES = sql.select(*(subscriptions.c[name] for name in Subscription._fields)).where(
    subscriptions.c.task_queue.in_(sql.bindparam("task_queues", expanding=True))
)


def to(connection: Connection, task_queues: Collection[str]) -> list[Subscription]:
    return [Subscription(*row) for row in connection.execute(_OF_QUEUES, {"task_queues": list(task_queues)})]


def one_for_each_receiver(connection: Connection, types: Collection[str]) -> list[Subscription]:
    """For each type. Of a receiver's task queues, it is the one on which a worker was last seen."""
    query = sql.select(*(subscriptions.c[name] for name in Subscription._fields)).order_by(subscriptions.c.seen_at)
    found = (Subscription(*row) for row in connection.execute(query.where(subscriptions.c.type.in_(list(types)))))
    return list({(each.receiver, each.type): each for each in found}.values())


def renew(connection: Connection, task_queue: str, types: Mapping[str, Collection[str]], since: datetime) -> None:
    """Note that a worker has had these receivers `since` it started. It may only now have reached the database."""
    common = {"task_queue": task_queue, "since": since, "seen_at": datetime.now(UTC)}
    rows = [common | {"receiver": name, "type": type} for name in sorted(types) for type in sorted(types[name])]
    insert = engines.insert(connection, subscriptions)
    new, old = insert.excluded, subscriptions.c
    changes = {"seen_at": new.seen_at, "since": sql.case((new.since < old.since, new.since), else_=old.since)}
    connection.execute(insert.on_conflict_do_update(index_elements=list(subscriptions.primary_key), set_=changes), rows)


def end_the_stale(connection: Connection) -> None:
    connection.execute(subscriptions.delete().where(subscriptions.c.seen_at < datetime.now(UTC) - TRIED_FOR))
