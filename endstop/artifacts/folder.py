"""Artifacts in a folder. It may be a network drive, on which any call can hang for good."""

import contextlib
import errno
import os
import re
import tempfile
from collections.abc import Callable, Container, Iterator
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import TypeVar
from weakref import WeakValueDictionary

from endstop.artifacts.errors import StoreRefusedError, StoreUnavailableError
from endstop.artifacts.keys import KEY, MARK, checked, checked_mark, cutoff, is_spared
from endstop.artifacts.progress import Progress, watched
from endstop.threads import Threads

T = TypeVar("T")

# For each folder, and for one path in it.
MOST_THREADS = 64
MOST_THREADS_FOR_A_PATH = 4
# An artifact is read and written in pieces of this size, each of which shows that the drive is alive.
PIECE = 2**20
# No wait mends these, unlike a full disk or a stale handle.
REFUSALS = {errno.EACCES, errno.EPERM, errno.EROFS, errno.ELOOP, errno.ENAMETOOLONG}
REFUSALS |= {errno.ENOTDIR, errno.EISDIR, errno.EEXIST}
UNFINISHED = re.compile(rf"{KEY.pattern}\.\w+\.tmp")

# By the folder, since a client opens its store anew for each use. A thread that hangs keeps its pool here.
_pools: WeakValueDictionary[Path, Threads] = WeakValueDictionary()


class FolderStore:
    """One file for each artifact, which only its owner can read."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._threads = _pools.setdefault(folder, Threads("endstop-store", MOST_THREADS, MOST_THREADS_FOR_A_PATH))

    async def put(self, key: str, data: bytes) -> None:
        await self._on(checked(key), partial(self._write, data))

    async def get(self, key: str) -> bytes | None:
        return await self._on(checked(key), _read)

    async def has(self, key: str) -> bool:
        return await self._on(checked(key), lambda file, _: file.exists())

    async def delete(self, key: str) -> None:
        await self._on(checked(key), lambda file, _: file.unlink(missing_ok=True))

    async def mark(self, path: str) -> None:
        await self._on(checked_mark(path), lambda mark, _: self._touch(mark))

    async def marks(self, folder: str) -> list[str]:
        return await self._on(folder, lambda found, _: _marks_in(found))

    async def delete_mark(self, path: str) -> None:
        await self._on(checked_mark(path), lambda mark, _: _remove(mark))

    async def paths(self) -> list[str]:
        found = await self._on("", lambda folder, progress: list(_paths_in(folder, progress)), is_endless=True)
        return [path for path in found if not UNFINISHED.fullmatch(path)]

    async def expire(self, older_than: timedelta, keep: Container[str] = ()) -> int:
        return await self._on("", partial(_sweep, cutoff(older_than).timestamp(), keep), is_endless=True)

    async def _on(self, path: str, work: Callable[[Path, Progress], T], *, is_endless: bool = False) -> T:
        try:
            async with watched(str(self.folder), is_endless=is_endless) as progress:
                return await self._threads.run(partial(work, self.folder / path, progress), subject=path)
        except OSError as error:
            cause = error.strerror or repr(error)
            if error.errno in REFUSALS:
                raise StoreRefusedError(f"The artifact store {self.folder} can't be used: {cause}.") from error
            raise StoreUnavailableError(f"The artifact store {self.folder} failed: {cause}.") from error

    def _touch(self, mark: Path) -> None:
        for tries_left in (2, 1, 0):
            try:
                self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                for folder in (mark.parent.parent, mark.parent):
                    folder.mkdir(mode=0o700, exist_ok=True)
                mark.touch(mode=0o600)
                return
            except (FileNotFoundError, FileExistsError):  # The folder went with its last mark just now.
                if not tries_left:
                    raise

    def _write(self, data: bytes, target: Path, progress: Progress) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, name = tempfile.mkstemp(prefix=f"{target.name}.", suffix=".tmp", dir=self.folder)
        try:
            with os.fdopen(descriptor, "wb") as file:
                for start in range(0, len(data), PIECE):
                    file.write(memoryview(data)[start : start + PIECE])
                    file.flush()
                    os.fsync(descriptor)  # For each piece, or a slow drive would do all its work in one silent call.
                    progress.moved()
            Path(name).replace(target)
        finally:
            Path(name).unlink(missing_ok=True)


def _read(path: Path, progress: Progress) -> bytes | None:
    pieces = []
    try:
        with path.open("rb") as file:
            while piece := file.read1(PIECE):
                pieces.append(piece)
                progress.moved()
    except FileNotFoundError:
        return None
    return b"".join(pieces)


def _marks_in(folder: Path) -> list[str]:
    try:
        return [each.name for each in folder.iterdir() if KEY.fullmatch(each.name)]
    except FileNotFoundError:
        return []


def _remove(mark: Path) -> None:
    mark.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # It has other marks.
        mark.parent.rmdir()


def _paths_in(folder: Path, progress: Progress) -> Iterator[str]:
    """Those of the artifacts, of the files that were left half written, and of the marks."""

    def names_in(parent: Path) -> list[str]:
        names = []
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(parent) as entries:
            for entry in entries:
                progress.moved()
                names.append(entry.name)
        return names

    yield from (name for name in names_in(folder) if KEY.fullmatch(name) or UNFINISHED.fullmatch(name))
    for index in ("by-key", "by-holder"):
        for group in names_in(folder / index):
            yield from filter(MARK.fullmatch, (f"{index}/{group}/{name}" for name in names_in(folder / index / group)))


def _sweep(before: float, keep: Container[str], folder: Path, progress: Progress) -> int:
    count = 0
    for path in _paths_in(folder, progress):
        progress.moved()
        with contextlib.suppress(FileNotFoundError):  # Another sweep got there first.
            if not is_spared(path, keep) and (folder / path).stat().st_mtime < before:
                (_remove if MARK.fullmatch(path) else Path.unlink)(folder / path)
                count += bool(KEY.fullmatch(path))
    return count
