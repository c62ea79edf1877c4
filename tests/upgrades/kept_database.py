"""A small database of each release, with what that release read of it. The model is scripted, and all else is real.

`python -m tests.upgrades.kept_database VERSION` has the release leave one. It overwrites nothing.
"""

import json
import lzma
import sqlite3
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime
from hashlib import sha256
from pathlib import Path
from unittest import mock

import sqlalchemy as sql
from alembic import command, config
from temporalio.converter import DataConverter, DefaultFailureConverterWithEncodedAttributes

from endstop import Client
from endstop.database import engines, schema, tables, urls
from endstop.quotas import store
from examples.encryption import AesGcmCodec
from tests.support.runs import journal
from tests.upgrades.release_user import dump

FOLDER = Path(__file__).parent / "databases"
FILES = ("endstop.db.xz", "read.json.xz", "migrations.json")
GROUPINGS = (None, "tenant", "plan", "agent", "model", "ending", "day")


def connect(url, key=b"1", **options):
    """A kept database is sealed by the first key."""
    failures = DefaultFailureConverterWithEncodedAttributes
    converter = replace(DataConverter.default, payload_codec=AesGcmCodec(key * 32), failure_converter_class=failures)
    return Client.connect(**{"database": url, "data_converter": converter, "task_queue": "endstop"} | options)


def migrations():
    """The digest of each migration's text, under its file's name."""
    files = sorted((schema.MIGRATIONS / "versions").glob("[0-9]*.py"))
    return {file.name: sha256(file.read_text("utf-8").encode()).hexdigest() for file in files}


def released_migrations(version):
    return json.loads((FOLDER / version / "migrations.json").read_text())


def read_by_release(version):
    return json.loads(lzma.decompress((FOLDER / version / "read.json.xz").read_bytes()))


def unpack(version, path):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(lzma.decompress((FOLDER / version / "endstop.db.xz").read_bytes()))
    return path


def give_to(path, namespace):
    """As `endstop database adopt` does, but without bringing the schema up to date."""
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("UPDATE endstop_owner SET namespace = ?, namespace_id = ''", [namespace])


def copy(path, url):
    """Make an empty database what the SQLite file is: with the schema of its release, and its rows."""

    def work(target):
        settings = config.Config(attributes={"connection": target})
        settings.set_main_option("script_location", str(schema.MIGRATIONS).replace("%", "%%"))
        command.upgrade(settings, schema.version_of(source))
        theirs, ours = sql.MetaData(), sql.MetaData()
        theirs.reflect(source)
        ours.reflect(target)
        for name in theirs.tables.keys() - {tables.VERSION_TABLE}:
            for row in source.execute(sql.select(theirs.tables[name])).mappings():
                # A None would be written as JSON's null, and SQLite's times have no zone.
                given = {column: value for column, value in row.items() if value is not None}
                times = {column: at.replace(tzinfo=UTC) for column, at in given.items() if isinstance(at, datetime)}
                target.execute(ours.tables[name].insert().values(given | times))

    with sql.create_engine(f"sqlite:///{path}", poolclass=sql.NullPool).connect() as source:
        engines.transact(urls.chosen(None, url), work, writes=True)


async def read(client, left_at, turns):
    """All that a client reads of a database whose runs Temporal no longer has. `turns` has pairs of ids."""

    class Then(datetime):
        """What is used of a quota counts only for a while."""

        @classmethod
        def now(cls, tz=None):
            return datetime.fromisoformat(left_at).astimezone(tz)

    async def listed(**wanted):
        return [each.id async for each in client.list(**wanted)]

    with mock.patch.object(store, "datetime", Then):
        quotas = dump(await client.quotas())
    listing = [each async for each in client.list()]
    return {
        "left_at": left_at,
        "listing": dump(listing),
        "searches": [await listed(labels={"tenant": "acme"}), await listed(failed=True), await listed(agent="reader")],
        "runs": {each.id: await read_run(client.get(each.id)) for each in listing if each.ended_at},
        "turns": [[id, each, await read_run(client.conversation(id, "front").turn(each))] for id, each in turns],
        "ledger": {str(by): dump(await client.usage(by=by)) for by in GROUPINGS},
        "quotas": quotas,
        "notifications": dump([each async for each in client.failed_notifications()]),
    }


async def read_run(run):
    result, status = dump([await run.result(), await run.status()])
    lists = {"events": await journal(run), "transcript": await run.transcript(), "effects": await run.effects()}
    return {"result": result, "status": status} | {name: dump(records) for name, records in lists.items()}


if __name__ == "__main__":
    import sys

    from tests.upgrades.database_scene import main

    main(*sys.argv[1:])
