"""Connections and transactions, and the little in which SQLite and PostgreSQL differ."""

import sqlite3
import time
from collections.abc import Callable
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy as sql
from sqlalchemy import Connection, Engine
from sqlalchemy.dialects import postgresql, sqlite

from endstop import forks
from endstop.database import urls
from endstop.exceptions import DatabaseError

T = TypeVar("T")

# The seconds for which SQLite waits for another process's transaction.
BUSY_PATIENCE = 20
# So that a thread gets its connection back from a server that has vanished. A URL may set any of these itself.
POSTGRES_DEFAULTS = {
    "connect_timeout": "5",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "25000",
    "application_name": "endstop",
}


class Lock(IntEnum):
    """PostgreSQL's advisory locks. The numbers are arbitrary, and unlikely to be an application's own."""

    SCHEMA = 0x656E64_01
    ERASING = 0x656E64_02
    ALLOWANCES = 0x656E64_03


def transact(url: str, work: Callable[[Connection], T], *, writes: bool) -> T:
    """A connection that has lain in the pool may be dead, so `work` gets one more try with a new one."""
    try:
        try:
            return _once(url, work, writes)
        except sql.exc.DBAPIError as error:
            if not error.connection_invalidated:
                raise
        return _once(url, work, writes)
    except (sql.exc.DBAPIError, sqlite3.Error, OSError) as error:
        # SQLAlchemy's own message would quote the statement.
        cause = str(getattr(error, "orig", error)).strip().partition("\n")[0]
        raise DatabaseError(f"The database {urls.name_of(url)} failed: {cause}") from error


def scrub(url: str) -> bool:
    """Leave nothing that was deleted in SQLite's files, and return whether that could be done.

    Its log keeps old pages, and a page keeps traces of the rows that were moved out of it.
    """
    try:
        with _engine(url).connect() as connection:
            connection.exec_driver_sql("VACUUM")
            return not connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").scalar()
    except (sql.exc.DBAPIError, sqlite3.Error, OSError):
        return False


def lock(connection: Connection, which: Lock, *, is_shared: bool = False) -> None:
    """Hold a lock until the transaction ends. On SQLite, one that writes has the whole file to itself already."""
    if connection.dialect.name == "postgresql":
        connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock{'_shared' if is_shared else ''}({which.value})")


def hold_still(connection: Connection) -> None:
    """Have all the statements of a transaction see the same rows, as on SQLite they do anyway. Call it first."""
    if connection.dialect.name == "postgresql":
        connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")


def insert(connection: Connection, table: sql.Table) -> postgresql.Insert | sqlite.Insert:
    """Return an `INSERT` that can say what to do on a conflict."""
    return postgresql.insert(table) if connection.dialect.name == "postgresql" else sqlite.insert(table)


def _once(url: str, work: Callable[[Connection], T], writes: bool) -> T:
    with _engine(url).connect() as connection:
        if url.startswith(urls.SQLITE):
            # A transaction that began by reading would fail at once, and not wait, if another wrote meanwhile.
            connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")
        value = work(connection)
        connection.commit()
        return value


@cache
def _engine(url: str) -> Engine:
    """`access.THREADS` bounds the connections, so the pool itself never makes anyone wait."""
    options: dict[str, Any] = {"pool_size": 0, "poolclass": sql.QueuePool, "hide_parameters": True}
    if url.startswith(urls.SQLITE):
        path = Path(url.removeprefix(urls.SQLITE))
        engine = sql.create_engine("sqlite://", creator=lambda: _open_sqlite(path), **options)
    else:
        address = sql.make_url(url)
        engine = sql.create_engine(address.set(query={**POSTGRES_DEFAULTS, **address.query}), **options)
        sql.event.listen(engine, "connect", _set_up_postgres)
    forks.renew_in_child(engine, lambda inherited: inherited.dispose(close=False))
    return engine


def _open_sqlite(path: Path) -> sqlite3.Connection:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(mode=0o600)
    connection = sqlite3.connect(path, timeout=BUSY_PATIENCE, isolation_level=None, check_same_thread=False)
    give_up_at = time.monotonic() + BUSY_PATIENCE
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            break
        except sqlite3.OperationalError as error:  # Of two processes that set this at once, SQLite refuses one.
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > give_up_at:
                raise
            time.sleep(0.02)
    connection.execute("PRAGMA secure_delete = ON")
    return connection


def _set_up_postgres(connection: Any, _: object) -> None:
    """A process that is frozen in the middle of a transaction must not keep its locks."""
    connection.execute("SET idle_in_transaction_session_timeout = '30s'")
    connection.commit()
