"""The worker's side: start a child for one call, listen to it, and leave nothing of it behind."""

import json
import logging
import os
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from subprocess import DEVNULL, PIPE, Popen, TimeoutExpired
from typing import Any

from endstop.activities.usercode.running import NotStartedError, describe
from endstop.files.content import Content
from endstop.files.file import from_inline
from endstop.records.files import InlineFile
from endstop.records.outcomes import WaitBegun
from endstop.tools.base import OutcomeUnknownError, ToolError
from endstop.tools.context import ToolContext

log = logging.getLogger("endstop")

# How often the worker checks whether a silent child has exited, or its call has been cancelled.
POLL_INTERVAL = 0.05
# How long a child that has answered gets to flush its files and exit.
TIME_TO_EXIT = 2.0

# The guard is a tiny process that leads the child's process group. If the worker dies, the guard's stdin closes, and it
# kills the group. A thread in the child couldn't do that while the handler holds the GIL.
GUARD = "import os; os.read(0, 1); os.killpg(0, 9)"
# The standard library comes first while Endstop loads, as it did before the worker put the user's folder on its path.
CHILD = """
import os, sys
sys.path[:] = [os.path.dirname(os.__file__), *sys.argv[2:]]
from endstop.activities.processes import child
del sys.path[0]
child.main(int(sys.argv[1]))
"""


class KilledError(Exception):
    """The call was cancelled, and its process is gone."""


def call_in_process(name: str, handler: Callable[[], Any], ctx: ToolContext) -> Content | WaitBegun:
    """The handler's result. This blocks, and `ctx.cancelled` kills the child."""
    from endstop.activities.processes.packing import pack  # Most workers never need cloudpickle.

    try:
        packed = pack(name, handler, ctx)
    except Exception as error:
        why = (
            f"{name} can't be sent to its process: an argument, or a value that it uses, can't be pickled. "
            f"{describe(error)}. Make such a value inside the tool, or at the top level of an imported module."
        )
        log.warning("%s", why)
        raise NotStartedError(why) from error
    with ExitStack() as stack:
        try:
            child, connection = stack.enter_context(_started())
        except OSError as error:
            raise NotStartedError(f"Its process couldn't be started. {describe(error)}") from error
        _send(connection, packed, ctx)
        files = []
        for kind, text, trace in _messages(child, connection, ctx):
            if kind == "write":
                ctx.write(text)
            elif kind == "checkpoint":
                ctx.checkpoint(json.loads(text))
            elif kind == "file":
                files.append(from_inline(InlineFile.model_validate_json(text)))
            else:
                _await_exit(child, ctx, TIME_TO_EXIT)
                if kind == "wait":
                    return WaitBegun.model_validate_json(text)
                return Content(_answer(name, kind, text, trace), tuple(files))
        # No answer came. The child may have closed its socket and gone on running, so wait for its exit.
        _await_exit(child, ctx, float("inf"))
        if child.returncode is None:
            raise KilledError
    log.warning("%s of run %s crashed: its process %s.", name, ctx.run_id, ending := _ending(child.returncode))
    raise OutcomeUnknownError(f"Its process {ending}.")


@contextmanager
def _started() -> Iterator[tuple[Popen[bytes], socket.socket]]:
    """A new interpreter, since a fork of the worker would inherit locks that its other threads hold."""
    ours, theirs = socket.socketpair()
    with ours, theirs, Popen([sys.executable, "-ISc", GUARD], stdin=PIPE, process_group=0) as guard:
        theirs.setblocking(True)  # Whatever `socket.setdefaulttimeout` says.
        command = [sys.executable, "-Pc", CHILD, str(theirs.fileno()), *map(str, sys.path)]
        with Popen(command, stdin=DEVNULL, pass_fds=[theirs.fileno()], process_group=guard.pid) as child:
            try:
                theirs.close()
                ours.settimeout(POLL_INTERVAL)
                yield child, ours
            finally:
                # The guard isn't reaped yet, so the group's id can't have become another's.
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(guard.pid, signal.SIGKILL)
                child.kill()  # It may have left the group.


def _send(connection: socket.socket, packed: bytes, ctx: ToolContext) -> None:
    rest = memoryview(packed)
    with suppress(ConnectionError):  # Its exit status will say why.
        while rest and not ctx.cancelled.is_set():
            with suppress(TimeoutError):
                rest = rest[connection.send(rest) :]


def _messages(child: Popen[bytes], connection: socket.socket, ctx: ToolContext) -> Iterator[list[str]]:
    pending = bytearray()
    while not ctx.cancelled.is_set():
        has_ended = child.poll() is not None
        try:
            data = connection.recv(1 << 16)
        except TimeoutError:
            if has_ended:  # Something that it forked holds its end open.
                return
            continue
        except ConnectionError:
            return
        if not data:
            return
        pending += data
        if b"\n" in data:
            *whole, pending = pending.split(b"\n")
            yield from map(json.loads, whole)


def _await_exit(child: Popen[bytes], ctx: ToolContext, timeout: float) -> None:
    while child.poll() is None and timeout > 0 and not ctx.cancelled.is_set():
        with suppress(TimeoutExpired):
            child.wait(POLL_INTERVAL)
        timeout -= POLL_INTERVAL


def _answer(name: str, status: str, text: str, trace: str) -> str:
    if trace:
        log.warning("%s raised in its process\n%s", name, trace)
    if status == "ok":
        return text
    raise {"failed": ToolError, "not_run": NotStartedError, "outcome_unknown": OutcomeUnknownError}[status](text)


def _ending(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    try:
        return f"was killed by {signal.Signals(-status).name}"
    except ValueError:
        return f"was killed by signal {-status}"
