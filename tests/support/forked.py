"""Real processes that start at once, as forks of a server that has already imported what they need.

The imports take a new interpreter about three seconds. A fork has its own id, streams, environment and folder, takes
signals, and exits as Python does. It shares its server's hash seed, and a package that read the environment as it was
imported has seen the server's. So a test of start-up, imports, forks or terminals starts a new interpreter.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import Future
from contextlib import suppress
from functools import cached_property
from pathlib import Path

ROOT = Path(__file__).parents[2]
PROGRAM = Path(__file__).with_name("fork_server.py")
# All that a server is told. No key or setting of the test that happens to start it may reach another test.
KEPT = ("PATH", "HOME", "LANG", "LC_ALL", "TMPDIR", "LD_LIBRARY_PATH", "PYTHONHASHSEED", "PYTHONDONTWRITEBYTECODE")


class ForkServer:
    """It starts when it is first needed, and ends with this process, as its forks do.

    With a `base`, it is itself a fork of that.
    """

    def __init__(self, *packages, base=None):
        self._packages, self._base = packages, base

    @cached_property
    def requests(self):
        ours, theirs = socket.socketpair()
        env = {name: os.environ[name] for name in KEPT if name in os.environ}
        with theirs, Path(os.devnull).open("w") as nowhere:
            if self._base:
                streams = {"stdin": theirs.fileno(), "stdout": nowhere.fileno()}
                self._process = Forked(self._base, self._packages, cwd=ROOT, env=env, is_server=True, **streams)
            else:
                command = [sys.executable, "-P", "-X", "utf8", PROGRAM, *self._packages]
                # In a group of its own, Ctrl-C reaches only pytest, whose fixtures then end their processes.
                streams = {"stdin": theirs, "stdout": nowhere}
                self._process = subprocess.Popen(command, cwd=ROOT, env=env, process_group=0, **streams)
        return ours


# A release shares today's dependencies, and imports its own Endstop after the fork.
DEPENDENCIES = ForkServer("temporalio.client", "temporalio.worker", "anthropic", "openai", "genai_prices.data")
COMMANDS = [f"endstop.cli.commands.{path.stem}" for path in (ROOT / "endstop/cli/commands").glob("[!_]*.py")]
ENDSTOP = ForkServer(
    "endstop.client", "endstop.worker", "endstop.testing", "endstop.cli.app", *COMMANDS, base=DEPENDENCIES
)
MCP = ForkServer("mcp.server", "uvicorn")


class Forked:
    """`python -m ARGUMENTS`, or with `safe_path` `python -P -m ARGUMENTS`. The streams are descriptors.

    It has the names of `subprocess.Popen`. `ended` is a future of its exit status.
    """

    def __init__(
        self, server, arguments, *, stdin, stdout=1, stderr=2, cwd=None, env=None, safe_path=False, is_server=False
    ):
        sys.audit("os.fork")  # For the guard in `quick.py`.
        cwd, env = str(cwd or Path.cwd()), dict(os.environ if env is None else env)
        path = [*([] if safe_path else [cwd]), *filter(None, env.get("PYTHONPATH", "").split(os.pathsep))]
        orders = {"arguments": [*map(str, arguments)], "cwd": cwd, "env": env, "is_server": is_server}
        line, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(server.requests, [b"."], [theirs.fileno(), stdin, stdout, stderr])
        line.sendall(json.dumps(orders | {"path": [str(Path(cwd, each)) for each in path]}).encode() + b"\n")
        self._started, self.ended = Future(), Future()
        self.ended.set_running_or_notify_cancel()  # So that one who stops waiting doesn't cancel it for the others.
        threading.Thread(target=self._listen, args=[line], daemon=True).start()

    @property
    def pid(self):
        return self._started.result()

    @property
    def returncode(self):
        return self.ended.result() if self.ended.done() else None

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        return self.ended.result(timeout)

    def send_signal(self, number):
        if self.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def _listen(self, line):
        with line, line.makefile() as said:
            for future in (self._started, self.ended):
                try:
                    future.set_result(int(said.readline()))
                except (ValueError, ConnectionError):
                    future.set_exception(RuntimeError("The fork server has ended."))
