"""The ledger."""

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Double, Index, Integer, SmallInteger

from endstop.database.columns import JSON, NAME, Time

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "endstop_ledger",
        Column("sent_at", Time, nullable=False),
        Column("input_tokens", BigInteger, nullable=False),
        Column("output_tokens", BigInteger, nullable=False),
        Column("cache_read_tokens", BigInteger, nullable=False),
        Column("cache_write_tokens", BigInteger, nullable=False),
        Column("web_searches", BigInteger, nullable=False, server_default="0"),
        Column("is_estimated", Boolean, nullable=False),
        Column("is_unpriced", Boolean, nullable=False),
        Column("source", SmallInteger, nullable=False),
        Column("cost_usd", Double),
        Column("tenant", NAME),
        Column("tenant_label", NAME, nullable=False),
        Column("model", NAME),
        Column("id", NAME, primary_key=True),
        Column("uid", NAME),
        Column("run_id", NAME),
        Column("turn", NAME),
        Column("agent", NAME),
        Column("purpose", NAME),
        Column("top_id", NAME),
        Column("top_agent", NAME),
        Column("labels", JSON),
        Column("fixed_labels", JSON),
        Index("endstop_ledger_by_time", "sent_at"),
        Index("endstop_ledger_by_tenant", "tenant_label", "tenant", "sent_at"),
        Index("endstop_ledger_by_run", "uid"),
    )
    op.create_table(
        "endstop_tallies",
        Column("started_at", Time, nullable=False),
        Column("tool_calls", Integer, nullable=False),
        Column("delegated_tool_calls", Integer, nullable=False),
        Column("is_sub_agent", Boolean, nullable=False),
        Column("is_unknown", Boolean, nullable=False),
        Column("ending", NAME),
        Column("tenant", NAME),
        Column("tenant_label", NAME, nullable=False),
        Column("run_id", NAME, nullable=False),
        Column("uid", NAME, primary_key=True),
        Column("agent", NAME),
        Column("labels", JSON),
        Column("run_labels", JSON),
        Index("endstop_tallies_by_time", "started_at"),
        Index("endstop_tallies_by_tenant", "tenant_label", "tenant", "started_at"),
        Index("endstop_tallies_by_run", "run_id"),
    )
    op.create_table(
        "endstop_elsewhere",
        Column("execution", NAME, primary_key=True),
        Column("started_at", Time, nullable=False),
        Column("ended_at", Time, nullable=False),
        Column("tenant", NAME),
        Column("tenant_label", NAME, nullable=False),
    )
    op.create_table("endstop_never_sent", Column("id", NAME, primary_key=True))
