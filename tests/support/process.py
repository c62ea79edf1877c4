"""A module run in a process of its own, on today's Endstop or on a release."""

import asyncio
import os
import signal
import socket
from pathlib import Path

import endstop
from tests.support.forked import DEPENDENCIES, ENDSTOP, ROOT, Forked

LONGEST_LINE = 2**26


class Process:
    """`arguments` are those of `python -m`, and `release` is the folder in which a release is installed.

    It inherits the environment, and `TEST_FOLDER` names `folder`. The module must call `Parent.ready`.
    """

    def __init__(self, arguments, folder, release=None):
        self._arguments, self._source = arguments, Path(release or ROOT)
        path = os.pathsep.join(map(str, filter(None, (release, ROOT, os.environ.get("PYTHONPATH")))))
        self._env = os.environ | {"TEST_FOLDER": str(folder), "PYTHONPATH": path}
        self._server = DEPENDENCIES if release else ENDSTOP
        self.process = self.reader = self.writer = None

    @property
    def pid(self):
        return self.process.pid

    async def start(self):
        ours, theirs = socket.socketpair()
        with theirs:
            streams = {"stdin": theirs.fileno(), "stdout": theirs.fileno()}
            # Without a safe path, today's code in the working folder would come before the release.
            self.process = Forked(self._server, self._arguments, cwd=ROOT, env=self._env, safe_path=True, **streams)
        self.reader, self.writer = await asyncio.open_connection(sock=ours, limit=LONGEST_LINE)
        imported = (await self.reader.readline()).decode().strip()
        assert imported, "The process ended before it was ready."
        assert Path(imported).samefile(self._source / "endstop"), f"The process runs {imported}, not {self._source}."
        return self

    async def wait(self):
        """Its exit status."""
        return await asyncio.wrap_future(self.process.ended)

    async def kill(self, how=signal.SIGKILL):
        """Its exit status."""
        if not self.process:
            return None
        self.process.send_signal(how)
        status = await self.wait()
        if self.writer:
            self.writer.close()
        return status


class Parent:
    """The other end, as the process sees it. It keeps stdout to itself, since Temporal's SDK logs there."""

    def __init__(self):
        self._pipe = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)

    def send(self, line):
        print(line, file=self._pipe, flush=True)

    def ready(self):
        """Say so by naming the Endstop that this process has imported."""
        self.send(Path(endstop.__file__).parent)
