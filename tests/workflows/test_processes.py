"""Tools with `process=True`, on real workers."""

import asyncio
import json
import signal
import sys

import psutil
import pytest

from endstop import ConfigError, tool
from tests.cli.harness import Process
from tests.support.calls import is_alive, until
from tests.support.provider import call, calls, say
from tests.support.runs import results, statuses
from tests.workflows import process_agents

AGENTS = process_agents.__name__
SCRIPT = """
import asyncio, os, sys
from pydantic import BaseModel
from endstop import AgentConfig, Client, ToolContext, Worker, tool

print("loaded", flush=True)

class Order(BaseModel):
    cents: int

@tool
def double(n: int) -> int:
    return 2 * n

@tool(process=True)
def price(ctx: ToolContext, order: Order) -> list:
    return [ctx.run_id, Order(cents=double(order.cents)), isinstance(order, Order)]

agent = AgentConfig(name="script", model="compat/local", tools=[price])

async def main():
    client = await Client.connect()
    async with Worker(client, [agent]):
        await (await client.start(agent, "Go.", id=sys.argv[1])).result()
"""


async def ended(run):
    await run.result()
    return [(result.status, result.content) for result in await results(run)]


async def test_a_child_has_its_context_and_its_modules_own_values(spawn, client, provider):
    provider.script(calls(("facts", {"order": {"cents": 5}}), ("locked", {})), say("Done."))
    worker = await spawn(AGENTS)
    run = await client.start("processes", "Go.", context={"user": "dana"})
    (_, facts), (status, why) = await ended(run)
    parent, run_id, context, key, *order = json.loads(facts)
    assert (parent, run_id, context, order) == (worker.pid, run.id, {"user": "dana"}, [True, {"cents": 5}])
    assert ":call_1:" in key
    assert status == "not_run"
    assert "can't be sent to its process" in why and "_thread.lock" in why
    assert not psutil.Process(worker.pid).children()


async def test_a_child_reads_as_a_thread_does_and_crashes_alone(spawn, client, provider):
    ways = [{"how": how} for how in ("tool_error", "error", "sys_exit", "bytes")]
    crashes = calls(("there", {"how": "os_exit"}), ("there", {"how": "signal"}))
    provider.script(*(calls(*((name, way) for way in ways)) for name in ("here", "there")), crashes, say("Done."))
    worker = await spawn(AGENTS)
    found = await ended(await client.start("processes", "Go."))
    assert found[4:8] == [(status, text.replace("Tool here", "Tool there")) for status, text in found[:4]]
    assert [status for status, _ in found[4:]] == [*["failed"] * 3, "ok", *["outcome_unknown"] * 2]
    assert found[8][1].startswith("Its process exited with status 7.")
    assert found[9][1].startswith("Its process was killed by SIGKILL.")
    assert found[9][1].endswith("Partial output:\nhalfway")
    assert worker.process.returncode is None


@pytest.mark.parametrize(
    ("how", "expected"),
    [("timeout", "timed_out"), ("cancel", "cancelled"), ("SIGTERM", "outcome_unknown"), ("SIGKILL", "outcome_unknown")],
)
async def test_a_busy_child_and_its_group_are_killed(spawn, serve, client, provider, log, how, expected):
    provider.script(call("brief" if how == "timeout" else "spin"), say("Done."))
    worker = await spawn(AGENTS, drain_timeout=0.1, heartbeat_timeout=3)
    run = await client.start("processes", "Go.")
    await until(lambda: log("spin"))
    if how == "cancel":
        await run.cancel()
    elif how != "timeout":
        await worker.kill(signal.Signals[how])
        await serve(process_agents.agent)
    [(status, text)] = await ended(run)
    assert status == expected
    assert how == "SIGKILL" or ("Its process was killed." in text and text.endswith("halfway"))
    await until(lambda: not any(is_alive(int(pid)) for pid in log("spin")[0].split()[1:]))


async def test_children_are_bounded_and_a_killed_one_gives_its_place_back(spawn, client, provider, log):
    provider.script(call("spin"), call("impatient"), say("Done."), call("there", how="bytes"), say("Done."))
    await spawn(AGENTS, max_tool_processes=1)
    first = await client.start("processes", "Go.")
    await until(lambda: log("spin"))
    assert await ended(await client.start("processes", "Go.")) == [
        ("not_run", "Its worker had no process free for 0.2 s.")
    ]
    await first.cancel()
    await (last := await client.start("processes", "Go.")).result()
    assert await statuses(last) == ["ok"]


@pytest.mark.parametrize("name", ["agents.py", "json.py"])
async def test_a_tool_in_a_file_that_the_cli_loads(client, provider, tmp_path, name):
    """The second name is another module's, so that file is loaded under one that can't be imported."""
    provider.script(call("price", order={"cents": 2}), say("Done."))
    (tmp_path / name).write_text(SCRIPT)
    worker = Process(["worker", str(tmp_path / name)])
    try:
        run = await client.start("script", "Go.")
        assert await ended(run) == [("ok", f'["{run.id}",{{"cents":4}},true]')]
    finally:
        worker.close()


async def test_a_script_is_not_run_again(client, provider, tmp_path):
    provider.script(call("price", order={"cents": 2}), say("Done."))
    (script := tmp_path / "script.py").write_text(f"{SCRIPT}\nasyncio.run(main())")
    process = await asyncio.create_subprocess_exec(sys.executable, script, "scripted", stdout=asyncio.subprocess.PIPE)
    printed, _ = await process.communicate()
    assert (process.returncode, printed.count(b"loaded")) == (0, 1)
    assert provider.requests[1].results == ['["scripted",{"cents":4},true]']


def test_an_async_function_is_refused():
    async def fetch() -> None: ...

    with pytest.raises(ConfigError, match="is async"):
        tool(process=True)(fetch)
