"""The archive, and what catching up needs."""

from alembic import op
from sqlalchemy import Boolean, Column, Index, Integer, LargeBinary, Text

from endstop.database.columns import JSON, NAME, Sealed, Time

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "endstop_owner",
        Column("id", NAME, primary_key=True),
        Column("namespace", Text, nullable=False),
        Column("namespace_id", Text, nullable=False),
    )
    op.create_table(
        "endstop_runs",
        Column("uid", NAME, primary_key=True),
        Column("id", NAME, nullable=False),
        Column("execution", NAME, nullable=False),
        Column("history_length", Integer, nullable=False),
        Column("agent", NAME, nullable=False),
        Column("kind", NAME, nullable=False),
        Column("is_rehearsal", Boolean, nullable=False),
        Column("parent_id", NAME),
        Column("labels", JSON, nullable=False),
        Column("usage", JSON),
        Column("ending", NAME),
        Column("started_at", Time, nullable=False),
        Column("ended_at", Time),
        Index("endstop_runs_by_id", "id"),
        Index("endstop_runs_by_end", "ended_at", "uid"),
        Index("endstop_runs_by_start", "started_at"),
        Index("endstop_runs_by_agent", "agent", "ended_at", "uid"),
        Index("endstop_runs_by_ending", "ending", "ended_at", "uid"),
    )
    op.create_table(
        "endstop_labels",
        Column("uid", NAME, primary_key=True),
        Column("name", NAME, primary_key=True),
        Column("value", NAME, nullable=False),
        Column("ended_at", Time, nullable=False),
        Index("endstop_labels_by_value", "name", "value", "ended_at", "uid"),
    )
    op.create_table(
        "endstop_executions",
        Column("id", NAME, primary_key=True),
        Column("uid", NAME, nullable=False),
        Column("run_id", NAME, nullable=False),
        Column("history_length", Integer, nullable=False),
        Column("description", LargeBinary, nullable=False),
        Column("generations", JSON, nullable=False),
        Column("through", Integer, nullable=False),
        Column("whole_at", Integer),
        Column("news", Text, nullable=False),
        Column("snapshot", Sealed),
        Column("result", Sealed),
        Index("endstop_executions_by_run", "uid"),
    )
    op.create_table(
        "endstop_events",
        Column("execution", NAME, primary_key=True),
        Column("through", Integer, primary_key=True),
        Column("events", Sealed, nullable=False),
    )
    op.create_table(
        "endstop_turns",
        Column("uid", NAME, primary_key=True),
        Column("message_id", NAME, primary_key=True),
        Column("after", Integer, nullable=False),
        Column("through", Integer, nullable=False),
        Column("ending", NAME, nullable=False),
        Column("ended_at", Time, nullable=False),
        Index("endstop_turns_by_ending", "ending", "ended_at"),
        Index("endstop_turns_by_end", "ended_at"),
    )
    op.create_table(
        "endstop_erased",
        Column("uid", NAME, primary_key=True),
        Column("erased_at", Time, nullable=False),
    )
    op.create_table(
        "endstop_sweeps",
        Column("name", NAME, primary_key=True),
        Column("through", Time),
        Column("due_at", Time, nullable=False),
    )
    op.create_table(
        "endstop_backlog",
        Column("execution", NAME, primary_key=True),
        Column("run_id", NAME, nullable=False),
        Column("happened_at", Time, nullable=False),
        Column("due_at", Time, nullable=False),
        Column("tries", Integer, nullable=False),
        Column("fault", Text, nullable=False),
        Index("endstop_backlog_by_time", "happened_at"),
    )
