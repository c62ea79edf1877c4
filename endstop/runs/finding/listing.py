"""Finding runs: the open ones, and then the latest to end.

Temporal is the truth of what is open, and of what has ended so lately that the database may lack it. The database has
the runs that Temporal has let go, and finds old ones far more quickly. So both are read, and merged by the time of the
end. Temporal's part stops where the database is known to be complete.
"""

from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from contextlib import aclosing
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

from temporalio.client import Client

from endstop.database import Database, needed
from endstop.runs.finding import in_temporal, summaries
from endstop.runs.finding.attributes import registered
from endstop.runs.finding.filters import EARLIEST, LATEST, NO_FAILURES, Filter
from endstop.runs.finding.scans import PAGE, log
from endstop.runs.finding.summaries import ListedRun, RunSummary
from endstop.runs.reading.reader import Reader

__all__ = ["Batch", "Row", "batches", "find", "log", "registered", "runs", "summary", "with_usage"]

# Up to so many open conversations are asked of Temporal by their ids. More are found by reading all the open runs.
MOST_NAMED = 100


class Row(NamedTuple):
    """A run, with the times of the execution that it is listed for. Only a row of Temporal's has been `listed`."""

    run: RunSummary
    started_at: datetime
    closed_at: datetime | None
    listed: ListedRun | None = None


class Batch(NamedTuple):
    """With these rows, all have come that closed later than `reached`. That is None while more open ones may come."""

    rows: list[Row]
    reached: datetime | None


async def runs(reader: Reader, wanted: Filter) -> AsyncIterator[RunSummary]:
    async with aclosing(find(reader, wanted)) as pages:
        async for found in pages:
            for run in await with_usage(reader.client, found):
                yield run


async def find(reader: Reader, wanted: Filter, *, is_thorough: bool = False) -> AsyncGenerator[list[Row]]:
    """Yield each wanted run once, some at a time.

    A search that `is_thorough` doesn't trust either store to have what it should, and so reads the whole of both.
    """
    seen: set[str] = set()

    def unseen(rows: Iterable[Row]) -> list[Row]:
        new = []
        for row in rows:
            if row.run.id not in seen:
                new.append(row)
            if row.listed:  # Temporal's row of a run comes first, so the database's needn't be remembered.
                seen.add(row.run.id)
        return new

    wanted = replace(wanted, continued_since=in_temporal.horizon())
    async with aclosing(batches(reader, wanted, is_thorough=is_thorough)) as found:
        async for batch in found:
            yield unseen(batch.rows)
    if is_thorough and reader.database and wanted.takes_ended:
        from endstop.runs.finding import in_database

        lost = await reader.database.read(partial(in_database.unended, wanted=wanted))
        yield unseen(Row(run, run.started_at, None) for run in lost)


async def batches(
    reader: Reader, wanted: Filter, *, size: int = PAGE, is_thorough: bool = False
) -> AsyncGenerator[Batch]:
    """Yield the rows of both stores in order. A run may come more than once. The database gives `size` at a time."""
    wanted, database = await _narrowed(reader.database, wanted), reader.database
    complete_before = None
    if database and wanted.takes_ended:
        from endstop.runs.finding import in_database

        complete_before = await database.read_if_there(in_database.complete_before)
    stop_at = EARLIEST if is_thorough else complete_before or EARLIEST
    ended = _Ended(database if wanted.takes_ended else None, wanted, size, is_thorough=is_thorough)
    if (wanted.closed_through or LATEST) >= stop_at:
        async with aclosing(in_temporal.pages(reader.client, wanted)) as pages:
            async for listed, reached in pages:
                rows = [Row(each.run, each.execution.start_time, in_temporal.closed_at(each), each) for each in listed]
                rows = await _with_turns(database, wanted, rows)
                ended.waiting += [row for row in rows if row.closed_at]
                yield Batch([row for row in rows if not row.closed_at], reached and LATEST)
                if reached and reached < stop_at:
                    break
                if reached and complete_before:
                    async for batch in ended.later_than(reached):
                        yield batch
                elif reached:  # If the database is away, a listing gets as far as Temporal can take it.
                    yield ended.take(reached)
    if not complete_before:
        yield ended.take(EARLIEST)._replace(reached=LATEST)
    async for batch in ended.later_than(EARLIEST):
        yield batch


async def summary(reader: Reader, listed: ListedRun) -> RunSummary:
    """Return the row that a listing would give for this run."""
    rows = await _with_turns(reader.database, Filter(), [Row(listed.run, listed.run.started_at, None, listed)])
    return (await with_usage(reader.client, rows))[0]


async def with_usage(client: Client, rows: list[Row]) -> list[RunSummary]:
    """The database has the usage of the runs whose memos lack it, so only Temporal's rows need it filled in."""
    filled = await summaries.with_usage(client, [row.listed._replace(run=row.run) for row in rows if row.listed])
    known = {each.run.id: each.run for each in filled}
    return [known.get(row.run.id, row.run) for row in rows]


class _Ended:
    """Puts the closed rows of both stores in order. Temporal's are added to `waiting`, and the database's are read."""

    def __init__(self, database: Database | None, wanted: Filter, size: int, *, is_thorough: bool) -> None:
        self.waiting: list[Row] = []
        self._database, self._wanted, self._size = database, wanted, size
        self._is_thorough = is_thorough
        self._read_to = LATEST if database else EARLIEST
        self._key: tuple[Any, ...] | None = None

    async def later_than(self, time: datetime) -> AsyncIterator[Batch]:
        while self._database and self._read_to > time:
            from endstop.runs.finding import in_database

            yield self.take(self._read_to)
            page = partial(
                in_database.ended, wanted=self._wanted, after=self._key, size=self._size, is_thorough=self._is_thorough
            )
            found, self._key = await self._database.read(page)
            self.waiting += [Row(run, run.started_at, run.ended_at) for run in found]
            self._read_to = self._key[0] if self._key else EARLIEST
        yield self.take(time)

    def take(self, later_than: datetime) -> Batch:
        """The rows of that very microsecond wait, since more of them may come."""
        rows = sorted(self.waiting, key=lambda row: (row.closed_at, row.listed is not None), reverse=True)
        count = sum(1 for row in rows if row.closed_at and row.closed_at > later_than)
        self.waiting = rows[count:]
        return Batch(rows[:count], later_than)


async def _narrowed(database: Database | None, wanted: Filter) -> Filter:
    """Temporal knows nothing of turns. So it is told which open conversations to list, if those are few."""
    if not wanted.is_by_turns:
        return wanted
    database = needed(database, "A search by a turn's ending" if wanted.turn_ending else "A search for any failure")
    from endstop.runs.finding import in_database

    named = await database.read(partial(in_database.open_with_turns, wanted=wanted, most=MOST_NAMED))
    return replace(wanted, open_with_turns=named)


async def _with_turns(database: Database | None, wanted: Filter, rows: list[Row]) -> list[Row]:
    """Return those of Temporal's rows whose turns the filter takes, each conversation with its failed turns."""
    # Without its codec, a conversation looks like a plain run.
    ids = {row.run.id for row in rows if row.run.kind == "conversation" or not row.run.is_readable}
    turns = {}
    if database and ids:
        from endstop.runs.finding import in_database

        read = partial(in_database.turns_of, wanted=wanted, ids=ids)
        if (found := await (database.read(read) if wanted.is_by_turns else database.read_if_there(read))) is None:
            return rows
        turns = found
    taken = []
    for row in rows:
        failed, has_ending = turns.get(row.run.id, (0 if database and row.run.kind == "conversation" else None, False))
        has_failed = failed or row.run.ending not in (None, *NO_FAILURES)
        if (has_ending or not wanted.turn_ending) and (has_failed or not wanted.failed):
            taken.append(
                row if failed is None else row._replace(run=row.run.model_copy(update={"failed_turns": failed}))
            )
    return taken
