"""The inbox a page at a time, with the item that has waited longest first.

Temporal can't sort by that, so all the rows are listed. Only the runs that reach the page are then described.
"""

import asyncio
import base64
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass
from datetime import datetime

from pydantic import AwareDatetime, TypeAdapter

from endstop.exceptions import ConfigError
from endstop.runs.finding import filters
from endstop.runs.finding.summaries import ListedRun
from endstop.runs.handles import inbox
from endstop.runs.handles.inbox import InboxItem

# When an item was asked, its run's id and its own.
Place = tuple[datetime, str, str]
CURSOR: TypeAdapter[Place] = TypeAdapter(tuple[AwareDatetime, str, str])


@dataclass(frozen=True)
class Page:
    """`total` counts the wanted items of all pages, and `listed` has every item of the listing, wanted or not."""

    items: list[InboxItem]
    next: str | None
    total: int
    listed: list[InboxItem]
    encrypted: int


async def page(
    client: inbox.Runs, runs: filters.Filter, is_wanted: Callable[[InboxItem], bool], limit: int, cursor: str | None
) -> Page:
    after = _read(cursor) if cursor else None
    async with aclosing(inbox.waiting_runs(client, runs)) as pages:
        rows = [row async for found in pages for row in found]
    listed: list[InboxItem] = []
    counts: dict[str, int] = {}
    # The runs that may have an item for this page, each with the earliest place that it may have.
    ahead: list[tuple[Place, ListedRun]] = []
    for row in (each for each in rows if each.run.is_readable):
        if row.entry.awaited is None:  # Only the run itself knows its items, and they have no times.
            counts[row.run.id], start = 1, (row.run.started_at, row.run.id, "")
            ahead += [(start, row)] if not after or start[:2] >= after[:2] else []
            continue
        listed += (own := inbox.as_listed(row))
        places = [_place(row, item) for item in own if is_wanted(item)]
        counts[row.run.id] = len(places)
        if later := [place for place in places if not after or place > after]:
            ahead.append((min(later), row))
    ahead.sort(key=lambda each: each[0])
    found: list[tuple[Place, InboxItem]] = []
    while ahead and not (len(found) > limit and found[limit][0] < ahead[0][0]):
        size = min(limit + 1, inbox.RUNS_AT_ONCE)
        batch, ahead = [row for _, row in ahead[:size]], ahead[size:]
        for row, items in zip(
            batch, await asyncio.gather(*(inbox.items_of(client, row) for row in batch)), strict=True
        ):
            placed = [(_place(row, item), item) for item in items if is_wanted(item)]
            counts[row.run.id] = len(placed)
            found += [each for each in placed if not after or each[0] > after]
        found.sort(key=lambda each: each[0])
    following = base64.urlsafe_b64encode(CURSOR.dump_json(found[limit - 1][0])).decode() if found[limit:] else None
    encrypted = sum(not each.run.is_readable for each in rows)
    return Page([item for _, item in found[:limit]], following, sum(counts.values()), listed, encrypted)


def _place(row: ListedRun, item: InboxItem) -> Place:
    return item.asked_at or row.run.started_at, item.run_id, item.id


def _read(cursor: str) -> Place:
    try:
        return CURSOR.validate_json(base64.urlsafe_b64decode(cursor))
    except ValueError:
        raise ConfigError("This cursor isn't the `next` of a page of the inbox. Begin again without it.") from None
