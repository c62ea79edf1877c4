"""Passing all that the archive and the artifact store hold through the codec again, so that a key can be retired.

The codec has the new key and the old. Each value is replaced only if it is still as it was read, so workers and
deletions may go on meanwhile, and doing any of it twice is harmless.
"""

from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import sqlalchemy as sql
from sqlalchemy import Connection
from temporalio.api.common.v1 import Payloads
from temporalio.client import Client

from endstop.artifacts import KEY, Artifacts
from endstop.artifacts.errors import MissingArtifactError
from endstop.artifacts.stores import ArtifactStore
from endstop.database import Database, engines, schema, tables  # noqa: F401 (`schema` brings in every table)
from endstop.database.columns import Sealed
from endstop.exceptions import CodecError, ConfigError
from endstop.runs.reading import snapshots

# One row may hold a whole transcript.
ROWS_AT_ONCE = 20
ARTIFACTS = "artifacts"


@dataclass
class Tally:
    """How many values and artifacts were stored anew, and the ids of the runs and artifacts that couldn't be read."""

    values: int = 0
    artifacts: int = 0
    unreadable: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class Reencryption:
    client: Client
    database: Database | None
    store: ArtifactStore
    tally: Tally = field(default_factory=Tally)

    async def places(self, start: str | None = None) -> AsyncIterator[str]:
        """Do the work, and yield each place that it reaches. Given one of those as `start`, it goes on from there."""
        if not self.client.data_converter.payload_codec:
            raise ConfigError("Give the codec that has the new key and the old, by --codec or ENDSTOP_CODEC.")
        parts: dict[str, Callable[[str], AsyncIterator[str]]] = {}
        if self.database:
            parts = {str(column): partial(self._column, self.database, column) for column in sealed_columns()}
        parts[ARTIFACTS] = self._artifacts
        names = list(parts)
        first, _, key = (start or names[0]).partition(":")
        if first not in parts:
            raise ConfigError(f"{start!r:.80} isn't a place that an earlier try gave.")
        for name in names[names.index(first) :]:
            async for reached in parts[name](key if name == first else ""):
                yield f"{name}:{reached}"

    async def _column(self, database: Database, column: sql.Column[Any], start: str) -> AsyncIterator[str]:
        key = list(column.table.primary_key)
        query = sql.select(run_id_of(column.table), column, *key).where(column.is_not(None), key[0] >= start)
        page = query = query.order_by(*key).limit(ROWS_AT_ONCE)
        while rows := await database.read(partial(_rows, query=page)):
            changes = []
            for run_id, old, *values in rows:
                if new := await self._resealed(run_id, old):
                    is_the_same = [column == old, *(each == value for each, value in zip(key, values, strict=True))]
                    changes.append(column.table.update().where(*is_the_same).values({column: new}))
            self.tally.values += await database.write(partial(_change, changes=changes))
            last = rows[-1][2:]
            page = query.where(sql.tuple_(*key) > last)
            yield last[0]

    async def _resealed(self, run_id: str, sealed: bytes) -> bytes | None:
        """What was stored plain stays so, since its readers may have no codec."""
        try:
            payload = (await snapshots.unseal(self.client, run_id, sealed)).payload
        except CodecError:
            self.tally.unreadable.add(run_id)
            return None
        is_plain = list(Payloads.FromString(sealed).payloads) == [payload]
        return None if is_plain else await snapshots.seal(self.client, run_id, payload.data)

    async def _artifacts(self, start: str) -> AsyncIterator[str]:
        artifacts = Artifacts(self.store, self.client.data_converter.payload_codec, self.client.namespace)
        for key in sorted(path for path in await self.store.paths() if KEY.fullmatch(path) and path >= start):
            try:
                self.tally.artifacts += await artifacts.reencode(key)
            except MissingArtifactError:
                self.tally.unreadable.add(key)
            yield key


def sealed_columns() -> list[sql.Column[Any]]:
    every = (column for table in tables.METADATA.sorted_tables for column in table.columns)
    return [column for column in every if isinstance(column.type, Sealed)]


def run_id_of(table: sql.Table) -> sql.ColumnElement[str]:
    """A codec may choose its key by the run. So a table with a `Sealed` column names the run, or its execution."""
    if "run_id" in table.c:
        return table.c.run_id
    executions = tables.executions.c
    return sql.select(executions.run_id).where(executions.id == table.c.execution).scalar_subquery()


def _rows(connection: Connection, query: sql.Select[*tuple[Any, ...]]) -> list[tuple[Any, ...]]:
    return [tuple(row) for row in connection.execute(query)]


def _change(connection: Connection, changes: Sequence[sql.Update]) -> int:
    engines.lock(connection, engines.Lock.ERASING, is_shared=True)  # Or this and a deletion could deadlock.
    return sum(connection.execute(change).rowcount for change in changes)
