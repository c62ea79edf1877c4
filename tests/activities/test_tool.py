import asyncio
import os
import signal
import threading
import time
from datetime import date

import pytest
from pydantic import BaseModel, field_validator

from endstop import AgentConfig, Budget, Call, ToolContext, ToolError, Worker, tool
from endstop.testing import ScriptedModel, call, run_in_memory
from endstop.tools import MCPServer
from tests.support import mcp_server
from tests.support.runs import histories, results, seen, statuses


class Booking(BaseModel):
    day: date

    @field_validator("day")
    @classmethod
    def known(cls, day):
        return {date(2030, 1, 1): day}[day]


async def test_a_bad_call_never_reaches_the_handler(results_of):
    booked = []

    @tool
    def book(booking: Booking) -> None:
        booked.append(booking)

    unknown, extra, not_json, raising, good = await results_of(
        [book],
        call("boook"),
        call("book", booking={"day": "2030-01-01"}, ctx="mine"),
        Call(name="book", arguments='{"booking": '),
        call("book", booking={"day": "2031-01-01"}),
        call("book", booking={"day": "2030-01-01"}),
    )
    assert unknown.text == "[unknown_tool] No such tool. There are: book, read_artifact."
    assert extra.text == "[invalid_arguments] ctx: Extra inputs are not permitted"
    assert (not_json.status, raising.status) == ("invalid_arguments", "invalid_arguments")
    assert "KeyError" in raising.text
    assert (good.text, booked) == ("(no output)", [Booking(day=date(2030, 1, 1))])


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("error", "text"),
    [
        (ValueError("no \ud83d order"), "ValueError: no \ufffd order"),
        (ToolError("Ask for another order."), "Ask for another order."),
        (TimeoutError(), "TimeoutError"),
        (SystemExit(3), "RuntimeError: Tool fail raised SystemExit(3)"),
        (StopIteration(), "StopIteration"),
    ],
)
async def test_a_handler_that_raises_has_failed_and_is_not_run_again(results_of, error, text, is_async, caplog):
    caplog.set_level("ERROR", "endstop")  # The test runner can't report half a surrogate pair.
    runs = []

    def fail() -> None:
        runs.append(1)
        raise error

    async def fail_async() -> None:
        fail()

    [result] = await results_of([tool(name="fail", idempotent=True)(fail_async if is_async else fail)], call("fail"))
    assert (result.status, runs) == ("failed", [1])
    assert text in result.content


class Opaque:
    def __str__(self):
        return "opaque"


class Hostile:
    def __str__(self):
        raise ValueError

    __repr__ = __str__


CYCLE = []
CYCLE.append(CYCLE)


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ({"day": date(2030, 1, 1), "n": float("nan")}, '{"day":"2030-01-01","n":"NaN"}'),
        (b"caf\xc3\xa9", "café"),
        (b"\xff\x00", "0xff00"),
        ("half \ud83d", "half \ufffd"),
        (["\ud83d", 1], "['\\ud83d', 1]"),
        ({"blob": [b"\xff"]}, '{"blob":["0xff"]}'),
        ([Opaque()], '["opaque"]'),
        (CYCLE, "[[...]]"),
        (Hostile(), "The tool returned something that can't be shown. ValueError"),
        (False, "false"),
    ],
    ids=range(10),
)
async def test_any_result_is_made_safe(results_of, value, text):
    [result] = await results_of([tool(name="get")(lambda: value)], call("get"))
    assert (result.status, result.content) == ("ok", text)


async def test_a_time_out_stops_the_handler_and_keeps_its_partial_output(results_of):
    stopped = []

    @tool(timeout=0.3)
    async def crawl(ctx: ToolContext) -> None:
        ctx.write("page 1")
        try:
            await asyncio.Future()
        finally:
            stopped.append("async")

    @tool(timeout=0.3, verify=lambda ctx: ctx.context["landed"])
    def send(ctx: ToolContext) -> str:
        ctx.cancelled.wait(60)
        stopped.append("sync")
        return "sent 1 of 2"

    crawled, sent = await results_of([crawl, send], call("crawl"), call("send"), context={"landed": True})
    assert sorted(stopped) == ["async", "sync"]
    assert (crawled.status, crawled.partial, crawled.verified) == ("timed_out", True, False)
    assert crawled.content.endswith("may still be running. Check before you try it again.\nPartial output:\npage 1")
    assert sent.text.startswith("[timed_out, verified] It took more than 0.3 s.")
    assert sent.content.endswith("sent 1 of 2")


async def test_ten_calls_run_at_once_and_results_keep_their_order():
    ten, running, most = threading.Barrier(10, timeout=60), set(), []

    @tool
    def work(n: int) -> int:
        running.add(n)
        most.append(len(running))
        ten.wait()
        time.sleep((20 - n) / 500)
        running.remove(n)
        return n

    model = ScriptedModel([call("work", n=n) for n in range(20)], "Done.")
    await run_in_memory(AgentConfig(name="a", model=model.name, tools=[work], budget=Budget(max_tool_calls=20)), "Go.")
    assert [message.text for message in model.requests[1].messages[2:]] == [str(n) for n in range(20)]
    assert max(most) == 10


async def test_an_async_tool_runs_on_the_loop_that_started_the_worker(run):
    @tool
    async def where() -> bool:
        return asyncio.get_running_loop() is mine

    mine = asyncio.get_running_loop()
    handle = await run(AgentConfig(name="a", model=ScriptedModel(call("where"), "Done.").name, tools=[where]))
    await handle.result()
    assert [result.content for result in await results(handle)] == ["true"]


async def test_a_healthy_tool_outlasts_the_heartbeat_time_out(serve, client):
    @tool
    def slow() -> None:
        time.sleep(6)

    agent = AgentConfig(name="a", model=ScriptedModel(call("slow"), "Done.").name, tools=[slow])
    await serve(agent, heartbeat_timeout=5)
    await (handle := await client.start(agent, "Go.")).result()
    assert await statuses(handle) == ["ok"]


async def test_a_tool_runs_on_its_own_task_queue_or_not_at_all(run, client):
    def agent(where, model):
        render = tool(name="render", task_queue=f"{client.task_queue}-gpu")(lambda: where)
        orphan = tool(name="orphan", task_queue="nobody", timeout=0.2)(lambda: where)
        return AgentConfig(name="a", model=model, tools=[render, orphan])

    model = ScriptedModel([call("render"), call("orphan")], "Done.").name
    async with Worker(client, [agent("gpu", model)], task_queue=f"{client.task_queue}-gpu"):
        await (handle := await run(agent("main", model))).result()
    rendered, orphaned = await results(handle)
    assert rendered.content == "gpu"
    assert orphaned.text == "[not_run] No worker on the task queue 'nobody' took it within 0.2 s."


async def test_an_mcp_server_that_is_killed_mid_call_is_reopened_for_the_next(run, client, tmp_path):
    gated = {"add": {"approval": True}}
    server = MCPServer("kit", command=mcp_server.COMMAND, env={"TOKEN": "hunter2-token"}, per_tool=gated)
    model = ScriptedModel(call("kit__hang", marker=str(tmp_path / "pid")), call("kit__add", a=1, b=2), "Done.")
    handle = await run(AgentConfig(name="a", model=model.name, tools=[server]))
    os.kill(await mcp_server.pid_in_call(tmp_path / "pid"), signal.SIGKILL)
    await handle.approve((await seen(handle, "asked")).pending.id)
    assert (await handle.result()).parsed == "Done."
    lost, added = await results(handle)  # This replays the run, with no MCP server to ask for its tools.
    assert (lost.status, added.status, added.content) == ("outcome_unknown", "ok", "3")
    [history] = await histories(client, handle.id)
    assert b"hunter2" not in b"".join(event.SerializeToString() for event in history.events)


@pytest.mark.slow
async def test_an_mcp_server_that_cant_be_started_is_invalid_config():
    agent = AgentConfig(name="a", model=ScriptedModel().name, tools=[MCPServer("kit", command=["no-such-program"])])
    result = await run_in_memory(agent, "Go.")
    assert (result.ending, "'kit' can't be listed" in result.error.message) == ("invalid_config", True)
