"""All the quotas of one database, which runs each holds, and the locks under which their rows change."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple
from zlib import crc32

import sqlalchemy as sql
from sqlalchemy import ColumnElement, Connection

from endstop.database import engines, quota_tables, tables
from endstop.quotas.records import Quota, nanos

# Allowances share so many locks, since PostgreSQL has room for only some thousands in all.
LOCKS = 64


class Allowance(NamedTuple):
    """A quota for one value of its label `per`. The value is empty if it has no such label."""

    quota: Quota
    value: str

    @property
    def key(self) -> str:
        return f"{self.quota.name}={self.value}"

    @property
    def cap(self) -> int | None:
        return None if self.quota.usd is None else nanos(self.quota.usd)

    @property
    def labels(self) -> dict[str, str]:
        """Those that all of its runs have."""
        return {**self.quota.labels, **({self.quota.per: self.value} if self.quota.per else {})}


class Book:
    """It never changes, so any thread may read it."""

    def __init__(self, edition: str, quotas: Iterable[Quota]) -> None:
        self.edition, self.quotas = edition, {quota.name: quota for quota in quotas}
        # Each of thousands of tenants may have a quota of its own, so each quota is found by one of its labels.
        self._by_label: dict[tuple[str, str] | None, list[Quota]] = defaultdict(list)
        for quota in self.quotas.values():
            self._by_label[max(quota.labels.items(), default=None)].append(quota)

    def counting(self, labels: Mapping[str, str], fixed: Mapping[str, str] | None = None) -> list[Allowance]:
        """Those in which a run's spending counts. A quota that is replaced counts on, since it may hold again.

        If a confined caller chose some of the labels, the `fixed` ones select as they would alone. Its choice adds only
        an allowance that is the caller's own, because every run that shares it has all of the fixed labels.
        """
        if fixed is None:
            return self._selected(labels)
        sure = self._selected(fixed)
        own = (each for each in self._selected(labels) if fixed and fixed.items() <= each.labels.items())
        return sure + [each for each in own if each not in sure]

    def holding(self, labels: Mapping[str, str], fixed: Mapping[str, str] | None = None) -> list[Allowance]:
        """Those that a run is held to. A quota that a confined caller's choice selects replaces none."""
        counting = self.counting(labels, fixed)
        replaced = {each.quota.replaces for each in (counting if fixed is None else self._selected(fixed))}
        return [each for each in counting if each.quota.name not in replaced]

    def _selected(self, labels: Mapping[str, str]) -> list[Allowance]:
        return [
            Allowance(quota, labels[quota.per] if quota.per else "")
            for label in (None, *labels.items())
            for quota in self._by_label.get(label, ())
            if quota.labels.items() <= labels.items() and (quota.per is None or quota.per in labels)
        ]


# The last that this process has read, by the id of its database.
KNOWN: dict[str, Book] = {}

_EDITION = sql.select(tables.owner.c.id, sql.select(quota_tables.edition.c.id).scalar_subquery())
_LOCKING = f"SELECT pg_advisory_xact_lock({engines.Lock.ALLOWANCES.value}, n) FROM unnest(%s::integer[]) AS n"


def read(connection: Connection) -> Book:
    known = dict(KNOWN)
    database_id, edition = connection.execute(_EDITION).one()
    if (book := known.get(database_id)) and book.edition == (edition or ""):
        return book
    definitions = connection.scalars(sql.select(quota_tables.quotas.c.definition))
    book = Book(edition or "", (Quota(**each) for each in definitions))
    if KNOWN.get(database_id) is known.get(database_id):  # Otherwise another thread has read a newer one meanwhile.
        KNOWN[database_id] = book
    return book


def lock_all(connection: Connection) -> None:
    """For a change to the quotas. Nothing is billed or reserved until this transaction ends.

    Whatever writes to the ledger shares the first of these locks anyway, since it must also keep deletions out.
    """
    engines.lock(connection, engines.Lock.ERASING)
    _lock(connection, range(LOCKS))


def lock(connection: Connection, keys: Iterable[str]) -> None:
    """Take these allowances until the transaction ends. Each takes all of its own at once, in the same order."""
    _lock(connection, {crc32(key.encode()) % LOCKS for key in keys})


def _lock(connection: Connection, numbers: Iterable[int]) -> None:
    if connection.dialect.name == "postgresql":
        connection.exec_driver_sql(_LOCKING, ("{" + ",".join(map(str, sorted(numbers))) + "}",))


def is_among(column: ColumnElement[str], parameter: str, dialect: str) -> ColumnElement[bool]:
    """An `IN` is another statement for each number of values, which PostgreSQL's driver would have to parse anew."""
    if dialect == "postgresql":
        return column == sql.any_(sql.bindparam(parameter, type_=sql.ARRAY(sql.Text)))
    return column.in_(sql.bindparam(parameter, expanding=True))


def is_of(allowance: ColumnElement[str], quota_name: str) -> ColumnElement[bool]:
    """No character lies between "=" and ">"."""
    return (allowance >= f"{quota_name}=") & (allowance < f"{quota_name}>")
