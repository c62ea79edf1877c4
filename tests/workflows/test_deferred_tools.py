"""What a model has found, through deploys, forks, retries and replays on a real server. The provider is scripted."""

import json

import pytest

from endstop import AgentConfig, Worker, ask_user, tool
from endstop.testing import export, replay
from endstop.tools.mcp import MCPServer
from tests.support.mcp_server import COMMAND
from tests.support.provider import MODELS, call, http_error, say
from tests.support.runs import results, seen, statuses

# Both ways of sending a found tool. Each of them also takes a call that is made under the tool's own name.
WAYS = [MODELS["messages"], MODELS["chat"]]
FIND = call("find_tools", query="give money back")


@tool(deferred=True)
def refund(cents: int) -> str:
    """Pay money back."""
    return f"Paid {cents}."


@tool(deferred=True, aliases=["refund"])
def repay(euros: int) -> str:
    """Return money in euros."""
    return f"Paid {euros} euros."


@tool(deferred=True)
def weather() -> str:
    """Tomorrow's forecast."""
    return "Sun."


def desk(*tools, model=MODELS["messages"]):
    return AgentConfig(name="desk", model=model, tools=[*tools, ask_user])


def times_sent(provider, text):
    return [json.dumps(request.body).count(text) for request in provider.requests]


async def deploy_after_a_search(client, serve, before, after):
    async with Worker(client, [before]):
        asked = await seen(run := await client.start("desk", "Go."), "asked")
    await serve(after)
    await run.answer(asked.pending.id, "Yes.")
    assert (await run.result()).parsed == "Done."
    return run


@pytest.mark.parametrize("model", WAYS)
async def test_a_found_tool_takes_a_deploys_name_and_schema(client, serve, provider, model):
    provider.script(FIND, call("ask_user", question="Sure?"), call("repay", euros=2), say("Done."))
    run = await deploy_after_a_search(client, serve, desk(refund, model=model), desk(repay, model=model))
    assert (await results(run))[-1].content == "Paid 2 euros."
    assert (times_sent(provider, "Pay money"), times_sent(provider, "Return money")) == ([0, 1, 0, 0], [0, 0, 1, 1])


async def test_a_run_goes_on_after_a_deploy_that_leaves_nothing_deferred(client, serve, provider):
    provider.script(FIND, call("ask_user", question="Sure?"), call("refund", cents=1), FIND, say("Done."))
    run = await deploy_after_a_search(client, serve, desk(refund), desk())
    assert await statuses(run) == ["ok", "ok", "unknown_tool", "ok"]


@pytest.mark.parametrize("model", WAYS)
@pytest.mark.parametrize("loss", ["removed", "not allowed"])
async def test_a_later_turn_is_not_sent_a_found_tool_that_it_may_not_call(client, serve, provider, model, loss):
    provider.script(FIND, call("refund", cents=1), say("One."), FIND, say("Two."))
    async with Worker(client, [desk(refund, weather, model=model)]):
        await (await client.conversation(client.task_queue, "desk").send("Go.")).result()
    await serve(desk(weather, model=model) if loss == "removed" else desk(refund, weather, model=model))
    chat = client.conversation(client.task_queue, "desk", allowed_tools=None if loss == "removed" else ["weather"])
    assert (await (await chat.send("More.")).result()).parsed == "Two."
    assert times_sent(provider, "Pay money") == [0, 1, 1, 0, 0]


async def test_a_retry_and_a_follow_up_have_what_was_found(client, serve, provider):
    provider.script(FIND, http_error(404, "No such model."), call("refund", cents=1), say("Done."), say("Welcome."))
    await serve(desk(refund))
    failed = await client.start("desk", "Go.")
    assert (await failed.result()).error
    again = await failed.retry()
    assert (await again.result()).parsed == "Done."
    await (await client.start("desk", "Thanks.", after=again.id)).result()
    assert times_sent(provider, "Pay money") == [0, 1, 1, 1, 1]


async def test_a_fork_searches_for_real_and_an_export_replays(client, serve, provider, tmp_path):
    provider.script(FIND, call("refund", cents=1), say("Done."))
    provider.script(call("find_tools", query="refund, weather"), call("refund", cents=1), call("weather"), say("No."))
    await serve(agent := desk(refund, weather))
    await (run := await client.start("desk", "Go.")).result()
    await (fork := await run.fork()).result()
    search, paid, unrecorded = await results(fork)
    assert (search.found, paid.content, unrecorded.status) == (("refund", "weather"), "Paid 1.", "not_run")
    await export(run, tmp_path / "run.json")
    assert (await replay(agent, tmp_path / "run.json")).parsed == "Done."


async def test_a_servers_tools_are_found_and_keep_their_approval(client, serve, provider):
    options = {"pid": {"deferred": False}, "add": {"approval": True}}
    server = MCPServer("box", command=COMMAND, only=["add", "pid", "env"], per_tool=options, deferred=True)
    provider.script(call("find_tools", query="add"), call("use_tool", name="box__add", arguments={"a": 1, "b": 2}))
    provider.script(say("Done."))
    await serve(desk(server, model=MODELS["chat"]))
    asked = await seen(run := await client.start("desk", "Go."), "asked")
    assert (asked.pending.tool, asked.pending.arguments) == ("box__add", {"a": 1, "b": 2})
    await run.approve(asked.pending.id)
    await run.result()
    assert (await results(run))[-1].content == "3"
    assert [name for name in provider.requests[0].tools if name.startswith("box")] == ["box__pid"]
    assert times_sent(provider, "- box: add, env") == [1, 1, 1]
    assert (times_sent(provider, "Does add"), times_sent(provider, "Does env")) == ([0, 1, 1], [0, 0, 0])
