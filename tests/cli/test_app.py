import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from endstop.cli.app import app
from endstop.server.ports import free_port

MANUAL = Path(__file__).parents[2] / "docs" / "cli.md"
RUN = ("run", "--model", "compat/local")


@pytest.mark.slow
def test_help_loads_no_library_but_typer():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "endstop", "--help"], capture_output=True, text=True
    )
    assert done.returncode == 0 and "model-worker" in done.stdout
    loaded = set(re.findall(r"\| +(\w+)", done.stderr))
    assert "typer" in loaded and not loaded & {"temporalio", "anthropic", "openai", "mcp", "pydantic", "rich"}


@pytest.mark.parametrize("args", [(), ("--help",), ("-h",)])
async def test_help_lists_each_command_once(cli, args):
    listed = re.findall(r"^  ([a-z][a-z-]+)  +[A-Z]", (await cli(*args)).out, re.MULTILINE)
    assert listed == list(typer.main.get_command(app).commands)


def test_the_manual_names_every_command_and_flag():
    own_pages = {"batch": "batch.md", "eval": "evals.md", "export": "evals.md"}

    def words(*pages):
        return {word for page in pages for word in re.findall(r"[\w-]+", MANUAL.with_name(page).read_text())}

    def missing(group):
        for name, command in group.commands.items():
            flags = {flag for each in command.params for flag in each.opts if flag.startswith("--")}
            yield from {name} - words("cli.md")
            yield from flags - words("cli.md", own_pages.get(name, "cli.md"))
            if hasattr(command, "commands"):
                yield from missing(command)

    assert list(missing(typer.main.get_command(app))) == []


async def test_version(cli):
    assert re.fullmatch(r"endstop \d+\.\d+\S*\n", (await cli("--version")).out)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (("run", "Why?"), "ENDSTOP_MODEL"),
        (("run", "--model", "llama", "Why?"), "no known prefix"),
        ((*RUN, " "), "empty"),
        ((*RUN, "--context", "{'a': 1}", "Why?"), "--context isn't valid JSON"),
        ((*RUN, "--context", "[]", "Why?"), "must be a JSON object"),
        ((*RUN, "--context", "@none.json", "Why?"), "can't be read"),
        ((*RUN, "--deadline", "soon", "Why?"), "90s"),
        ((*RUN, "--max-cost-usd", "-1", "Why?"), "positive"),
        ((*RUN, "--id", "", "Why?"), "id is 1 to 200 bytes"),
        (("run", "--agent", "a.py", "--allow-commands", "Why?"), "for the built-in agent"),
        (("start", "agents.py", "Why?"), "endstop run --agent"),
        (("worker", "none.py"), "There is no file"),
        (("answer", "run-1", "not", "in", "quotes"), "in quotes"),
        (("list", "--state", "lost"), "no state 'lost'"),
        (("result", "caf\udce9"), "aren't UTF-8"),
        (("frobnicate",), "No such command"),
        (("aprove",), "Did you mean 'approve'?"),
    ],
)
async def test_a_mistake_is_named_before_any_server_is_started(cli, monkeypatch, args, message):
    monkeypatch.setenv("ENDSTOP_TEMPORAL_BIN", "absent")  # If this fails, it must leave no server behind.
    outcome = await cli(*args)
    assert (outcome.status, outcome.out) == (2, "") and message in outcome.err
    assert not Path(os.environ["ENDSTOP_HOME"]).exists()


@pytest.mark.parametrize(("stdin", "message"), [(b"caf\xe9", "byte 4"), (b"x" * 1_000_001, "longer")], ids=len)
async def test_unusable_stdin_is_refused(cli, stdin, message):
    outcome = await cli(*RUN, "-", stdin=stdin)
    assert outcome.status == 2 and message in outcome.err


@pytest.mark.parametrize("command", ["result", "watch", "show", "pause", "cancel", "approve"])
async def test_an_unknown_run_is_misuse(cli, client, command):
    outcome = await cli(command, "nobody", "--json")
    assert (outcome.status, outcome.out) == (2, "") and "There is no run 'nobody'" in outcome.err


async def test_an_unreachable_server_exits_with_3(cli, monkeypatch):
    monkeypatch.setenv("TEMPORAL_ADDRESS", address := f"127.0.0.1:{free_port()}")
    outcome = await cli("list")
    assert outcome.status == 3 and address in outcome.err


async def test_a_closed_pipe_is_quiet(launch):
    reading, writing = os.pipe()
    os.close(reading)
    process = launch("artifacts", "expire", "--older-than", "1d", stdout=writing)
    os.close(writing)
    assert await process.outcome() == (141, "", "")
