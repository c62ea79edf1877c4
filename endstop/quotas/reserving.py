"""The one transaction in which a worker reserves for its calls, renews their leases and gives back what is over."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import Any

import sqlalchemy as sql
from sqlalchemy import Connection
from sqlalchemy.dialects import postgresql, sqlite

from endstop.database.quota_tables import counters, first_in_line, reservations, waiters
from endstop.quotas import book, counting, standing, telling, waking
from endstop.quotas.book import Allowance, Book
from endstop.quotas.calls import Amounts, Granted, NoRoom, QuotaCall, Spent, Unpriced, Verdict
from endstop.quotas.records import NANOS_PER_USD, period_around
from endstop.quotas.standing import Standing

LEASE = timedelta(seconds=15)
PLACE_KEPT_FOR = timedelta(seconds=2)
# For how long a lapsed reservation of no money is kept, in case its worker was only silent.
KEPT_FOR = timedelta(days=1)

_line = first_in_line.c
_OF_OTHER_WORKERS = sql.select(_line.allowance, _line.priority, _line.since, _line.nanos, _line.tokens).where(
    _line.allowance.in_(sql.bindparam("keys", expanding=True)),
    _line.worker != sql.bindparam("worker"),
    _line.expires_at > sql.bindparam("now"),
)
_LEAVING_THE_LINE = first_in_line.delete().where(_line.worker == sql.bindparam("worker"))
_JOINING_THE_LINE = first_in_line.insert()
# An update sets whichever columns it is given values for. It can't bring back a reservation that the ledger has ended.
_RENEWING = reservations.update().where(reservations.c.id == sql.bindparam("which"))


@dataclass
class Exchange:
    """`waiting` is in the order in which the calls are to go, each with what it would reserve.

    A worker that `is_in_line` has left rows in `first_in_line`. One that has only just reached the database again
    doesn't `heed_lapses`, since the other workers may not have been able to renew their leases either.
    """

    worker: str
    waiting: Sequence[tuple[QuotaCall, Amounts]] = ()
    renewed: Sequence[tuple[QuotaCall, Amounts]] = ()
    released: Sequence[QuotaCall] = ()
    is_in_line: bool = False
    heed_lapses: bool = True


@dataclass
class _Rows:
    """What the verdicts add to the database."""

    reserved: list[dict[str, Any]] = field(default_factory=list)
    first_in_line: dict[str, dict[str, Any]] = field(default_factory=dict)
    waiters: dict[str, dict[str, Any]] = field(default_factory=dict)
    spent: dict[str, tuple[Allowance, None, int]] = field(default_factory=dict)


def exchange(connection: Connection, given: Exchange, quotas: Book | None) -> list[Verdict] | None:
    """Return a verdict for each waiting call. If `quotas` are out of date, it only reads them anew, and returns None.

    They say which locks to take, and only once one of those is held are they sure not to change.
    """
    if quotas is None:
        book.read(connection)
        return None
    holding = [quotas.holding(call.labels, call.fixed_labels) for call, _ in given.waiting]
    keys = {each.key for allowances in holding for each in allowances}
    others = [*(call for call, _ in given.renewed), *given.released]
    of_others = {each.key for call in others for each in quotas.counting(call.labels, call.fixed_labels)}
    book.lock(connection, keys | of_others or [""])
    if book.read(connection).edition != quotas.edition:
        return None
    now = datetime.now(UTC)
    if given.released:
        counting.release(connection, [call.id for call in given.released])
    if given.renewed:
        connection.execute(_RENEWING, [{"which": call.id} | _held(amounts, now) for call, amounts in given.renewed])
    if given.is_in_line:
        connection.execute(_LEAVING_THE_LINE, {"worker": given.worker})
    if not keys:
        return [Granted(is_tight=False)] * len(holding)
    standings = standing.read(connection, keys, now, now if given.heed_lapses else now - KEPT_FOR)
    elsewhere: dict[str, list[Any]] = {}
    if queued := [key for key in keys if standings[key].lines]:
        for first in connection.execute(_OF_OTHER_WORKERS, {"keys": queued, "worker": given.worker, "now": now}):
            elsewhere.setdefault(first.allowance, []).append(first)
    rows = _Rows()
    verdicts: list[Verdict] = [
        _refusal(call, allowances, standings, rows, now)
        or _turn(call, amounts, allowances, standings, elsewhere, rows, now)
        for (call, amounts), allowances in zip(given.waiting, holding, strict=True)
    ]
    _write(connection, given.worker, rows, now)
    return verdicts


def tidy(connection: Connection) -> None:
    """Remove the rows that no longer count."""
    long_ago = datetime.now(UTC) - 2 * LEASE
    connection.execute(counters.delete().where(counters.c.until < long_ago))
    connection.execute(
        reservations.delete().where(reservations.c.until < long_ago, reservations.c.expires_at < long_ago)
    )
    connection.execute(first_in_line.delete().where(_line.expires_at < long_ago))
    connection.execute(waiters.delete().where(waiters.c.until < long_ago - KEPT_FOR))


def _refusal(
    call: QuotaCall, allowances: Sequence[Allowance], standings: Mapping[str, Standing], rows: _Rows, now: datetime
) -> Spent | Unpriced | None:
    if not (spent := [each for each in allowances if standings[each.key].is_spent(each)]):
        caps = (Unpriced(each.quota) for each in allowances if each.cap is not None and not call.is_priced)
        return next(caps, None)
    # A run waits only if every cap that is spent says so, and then for the one that begins anew last.
    worst = max(spent, key=lambda each: (each.quota.when_spent == "end", period_around(each.quota, now)[1]))
    resets_at = period_around(worst.quota, now)[1]
    rows.spent |= {each.key: (each, None, standings[each.key].spent) for each in spent}
    if worst.quota.when_spent == "wait" and (payer := call.waiter):
        rows.waiters[payer.uid] = {"uid": payer.uid, "run_id": payer.run_id, "allowance": worst.key, "until": resets_at}
    return Spent(worst.quota, standings[worst.key].spent / NANOS_PER_USD, resets_at)


def _turn(
    call: QuotaCall,
    amounts: Amounts,
    allowances: Sequence[Allowance],
    standings: dict[str, Standing],
    elsewhere: Mapping[str, Sequence[Any]],
    rows: _Rows,
    now: datetime,
) -> Granted | NoRoom:
    full = [each for each in allowances if not _has_room(call, each, standings[each.key], elsewhere.get(each.key, ()))]
    for each in full:
        place = {"priority": call.priority, "since": call.since, "nanos": amounts.nanos, "tokens": amounts.tokens}
        rows.first_in_line.setdefault(each.key, place)
    if full:
        return NoRoom(full[0].quota, full[0].key)
    for each in allowances:
        standings[each.key] = standings[each.key].with_call(amounts.nanos, amounts.tokens)
        until = now + KEPT_FOR if each.cap is None else period_around(each.quota, now)[1]
        rows.reserved.append({"id": call.id, "allowance": each.key, "until": until} | _held(amounts, now))
    return Granted(is_tight=any(each.key in elsewhere or not standings[each.key].has_room(each) for each in allowances))


def _has_room(call: QuotaCall, allowance: Allowance, amounts: Standing, elsewhere: Sequence[Any]) -> bool:
    """All of another worker's calls go first if they are more urgent. One that has only waited longer is left room."""
    for first in elsewhere:
        if first.priority < call.priority:
            return False
        if first.priority == call.priority and first.since < call.since:
            amounts = amounts.with_call(first.nanos, first.tokens)
    return amounts.has_room(allowance)


def _held(amounts: Amounts, now: datetime) -> dict[str, Any]:
    return amounts._asdict() | {"expires_at": now + LEASE}


def _write(connection: Connection, worker: str, rows: _Rows, now: datetime) -> None:
    if rows.reserved:
        connection.execute(_reserving(connection.dialect.name), rows.reserved)
    if rows.first_in_line:
        common = {"worker": worker, "expires_at": now + PLACE_KEPT_FOR}
        connection.execute(
            _JOINING_THE_LINE, [row | common | {"allowance": key} for key, row in rows.first_in_line.items()]
        )
    if rows.waiters:
        waking.add(connection, list(rows.waiters.values()))
    telling.tell(connection, rows.spent.values(), now)


@cache
def _reserving(dialect: str) -> sql.Executable:
    insert = postgresql.insert(reservations) if dialect == "postgresql" else sqlite.insert(reservations)
    return insert.on_conflict_do_nothing()
