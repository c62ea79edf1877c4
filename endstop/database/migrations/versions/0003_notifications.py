"""Notifications, and who is to get them."""

from alembic import op
from sqlalchemy import Column, Index, Integer, Text, text

from endstop.database.columns import NAME, Time

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "endstop_subscriptions",
        Column("task_queue", NAME, primary_key=True),
        Column("receiver", NAME, primary_key=True),
        Column("type", NAME, primary_key=True),
        Column("since", Time, nullable=False),
        Column("seen_at", Time, nullable=False),
    )
    op.create_table(
        "endstop_notifications",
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
