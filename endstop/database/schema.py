"""Making a database fit for use: its schema is brought up to date, and it is tied to one Temporal namespace.

Each file in `migrations/versions` is one version, and its name begins with that version's number. A released one is
never edited.
"""

import uuid
from functools import partial
from pathlib import Path

import sqlalchemy as sql
from sqlalchemy import Connection

from endstop import forks
from endstop.database import (
    engines,
    ledger,  # noqa: F401
    notification_tables,  # noqa: F401 - It adds to the metadata.
    quota_tables,  # noqa: F401
    urls,
)
from endstop.database.tables import VERSION_TABLE, owner
from endstop.exceptions import ConfigError

MIGRATIONS = Path(__file__).parent / "migrations"
VERSIONS = sorted(file.name.partition("_")[0] for file in (MIGRATIONS / "versions").glob("[0-9]*.py"))

# Alembic keeps the migration that is under way in its own module.
_one_at_a_time = forks.Lock()


def prepare(url: str, namespace: str, namespace_id: str) -> str:
    """Return the database's id. Any number of processes may call this at once."""
    found = engines.transact(url, partial(_owner_if_current, url), writes=False)
    if found is None:
        with _one_at_a_time:
            found = engines.transact(url, partial(_upgrade, url, namespace, namespace_id), writes=True)
    id, its_namespace, its_namespace_id = found
    is_of_another_server = its_namespace_id and namespace_id and its_namespace_id != namespace_id
    if its_namespace != namespace or is_of_another_server:
        where = "of another Temporal server" if its_namespace == namespace else f"and this process uses {namespace!r}"
        raise ConfigError(
            f"The database {urls.name_of(url)} belongs to the namespace {its_namespace!r} {where}. Give each namespace "
            "a database of its own. If the runs have moved for good, run `endstop database adopt`."
        )
    return id


def adopt(url: str, namespace: str, namespace_id: str) -> None:
    """Tie the database to this namespace, in place of the one that it had."""

    def tie(connection: Connection) -> None:
        _upgrade(url, namespace, namespace_id, connection)
        connection.execute(owner.update().values(namespace=namespace, namespace_id=namespace_id))

    with _one_at_a_time:
        engines.transact(url, tie, writes=True)


def version_of(connection: Connection) -> str | None:
    if not sql.inspect(connection).has_table(VERSION_TABLE):
        return None
    return connection.scalar(sql.select(sql.column("version_num", sql.Text)).select_from(sql.table(VERSION_TABLE)))


def _owner_if_current(url: str, connection: Connection) -> tuple[str, str, str] | None:
    version = version_of(connection)
    if version is not None and version not in VERSIONS:
        raise ConfigError(
            f"The database {urls.name_of(url)} has version {version} of the schema, and this Endstop knows only those "
            f"up to {VERSIONS[-1]}. Upgrade Endstop here."
        )
    return _owner(connection) if version == VERSIONS[-1] else None


def _upgrade(url: str, namespace: str, namespace_id: str, connection: Connection) -> tuple[str, str, str]:
    """It is one transaction, so a process that dies in it leaves the schema as it was."""
    engines.lock(connection, engines.Lock.SCHEMA)
    if found := _owner_if_current(url, connection):  # Another process was first.
        return found
    from alembic import command, config

    settings = config.Config(attributes={"connection": connection})
    settings.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    command.upgrade(settings, "head")
    if not (found := _owner(connection)):
        found = uuid.uuid4().hex[:12], namespace, namespace_id
        connection.execute(owner.insert().values(found))
    return found


def _owner(connection: Connection) -> tuple[str, str, str] | None:
    row = connection.execute(sql.select(owner)).first()
    return (row.id, row.namespace, row.namespace_id) if row else None
