"""What a write to the ledger does to the quotas: it moves their counters, and ends the calls' reservations."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import cache
from typing import Any, NamedTuple

import sqlalchemy as sql
from sqlalchemy import Connection
from sqlalchemy.dialects import postgresql, sqlite

from endstop.database.ledger import calls
from endstop.database.quota_tables import counters, reservations, waiters
from endstop.quotas import book, telling, waking
from endstop.quotas.book import Allowance
from endstop.quotas.records import NANOS_PER_USD, nanos, period_around
from endstop.records.ledger import Line, Source

# Tokens are counted by slots of this many seconds. Each counts for a minute from its end.
SLOT = 2
MINUTE = 60
# No call costs so much, and thousands that claim to still fit a counter.
MOST_OF_ONE_CALL = 1_000_000 * NANOS_PER_USD
AT_ONCE = 5_000

_IDS: sql.BindParameter[Any] = sql.bindparam("ids", expanding=True)
_BILLED = sql.select(calls.c.id, calls.c.source, calls.c.sent_at, calls.c.cost_usd).where(calls.c.id.in_(_IDS))
_ENDING = reservations.delete().where(reservations.c.id.in_(_IDS))
_ENDING_AND_READING = _ENDING.returning(*(reservations.c[name] for name in ("id", "allowance", "nanos_if_lost")))

# For each allowance and the time until which they count: what to add to each of a counter's columns.
Moves = defaultdict[tuple[str, datetime], Counter[str]]


class _Billed(NamedTuple):
    source: int
    sent_at: datetime
    nanos: int


def count(connection: Connection, lines: Sequence[Line]) -> None:
    """Call it just before the ledger takes these lines in this order, and after `writing.erased_among`."""
    if not lines or not (quotas := book.read(connection)).quotas:
        return
    counted = [(line, found) for line in lines if (found := quotas.counting(*_labels(line)))]
    if not counted:
        return
    allowances = {each.key: each for _, found in counted for each in found}
    book.lock(connection, allowances)
    now, billed = datetime.now(UTC), _billed(connection, [line.id for line, _ in counted])
    moves: Moves = defaultdict(Counter)
    for line, found in counted:
        before = billed.get(line.id)
        billed[line.id] = after = _after(before, line)
        for allowance in found if after is not before else ():
            for row, sign in ((before, -1), (after, 1)):
                if row and allowance.cap is not None:
                    moves[allowance.key, period_around(allowance.quota, row.sent_at)[1]]["nanos"] += sign * row.nanos
    ended = {line.id: line for line, _ in counted if line.source is not Source.UNDER_WAY}
    for ids in _in_parts(list(ended)):
        for id, key, if_lost in connection.execute(_ENDING_AND_READING, {"ids": ids}):
            if key in allowances and (row := billed[id]):
                _settle(moves, allowances[key], ended[id], row, if_lost, now)
    holding = {each.key: each for line, _ in counted for each in quotas.holding(*_labels(line))}
    _move(connection, moves, holding, now)


def release(connection: Connection, ids: Sequence[str]) -> None:
    """End the reservations of calls that were never sent."""
    connection.execute(_ENDING, {"ids": ids})


def _labels(line: Line) -> tuple[dict[str, str], dict[str, str] | None]:
    return line.payer.account.labels, line.payer.account.fixed_labels


def _billed(connection: Connection, ids: Sequence[str]) -> dict[str, _Billed | None]:
    return {
        id: _Billed(source, sent_at, min(nanos(cost), MOST_OF_ONE_CALL))
        for some in _in_parts(ids)
        for id, source, sent_at, cost in connection.execute(_BILLED, {"ids": some})
    }


def _after(before: _Billed | None, line: Line) -> _Billed | None:
    """The row that the ledger has once it has taken this line."""
    if line.usage is None:
        return before if before and before.source >= Source.OUTCOME else None
    if before and before.source >= line.source:
        return before
    cost = min(nanos(line.usage.cost_usd), MOST_OF_ONE_CALL)
    return _Billed(line.source, datetime.fromtimestamp(line.sent_at, UTC), cost)


def _settle(moves: Moves, allowance: Allowance, line: Line, row: _Billed, if_lost: int, now: datetime) -> None:
    """A reservation has stood for a call's tokens until now. So they count from now, however long the call took."""
    if allowance.cap is not None and row.source < Source.OUTCOME:
        moves[allowance.key, period_around(allowance.quota, row.sent_at)[1]]["lost_nanos"] += max(
            if_lost - row.nanos, 0
        )
    if allowance.quota.tokens_per_minute and line.usage:
        at = now.timestamp() if line.source >= Source.OUTCOME else line.sent_at
        until = datetime.fromtimestamp((at // SLOT + 1) * SLOT + MINUTE, UTC)
        moves[allowance.key, until]["tokens"] += min(max(line.usage.total_tokens, 0), MOST_OF_ONE_CALL)


def _move(connection: Connection, moves: Moves, holding: dict[str, Allowance], now: datetime) -> None:
    rows = [
        {"allowance": key, "until": until} | {name: amounts[name] for name in ("nanos", "lost_nanos", "tokens")}
        for (key, until), amounts in moves.items()
        if until > now and any(amounts.values())
    ]
    if not rows:
        return
    changes = []
    for key, until, spent in connection.execute(_adding(connection.dialect.name), rows).all():
        if key in holding and (moved := moves[key, until]["nanos"] + moves[key, until]["lost_nanos"]):
            changes.append((holding[key], spent - moved, spent))
    telling.tell(connection, changes, now)
    # An estimate that had spent the cap may turn out to have been too high.
    if freed := [each.key for each, before, spent in changes if spent < (each.cap or 0) <= before]:
        waking.mark(connection, waiters.c.allowance.in_(freed))


@cache
def _adding(dialect: str) -> sql.Executable:
    insert, old = postgresql.insert(counters) if dialect == "postgresql" else sqlite.insert(counters), counters.c
    sums = {name: old[name] + insert.excluded[name] for name in ("nanos", "lost_nanos", "tokens")}
    adding = insert.on_conflict_do_update(index_elements=["allowance", "until"], set_=sums)
    return adding.returning(old.allowance, old.until, old.nanos + old.lost_nanos)


def _in_parts(ids: Sequence[str]) -> list[Sequence[str]]:
    return [ids[start : start + AT_ONCE] for start in range(0, len(ids), AT_ONCE)]
