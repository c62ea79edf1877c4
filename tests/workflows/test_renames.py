"""A deploy renames a tool and keeps the old name as an alias. The provider is scripted."""

import pytest

from endstop import AgentConfig, Allow, ConfigError, Deny, Worker, ask_user, tool
from endstop.testing import export, replay
from endstop.tools.mcp import MCPServer
from tests.support.calls import until
from tests.support.mcp_server import COMMAND
from tests.support.provider import MODELS, call, calls, say
from tests.support.runs import results, seen, statuses
from tests.workflows import durable_agents

MODEL = MODELS["messages"]
OLD, NEW = {"name": "pay"}, {"name": "refund", "aliases": ["pay"]}


@pytest.fixture
def paid():
    return []


@pytest.fixture
def desk(paid):
    """`desk(OLD)` is the agent before the deploy, and `desk(NEW)` the one after it."""

    def desk(naming, policy=None, **options):
        @tool(**naming, **options)
        def handler(cents: int) -> str:
            paid.append(cents)
            return f"{naming['name']} {cents}"

        return AgentConfig(name="desk", model=MODEL, tools=[handler, ask_user], policy=policy)

    return desk


@pytest.mark.parametrize("edit", [None, {"cents": 3}])
async def test_an_open_approval_runs_and_the_model_is_offered_only_the_new_name(
    client, serve, provider, desk, paid, edit
):
    provider.script(call("pay", cents=5).with_(thinking="Signed."), call("pay", cents=1), say("Done."))
    options = {"approval": lambda cents: cents > 1}
    async with Worker(client, [desk(OLD, **options)]):
        run = await client.start(desk(OLD, **options), "Go.", allowed_tools=["pay"])
        asked = await seen(run, "asked")
    await serve(desk(NEW, **options))
    assert await run.approve(asked.pending.id, arguments=edit)
    assert (await run.result()).parsed == "Done."
    assert (await statuses(run), paid) == (["ok", "ok"], [3 if edit else 5, 1])
    assert [request.tools[0] for request in provider.requests] == ["pay", "refund", "refund"]
    assert provider.requests[-1].tools == ["refund", "read_artifact"]


async def test_a_rename_can_be_rolled_back(client, serve, provider, desk, paid):
    provider.script(call("ask_user", question="Sure?"), call("pay", cents=1), say("Done."))
    async with Worker(client, [desk(NEW)]):
        asked = await seen(run := await client.start("desk", "Go."), "asked")
    await serve(desk(OLD))
    await run.answer(asked.pending.id, "Yes.")
    await run.result()
    assert (paid, provider.requests[-1].tools[0]) == ([1], "pay")


async def test_a_lost_call_is_verified(client, spawn, serve, provider, log):
    provider.script(call("ship"), say("Done."))
    worker = await spawn(durable_agents.__name__, heartbeat_interval=0.2, heartbeat_timeout=2)
    run = await client.start("durable", "Go.")
    await until(lambda: log("ship"))
    await worker.kill()
    renamed = tool(name="send", aliases=["ship"], verify=lambda: True)(durable_agents.ship.function)
    await serve(AgentConfig(name="durable", model=MODEL, tools=[renamed]))
    await run.result()
    assert [(each.status, each.verified) for each in await results(run)] == [("outcome_unknown", True)]


async def test_an_ended_run_is_rehearsed_replayed_and_undone(client, serve, provider, desk, paid, tmp_path):
    provider.script(call("pay", cents=5), say("Done."), call("refund", cents=5), say("Again."))
    options = {"undo": lambda cents: paid.remove(cents)}
    async with Worker(client, [desk(OLD, **options)]):
        await (run := await client.start(desk(OLD, **options), "Go.", allowed_tools=["pay"])).result()
    await serve(desk(NEW, **options))
    await (fork := await run.fork()).result()
    assert [(each.tool, each.content) for each in await results(fork)] == [("refund", "pay 5")]
    await export(run, tmp_path / "run.json")
    assert (await replay(desk(NEW), tmp_path / "run.json")).parsed == "Done."
    assert paid == [5]
    await run.undo()
    assert paid == []


async def test_a_cap_counts_the_calls_from_before_and_an_allowlist_holds_in_later_turns(
    client, serve, provider, desk, paid
):
    def cap(call, context):
        total = sum(each.arguments["cents"] for each in (*call.earlier, call) if each.tool == "refund")
        return Deny("Over the cap.") if total > 10 else Allow()

    provider.script(call("pay", cents=6), say("One."), calls(("pay", {"cents": 3}), ("pay", {"cents": 2})), say("Two."))
    async with Worker(client, [desk(OLD)]):
        chat = client.conversation(client.task_queue, "desk", allowed_tools=["pay"])
        await (await chat.send("Go.")).result()
    await serve(desk(NEW, cap))
    await (await chat.send("More.")).result()
    assert (paid, provider.requests[-1].tools) == ([6, 3], ["refund", "read_artifact"])


async def test_the_old_name_of_a_withheld_tool_is_denied(run, provider, desk, paid):
    provider.script(call("pay", cents=1), say("Done."))
    await (started := await run(desk(NEW), allowed_tools=["ask_user"])).result()
    assert (await statuses(started), paid) == (["denied"], [])


async def test_results_under_the_old_name_are_untrusted(client, serve, provider, desk):
    provider.script(call("pay", cents=1), say("One."), call("refund", cents=2))
    async with Worker(client, [desk(OLD)]):
        await (first := await client.start("desk", "Go.")).result()
    await serve(desk(NEW, untrusted=True))
    asked = await seen(await client.start("desk", "More.", after=first.id), "asked")
    assert asked.pending.untrusted == ("refund",)


async def test_calls_by_either_name_go_one_at_a_time(run, provider, desk):
    provider.script(calls(("pay", {"cents": 1}), ("refund", {"cents": 2})), say("Done."))
    started = await run(desk(NEW, parallel=False))
    kinds = [event.type async for event in started.events() if event.type in ("tool_started", "tool_ended")]
    assert kinds == ["tool_started", "tool_ended"] * 2


async def test_a_sub_agent_goes_on_under_its_old_key(client, serve, provider, desk, paid):
    def lead(naming, **delegating):
        return AgentConfig(name="lead", model=MODEL, tools=[desk(naming, approval=True).as_tool(**delegating)])

    provider.script(call("desk", task="Pay."), call("pay", cents=5), say("Paid."), say("Done."))
    async with Worker(client, [lead(OLD)]):
        run = await client.start(lead(OLD), "Go.", allowed_tools=["desk", "pay"])
        asked = await seen(run, "asked")
    await serve(lead(NEW, name="cashier", aliases=["desk"]))
    await run.approve(asked.pending.id, arguments={"cents": 4})
    assert ((await run.result()).parsed, paid) == ("Done.", [4])

    provider.script(call("desk", task="Pay."), say("Nothing to pay."), say("Done."))
    assert (await (await client.start(lead(OLD), "Go.", allowed_tools=["desk", "pay"])).result()).parsed == "Done."
    assert [request.tools[0] for request in provider.requests[-3:]] == ["cashier", "refund", "cashier"]


async def test_a_callers_old_config_is_served_unless_its_guard_is_gone(client, serve, provider, desk):
    provider.script(say("Done."))
    await serve(desk(NEW))
    assert (await (await client.start(desk(OLD), "Go.")).result()).parsed == "Done."
    assert provider.requests[0].tools == ["refund", "ask_user", "read_artifact"]
    refused = await (await client.start(desk(OLD, approval=True), "Go.")).result()
    assert "lacks the approval of pay" in refused.error.message


async def test_a_callers_old_variant_is_served(client, serve, provider):
    @tool
    def pay() -> None: ...

    @tool(aliases=["pay"])
    def refund() -> None: ...

    provider.script(say("Done."))
    plain = AgentConfig(name="desk", model=MODEL)
    await serve(plain.with_(tools=[refund]))
    assert (await (await client.start(plain.with_(tools=[pay]), "Go.")).result()).parsed == "Done."


async def test_an_mcp_tool_has_aliases_by_the_servers_names(client, serve, provider):
    def desk(per_tool):
        return AgentConfig(name="desk", model=MODEL, tools=[MCPServer("srv", command=COMMAND, per_tool=per_tool)])

    provider.script(call("srv__plus", a=1, b=2), say("Done."))
    await serve(desk({"add": {"aliases": ["plus"], "approval": True}}))
    run = await client.start(desk({"plus": {"approval": True}}), "Go.", allowed_tools=["srv__plus"])
    await run.approve((await seen(run, "asked")).pending.id)
    await run.result()
    assert (await statuses(run), provider.requests[0].tools) == (["ok"], ["srv__add", "read_artifact"])


@pytest.mark.parametrize(
    ("aliases", "message"),
    [
        ("pay", "is a list of names"),
        (["refund"], "its own name as an alias"),
        (["no spaces"], "An alias of tool 'refund' can't be named"),
        (["ask_user"], "is also the name of another tool"),
        (["old"], "is also an alias of 'other'"),
        (["submit_output"], "is also the name of a terminal"),
        (["read_artifact"], "is also the name of a built-in tool"),
    ],
)
def test_an_alias_that_clashes_is_refused(aliases, message):
    def handler() -> None: ...

    with pytest.raises(ConfigError, match=message):
        tools = [tool(name="other", aliases=["old"])(handler), tool(name="refund", aliases=aliases)(handler), ask_user]
        AgentConfig(name="desk", model=MODEL, tools=tools, output_schema=int)


def test_an_alias_for_a_whole_server_is_refused():
    with pytest.raises(ConfigError, match="per_tool"):
        MCPServer("srv", command=COMMAND, aliases=["old"])
