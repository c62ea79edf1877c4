"""Quotas, what is used and reserved of them, and who waits for them."""

from alembic import op
from sqlalchemy import BigInteger, Column, Double, Index, Integer

from endstop.database.columns import JSON, NAME, Time

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_table(
        "endstop_quotas",
        Column("name", NAME, primary_key=True),
        Column("definition", JSON, nullable=False),
    )
    op.create_table("endstop_quota_edition", Column("id", NAME, primary_key=True))
    op.create_table(
        "endstop_quota_counters",
        Column("allowance", NAME, primary_key=True),
        Column("until", Time, primary_key=True),
        Column("nanos", BigInteger, nullable=False),
        Column("lost_nanos", BigInteger, nullable=False),
        Column("tokens", BigInteger, nullable=False),
    )
    op.create_table(
        "endstop_reservations",
        Column("id", NAME, primary_key=True),
        Column("allowance", NAME, primary_key=True),
        Column("nanos", BigInteger, nullable=False),
        Column("tokens", BigInteger, nullable=False),
        Column("calls", Integer, nullable=False),
        Column("expires_at", Time, nullable=False),
        Column("nanos_if_lost", BigInteger, nullable=False),
        Column("until", Time, nullable=False),
        Index("endstop_reservations_by_allowance", "allowance"),
    )
    op.create_table(
        "endstop_quota_queue",
        Column("allowance", NAME, primary_key=True),
        Column("worker", NAME, primary_key=True),
        Column("priority", Integer, nullable=False),
        Column("since", Double, nullable=False),
        Column("nanos", BigInteger, nullable=False),
        Column("tokens", BigInteger, nullable=False),
        Column("expires_at", Time, nullable=False),
    )
    op.create_table(
        "endstop_quota_waiters",
        Column("uid", NAME, primary_key=True),
        Column("run_id", NAME, nullable=False),
        Column("allowance", NAME, nullable=False),
        Column("until", Time, nullable=False),
        Column("due_at", Time),
        Index("endstop_quota_waiters_by_allowance", "allowance"),
        Index("endstop_quota_waiters_by_time", "due_at"),
    )
