"""Walking, decoding and searching the files under one root.

A search runs this file as a program, since only a process can be stopped in the middle of a regular
expression. So of Endstop it imports only `files/encodings.py`.
"""

import contextlib
import faulthandler
import fnmatch
import io
import itertools
import json
import os
import re
import stat
import sys
import types
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pathspec import GitIgnoreSpec

if __name__ == "__main__":
    # The real package would import the whole library, which takes longer than most searches.
    sys.modules["endstop"] = types.ModuleType("endstop")
    sys.modules["endstop"].__path__ = [str(Path(__file__).parents[1])]

from endstop.files import encodings

CLUTTER = {".git", ".hg", ".svn", "node_modules", "__pycache__", ".tox"}
CLUTTER |= {".mypy_cache", ".pytest_cache", ".ruff_cache", ".hypothesis"}

SECRET_FOLDERS = {".ssh", ".aws", ".gnupg", ".kube"}
SECRET_FILE = re.compile(
    r"""
      .*\.env | \.env[.-].* | \.(envrc|netrc|npmrc|pypirc|pgpass|git-credentials)
    | id_(rsa|dsa|ecdsa|ed25519) | .*\.(pem|key|p12|pfx|tfstate|tfvars)
    | (secrets?|credentials|service[-_]?account)\.(json|ya?ml|toml)
    """,
    re.VERBOSE | re.IGNORECASE,
)
BACKUP = re.compile(r"(~|\.(bak|backup|old|orig))$")
TEMPLATES = (".example", ".sample", ".template", ".dist")

# Each folder's ignore file, the outermost first.
Rules = tuple[tuple[Path, GitIgnoreSpec], ...]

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


def is_secret(root: Path, path: Path) -> bool:
    """Whether the name says that this holds credentials."""
    if SECRET_FOLDERS.intersection(path.relative_to(root).as_posix().lower().split("/")):
        return True
    if path.parts[-2:] == (".git", "config"):  # A remote's URL may hold a token.
        return True
    name = BACKUP.sub("", path.name)
    return bool(SECRET_FILE.fullmatch(name)) and not name.endswith(TEMPLATES) and not os.path.isdir(path)  # noqa: PTH112


def walk(root: Path, start: Path) -> Iterator[Path]:
    """What is under `start` and neither ignored nor secret, shallowest first. Links and clutter are not entered."""
    if not start.is_dir():
        yield start
        return
    folders = deque([(start, _rules_above(root, start))])
    while folders:
        folder, rules = folders.popleft()
        rules += _rules_in(folder)
        try:
            with os.scandir(folder) as listing:
                entries = sorted((entry.name, entry.is_dir(follow_symlinks=False)) for entry in listing)
        except OSError:
            continue
        for name, is_folder in entries:
            if is_secret(root, path := folder / name) or _is_ignored(rules, path, is_folder):
                continue
            yield path
            if is_folder and not is_clutter(path):
                folders.append((path, rules))


def _rules_above(root: Path, start: Path) -> Rules:
    """An ignored folder that is asked for by name is free of the rules that hid it."""
    rules: Rules = ()
    folder = root
    for name in start.relative_to(root).parts:
        rules += _rules_in(folder)
        if _is_ignored(rules, folder := folder / name, True):
            rules = ()
    return rules


def _rules_in(folder: Path) -> Rules:
    patterns: list[Any] = []
    with contextlib.suppress(OSError):
        for piece in pieces(folder / ".gitignore", SEARCHED_AT_ONCE):
            with contextlib.suppress(ValueError, re.error):  # Git too passes over a malformed line.
                patterns += GitIgnoreSpec.from_lines([piece.text]).patterns
    return ((folder, GitIgnoreSpec(patterns)),) if patterns else ()


def _is_ignored(rules: Rules, path: Path, is_folder: bool) -> bool:
    for folder, spec in reversed(rules):
        verdict = spec.check_file(path.relative_to(folder).as_posix() + "/" * is_folder).include
        if verdict is not None:
            return verdict
    return False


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
        encoding = encodings.of_stream(file)
        if encoding is None:
            raise NotTextError(f"a binary file of {path.stat().st_size} bytes")
        file.seek(0)
        with io.TextIOWrapper(file, encoding, errors="replace") as reader:
            yield from pieces_of(reader, width)


def pieces_of(reader: io.TextIOBase, width: int) -> Iterator[Piece]:
    line = column = 1
    while text := reader.readline(width):
        if column == 1 or text != "\n":
            yield Piece(line, column, text.removesuffix("\n"))
        line, column = (line + 1, 1) if text.endswith("\n") else (line, column + len(text))


def search(root: Path, start: Path, pattern: re.Pattern[str], glob: str) -> Iterator[str]:
    """One hit for each line that matches."""
    for path in walk(root, start):
        try:
            if not matches(path, glob, root, start) or (real := locate(root, path)) is None or is_secret(root, real):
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
