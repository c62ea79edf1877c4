"""Which database a process gets, and how its schema is kept."""

import asyncio
import subprocess
import sys
from functools import partial

import pytest
import sqlalchemy as sql
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from endstop import Client, ConfigError, DatabaseError, Worker
from endstop.client import reader_of
from endstop.database import access, engines, schema, tables, urls
from endstop.server.ports import free_port
from tests.database.marks import on_sqlite
from tests.support.databases import new_namespace

pytestmark = pytest.mark.slow

STARTING = """
import sys
from endstop.database import schema
import alembic.command
print(flush=True)
input()
print(schema.prepare(sys.argv[1], "default", "1"))
"""


def test_several_processes_migrate_at_once_to_the_tables_that_the_code_uses(database_url):
    url = urls.chosen(None, database_url)
    start = partial(subprocess.Popen, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)
    processes = [start([sys.executable, "-c", STARTING, url]) for _ in range(3)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.write("\n")
    ids = {process.communicate()[0].strip() for process in processes}
    assert ids == {schema.prepare(url, "default", "1")}

    def differences(connection):
        context = MigrationContext.configure(connection, opts={"version_table": tables.VERSION_TABLE})
        return compare_metadata(context, tables.METADATA)

    assert engines.transact(url, differences, writes=False) == []


def test_a_newer_schema_and_another_namespace_are_refused(database_url):
    id = schema.prepare(url := urls.chosen(None, database_url), "prod", "1")
    with pytest.raises(ConfigError, match="belongs to the namespace 'prod' and this process uses 'staging'"):
        schema.prepare(url, "staging", "2")
    with pytest.raises(ConfigError, match="'prod' of another Temporal server"):
        schema.prepare(url, "prod", "2")
    schema.adopt(url, "prod", "2")
    assert schema.prepare(url, "prod", "2") == id
    newer = sql.text(f"UPDATE {tables.VERSION_TABLE} SET version_num = '9999'")
    engines.transact(url, lambda connection: connection.execute(newer), writes=True)
    with pytest.raises(ConfigError, match=r"version 9999 of the schema.*Upgrade Endstop"):
        schema.prepare(url, "prod", "2")


@pytest.mark.parametrize(
    ("url", "why"),
    [
        ("mysql://me:secret@127.0.0.1/db", "must be like"),
        ("me:secret@127.0.0.1/db", "must be like"),
        ("sqlite://", "must be like"),
        ("sqlite:///:memory:", "must be like"),
        ("postgresql://me:secret/1@127.0.0.1/db", "write / as %2F"),
        ("postgresql://me:secret#1@127.0.0.1/db", "write / as %2F"),
    ],
)
def test_a_malformed_url_is_refused_and_not_quoted(url, why):
    with pytest.raises(ConfigError, match=why) as refusal:
        urls.chosen(None, url)
    assert "secret" not in str(refusal.value)


async def test_a_configured_server_gets_no_database_of_its_own(endstop_client):
    assert reader_of(endstop_client).database is None


def test_a_tests_client_leaves_the_developers_own_database_alone(request, monkeypatch, tmp_path):
    monkeypatch.setenv("ENDSTOP_DATABASE_URL", f"sqlite:///{tmp_path / 'real.db'}")
    assert reader_of(request.getfixturevalue("endstop_client")).database is None


@on_sqlite
async def test_a_worker_refuses_another_namespaces_database_and_starts_without_one_that_is_away(client, serve):
    await serve()
    other = await Client.connect(namespace=await new_namespace(client.temporal))
    with pytest.raises(ConfigError, match="Give each namespace a database of its own"):
        await Worker(other, []).__aenter__()

    away = Client(client.temporal, database=f"postgres://me:secret@127.0.0.1:{free_port()}/db?password=secret")
    with pytest.raises(DatabaseError, match=r"postgresql://127\.0\.0\.1:\d+/db failed") as failure:
        await away.get("unknown").status()
    assert "secret" not in str(failure.value)
    async with asyncio.timeout(60), Worker(away, [], task_queue="away") as worker:
        assert worker.is_running


@on_sqlite
async def test_a_start_does_without_the_database_only_when_that_is_away(client, monkeypatch):
    monkeypatch.setattr(access, "SHORT_PATIENCE", 0)  # As on a machine that is very busy.
    database = reader_of(client).database
    assert await database.read_if_there(lambda _: "first use") == "first use"
    assert await database.read_if_there(lambda _: "a reader") is None
    assert await database.read_if_there(lambda _: "a start", is_patient=True) == "a start"
    assert await database.read_if_there(lambda connection: connection.exec_driver_sql("?"), is_patient=True) is None
    assert await database.read_if_there(lambda _: "a start", is_patient=True) is None
