"""Which tools were running when a worker died. It can't say so itself, so it keeps a list that the next one reads."""

import logging
import mmap
import os
import socket
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from filelock import FileLock

log = logging.getLogger("endstop")

# A row holds a tool's name and the longest id that Temporal allows.
ROW = 1088
BLANK = bytes(ROW)
FIRST_ROWS = 16


class RunningTools:
    """A file mapped into memory: a write takes no system call, and outlives the process. Use it from one thread.

    The file is made at the first call, and is locked while its worker lives. With no `folder`, nothing is kept.
    """

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._path: Path | None = None
        self._rows: mmap.mmap | None = None
        self._free: list[int] = []
        self._held = ExitStack()

    def add(self, tool: str, run_id: str) -> Callable[[], None]:
        """List a running tool, and return the function that takes it off the list."""
        if self._folder and not self._free:
            try:
                self._grow(self._folder)
            except OSError as error:
                log.warning("If this worker crashes, its running tools won't be logged: %s", error)
                self.close()
        if not self._rows:
            return lambda: None
        row = f"{tool} of run {run_id}".encode(errors="replace")[:ROW]
        start = self._free.pop()
        self._rows[start : start + len(row)] = row
        return partial(self._remove, start)

    def close(self) -> None:
        if self._rows:
            self._rows.close()
        self._folder = self._rows = None
        with suppress(OSError):
            self._held.close()

    def _remove(self, start: int) -> None:
        if self._rows:
            self._rows[start : start + ROW] = BLANK
            self._free.append(start)

    def _grow(self, folder: Path) -> None:
        if not self._path:
            folder.mkdir(parents=True, exist_ok=True)
            self._path = folder / f"{os.getpid()}@{socket.gethostname()}@{uuid.uuid4().hex[:8]}.tools"
            self._held.callback(self._path.with_suffix(".lock").unlink, missing_ok=True)
            self._held.enter_context(_lock(self._path))
            self._held.callback(self._path.unlink, missing_ok=True)
        size = len(self._rows) if self._rows else 0
        if self._rows:
            self._rows.close()
            self._rows = None
        with self._path.open("a+b") as file:
            # Write real zeros. In a sparse file, a later write through the map would be a SIGBUS on a full disk.
            file.write(bytes(size or FIRST_ROWS * ROW))
            file.flush()
            self._rows = mmap.mmap(file.fileno(), 0)
        self._free += range(size, len(self._rows), ROW)


def report(folder: Path) -> None:
    """Log what each dead worker left on its list, once."""
    with suppress(OSError):
        for path in list(folder.glob("*@*@*.tools")):
            with suppress(OSError):  # Its worker lives and has the lock, or another has just reported it.
                with _lock(path):
                    data = path.read_bytes()
                    path.unlink()
                rows = (data[start : start + ROW].rstrip(b"\0") for start in range(0, len(data), ROW))
                if running := sorted(row.decode(errors="replace") for row in rows if row):
                    pid, host, *_ = path.name.split("@")
                    log.error("Worker %s on %s died while these tools ran: %s.", pid, host, "; ".join(running))
                path.with_suffix(".lock").unlink(missing_ok=True)


def _lock(path: Path) -> FileLock:
    return FileLock(path.with_suffix(".lock"), timeout=0, thread_local=False)
