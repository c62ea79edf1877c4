"""`run_command`: a shell command that a person has approved. It is not a sandbox."""

import asyncio
import codecs
import contextlib
import os
import signal
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from pydantic import Field

from endstop.exceptions import ConfigError
from endstop.records.budget import Duration
from endstop.tools.base import DEFAULT_TIMEOUT, Tool, ToolError
from endstop.tools.context import ToolContext
from endstop.tools.function import tool
from endstop.tools.secrets import is_secret
from endstop.tools.workspace import check_root

# Characters kept from each end of the output. Only the first of them are streamed as they come.
KEPT = 250_000
WORKER_SETTINGS = ("ANTHROPIC_", "OPENAI_", "TEMPORAL_", "ENDSTOP_", "OTEL_")


def command_tool(root: str | os.PathLike[str], timeout: Duration = DEFAULT_TIMEOUT) -> Tool:
    """Return a tool that runs shell commands in `root`, with the worker's rights, each after an approval.

    Raises:
        ConfigError: `root` isn't a folder, `timeout` isn't positive, or the system has no process groups.
    """
    if os.name != "posix":
        raise ConfigError("command_tool needs process groups, so it runs on Linux and macOS only.")
    folder = check_root(root)

    @tool(approval=True, timeout=timeout)
    async def run_command(ctx: ToolContext, command: Annotated[str, Field(min_length=1)]) -> str:
        """Run a shell command in the workspace, and get its exit status and output.

        It can't be given input, and whatever it leaves running in the background is killed.
        """
        output = Output(ctx.write)
        status = await _run(command, folder, output)
        ending = f"Exit status {status}." if status >= 0 else f"Killed by signal {-status}."
        return f"{ending}\n{output.text() or '[No output.]'}"

    return run_command


class Output(asyncio.Protocol):
    """The start and the end of what a command prints, however much that is."""

    def __init__(self, write: Callable[[str], None]) -> None:
        self.ended = asyncio.Event()
        self._write = write
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._head = self._tail = ""
        self._length = 0

    def data_received(self, data: bytes) -> None:
        self._add(self._decoder.decode(data))

    def connection_lost(self, exc: Exception | None) -> None:
        self._add(self._decoder.decode(b"", final=True))
        self.ended.set()

    def text(self) -> str:
        return self._head + self.rest()

    def rest(self) -> str:
        """What has not been streamed."""
        missing = self._length - len(self._head) - len(self._tail)
        return f"\n[... {missing} characters left out ...]\n{self._tail}" if missing else self._tail

    def flush(self) -> None:
        if rest := self.rest():
            self._write(rest)

    def _add(self, text: str) -> None:
        self._length += len(text)
        room = KEPT - len(self._head)
        if streamed := text[:room]:
            self._head += streamed
            self._write(streamed)
        self._tail = (self._tail + text[room:])[-KEPT:]


async def _run(command: str, folder: Path, output: Output) -> int:
    # Not asyncio's subprocess: it waits for a pipe that a background job may hold open, and if it is
    # cancelled as it starts, it kills only the shell.
    try:
        process = subprocess.Popen(
            command,
            shell=True,
            cwd=folder,
            env={k: v for k, v in os.environ.items() if not (is_secret(k) or k.startswith(WORKER_SETTINGS))},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    except (OSError, ValueError) as error:
        raise ToolError(f"The command could not be started: {error}") from error
    pipe = None
    try:
        pipe, _ = await asyncio.get_running_loop().connect_read_pipe(lambda: output, process.stdout)
        return await _exit_status(process)
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        try:
            with contextlib.suppress(TimeoutError):  # A daemon that left the group may hold the pipe.
                async with asyncio.timeout(0.5):
                    await _exit_status(process)
                    await output.ended.wait()
        finally:
            output.flush()
            if pipe:
                pipe.close()


async def _exit_status(process: subprocess.Popen[bytes]) -> int:
    while (status := process.poll()) is None:
        await asyncio.sleep(0.02)
    return status
