"""Memory and feedback on SQLite's full-text search."""

import contextlib
import hashlib
import json
import math
import os
import sqlite3
import statistics
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from endstop import forks
from endstop.exceptions import ConfigError, EndstopError
from endstop.memory.interfaces import Episode
from endstop.memory.marks import unmarked
from endstop.memory.terms import terms
from endstop.records.data import clean, clip

FORMAT = 1
APPLICATION_ID = int.from_bytes(b"Ends")
SCHEMA = (
    "CREATE TABLE episodes (number INTEGER PRIMARY KEY, shelf TEXT NOT NULL, id TEXT NOT NULL, "
    "input TEXT NOT NULL, output TEXT NOT NULL, scores TEXT NOT NULL, score REAL, UNIQUE (shelf, id))",
    "CREATE VIRTUAL TABLE search USING fts5(shelf, terms, "
    "tokenize = \"porter unicode61 remove_diacritics 2 categories 'L* N* M*'\")",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT}",
)

KEPT_BYTES = 4_000
MOST_QUERY_TERMS = 200
CANDIDATES_PER_EXAMPLE = 5

# A lock for each file, so that one on a drive that hangs holds up no other.
_creating: dict[str, threading.Lock] = {}
forks.in_child(_creating.clear)


class SQLiteMemory:
    """Recalls the earlier runs whose input or output best matches the words of the new input.

    `scope` is the key of the trusted context that separates tenants, or None for one memory that all share.

    Raises:
        ConfigError: `path` or `scope` is invalid, or `limit` isn't from 1 to 1,000.
    """

    def __init__(self, path: str | os.PathLike[str], *, scope: str | None, limit: int = 5) -> None:
        self._episodes = _Episodes("memory", path, scope)
        self._limit = _checked_limit(limit)

    def recall(self, context: Mapping[str, Any], query: str) -> list[str]:
        """Return up to `limit` notes, each an earlier run's input and output, the most relevant first.

        Raises:
            ConfigError: `context` lacks the scope's key, or the file is another program's or in a newer format.
            EndstopError: The file can't be read or written.
        """
        found = self._episodes.find(context, query, self._limit)
        return [f"Input: {episode.input}\nOutput: {episode.output}" for episode in found]

    def store(self, context: Mapping[str, Any], episode: Episode) -> None:
        """Keep an episode, unless its `id` is already stored. It raises what `recall` does."""
        self._episodes.add(context, episode, found_by=(episode.input, episode.output))

    def forget(self, runs: Sequence[tuple[Mapping[str, Any], str]]) -> int:
        """Erase the episodes of deleted runs from the file, and return how many. It raises what `recall` does.

        Each run is given as its context, and the text with which the `id` of each of its episodes begins.
        """
        return self._episodes.remove(runs)


class SQLiteFeedback:
    """Of the earlier runs with the most similar input, gives those with the best mean score.

    `scope` is as for `SQLiteMemory`. A run with no score, or a mean not over `above`, is never an example.

    Raises:
        ConfigError: `path`, `scope` or `above` is invalid, or `limit` isn't from 1 to 1,000.
    """

    def __init__(self, path: str | os.PathLike[str], *, scope: str | None, limit: int = 3, above: float = 0.0) -> None:
        if not isinstance(above, int | float) or math.isnan(above):
            raise ConfigError(f"above= must be a number, not {above!r}.")
        self._episodes = _Episodes("feedback", path, scope)
        self._limit = _checked_limit(limit)
        self._above = above

    def examples(self, context: Mapping[str, Any], query: str) -> list[Episode]:
        """Return up to `limit` episodes with a similar input, the best mean score first.

        Raises:
            ConfigError: `context` lacks the scope's key, or the file is another program's or in a newer format.
            EndstopError: The file can't be read or written.
        """
        found = self._episodes.find(context, query, self._limit * CANDIDATES_PER_EXAMPLE, self._above)
        return sorted(found, key=lambda episode: -statistics.fmean(episode.scores.values()))[: self._limit]

    def store(self, context: Mapping[str, Any], episode: Episode) -> None:
        """Keep an episode, unless its `id` is already stored. It raises what `examples` does."""
        self._episodes.add(context, episode, found_by=(episode.input,))

    def forget(self, runs: Sequence[tuple[Mapping[str, Any], str]]) -> int:
        """Erase the episodes of deleted runs from the file, and return how many. It raises what `examples` does.

        Each run is given as its context, and the text with which the `id` of each of its episodes begins.
        """
        return self._episodes.remove(runs)


class _Episodes:
    """The SQLite file. A `shelf` is the rows of one use and one tenant. Each operation opens its own connection."""

    def __init__(self, use: str, path: str | os.PathLike[str], scope: str | None) -> None:
        if not isinstance(path, str | os.PathLike) or os.fspath(path) in ("", ":memory:"):
            raise ConfigError(f"The {use} needs the path of a file, not {path!r}.")
        if scope is not None and not (isinstance(scope, str) and scope):
            raise ConfigError(f"scope= is a key of the run's context, or None to share one {use}: not {scope!r}.")
        self._use = use
        self._path = Path(path).expanduser().absolute()
        self._scope = scope

    def add(self, context: Mapping[str, Any], episode: Episode, found_by: Sequence[str]) -> None:
        shelf = self._shelf(context)
        scores = {name: score for name, score in episode.scores.items() if math.isfinite(score)}
        score = statistics.fmean(scores.values()) if scores else None
        texts = clean(episode.id), clip(episode.input, KEPT_BYTES), clip(episode.output, KEPT_BYTES)
        words = " ".join(term for text in found_by for term in terms(unmarked(text)[0]))
        with self._open() as database:
            added = database.execute(
                "INSERT OR IGNORE INTO episodes VALUES (NULL, ?, ?, ?, ?, ?, ?)",
                (shelf, *texts, json.dumps(scores), score),
            )
            if added.rowcount:
                database.execute(
                    "INSERT INTO search (rowid, shelf, terms) VALUES (?, ?, ?)",
                    (added.lastrowid, shelf, words),
                )

    def find(self, context: Mapping[str, Any], query: str, limit: int, above: float | None = None) -> list[Episode]:
        """The most relevant first, and among equals the best-scored, then the newest."""
        shelf = self._shelf(context)
        wanted = list(dict.fromkeys(terms(query)))
        if len(wanted) > MOST_QUERY_TERMS:  # The question is usually at one end of a long input.
            wanted[MOST_QUERY_TERMS // 2 : -MOST_QUERY_TERMS // 2] = []
        if not wanted:
            return []
        any_term = " OR ".join(f'"{term}"' for term in wanted)
        with self._open() as database:
            rows = database.execute(
                "SELECT id, input, output, scores FROM search CROSS JOIN episodes ON number = search.rowid "
                "WHERE search MATCH :match AND episodes.shelf = :shelf "
                "AND (:above IS NULL OR score > :above) "
                "ORDER BY bm25(search, 0, 1), score DESC, number DESC LIMIT :limit",
                {
                    "match": f'shelf:"{shelf}" AND terms:({any_term})',
                    "shelf": shelf,
                    "above": above,
                    "limit": limit,
                },
            ).fetchall()
        return [Episode(id=row[0], input=row[1], output=row[2], scores=json.loads(row[3])) for row in rows]

    def remove(self, runs: Sequence[tuple[Mapping[str, Any], str]]) -> int:
        """From every shelf, since a deploy may have changed the scope, and no other run has these ids."""
        starts = {clean(start) for _, start in runs if start}
        lengths = set(map(len, starts))
        with self._open() as database:
            database.execute("PRAGMA secure_delete = ON")
            database.execute("BEGIN IMMEDIATE")
            rows = database.execute("SELECT number, id FROM episodes")
            numbers = [(number,) for number, id in rows if any(id[:length] in starts for length in lengths)]
            if numbers:
                database.executemany("DELETE FROM episodes WHERE number = ?", numbers)
                database.executemany("DELETE FROM search WHERE rowid = ?", numbers)
                # The index keeps a deleted row's words until it is merged, and free pages keep those of earlier merges.
                database.execute("INSERT INTO search (search) VALUES ('optimize')")
                database.commit()
                database.execute("VACUUM")
        return len(numbers)

    def _shelf(self, context: Mapping[str, Any]) -> str:
        tenant = None if self._scope is None else context.get(self._scope)
        if self._scope is not None and tenant in (None, ""):
            raise ConfigError(
                f"The {self._use} is scoped by {self._scope!r}, which this run's context lacks. "
                f"Start the run with context={{{self._scope!r}: ...}}."
            )
        try:  # As JSON, 1 and "1" differ.
            identity = json.dumps([self._use, self._scope, tenant], sort_keys=True)
        except TypeError as error:
            raise ConfigError(f"context[{self._scope!r}] must be JSON data: {error}.") from error
        return hashlib.sha256(identity.encode()).hexdigest()

    @contextlib.contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            # Closing a descriptor drops the locks of every thread on its file, so none may have any yet.
            lock = _creating.setdefault(os.path.realpath(self._path), threading.Lock())
            with lock, contextlib.suppress(FileExistsError):
                self._path.touch(mode=0o600, exist_ok=False)
            database = sqlite3.connect(self._path, timeout=20, isolation_level="IMMEDIATE")
            with contextlib.closing(database), database:
                if self._format(database) == 0:
                    self._create(database)
                yield database
        except (OSError, sqlite3.Error) as error:
            raise EndstopError(f"Can't use {self._path} for the {self._use}: {error}.") from error

    def _format(self, database: sqlite3.Connection) -> int:
        """The file's format, or 0 if it is still empty."""
        owner, version, tables = database.execute(
            "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if tables and owner != APPLICATION_ID:
            raise ConfigError(f"{self._path} is another program's database. Give the {self._use} its own file.")
        if version > FORMAT:
            raise ConfigError(f"{self._path} is in format {version}, and we read up to {FORMAT}. Upgrade Endstop.")
        return int(version) if tables else 0

    def _create(self, database: sqlite3.Connection) -> None:
        database.execute("BEGIN IMMEDIATE")
        if self._format(database) == 0:  # Another process may have got the lock first.
            for statement in SCHEMA:
                database.execute(statement)
        database.commit()


def _checked_limit(limit: int) -> int:
    if isinstance(limit, bool) or not isinstance(limit, int) or not 1 <= limit <= 1_000:
        raise ConfigError(f"limit= must be a whole number from 1 to 1000, not {limit!r}.")
    return limit
