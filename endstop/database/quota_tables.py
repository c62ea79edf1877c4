"""The tables of quotas, as the latest migration leaves them. `endstop/quotas/` has the theory.

An `allowance` is a quota's name, "=", and a value of its label. Money is in billionths of a dollar, called nanos.
"""

from sqlalchemy import BigInteger, Column, Double, Index, Integer, Table

from endstop.database.columns import JSON, NAME, Time
from endstop.database.tables import METADATA

quotas = Table(
    "endstop_quotas",
    METADATA,
    Column("name", NAME, primary_key=True),
    Column("definition", JSON, nullable=False),
)

# At most one row, which is drawn anew whenever a quota changes. So nobody reads the quotas again until one has.
edition = Table("endstop_quota_edition", METADATA, Column("id", NAME, primary_key=True))

# What has been used, and counts `until` a time: the money of a day or a month, or the tokens of a few seconds.
# `lost_nanos` is what lost calls may have cost beyond their rows in the ledger.
counters = Table(
    "endstop_quota_counters",
    METADATA,
    Column("allowance", NAME, primary_key=True),
    Column("until", Time, primary_key=True),
    Column("nanos", BigInteger, nullable=False),
    Column("lost_nanos", BigInteger, nullable=False),
    Column("tokens", BigInteger, nullable=False),
)

# What a call holds of an allowance. `id` is that of its row in the ledger, and `calls` is 0 once it has ended.
# If its lease lapses at `expires_at`, it holds nothing more, and is taken to have cost `nanos_if_lost` `until` then.
reservations = Table(
    "endstop_reservations",
    METADATA,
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

# The first of each worker's calls that wait for room in an allowance, so that other workers don't overtake it.
first_in_line = Table(
    "endstop_quota_queue",
    METADATA,
    Column("allowance", NAME, primary_key=True),
    Column("worker", NAME, primary_key=True),
    Column("priority", Integer, nullable=False),
    Column("since", Double, nullable=False),
    Column("nanos", BigInteger, nullable=False),
    Column("tokens", BigInteger, nullable=False),
    Column("expires_at", Time, nullable=False),
)

# The runs that wait for more money, at most `until` the next period. One is to be woken at `due_at`, if it has that.
waiters = Table(
    "endstop_quota_waiters",
    METADATA,
    Column("uid", NAME, primary_key=True),
    Column("run_id", NAME, nullable=False),
    Column("allowance", NAME, nullable=False),
    Column("until", Time, nullable=False),
    Column("due_at", Time),
    Index("endstop_quota_waiters_by_allowance", "allowance"),
    Index("endstop_quota_waiters_by_time", "due_at"),
)
