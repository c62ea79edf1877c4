"""A process that a benchmark starts, watches and ends. They talk in lines of JSON: see `child`."""

import asyncio
import json
import signal
import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import psutil

ROOT = Path(__file__).parents[2]
PATIENCE = 120
LONGEST_LINE = 2**26

Channel = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class BenchmarkError(Exception):
    """The measurement can't be made, or can't be trusted."""


class Process:
    greeting: Any = None

    def __init__(self, process: asyncio.subprocess.Process, channel: Channel, log: Path) -> None:
        self._process, self._log = process, log
        self._reader, self._writer = channel

    @classmethod
    async def start(cls, command: Sequence[str], env: Mapping[str, str], log: Path) -> Self:
        # Its standard input is a socket that carries both directions, since the SDK logs to standard output.
        ours, theirs = socket.socketpair()
        channel = await asyncio.open_connection(sock=ours, limit=LONGEST_LINE)
        with theirs, log.open("wb") as output:
            # In a session of its own, Ctrl-C reaches only the benchmark, which then cleans up in order.
            started = await asyncio.create_subprocess_exec(
                *command,
                cwd=ROOT,
                env=env,
                stdin=theirs,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        process = cls(started, channel, log)
        try:
            process.greeting = await process._read()
        except BaseException:
            await process.end()
            raise
        return process

    @property
    def status(self) -> int | None:
        """None until it has exited."""
        return self._process.returncode

    @property
    def cpu(self) -> float:
        """Seconds so far, in all threads, user and system."""
        times = psutil.Process(self._process.pid).cpu_times()
        return times.user + times.system

    @property
    def memory(self) -> int:
        """Resident bytes."""
        return psutil.Process(self._process.pid).memory_info().rss

    @property
    def memory_with_children(self) -> int:
        total = self.memory
        for each in psutil.Process(self._process.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                total += each.memory_info().rss
        return total

    @property
    def last_words(self) -> str:
        return self._log.read_text(errors="replace")[-2000:]

    async def ask(self, question: Any = None) -> Any:
        self._writer.write(f"{json.dumps(question)}\n".encode())
        return await self._read()

    def send(self, number: signal.Signals) -> None:
        with suppress(ProcessLookupError):
            self._process.send_signal(number)

    async def end(self, how: signal.Signals = signal.SIGKILL) -> int:
        self.send(how)
        status = await self._process.wait()
        self._writer.close()
        return status

    async def _read(self) -> Any:
        async with asyncio.timeout(PATIENCE):
            line = await self._reader.readline()
        if not line:
            raise BenchmarkError(f"A process exited. The end of {self._log.name}:\n{self.last_words}")
        return json.loads(line)
