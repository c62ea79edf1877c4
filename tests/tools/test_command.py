import asyncio
import shlex
import sys

import pytest

from endstop.exceptions import ConfigError
from endstop.tools.base import ToolError
from endstop.tools.command import KEPT, command_tool
from endstop.tools.context import ToolContext
from tests.support.calls import call, is_alive, until

pytestmark = pytest.mark.slow


@pytest.fixture
def run(tmp_path):
    return command_tool(tmp_path)


def test_every_call_needs_approval_and_is_never_repeated(tmp_path):
    tool = command_tool(tmp_path, timeout=7)
    assert (tool.name, tool.approval, tool.idempotent, tool.timeout) == ("run_command", True, False, 7)


async def test_the_result_has_the_exit_status_and_both_streams(run, tmp_path):
    written = []
    result = await call(run, ToolContext(write=written.append), command="pwd; echo oops >&2; exit 3")
    assert result == f"Exit status 3.\n{tmp_path.resolve()}\noops\n"
    assert "".join(written) == f"{tmp_path.resolve()}\noops\n"


async def test_a_command_gets_no_input(run):
    assert await call(run, command="cat") == "Exit status 0.\n[No output.]"


async def test_death_by_a_signal_is_named(run):
    assert (await call(run, command="kill -9 $$")).startswith("Killed by signal 9.")


async def test_split_and_invalid_characters_become_text(run):
    result = await call(run, command=r"printf '\303'; sleep 0.05; printf '\251 \377 \303'")
    assert result == "Exit status 0.\né \ufffd \ufffd"


async def test_credentials_are_not_in_its_environment(run, monkeypatch):
    names = [
        "ANTHROPIC_AUTH_TOKEN",
        "OPENAI_API_KEY",
        "GEMINI_API_KEY",
        "ENDSTOP_COMPAT_API_KEY",
        "PGPASSWORD",
    ]
    for name in [*names, "TEMPORAL_TLS_CLIENT_KEY_DATA", "TEMPORAL_GRPC_META_X", "AWS_SECRET_ACCESS_KEY"]:
        monkeypatch.setenv(name, "hush-hush")
    monkeypatch.setenv("COLOUR", "teal")
    result = await call(run, command="env")
    assert "hush-hush" not in result
    assert "COLOUR=teal" in result


async def test_a_flood_keeps_its_start_and_its_end(run):
    written = []
    flood = shlex.join([sys.executable, "-c", "print('start', 'x' * 30_000_000, 'end')"])
    result = await call(run, ToolContext(write=written.append), command=flood)
    assert result.startswith("Exit status 0.\nstart x")
    assert result.endswith("x end\n")
    assert f"[... {30_000_011 - 2 * KEPT} characters left out ...]" in result
    assert result == "Exit status 0.\n" + "".join(written)


async def test_cancelling_kills_the_whole_group_even_if_it_ignores_signals(run):
    written = []
    command = "trap '' TERM INT; sleep 100 & echo $$ $!; wait"
    task = asyncio.create_task(call(run, ToolContext(write=written.append), command=command))
    await until(lambda: written)
    pids = [int(pid) for pid in written[0].split()]
    assert list(map(is_alive, pids)) == [True, True]
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    await until(lambda: not any(map(is_alive, pids)))


async def test_a_background_job_neither_holds_up_the_result_nor_outlives_it(run):
    status, pid = (await call(run, command="sleep 1000 & echo $!")).splitlines()
    assert status == "Exit status 0."
    await until(lambda: not is_alive(int(pid)))


async def test_bad_input_is_explained(run, tmp_path):
    with pytest.raises(ToolError, match="could not be started"):
        await call(run, command="echo \0")
    with pytest.raises(ConfigError, match="must be a folder"):
        command_tool(tmp_path / "missing")
