"""The processes that run `inspection.py`, and how much each may take."""

import atexit
import errno
import json
import logging
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from typing import Any

from endstop.exceptions import EndstopError
from endstop.threads import Threads

log = logging.getLogger("endstop")

PROGRAM = Path(__file__).with_name("inspection.py")
START_TIMEOUT = 30.0
# A process limits its own use of a core. The clock is a backstop, and allows so many times that for a busy machine.
CLOCK_FACTOR = 10
# The machine is short of processes, memory or descriptors, which says nothing about whether it can start Python.
SHORTAGES = (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE)

# The programs that have been started as Python before.
_proven: set[str] = set()


class CheckerBusyError(EndstopError):
    """The file may be fine, but too many others were ahead of it, or no process could be started for now."""


@dataclass
class Inspectors:
    """`at_once` processes, each with `memory` bytes, and for a file `seconds` of a core and more for each megabyte.

    Those that `have_much_memory` end after each file, which gives the memory back. The others wait for the next.
    """

    at_once: int
    memory: int
    seconds: float
    seconds_per_megabyte: float
    have_much_memory: bool
    # By process id, since a fork must not talk to its parent's.
    _idle: dict[int, list[Popen[bytes]]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # One sender never has them all, unless there is only one.
        self.threads = Threads("endstop-files", self.at_once, most_for_one=max(1, self.at_once - 1))
        atexit.register(self._end_idle)

    def seconds_for(self, data: bytes) -> float:
        return self.seconds + self.seconds_per_megabyte * len(data) / 1e6

    def ask(self, data: bytes, job: dict[str, Any]) -> dict[str, Any] | None:
        """What `inspection.inspect` returns, or None if it ran out of time or crashed. Call this in `threads`."""
        idle = self._idle.setdefault(os.getpid(), [])
        try:
            process: Popen[bytes] | None = idle.pop()
        except IndexError:
            process = self._start()
        if not process:
            from endstop.files.inspection import inspect

            return inspect(data, job | {"limits": "none"})
        seconds, limits = self.seconds_for(data), "thorough" if self.have_much_memory else "brief"
        head = json.dumps(job | {"size": len(data), "seconds": seconds, "limits": limits})
        found = _exchange(process, CLOCK_FACTOR * seconds, f"{head}\n".encode(), data)
        if found is None or self.have_much_memory:
            _end(process)
        else:
            idle.append(process)
        return found

    def _start(self) -> Popen[bytes] | None:
        """None where Python can never be started, as in a frozen program. Ordinary files must go on working there.

        A failure that may pass raises `CheckerBusyError`, or a server under load would decode uploads with no limits.
        """
        # It gets the standard library first, and then our path, on which a user's file may have a module's name.
        command = [sys.executable, "-PS", str(PROGRAM), str(self.memory), *map(str, sys.path)]
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        may_pass = sys.executable in _proven
        try:
            if sys.executable and not getattr(sys, "frozen", False):
                # In a session of its own, so that Ctrl-C doesn't reach it. It ends when its input closes.
                process = Popen(
                    command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, env=environment, start_new_session=True
                )
                began = time.monotonic()
                if _exchange(process, START_TIMEOUT):
                    _proven.add(sys.executable)
                    return process
                may_pass |= time.monotonic() - began >= START_TIMEOUT
                _end(process)
        except OSError as error:
            may_pass |= error.errno in SHORTAGES
        if may_pass:
            raise CheckerBusyError("A file wasn't checked, since no process could be started for that just now.")
        _warn_once()
        return None

    def _end_idle(self) -> None:
        for process in self._idle.pop(os.getpid(), ()):
            _end(process)


def _exchange(process: Popen[bytes], timeout: float, head: bytes = b"", data: bytes = b"") -> dict[str, Any] | None:
    assert process.stdin and process.stdout
    with _killed_after(process, timeout), suppress(OSError, ValueError):
        process.stdin.writelines([head, data])
        process.stdin.flush()
        answer: dict[str, Any] = json.loads(process.stdout.readline())
        for part in answer.get("parts", ()):
            size = part.pop("size", None)
            part["data"] = data if size is None else process.stdout.read(size)
            if size and len(part["data"]) < size:
                return None
        return answer
    return None


@contextmanager
def _killed_after(process: Popen[bytes], timeout: float) -> Iterator[None]:
    timer = threading.Timer(timeout, process.kill)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _end(process: Popen[bytes]) -> None:
    with suppress(OSError), process:  # Leaving this closes its pipes, and waits for it.
        process.kill()


@cache
def _warn_once() -> None:
    log.warning(
        "%r couldn't be started to check a file. So that is done here, and costly files are refused.", sys.executable
    )
