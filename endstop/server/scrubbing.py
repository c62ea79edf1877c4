"""Clearing the local server's file of what has been deleted. That can be done only while the server is stopped."""

import logging
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

log = logging.getLogger("endstop")

# Writing the whole file anew takes a while, so it is done only if a deletion has left this mark in the folder.
MARK = "scrub-at-stop"
TEXT_INDEXES = "SELECT name FROM sqlite_master WHERE sql LIKE 'CREATE VIRTUAL TABLE%USING fts5%'"


def ask_for(folder: Path) -> None:
    with suppress(OSError):  # The folder has been removed, and the text with it.
        (folder / MARK).touch()


def scrub_if_asked(database: Path) -> None:
    """The log keeps old pages, a page keeps traces of rows that were moved, and a text index keeps deleted labels."""
    if not ((mark := database.with_name(MARK)).exists() and database.exists()):
        return
    try:
        with closing(sqlite3.connect(database, isolation_level=None)) as connection:
            for (index,) in connection.execute(TEXT_INDEXES).fetchall():
                connection.execute(f"""INSERT INTO "{index}" ("{index}") VALUES ('rebuild')""")
            connection.execute("VACUUM")
            is_busy = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
        if is_busy:
            raise sqlite3.OperationalError("another program has it open")
        mark.unlink()
    except (sqlite3.Error, OSError) as error:
        log.warning("%s may hold the text of deleted runs until the server is next stopped: %s.", database, error)
