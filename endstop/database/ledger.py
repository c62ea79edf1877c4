"""The ledger's tables, and what a deletion leaves of them. `runs/billing/` writes and reads them."""

from collections.abc import Collection

from sqlalchemy import BigInteger, Boolean, Column, Connection, Double, Index, Integer, SmallInteger, Table

from endstop.database.columns import JSON, NAME, Time
from endstop.database.tables import METADATA

# A row for each request that was sent to a provider. `id` is a hash, so it says nothing of a run that has been deleted,
# and yet a repeat of the row finds it. `top_id` and `top_agent` are of the run that has no parent, as it was started.
# `tenant` is the value of the label `tenant_label`. `source` says how well the amounts are known: see `records.ledger`.
# `fixed_labels` is null unless a confined caller chose a label: see `quotas.book`. A tenant that it chose is null too.
calls = Table(
    "endstop_ledger",
    METADATA,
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

# What `usage()` counts of a run that has ended, besides its model calls. The rows are narrow, since a total reads all
# those of its period. A run `is_unknown` if its history couldn't be read, so the ledger may lack some of its calls.
# `labels` are those under which it is billed. `run_labels` are its own, if they differ.
tallies = Table(
    "endstop_tallies",
    METADATA,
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

# The closed executions that were billed in another database. No deletion of theirs comes here, so a row has no more
# than a deletion would leave.
elsewhere = Table(
    "endstop_elsewhere",
    METADATA,
    Column("execution", NAME, primary_key=True),
    Column("started_at", Time, nullable=False),
    Column("ended_at", Time, nullable=False),
    Column("tenant", NAME),
    Column("tenant_label", NAME, nullable=False),
)

# The requests that their workers know were never sent. A run that had lost such a worker would guess that they were.
never_sent = Table("endstop_never_sent", METADATA, Column("id", NAME, primary_key=True))

FORGOTTEN = dict.fromkeys(
    ("uid", "run_id", "turn", "agent", "purpose", "top_id", "top_agent", "labels", "fixed_labels")
)


def forget(connection: Connection, uids: Collection[str]) -> None:
    """Leave these runs' rows only their time, model, amounts and tenant.

    Call it in the transaction that adds the runs to `tables.erased`. A row that comes later is then written so too.
    """
    connection.execute(calls.update().where(calls.c.uid.in_(uids)).values(FORGOTTEN))
    connection.execute(tallies.delete().where(tallies.c.uid.in_(uids)))
