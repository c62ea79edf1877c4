"""What a quota is, and what has been used of it."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Literal
from zoneinfo import ZoneInfo

from pydantic import ConfigDict, with_config

from endstop.exceptions import ConfigError
from endstop.records.budget import count
from endstop.records.data import Data
from endstop.records.labels import NAME, check_labels

MOST_USD = 1_000_000_000
# Money is counted in whole billionths of a dollar.
NANOS_PER_USD = 1_000_000_000


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True)
class Quota:
    """A limit on the model calls of all the runs that have some labels. Give at least one of the three limits.

    Args:
        name: A letter and then up to 62 letters, digits, dots, _ or -.
        per: A label, each of whose values has the whole quota to itself. A run that lacks the label isn't under it.
        labels: It holds only the runs that have all of these. With neither this nor `per`, all runs share it.
        usd: The US dollars that may be spent in each `period`, which begins at midnight in `timezone`.
        when_spent: Whether a run whose money is spent ends as `quota_spent`, or waits for more.
        tokens_per_minute: Input and output tokens together. A call waits until there is room.
        max_concurrent_calls: A call waits until fewer than this are in flight.
        replaces: The name of a quota that doesn't hold the runs that this one holds.

    Raises:
        ConfigError: An argument is malformed, or there is no limit.
    """

    name: str
    _: KW_ONLY
    per: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    usd: float | None = None
    period: Literal["day", "month"] | None = None
    timezone: str = "UTC"
    when_spent: Literal["end", "wait"] = "end"
    tokens_per_minute: int | None = None
    max_concurrent_calls: int | None = None
    replaces: str | None = None

    def __post_init__(self) -> None:
        check_name(self.name, "A quota's name")
        if self.per is not None:
            check_name(self.per, "`per` is the name of a label. That")
        if self.replaces is not None:
            check_name(self.replaces, "`replaces` is the name of a quota. That")
        object.__setattr__(self, "labels", check_labels(self.labels))
        for name in ("tokens_per_minute", "max_concurrent_calls"):
            if getattr(self, name) is not None:
                count(getattr(self, name), name)
        if self.usd is not None:
            _check_money(self)
        elif not (self.tokens_per_minute or self.max_concurrent_calls):
            raise ConfigError(f"Give the quota {self.name!r} a limit: usd, tokens_per_minute or max_concurrent_calls.")
        elif (self.period, self.timezone, self.when_spent) != (None, "UTC", "end"):
            raise ConfigError(
                "period, timezone and when_spent are for a cap on money. Give usd too, or leave them out."
            )


class QuotaUse(Data):
    """What the runs with one `value` of a quota's label `per` have used. It is None if the quota has no `per`.

    Attributes:
        usd: What the ledger has for them in this period. It is counted only for a cap on money.
        lost_usd: What calls that were lost with their workers may have cost beyond that. It counts toward the cap.
        reserved_usd: The most that the calls in flight can cost.
        tokens: Those of the last minute, and of the calls in flight. They are counted only for a limit on tokens.
        calls: How many are in flight.
        is_spent: Whether the cap on money has been reached.
    """

    value: str | None = None
    usd: float = 0
    lost_usd: float = 0
    reserved_usd: float = 0
    tokens: int = 0
    calls: int = 0
    is_spent: bool = False


class QuotaStatus(Data):
    """A quota, and what is `used` of it by each value of its label that has used any, in the order of those values.

    A cap on money begins anew at `resets_at`.
    """

    quota: Quota
    used: tuple[QuotaUse, ...] = ()
    resets_at: datetime | None = None


def check_name(name: object, what: str) -> None:
    if not (isinstance(name, str) and NAME.fullmatch(name)):
        raise ConfigError(f"{what} is a letter and then up to 62 letters, digits, dots, _ or -, not {name!r:.80}.")


def period_around(quota: Quota, moment: datetime) -> tuple[datetime, datetime]:
    """The start and the end of the day or the month in which a cap on money counts this moment."""
    zone = ZoneInfo(quota.timezone)
    first = moment.astimezone(zone).date()
    following = first + timedelta(days=1)
    if quota.period == "month":
        first = first.replace(day=1)
        following = (first + timedelta(days=31)).replace(day=1)
    start, end = (datetime(day.year, day.month, day.day, tzinfo=zone).astimezone(UTC) for day in (first, following))
    return start, end


def nanos(usd: float | None) -> int:
    """An adapter may report any cost, and a number that the database refused would hold up the whole ledger."""
    return round(min(usd, MOST_USD) * NANOS_PER_USD) if usd and usd > 0 else 0


def _check_money(quota: Quota) -> None:
    if isinstance(quota.usd, bool) or not isinstance(quota.usd, int | float) or not 0 <= quota.usd <= MOST_USD:
        raise ConfigError(f"usd must be a number from 0 to {MOST_USD:,}, not {quota.usd!r:.80}.")
    if quota.period not in ("day", "month"):
        raise ConfigError(f"A cap on money needs a period, which is 'day' or 'month', not {quota.period!r:.80}.")
    if quota.when_spent not in ("end", "wait"):
        raise ConfigError(f"when_spent is 'end' or 'wait', not {quota.when_spent!r:.80}.")
    try:
        ZoneInfo(quota.timezone)
    except (LookupError, ValueError, TypeError, OSError):
        raise ConfigError(f"There is no time zone {quota.timezone!r:.80}. Give one such as 'Europe/Paris'.") from None
