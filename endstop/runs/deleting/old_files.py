"""Expiring artifacts by their age, without taking any from a run that the archive keeps."""

from collections.abc import AsyncIterator

import sqlalchemy as sql

from endstop.artifacts import KEY
from endstop.artifacts.holding import MAKER, Holds, schedule_holder
from endstop.artifacts.stores import ArtifactStore
from endstop.database import Database, tables
from endstop.records import ids
from endstop.runs.deleting import members
from endstop.runs.reading.reader import Reader

PAGE = 5_000


async def keys_of_archive(reader: Reader, database: Database, store: ArtifactStore) -> set[str]:
    """Return the keys of the artifacts that the database's runs use, or the runs that it has yet to take in."""
    runs, executions, backlog = tables.runs.c, tables.executions.c, tables.backlog.c

    async def holders() -> AsyncIterator[str]:
        # The backlog comes first, since a run moves from there to the archive.
        for query in (sql.select(backlog.execution, backlog.run_id), sql.select(runs.uid, runs.id)):
            async for _, id in _rows(database, query):
                yield id
                if schedule := ids.schedule_of(id):
                    yield schedule_holder(schedule)

    paths = await store.paths()
    keys = await Holds(store, database.namespace).held_by(holders(), paths)
    marks = [path.split("/") for path in paths if path.startswith("by-key/")]
    with_makers = {key for _, key, _ in marks} - {key for _, key, holder in marks if holder == MAKER}
    if set(filter(KEY.fullmatch, paths)) - with_makers - keys:
        # The first release wrote no marks, so its runs have to be read. They are among those that told no news.
        query = sql.select(executions.id, executions.run_id).where(executions.news == "")
        async for execution, run_id in _rows(database, query):
            if view := await members.archived_view(reader, run_id, execution):
                keys.update(members.keys_in(view.journal))
    return keys


async def _rows(database: Database, query: sql.Select[str, str]) -> AsyncIterator[tuple[str, str]]:
    """A page at a time, by the first column, which is the table's key."""
    key = query.selected_columns[0]

    async def page_after(last: str) -> list[tuple[str, str]]:
        page = query.where(key > last).order_by(key).limit(PAGE)
        return await database.read(lambda connection: [(row[0], row[1]) for row in connection.execute(page)])

    rows = await page_after("")
    while rows:
        for row in rows:
            yield row
        rows = await page_after(rows[-1][0])
