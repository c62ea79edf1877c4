"""Setting, listing and deleting quotas."""

import uuid
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import asdict
from datetime import UTC, datetime
from functools import partial
from typing import Any

import sqlalchemy as sql
from sqlalchemy import ColumnElement, Connection

from endstop.database import Database
from endstop.database.ledger import calls
from endstop.database.quota_tables import counters, edition, first_in_line, quotas, reservations, waiters
from endstop.exceptions import ConfigError
from endstop.quotas import book, standing, telling, waking
from endstop.quotas.book import Allowance, Book
from endstop.quotas.records import NANOS_PER_USD, Quota, QuotaStatus, QuotaUse, check_name, nanos, period_around
from endstop.quotas.standing import Standing
from endstop.records.labels import check_labels


async def put(database: Database, quota: Quota) -> None:
    if not isinstance(quota, Quota):
        raise ConfigError(f"Give a Quota, such as Quota('monthly', usd=500, period='month'), not {quota!r:.80}.")
    await database.write(partial(write, quota=quota))
    await database.read(book.read)  # So that a worker in this process knows of it at once.


async def delete(database: Database, name: str) -> bool:
    check_name(name, "A quota's name")
    was_there = await database.write(partial(remove, name=name))
    await database.read(book.read)
    return was_there


async def every(database: Database, labels: Mapping[str, str] | None) -> list[QuotaStatus]:
    return await database.read(partial(statuses, labels=None if labels is None else check_labels(labels)))


def write(connection: Connection, quota: Quota) -> None:
    if book.read(connection).quotas.get(quota.name) == quota:  # A service may set all of its quotas at each start.
        return
    book.lock_all(connection)
    known, now = book.read(connection), datetime.now(UTC)
    old = known.quotas.get(quota.name)
    _check_replaces(known, quota)
    if old and (old.per, old.labels) != (quota.per, quota.labels):
        _clear(connection, quota.name, reservations, first_in_line)
    if not old or _what_it_counts(old) != _what_it_counts(quota):
        _clear(connection, quota.name, counters)
        _begin_counters(connection, quota, now)
    connection.execute(quotas.delete().where(quotas.c.name == quota.name))
    connection.execute(quotas.insert(), {"name": quota.name, "definition": asdict(quota)})
    _announce(connection, known, quota)
    changed = Book("", (known.quotas | {quota.name: quota}).values())
    used = counters.c
    spending = sql.select(used.allowance, used.nanos + used.lost_nanos)
    found = connection.execute(spending.where(book.is_of(used.allowance, quota.name), used.until > now))
    spent = [(Allowance(quota, key.partition("=")[2]), None, amount) for key, amount in found if amount]
    telling.tell(connection, [each for each in spent if each[0] in changed.holding(each[0].labels)], now)


def remove(connection: Connection, name: str) -> bool:
    book.lock_all(connection)
    known = book.read(connection)
    if not (quota := known.quotas.get(name)):
        return False
    _clear(connection, name, counters, reservations, first_in_line)
    connection.execute(quotas.delete().where(quotas.c.name == name))
    _announce(connection, known, quota)
    return True


def statuses(connection: Connection, labels: Mapping[str, str] | None = None) -> list[QuotaStatus]:
    known, now = book.read(connection), datetime.now(UTC)
    holding = None if labels is None else known.holding(labels)
    found = standing.read(connection, None if holding is None else [each.key for each in holding], now, now)
    values: dict[str, set[str]] = defaultdict(set)
    if holding is None:
        values |= {name: set() if quota.per else {""} for name, quota in known.quotas.items()}
        for name, _, value in (key.partition("=") for key, amounts in found.items() if amounts != Standing()):
            values[name].add(value)
    else:
        values |= {each.quota.name: {each.value} for each in holding}
    listed = []
    for name in sorted(values.keys() & known.quotas.keys()):
        quota = known.quotas[name]
        allowances = (Allowance(quota, value) for value in sorted(values[name]))
        used = tuple(_use(each, found[each.key]) for each in allowances if each in known.holding(each.labels))
        listed.append(QuotaStatus(quota=quota, used=used, resets_at=quota.period and period_around(quota, now)[1]))
    return listed


def _use(allowance: Allowance, amounts: Standing) -> QuotaUse:
    return QuotaUse(
        value=allowance.value or None,
        usd=amounts.billed / NANOS_PER_USD,
        lost_usd=amounts.lost / NANOS_PER_USD,
        reserved_usd=amounts.reserved / NANOS_PER_USD,
        tokens=amounts.tokens if allowance.quota.tokens_per_minute else 0,
        calls=amounts.calls,
        is_spent=amounts.is_spent(allowance),
    )


def _check_replaces(known: Book, quota: Quota) -> None:
    old, name = known.quotas.get(quota.name), quota.replaces
    if name and name != quota.name and name not in known.quotas and not (old and old.replaces == name):
        raise ConfigError(f"The quota {quota.name!r} replaces {name!r}, and there is no such quota. Set that first.")
    while name and name != quota.name and name in known.quotas:
        name = known.quotas[name].replaces
    if name == quota.name:
        raise ConfigError(f"The quota {quota.name!r} would replace itself, by way of {quota.replaces!r}.")


def _what_it_counts(quota: Quota) -> object:
    return quota.per, quota.labels, quota.period, quota.timezone


def _clear(connection: Connection, name: str, *tables: sql.Table) -> None:
    for table in tables:
        connection.execute(table.delete().where(book.is_of(table.c.allowance, name)))


def _begin_counters(connection: Connection, quota: Quota, now: datetime) -> None:
    """With what the ledger has for the period so far. From here on, a value that has no counter has spent nothing."""
    if quota.usd is None:
        return
    start, end = period_around(quota, now)
    value = _label(quota.per) if quota.per else sql.cast(sql.literal(""), sql.Text)
    usd, in_period = sql.func.sum(calls.c.cost_usd), (calls.c.sent_at >= start) & (calls.c.sent_at < end)
    query = sql.select(value, usd).where(in_period, calls.c.fixed_labels.is_(None))
    query = query.where(*(_label(name) == wanted for name, wanted in quota.labels.items())).group_by(sql.text("1"))
    spent: Counter[str] = Counter()
    for found, amount in connection.execute(query):
        if found is not None:
            spent[Allowance(quota, found).key] += nanos(amount)
    # Where a confined caller chose some of the labels, only the book can say whether the calls count.
    alone, whose = Book("", [quota]), (calls.c.labels, calls.c.fixed_labels)
    chosen = sql.select(*whose, usd).where(in_period, calls.c.fixed_labels.is_not(None)).group_by(*whose)
    for labels, fixed, amount in connection.execute(chosen):
        spent.update({each.key: nanos(amount) for each in alone.counting(labels, fixed)})
    rows = [
        {"allowance": key, "until": end, "nanos": amount, "lost_nanos": 0, "tokens": 0}
        for key, amount in spent.items()
        if amount
    ]
    if rows:
        connection.execute(counters.insert(), rows)


def _label(name: str) -> ColumnElement[Any]:
    """A deleted run's rows have no label but their tenant."""
    return sql.case((calls.c.tenant_label == name, calls.c.tenant), else_=calls.c.labels[name].as_string())


def _announce(connection: Connection, known: Book, quota: Quota) -> None:
    """Have the workers read the quotas again, and wake the runs that this one's change may have freed."""
    connection.execute(edition.delete())
    connection.execute(edition.insert(), {"id": uuid.uuid4().hex})
    which = book.is_of(waiters.c.allowance, quota.name)
    if replaced := known.quotas.get(quota.replaces or ""):
        if replaced.per and replaced.per in quota.labels:
            which |= waiters.c.allowance == Allowance(replaced, quota.labels[replaced.per]).key
        else:
            which |= book.is_of(waiters.c.allowance, replaced.name)
    waking.mark(connection, which)
