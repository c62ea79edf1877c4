import asyncio
import io
import logging
import sys
import textwrap

import pytest

from endstop.cli import main
from tests.cli.harness import PRELUDE, Outcome, Process


@pytest.fixture(autouse=True)
def plain_environment(isolated, monkeypatch, tmp_path):
    """A command runs in an empty folder, and leaves no trace in this process."""
    for name in ("FORCE_COLOR", "NO_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE", "LINES"):
        monkeypatch.delenv(name, raising=False)
    for name, value in {"LOGNAME": "dana", "TERM": "xterm", "COLUMNS": "100", "PYTHONUTF8": "1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    root, modules = logging.getLogger(), set(sys.modules)
    handlers, level = root.handlers, root.level
    yield
    root.handlers = handlers
    root.setLevel(level)
    logging.captureWarnings(False)
    for name in set(sys.modules) - modules:
        if str(tmp_path) in str(vars(sys.modules[name]).get("__file__")):
            del sys.modules[name]


@pytest.fixture
def cli(capfd, monkeypatch):
    """`await cli("list")` runs a command in this process."""

    def call(args):
        with pytest.raises(SystemExit) as exit:
            main(args)
        return exit.value.code

    async def cli(*args, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        capfd.readouterr()
        outcome = Outcome(await asyncio.to_thread(call, args), *capfd.readouterr())
        assert "Traceback" not in outcome.err, outcome.err
        return outcome

    return cli


@pytest.fixture
def launch():
    """`launch("worker", ...)` starts a command as a process, until the test ends."""
    processes = []

    def launch(*args, **options):
        processes.append(process := Process(args, **options))
        return process

    yield launch
    for process in processes:
        process.close()


@pytest.fixture
def agents(tmp_path):
    """`agents(source)` writes agents.py, with the usual imports above `source`."""

    def write(source):
        (tmp_path / "agents.py").write_text(PRELUDE + textwrap.dedent(source))
        return "agents.py"

    return write
