"""Read-only tools over one folder, which they can't leave."""

import asyncio
import contextlib
import io
import itertools
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import Field

from endstop.exceptions import ConfigError
from endstop.files.content import Content, joined, opened
from endstop.files.file import File
from endstop.files.kinds import START, kind_of
from endstop.records.data import clean
from endstop.threads import Threads
from endstop.tools import files
from endstop.tools.base import Tool, ToolError
from endstop.tools.context import ToolContext
from endstop.tools.function import tool
from endstop.tools.pages import fill_page

T = TypeVar("T")
Offset = Annotated[int, Field(ge=0, le=10**12)]
Position = Annotated[int, Field(ge=1)]

LINE_WIDTH = 1_500
MOST_HITS = 100
SEARCH_SECONDS = 20.0

# Even finding a path can hang on a network drive, so the async tool mustn't do that on its event loop.
LOCATING = Threads("endstop-workspace", most=64, most_for_one=16)


def workspace_tools(root: str | os.PathLike[str]) -> list[Tool]:
    """Return the tools `list_files`, `read_file` and `search_files`. The model can read the files under `root`.

    Files such as `.env` are refused. What a `.gitignore` names is skipped, unless it is given as the path.

    Raises:
        ConfigError: `root` isn't a folder.
    """
    workspace = Workspace(check_root(root))
    handlers = (workspace.list_files, workspace.read_file, workspace.search_files)
    return [tool(read_only=True)(handler) for handler in handlers]


def check_root(root: str | os.PathLike[str]) -> Path:
    folder = Path(os.path.realpath(Path(root).expanduser()))
    if not folder.is_dir():
        raise ConfigError(f"The root of a workspace must be a folder, and {folder} is not one.")
    return folder


class Workspace:
    """The handlers. Their docstrings are what the model reads."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def list_files(self, ctx: ToolContext, path: str = ".", glob: str = "*", offset: Offset = 0) -> str:
        """List the files under a folder of the workspace, shallowest first.

        Args:
            glob: Keep only the names or paths that fit, such as *.py
            offset: How many entries to skip.
        """
        start = self._locate(path)
        entries = _until_cancelled(ctx, files.walk(self.root, start))
        kept = (entry for entry in entries if files.matches(entry, glob or "*", self.root, start))
        page, more = fill_page(clean(self._entry(entry)) for entry in itertools.islice(kept, offset, None))
        if more:
            page.append(f"[There are more. Next offset: {offset + len(page)}.]")
        return "\n".join(page) or "[No files.]"

    def read_file(self, ctx: ToolContext, path: str, line: Position = 1, column: Position = 1) -> str | Content:
        """Read a page of a text file or a document in the workspace, with line numbers, or look at a picture or a PDF.

        Args:
            line: The line to start at.
            column: Where to start in a very long line.
        """
        with _explained(path):
            if not _needs_decoding(found := self._locate(path)):
                return self._page(ctx, path, files.pieces(found, LINE_WIDTH), line, column)
        try:
            text, *pictures = opened(File(found))
        except ConfigError as error:
            raise ToolError(str(error)) from error
        if isinstance(text, File):
            return joined([text])
        page = self._page(ctx, path, files.pieces_of(io.StringIO(text), LINE_WIDTH), line, column)
        return joined([page, *pictures]) if pictures and (line, column) == (1, 1) else page

    def _page(self, ctx: ToolContext, path: str, pieces: Iterator[files.Piece], line: int, column: int) -> str:
        pieces = _until_cancelled(ctx, pieces)
        wanted = (piece for piece in pieces if (piece.line, piece.column + LINE_WIDTH) > (line, column))
        shown, rest = itertools.tee(wanted)
        page, more = fill_page(f"{p.line}{'+' if p.column > 1 else ''}: {p.text}" for p in shown)
        if more:
            after = next(itertools.islice(rest, len(page), None))
            within = f", column {after.column}" if after.column > 1 else ""
            page.append(f"[There is more. Next: line {after.line}{within}.]")
        if not page and (line, column) != (1, 1):
            raise ToolError(f"{path} ends before line {line}, column {column}.")
        return "\n".join(page) or "[The file is empty.]"

    async def search_files(
        self,
        pattern: Annotated[str, Field(min_length=1, max_length=1_000)],
        path: str = ".",
        glob: str = "*",
        offset: Offset = 0,
    ) -> str:
        """Find the lines that match a regular expression in the workspace's text files.

        Args:
            pattern: In Python's syntax. Letter case is ignored unless the pattern has a capital.
            path: The folder or file to search.
            glob: Search only the names or paths that fit, such as *.py
            offset: How many hits to skip.
        """
        has_capital = any(map(str.isupper, re.sub(r"\\.", "", pattern)))
        flags = re.NOFLAG if has_capital else re.IGNORECASE
        try:
            re.compile(pattern, flags)
        except (re.error, OverflowError, RecursionError) as error:
            raise ToolError(f"That is not a regular expression: {error}. Escape with a backslash.") from error
        start = await LOCATING.run(partial(self._locate, path), subject=self.root)
        where = {"root": str(self.root), "start": str(start), "glob": glob or "*"}
        hits, finished = await _search(**where, pattern=pattern, flags=flags, offset=offset)
        page, _ = fill_page(map(clean, hits[:MOST_HITS]))
        if len(page) < len(hits):
            page.append(f"[There are more. Next offset: {offset + len(page)}.]")
        elif not finished:
            advice = f"The search was stopped unfinished, with a limit of {SEARCH_SECONDS:g} seconds. "
            raise ToolError("\n".join([advice + "Use a simpler pattern, or a narrower path or glob.", *page]))
        return "\n".join(page) or "[No hits.]"

    def _locate(self, path: str) -> Path:
        with _explained(path):
            found = files.locate(self.root, path)
        if found is None:
            raise ToolError(f"{path} is outside the workspace. Give a path inside it, relative to its root.")
        if files.is_secret(self.root, found):
            raise ToolError(f"{path} may hold secrets, so these tools don't open it.")
        return found

    def _entry(self, path: Path) -> str:
        name = path.relative_to(self.root).as_posix()
        try:
            if path.is_symlink():
                return f"{name} (link)"
            if path.is_dir():
                return f"{name}/ (skipped unless given as the path)" if files.is_clutter(path) else f"{name}/"
            return f"{name} ({path.stat().st_size} bytes)"
        except OSError:
            return f"{name} (unreadable)"


def _needs_decoding(path: Path) -> bool:
    """A patch or a log may begin like an e-mail, and is still read as it is."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return kind_of(file.read(START)) not in (None, "mail") or path.suffix.lower() == ".eml"


async def _search(**job: object) -> tuple[list[str], bool]:
    """The hits of a search in a process of its own, and whether it finished."""
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-S", files.__file__),
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    )
    try:
        request = json.dumps(job | {"most": MOST_HITS + 1, "seconds": SEARCH_SECONDS})
        output, _ = await process.communicate(request.encode())
    except asyncio.CancelledError:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()
        raise
    return [json.loads(line) for line in output.split(b"\n")[:-1]], process.returncode == 0


@contextlib.contextmanager
def _explained(path: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise ToolError(f"There is no {path} in the workspace. Look for it with list_files.") from error
    except files.NotTextError as error:
        raise ToolError(f"{path} is {error}, so it can't be read as text.") from error
    except OSError as error:
        raise ToolError(f"Can't open {path}: {error.strerror}.") from error
    except ValueError as error:
        raise ToolError(f"{path!r} is not a valid path.") from error


def _until_cancelled(ctx: ToolContext, items: Iterable[T]) -> Iterator[T]:
    for item in items:
        if ctx.cancelled.is_set():
            raise ToolError("The call was cancelled.")
        yield item
