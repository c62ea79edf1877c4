"""Walking, decoding and searching the files under one root.

A search runs this file as a program, since only a process can be stopped in the middle of a regular
expression. So it imports nothing but the standard library.
"""

import codecs
import faulthandler
import fnmatch
import io
import itertools
import json
import os
import re
import stat
import sys
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

CLUTTER = {".git", ".hg", ".svn", "node_modules", "__pycache__", ".tox"}
CLUTTER |= {".mypy_cache", ".pytest_cache", ".ruff_cache", ".hypothesis"}

# UTF-32's marks come first, because one of them starts like UTF-16's.
MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8-sig": (codecs.BOM_UTF8,),
}
SEARCHED_AT_ONCE = 1_000_000
HIT_WIDTH = 240


class NotTextError(OSError):
    """The message completes "PATH is ..."."""


class Piece(NamedTuple):
    """A line, or a part of one that is too long. Both numbers count from 1."""

    line: int
    column: int
    text: str


def locate(root: Path, path: str | Path) -> Path | None:
    """Where `path` really is, or None if that is outside `root`."""
    # First leniently, so that no error tells what exists outside. Then strictly, since the lenient way
    # gives up at a loop of links and leaves the rest of the path unresolved.
    for strict in (False, True):
        real = Path(os.path.realpath(root / path, strict=strict))
        if not real.is_relative_to(root):
            return None
    return real


def is_clutter(folder: Path) -> bool:
    return folder.name in CLUTTER or os.path.lexists(folder / "pyvenv.cfg")


def walk(start: Path) -> Iterator[Path]:
    """Everything under `start`, shallowest first. Links and clutter are named but not entered."""
    if not start.is_dir():
        yield start
    folders = deque([start])
    while folders:
        folder = folders.popleft()
        try:
            with os.scandir(folder) as listing:
                entries = sorted((entry.name, entry.is_dir(follow_symlinks=False)) for entry in listing)
        except OSError:
            continue
        for name, is_folder in entries:
            yield folder / name
            if is_folder and not is_clutter(folder / name):
                folders.append(folder / name)


def matches(path: Path, glob: str, *bases: Path) -> bool:
    """Whether `glob` fits the file's name, or its path from any of `bases`."""
    names = [path.name, *(path.relative_to(base).as_posix() for base in bases)]
    globs = {glob, glob.replace("**/", "")}
    return any(fnmatch.fnmatchcase(name, g.removeprefix("./")) for name in names for g in globs)


def pieces(path: Path, width: int) -> Iterator[Piece]:
    """The text of a file, in bounded memory however large it is."""
    mode = path.lstat().st_mode
    if not stat.S_ISREG(mode):  # Opening a pipe would wait for a writer.
        raise NotTextError("a folder" if stat.S_ISDIR(mode) else "not a regular file")
    with path.open("rb") as file:
        encoding = _encoding(file.read(65_536))
        if encoding is None:
            raise NotTextError(f"a binary file of {path.stat().st_size} bytes")
        file.seek(0)
        with io.TextIOWrapper(file, encoding, errors="replace") as reader:
            line = column = 1
            while text := reader.readline(width):
                if column == 1 or text != "\n":
                    yield Piece(line, column, text.removesuffix("\n"))
                line, column = (line + 1, 1) if text.endswith("\n") else (line, column + len(text))


def _encoding(start: bytes) -> str | None:
    """A guess from the first bytes of a file. None means that it isn't text."""
    for encoding, marks in MARKS.items():
        if start.startswith(marks):
            return encoding
    if b"\0" in start:
        for encoding in ("utf-16-le", "utf-16-be"):
            text = "".join(start.decode(encoding, "ignore").split())
            if text.isprintable() and sum(map(str.isascii, text)) > len(text) / 2:
                return encoding
        return None
    # UTF-8 may have a few invalid bytes. If every byte outside ASCII is invalid, it is probably cp1252.
    text = codecs.getincrementaldecoder("utf-8")("replace").decode(start)
    return "cp1252" if "\ufffd" in text and text.replace("\ufffd", "").isascii() else "utf-8"


def search(root: Path, start: Path, pattern: re.Pattern[str], glob: str) -> Iterator[str]:
    """One hit for each line that matches."""
    for path in walk(start):
        try:
            if not matches(path, glob, root, start) or (real := locate(root, path)) is None:
                continue
            for piece in pieces(real, SEARCHED_AT_ONCE):
                if match := pattern.search(piece.text):
                    yield f"{path.relative_to(root).as_posix()}:{_hit(piece, match.start())}"
        except OSError:
            continue


def _hit(piece: Piece, at: int) -> str:
    if len(piece.text) <= HIT_WIDTH:
        return f"{piece.line}: {piece.text}"
    first = max(at - HIT_WIDTH // 3, 0)
    return f"{piece.line} (column {piece.column + first}): {piece.text[first : first + HIT_WIDTH]}"


def main() -> None:
    """Read a search as JSON, and print each hit as a line of JSON."""
    job = json.load(sys.stdin)
    # This watchdog needs no help from the interpreter, nor from a parent that may be dead by then.
    faulthandler.dump_traceback_later(job["seconds"], exit=True)
    pattern = re.compile(job["pattern"], job["flags"])
    hits = search(Path(job["root"]), Path(job["start"]), pattern, job["glob"])
    for hit in itertools.islice(hits, job["offset"], job["offset"] + job["most"]):
        print(json.dumps(hit), flush=True)


if __name__ == "__main__":
    main()
