"""A model call as the quotas know it, and what they may say to it. This doesn't load SQLAlchemy."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from endstop.quotas.records import Quota
from endstop.records.ledger import Payer

# The seconds between two renewals of a worker's leases.
RENEW_EVERY = 2.0


class Amounts(NamedTuple):
    """What a call holds of each of its allowances, and what it is taken to have cost if no more is heard of it."""

    nanos: int
    tokens: int
    calls: int
    nanos_if_lost: int


@dataclass(frozen=True, eq=False)
class QuotaCall:
    """`id` is that of its row in the ledger, and `since` is when it first waited, on any worker.

    `waiter` is its run, if that can be woken when it has more money. `amounts` says how things stand whenever asked.
    """

    id: str
    labels: Mapping[str, str]
    priority: int
    since: float
    is_priced: bool
    waiter: Payer | None
    amounts: Callable[[], Amounts]
    fixed_labels: Mapping[str, str] | None = None


@dataclass(frozen=True)
class Granted:
    """If it `is_tight`, other calls may well wait for this one to end."""

    is_tight: bool


@dataclass(frozen=True)
class NoRoom:
    quota: Quota
    allowance: str


@dataclass(frozen=True)
class Spent:
    quota: Quota
    used: float
    resets_at: datetime


@dataclass(frozen=True)
class Unpriced:
    quota: Quota


@dataclass(frozen=True)
class DatabaseAway:
    seconds: float


Verdict = Granted | NoRoom | Spent | Unpriced | DatabaseAway
