"""The results file: one row for each ended run, and the only record that a batch resumes from."""

import os
import shutil
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import filelock
from pydantic import ValidationError
from pydantic_core import to_json

from endstop.batch import identity, parts
from endstop.batch.items import Item, loaded
from endstop.batch.receipt import Receipt, Tally
from endstop.exceptions import ConfigError, EndstopError
from endstop.records import ids
from endstop.records.data import Data
from endstop.records.lines import on_one_line
from endstop.records.result import AgentResult, CutShort
from endstop.records.usage import Usage

ROW_START = b'{"run_id":"' + ids.BATCH_PREFIX.encode()
START_ANEW = "Write to another file, or delete this one to start anew."


class Row(Data):
    """As much of a row as resuming needs."""

    run_id: str
    id: str
    ending: str
    usage: Usage
    duration_ms: int
    scores: dict[str, float] = {}  # noqa: RUF012
    cut_short: tuple[CutShort, ...] = ()


class Results:
    """Every row holds the batch's id. Until there is a row, a small file beside the results holds it."""

    def __init__(self, path: Path, agent_id: str, items: Sequence[Item]) -> None:
        self.batch = ""
        self.is_resumed = False
        self._path, self._note = path, _beside(path, ".batch")
        self._agent_id, self._items = agent_id, {item.id: item for item in items}
        self._done: dict[str, Row] = {}
        self._tally = Tally()
        self._with_paths: list[tuple[str, Row]] = []

    @property
    def is_empty(self) -> bool:
        return not self._done

    def to_retry(self, *, failed: bool, cut_short: bool) -> list[Row]:
        rows = self._done.values()
        return [row for row in rows if (failed and row.ending != "success") or (cut_short and row.cut_short)]

    def unfinished(self) -> list[Item]:
        return [item for item in self._items.values() if item.id not in self._done]

    def receipt(self) -> Receipt:
        return self._tally.receipt(self.batch, len(self._items))

    def append(self, item: Item, result: AgentResult[Any]) -> None:
        row = _line(self.batch, item, result)
        with _writing(self._path, EndstopError), self._path.open("ab") as file:
            file.write(row + b"\n")
            # The first row must be on disk before the id's file is deleted. A later one can be fetched again.
            if self.is_empty:
                file.flush()
                os.fsync(file.fileno())
                self._note.unlink(missing_ok=True)
        self._count(Row.model_validate_json(row))

    def replace(self, results: Mapping[str, AgentResult[Any]]) -> None:
        """Put these in place of the rows with their ids. The file changes at once, or not at all."""
        real, skipped = Path(os.path.realpath(self._path)), self._tally.skipped
        with _writing(self._path, EndstopError):
            with real.open("rb") as old, (fresh := _beside(real, ".new")).open("wb") as new:
                shutil.copymode(real, fresh)
                for line in old:
                    if (row := _row(line)) and row.id in results:
                        line = _line(self.batch, self._items[row.id], results[row.id]) + b"\n"
                        self._done[row.id] = Row.model_validate_json(line)
                    new.write(line)
                new.flush()
                os.fsync(new.fileno())
            fresh.replace(real)
        self._tally = Tally()
        self._tally.skipped = skipped
        for row in self._done.values():
            self._count(row)

    def skip(self, item: Item, reason: str) -> None:
        self._tally.skipped[item.id] = reason

    async def check_files(self) -> None:
        """Refuse a row whose file has changed. Each is read in turn, and let go."""
        for place, row in self._with_paths:
            await parts.READING.run(partial(self._check_input, place, row))

    def abandon(self) -> None:
        """Forget a batch that has no rows, so that the next one has new runs."""
        self._note.unlink(missing_ok=True)

    def load(self) -> None:
        """Take in the rows that are there. Nothing is changed until all of them have proved to be ours."""
        if self._path.exists():
            whole, tail = self._read()
            if self.is_empty and self._note.exists() and (batch := ids.batch_id_of(self._note.read_text())):
                self._adopt(batch)
            if tail:
                self._mend(whole)
        self.is_resumed = bool(self.batch)
        if not self.batch:
            self.batch = ids.new_batch_id(self._agent_id, uuid.uuid4())
            with self._note.open("w") as note:
                note.write(self.batch + "\n")
                note.flush()
                os.fsync(note.fileno())
        self._path.open("ab").close()

    def _read(self) -> tuple[int, bool]:
        """How many bytes the whole rows take, and whether the last line lacks its end."""
        whole, line = 0, b"\n"
        with self._path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if row := _row(line):
                    self._take(number, row)
                elif _is_torn(line):
                    break
                elif line.strip():
                    fix = "Write to another file." if self.is_empty else "Delete that line to have it redone."
                    raise ConfigError(f"Line {number} of {self._path} isn't a batch's result. {fix}")
                whole += len(line)
        return whole, not line.endswith(b"\n")

    def _take(self, number: int, row: Row) -> None:
        place = f"Line {number} of {self._path}"
        self._adopt(ids.batch_id_of(row.run_id) or "")
        if not (item := self._items.get(row.id)):
            raise ConfigError(
                f"{place} has the id {row.id!r:.80}, which none of these inputs has: "
                f"the file belongs to another batch. {START_ANEW}"
            )
        if parts.has_paths(item.input):
            self._with_paths.append((place, row))
        else:
            self._check_input(place, row)
        if row.id in self._done:
            raise ConfigError(f"{place} repeats the id {row.id!r:.80}. Delete that line.")
        self._count(row)

    def _check_input(self, place: str, row: Row) -> None:
        try:
            item = loaded(self._items[row.id])
        except ConfigError as error:
            raise ConfigError(f"{place} is the result of a file that has changed. Delete that line. {error}") from None
        if ids.numbered_row_id(row.run_id, 1) != identity.of_run(self.batch, item):
            raise ConfigError(
                f"{place} is the result of another input or context than the id {row.id!r:.80} has now. "
                "Delete that line to run the new one, or write to another file."
            )

    def _adopt(self, batch: str) -> None:
        if not batch.startswith(self._agent_id):
            raise ConfigError(
                f"{self._path} belongs to another batch: its agent, model, instructions, tools or task queue "
                f"differed. {START_ANEW}"
            )
        if self.batch not in ("", batch):
            raise ConfigError(f"{self._path} holds the rows of several batches. {START_ANEW}")
        self.batch = batch

    def _mend(self, whole: int) -> None:
        """Drop half a row, or end a whole one."""
        with self._path.open("r+b") as file:
            if file.seek(0, os.SEEK_END) > whole:
                file.truncate(whole)
            else:
                file.write(b"\n")

    def _count(self, row: Row) -> None:
        self._done[row.id] = row
        self._tally.add(row.ending, row.usage, row.duration_ms, row.scores, is_cut_short=bool(row.cut_short))


@contextmanager
def open_results(path: Path, agent_id: str, items: Sequence[Item]) -> Iterator[Results]:
    """The file, locked against other batches. The system frees the lock of one that was killed."""
    with _writing(path, ConfigError):
        if path.exists() and not path.is_file():
            raise ConfigError(f"{path} isn't a regular file, so a batch couldn't resume from it.")
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(_beside(path, ".lock"))
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise ConfigError(f"Another batch is writing {path}. Wait for it, or stop it first.") from None
    try:
        results = Results(path, agent_id, items)
        with _writing(path, ConfigError):
            results.load()
        yield results
    finally:
        lock.release()


def _line(batch: str, item: Item, result: AgentResult[Any]) -> bytes:
    head = {"run_id": result.run_id, "id": item.id, "input": parts.recorded(item.input), "context": item.context}
    row = head | {"ending": result.ending} | dict(result)
    if isinstance(item.input, parts.PastRun):  # A row is known by its `run_id`, and a fork's doesn't name its batch.
        row |= {"run_id": identity.of_run(batch, item), "fork_id": result.run_id}
    return on_one_line(to_json(row, inf_nan_mode="null").decode()).encode()


def _row(line: bytes) -> Row | None:
    try:
        row = Row.model_validate_json(line)
    except ValidationError:
        return None
    return row if ids.batch_id_of(row.run_id) else None


def _is_torn(line: bytes) -> bool:
    """Whether this is a row that a crash cut short. After a power cut, what wasn't written may read as zeros."""
    return not line.endswith(b"\n") and ROW_START.startswith(line.rstrip(b"\0")[: len(ROW_START)])


def _beside(path: Path, suffix: str) -> Path:
    """Beside the file itself, whichever link names it."""
    real = Path(os.path.realpath(path))
    return real.with_name(f".{real.name}{suffix}")


@contextmanager
def _writing(path: Path, kind: type[EndstopError]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise kind(f"Can't write {path}: {error.strerror}. Mend that, and run it again.") from error
