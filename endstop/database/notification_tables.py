"""The tables of notifications, as the latest migration leaves them."""

from sqlalchemy import Column, Index, Integer, Table, Text, text

from endstop.database.columns import NAME, Time
from endstop.database.tables import METADATA

# A receiver wants one type of notification about the runs on a task queue, for whatever has happened `since`.
# `seen_at` is when a worker last said so. A receiver is known only by its name: its workers keep the rest.
subscriptions = Table(
    "endstop_subscriptions",
    METADATA,
    Column("task_queue", NAME, primary_key=True),
    Column("receiver", NAME, primary_key=True),
    Column("type", NAME, primary_key=True),
    Column("since", Time, nullable=False),
    Column("seen_at", Time, nullable=False),
)

# One notification for one receiver. It is to be tried at `due_at`, and has none once it is delivered or given up.
# `tries` counts from `queued_at`, and `fault` says why the last try failed. One that was delivered has no fault and no
# `body`, and stays only so that a repeated write finds it.
notifications = Table(
    "endstop_notifications",
    METADATA,
    Column("id", NAME, primary_key=True),
    Column("uid", NAME, nullable=False),
    Column("task_queue", NAME, nullable=False),
    Column("receiver", NAME, nullable=False),
    Column("type", NAME, nullable=False),
    Column("body", Text),
    Column("happened_at", Time, nullable=False),
    Column("queued_at", Time, nullable=False),
    Column("due_at", Time),
    Column("tries", Integer, nullable=False),
    Column("fault", Text),
    Index("endstop_notifications_by_run", "uid"),
    Index("endstop_notifications_by_time", "happened_at"),
    Index(
        "endstop_notifications_waiting",
        "task_queue",
        "receiver",
        "due_at",
        sqlite_where=text("due_at IS NOT NULL"),
        postgresql_where=text("due_at IS NOT NULL"),
    ),
    Index(
        "endstop_notifications_failed",
        "happened_at",
        "id",
        sqlite_where=text("fault IS NOT NULL"),
        postgresql_where=text("fault IS NOT NULL"),
    ),
)
