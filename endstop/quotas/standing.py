"""How much of an allowance is used and reserved, and whether that leaves room for a call."""

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cache
from typing import Any

import sqlalchemy as sql
from sqlalchemy import ColumnElement, Connection, func

from endstop.database.columns import Time
from endstop.database.ledger import calls
from endstop.database.quota_tables import counters, first_in_line, reservations
from endstop.quotas import book
from endstop.quotas.book import Allowance
from endstop.quotas.records import NANOS_PER_USD


@dataclass
class Standing:
    """Money is in nanos. `under_way` is the part of `billed` that is only the estimates of calls in flight.

    `lines` counts the workers on which calls wait for it.
    """

    billed: int = 0
    lost: int = 0
    under_way: int = 0
    reserved: int = 0
    tokens: int = 0
    calls: int = 0
    lines: int = 0

    @property
    def spent(self) -> int:
        return self.billed - self.under_way + self.lost

    def is_spent(self, allowance: Allowance) -> bool:
        return allowance.cap is not None and self.spent >= allowance.cap

    def has_room(self, allowance: Allowance) -> bool:
        """A call's own size doesn't matter, or a large one could never go."""
        limits = allowance.cap, allowance.quota.tokens_per_minute, allowance.quota.max_concurrent_calls
        taken = self.spent + self.reserved, self.tokens, self.calls
        return all(limit is None or amount < limit for limit, amount in zip(limits, taken, strict=True))

    def with_call(self, nanos: int, tokens: int) -> "Standing":
        return replace(self, reserved=self.reserved + nanos, tokens=self.tokens + tokens, calls=self.calls + 1)


def _query(is_wanted: Callable[[ColumnElement[str]], ColumnElement[bool]]) -> sql.CompoundSelect[Any]:
    """Up to three rows for each allowance, with its key and then the fields of `Standing`."""
    now, zero = sql.bindparam("now", type_=Time), sql.literal_column("0", sql.Integer)
    used, held = counters.c, reservations.c
    of_counters = sql.select(
        used.allowance, func.sum(used.nanos), func.sum(used.lost_nanos), zero, zero, func.sum(used.tokens), zero, zero
    )
    billed = func.coalesce(calls.c.cost_usd, zero) * sql.literal_column(str(NANOS_PER_USD))
    is_live = held.expires_at > sql.bindparam("lapsed_by", type_=Time)
    of_reservations = sql.select(
        held.allowance,
        zero,
        func.sum(held.nanos_if_lost - billed).filter(~is_live & (held.until > now) & (held.nanos_if_lost > billed)),
        func.sum(billed).filter(is_live & (held.until > now)),
        *(func.sum(column).filter(is_live) for column in (held.nanos, held.tokens, held.calls)),
        zero,
    ).join_from(reservations, calls, calls.c.id == held.id, isouter=True)
    line = first_in_line.c
    of_lines = sql.select(line.allowance, *[zero] * 6, func.count())
    return sql.union_all(
        of_lines.where(is_wanted(line.allowance), line.expires_at > now).group_by(line.allowance),
        of_counters.where(is_wanted(used.allowance), used.until > now).group_by(used.allowance),
        of_reservations.where(is_wanted(held.allowance)).group_by(held.allowance),
    )


@cache
def _statement(dialect: str, *, is_of_all: bool) -> sql.CompoundSelect[Any]:
    return _query(lambda allowance: sql.true() if is_of_all else book.is_among(allowance, "keys", dialect))


def read(
    connection: Connection, keys: Collection[str] | None, now: datetime, lapsed_by: datetime
) -> defaultdict[str, Standing]:
    """Of these allowances, or else of all. A lease that ended by `lapsed_by` has lapsed."""
    values = {"now": now, "lapsed_by": lapsed_by} | ({} if keys is None else {"keys": list(keys)})
    found: defaultdict[str, Standing] = defaultdict(Standing)
    for row in connection.execute(_statement(connection.dialect.name, is_of_all=keys is None), values):
        amounts: list[float | None] = list(row)[1:]
        key, so_far = row[0], vars(found[row[0]]).values()
        found[key] = Standing(*(have + round(more or 0) for have, more in zip(so_far, amounts, strict=True)))
    return found
