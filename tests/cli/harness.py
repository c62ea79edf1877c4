"""Running the CLI as a user does."""

import asyncio
import json
import os
import pty
import re
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tests.support.forked import ENDSTOP, Forked

PRELUDE = """\
import asyncio, logging, os, time
from pathlib import Path
from endstop import *
from endstop.testing import ScriptedModel, call
"""

# What a hostile model would print: a new title, a cleared screen, reversed text and markup.
HOSTILE = "\x1b]0;owned\x07\x9b2J\r\u202e[bold red]x[/nothing] :smile:"
DISARMED = r"\u001b]0;owned\u0007\u009b2J"
CONTROLS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]")


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def json_lines(self):
        return [json.loads(line) for line in self.out.splitlines()]


async def until(condition, explain=str):
    """The first true value of `condition`."""
    with suppress(TimeoutError):
        async with asyncio.timeout(90):
            while not (value := condition()):
                await asyncio.sleep(0.02)
            return value
    raise AssertionError(f"It never happened. {explain()}")


class Process:
    """`endstop ARGS`. With `terminal`, its stdin and stderr are a pty, and it is a new interpreter and not a fork."""

    def __init__(self, args, *, terminal=False, stdout=None):
        self._ours, theirs = pty.openpty() if terminal else os.pipe()
        reading, writing = os.pipe()
        self._out = os.fdopen(reading, "rb")
        streams = {"stdout": stdout or writing, "stderr": theirs}
        if terminal:
            self._process = subprocess.Popen([sys.executable, "-m", "endstop", *args], stdin=theirs, **streams)
        else:
            with Path(os.devnull).open() as nothing:
                self._process = Forked(ENDSTOP, ["endstop", *args], stdin=nothing.fileno(), **streams)
        os.close(writing)
        os.close(theirs)
        self._err, self._seen = b"", 0
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    @property
    def err(self):
        return self._err.decode(errors="replace")

    @property
    def has_exited(self):
        return self._process.poll() is not None

    async def expect(self, pattern):
        """Wait for `pattern` on stderr, after the last one that was found."""
        found = await until(lambda: re.compile(pattern).search(self.err, self._seen), lambda: self.err)
        self._seen = found.end()
        return found

    async def next_line(self):
        """Of stdout. It is empty once the process has ended."""
        return (await asyncio.to_thread(self._out.readline)).decode()

    def type(self, keys):
        os.write(self._ours, keys.encode())

    def signal(self, number):
        self._process.send_signal(number)

    async def outcome(self):
        async with asyncio.timeout(90):
            out = await asyncio.to_thread(self._out.read)
            await asyncio.to_thread(self._process.wait)
        await asyncio.to_thread(self._reader.join)
        assert "Traceback" not in self.err, self.err
        return Outcome(self._process.returncode, out.decode(), self.err)

    def close(self):
        self._process.kill()
        self._process.wait()
        self._out.close()
        self._reader.join(10)
        os.close(self._ours)

    def _read(self):
        with suppress(OSError):  # It is how a pty says that the other side has gone.
            while data := os.read(self._ours, 65_536):
                self._err += data
