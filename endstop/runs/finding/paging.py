"""Pages of a listing, on which no run comes twice or is missed, however runs start and end between them.

A run that ends moves in the listing, and so does one that continues as new. So pages go by *places*, which don't move.
The first page fixes a *horizon*, a little before its own time. A run that had ended by then has its place by its end.
Every other comes before those, by the start of the first execution that it has had since. A run that starts later
has a place before the first page.

A cursor is the horizon and the place of the caller's own last row. It holds nothing of Temporal's, since a scan may be
shared and its tokens may name other callers' runs.
"""

import re
from contextlib import aclosing
from dataclasses import replace
from datetime import datetime, timedelta
from typing import NamedTuple

from endstop.exceptions import ConfigError
from endstop.records.data import digest
from endstop.runs.finding import in_temporal, listing
from endstop.runs.finding.filters import EARLIEST, LATEST, Filter
from endstop.runs.finding.listing import Row
from endstop.runs.finding.summaries import RunSummary
from endstop.runs.reading.reader import Reader

MICROSECOND = timedelta(microseconds=1)
# It is greater than any digest.
BEFORE_TIES = "~"


class Place(NamedTuple):
    """The greatest comes first. `tie` is a digest of the run's id, which orders those of one microsecond."""

    was_open: bool
    time: datetime
    tie: str = BEFORE_TIES


Placed = list[tuple[Place, Row]]
TOP = Place(True, LATEST)


async def page(reader: Reader, wanted: Filter, limit: int, cursor: str | None) -> tuple[list[RunSummary], str | None]:
    """Return up to `limit` runs, and the cursor of those after them."""
    horizon, start = _read_cursor(cursor) if cursor else (in_temporal.horizon(), TOP)
    found: Placed = []
    after: Place | None = start
    while after and len(found) <= limit:
        more, after = await _stretch(reader, wanted, horizon, after, limit + 1 - len(found))
        known = {row.run.id for _, row in found}
        found += [(place, row) for place, row in more if row.run.id not in known]
    runs = await listing.with_usage(reader.client, [row for _, row in found[:limit]])
    runs.sort(key=lambda run: (run.ended_at or LATEST, run.started_at), reverse=True)
    return runs, _cursor(horizon, found[limit - 1][0]) if len(found) > limit else None


async def _stretch(
    reader: Reader, wanted: Filter, horizon: datetime, after: Place, count: int
) -> tuple[Placed, Place | None]:
    """Return the runs that follow a place, with none left out between them, and where to go on if those are too few."""
    if after.was_open:
        wanted = replace(wanted, continued_since=horizon, started_through=None if after == TOP else after.time)
    else:
        wanted = replace(wanted, is_closed=True, closed_through=after.time)
    # A bound on the start would leave out some of the runs that go by their end. Those are then the next stretch.
    last = Place(False, horizon) if wanted.started_through else None
    rows: list[Row] = []
    async with aclosing(listing.batches(reader, wanted, size=count + 2)) as batches:
        async for found, reached in batches:
            rows += found
            if (
                reached is None
                and rows
                and len(_placed(rows, horizon, after, Place(True, rows[-1].started_at))) >= count
            ):
                break
            if reached and reached <= horizon and (last or len(_placed(rows, horizon, after, None)) >= count):
                return _placed(rows, horizon, after, last), last
        else:
            return _placed(rows, horizon, after, last), last
    # The open runs fill the page. Those that have closed since the horizon belong among them, but are listed after all
    # the rest, of which there may be very many.
    last = Place(True, rows[-1].started_at)
    async with aclosing(listing.batches(reader, replace(wanted, is_closed=True), size=count + 2)) as batches:
        async for found, reached in batches:
            rows += found
            if reached and reached <= horizon:
                break
    return _placed(rows, horizon, after, last), last


def _placed(rows: list[Row], horizon: datetime, after: Place, before: Place | None) -> Placed:
    """Return each run between these places once, in order, with the latest of its rows."""
    by_id: dict[str, list[Row]] = {}
    for row in rows:
        by_id.setdefault(row.run.id, []).append(row)
    placed = []
    for id, own in by_id.items():
        starts = [row.started_at for row in own if not row.closed_at or row.closed_at > horizon]
        time = min(starts) if starts else max(row.closed_at or horizon for row in own)
        if (place := Place(bool(starts), time, digest(id))) < after and not (before and place < before):
            placed.append((place, max(own, key=lambda row: (row.run.started_at, row.run.state == "ended"))))
    return sorted(placed, key=lambda each: each[0], reverse=True)


def _cursor(horizon: datetime, place: Place) -> str:
    first, second = ((time - EARLIEST) // MICROSECOND for time in (horizon, place.time))
    return f"{first:x}.{place.was_open:d}.{second:x}.{place.tie}"


def _read_cursor(cursor: str) -> tuple[datetime, Place]:
    if not (parts := re.fullmatch(r"([0-9a-f]{1,13})\.([01])\.([0-9a-f]{1,13})\.([0-9a-f]{16})", cursor)):
        raise ConfigError("The cursor isn't one that a listing gave.")
    horizon, time = (EARLIEST + int(parts[number], 16) * MICROSECOND for number in (1, 3))
    return horizon, Place(parts[2] == "1", time, parts[4])
