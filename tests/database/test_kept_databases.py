"""The database that a release left is migrated by today's code, and reads the same. Never record one again."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sql

from endstop import Worker
from endstop.database import engines, schema, tables, urls
from tests.database.marks import on_sqlite
from tests.support.databases import eventually
from tests.support.provider import say
from tests.support.release import RELEASES
from tests.upgrades import kept_database as kept
from tests.upgrades.agents_of_0_3 import lead
from tests.upgrades.fields import within

pytestmark = pytest.mark.parametrize("version", [version for version, each in RELEASES.items() if each.has_database])

LATER_MIGRATION = """
from alembic import op

revision, down_revision = "9000", "{last}"

def upgrade():
    op.execute("{statement}")
"""


@pytest.fixture
async def upgraded(version, client, database_url, tmp_path):
    """A client of today's code on the release's database, which it has yet to open. Temporal has none of the runs."""
    is_sqlite = database_url.startswith(urls.SQLITE)
    path = kept.unpack(version, Path(database_url.removeprefix(urls.SQLITE)) if is_sqlite else tmp_path / "kept.db")
    kept.give_to(path, client.temporal.namespace)
    if not is_sqlite:
        kept.copy(path, database_url)
    return await kept.connect(database_url)


async def read_otherwise(client, version):
    """The parts of what the release read that this client doesn't read the same."""
    then = kept.read_by_release(version)
    now = await kept.read(client, then["left_at"], [turn[:2] for turn in then["turns"]])
    # Each database adds up costs in its own order.
    then, now = json.loads(json.dumps([then, now]), parse_float=lambda text: round(float(text), 9))
    return {part: now[part] for part in then if within(then[part], now[part]) != then[part]}


async def test_a_releases_database_reads_the_same_and_takes_new_runs(upgraded, version, database_url, provider):
    assert await read_otherwise(upgraded, version) == {}
    assert engines.transact(urls.chosen(None, database_url), schema.version_of, writes=False) == schema.VERSIONS[-1]

    async def calls_billed():
        return sum(row.usage.llm_calls for row in await upgraded.usage(by="model"))

    async def has_grown():
        return await calls_billed() == before + 1

    before = await calls_billed()
    provider.script(say("Retried."))
    async with Worker(upgraded, [lead], heartbeat_timeout=30):
        assert (await (await upgraded.get("failed").retry()).result()).parsed == "Retried."
        assert provider.requests[0].results == ["x" * 10]
        await eventually(has_grown)


@on_sqlite
@pytest.mark.parametrize(
    ("statement", "part"),
    [
        ("UPDATE endstop_ledger SET cost_usd = 0", "ledger"),
        ("DELETE FROM endstop_quota_counters", "quotas"),
        ("DELETE FROM endstop_notifications", "notifications"),
    ],
)
async def test_a_later_migration_that_loses_something_is_noticed(
    upgraded, version, statement, part, tmp_path, monkeypatch
):
    folder = shutil.copytree(schema.MIGRATIONS, tmp_path / "migrations")
    text = LATER_MIGRATION.format(last=schema.VERSIONS[-1], statement=statement)
    (folder / "versions" / "9000_later.py").write_text(text)
    monkeypatch.setattr(schema, "MIGRATIONS", folder)
    monkeypatch.setattr(schema, "VERSIONS", [*schema.VERSIONS, "9000"])
    assert part in await read_otherwise(upgraded, version)


def test_a_released_migration_is_never_edited(version):
    released = kept.released_migrations(version)
    assert dict(list(kept.migrations().items())[: len(released)]) == released, "Put the change in a new migration."


def test_the_released_migrations_still_make_the_releases_tables(version, tmp_path):
    """They take their types from `columns.py`, so their own text doesn't show every change."""

    def definitions(path):
        with closing(sqlite3.connect(path)) as connection:
            return set(connection.execute("SELECT name, sql FROM sqlite_master"))

    kept.copy(path := kept.unpack(version, tmp_path / "kept.db"), f"sqlite:///{tmp_path / 'new.db'}")
    assert definitions(tmp_path / "new.db") == definitions(path)


def test_a_kept_database_has_something_in_every_table_and_only_sealed_text(version, tmp_path):
    path = kept.unpack(version, tmp_path / "kept.db")
    with sql.create_engine(f"sqlite:///{path}", poolclass=sql.NullPool).connect() as connection:
        (found := sql.MetaData()).reflect(connection)
        assert [name for name, table in found.tables.items() if not connection.execute(table.select()).first()] == []
        assert connection.scalar(sql.select(sql.func.count(found.tables[tables.executions.name].c.snapshot)))
    assert "Book the attic." in str(kept.read_by_release(version)) and b"attic" not in path.read_bytes()
