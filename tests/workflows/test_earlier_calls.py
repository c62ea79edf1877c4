"""Policies that know the run: `call.earlier`, the order of rulings, and `parallel=False`."""

import asyncio
import threading
from dataclasses import replace
from decimal import Decimal

import pytest

from endstop import AgentConfig, Allow, Budget, Deny, Rewrite, Worker, tool
from endstop.activities.temporal import host
from endstop.loop.versions import VERSIONS, latest
from endstop.models import ModelError
from endstop.testing import ScriptedModel, call, conversation_in_memory, export, replay, run_in_memory
from tests.support.runs import histories, journal, seen, statuses


def cap(call, context):
    paid = sum(each.arguments["cents"] for each in call.earlier if each.tool == "refund")
    return Deny("Over the cap.") if call.tool == "refund" and paid + call.arguments["cents"] > 10_000 else Allow()


@pytest.fixture
def paid():
    return []


@pytest.fixture
def refund(paid):
    @tool
    def refund(cents: int) -> str:
        paid.append(cents)
        return "Paid."

    return refund


@pytest.fixture(params=["same-process", "by-query"])
def anywhere(request, monkeypatch):
    """A step reads the trail in its own process if the workflow is there, and else by a query."""
    if request.param == "by-query":
        monkeypatch.setattr(host, "LOCAL_RUNS", {})


def desk(*replies, **options):
    return AgentConfig(**{"name": "desk", "model": ScriptedModel(*replies).name, "policy": cap} | options)


def refunds(*amounts):
    return [call("refund", cents=cents) for cents in amounts]


def each_time(*calls):
    """A model that makes these calls for each task, and then answers."""
    return lambda request: "Done." if request.messages[-1].role == "tool" else calls


async def test_a_cap_holds_for_parallel_calls_which_still_run_side_by_side(run, anywhere):
    both_run, looks = threading.Barrier(2), []

    @tool
    def refund(cents: int) -> str:
        return f"Paid, as number {both_run.wait(60)}."

    def policy(call, context):
        looks.append((call.arguments["cents"], [(each.arguments["cents"], each.status) for each in call.earlier]))
        return cap(call, context)

    handle = await run(desk(refunds(4_000, 4_001, 4_002, 4_003, 4_004), "Done.", tools=[refund], policy=policy))
    await handle.result()
    assert await statuses(handle) == ["ok", "ok", "denied", "denied", "denied"]
    assert [cents for cents, _ in looks] == [4_000, 4_001, 4_002, 4_003, 4_004]
    assert looks[1] == (4_001, [(4_000, "running")])
    assert len(await journal(handle, "tool_started")) == 5


async def test_a_cap_holds_for_sub_agents_that_run_side_by_side_at_any_depth(run, refund, paid, anywhere):
    clerk = desk(each_time(*refunds(3_000, 3_001)), name="clerk", policy=None, tools=[refund])
    team = desk(each_time(*[call("clerk", task="Pay.")] * 2), name="team", policy=None, tools=[clerk.as_tool()])
    calls = [call("team", task="Pay."), call("clerk", task="Pay."), *refunds(3_002)]
    handle = await run(desk(calls, refunds(3_003), "Done.", tools=[refund, team.as_tool(), clerk.as_tool()]))
    assert (await handle.result()).parsed == "Done."
    assert len(paid) == 3


async def test_a_cap_holds_when_several_calls_are_approved_at_once(run, paid, tmp_path):
    @tool(approval=True)
    def refund(cents: int) -> str:
        paid.append(cents)
        return "Paid."

    handle = await run(agent := desk(refunds(4_000, 4_001, 4_002), "Done.", tools=[refund]))
    await seen(handle, "asked", 3)
    await asyncio.gather(*(handle.approve(item.id) for item in await handle.pending()))
    await handle.result()
    assert sorted(await statuses(handle)) == ["denied", "ok", "ok"]
    assert len(paid) == 2
    await export(handle, tmp_path / "run.json")
    assert (await replay(agent, tmp_path / "run.json")).parsed == "Done."


async def test_a_cap_holds_for_a_policy_that_a_deploy_brings_in(client, serve, refund, paid):
    async with Worker(client, [old := desk(call("ask"), tools=[refund, ask], policy=None, name="late")]):
        handle = await client.start("late", "Go.")
        item = (await seen(handle, "asked")).pending
    ScriptedModel(refunds(4_000, 4_001, 4_002), "Done.", name=old.model.partition("/")[2])
    await serve(desk(tools=[refund, ask], name="late"))
    await handle.approve(item.id)
    await handle.result()
    assert len(paid) == 2


@tool(approval=True)
def ask() -> str:
    return "Yes."


async def test_a_cap_outlasts_turns_handoffs_compaction_and_continue_as_new(client, serve, refund, paid, anywhere):
    def reply(request):
        last = request.messages[-1]
        names = [each.name for each in request.tools]
        if last.role == "tool" and last.tool == "refund":
            return "Done. " * 300
        return call("transfer_to_billing") if paid and "transfer_to_billing" in names else refunds(3_000)

    small = {"tools": [refund], "context_window": 1_200, "summary_model": ScriptedModel(lambda request: "So far.").name}
    agent = desk(reply, handoffs=[desk(reply, name="billing", policy=None, **small)], **small)
    await serve(agent, max_history_events=1)
    chat = client.conversation(f"chat-{agent.model}", agent)
    for _ in range(5):
        assert (await (await chat.send("Refund me.")).result()).error is None
    assert paid == [3_000] * 3
    assert {"compacted", "handed_off"} <= {event.type for event in await journal(client.get(chat.id))}
    assert len(await histories(client, chat.id)) > 5


async def test_a_retry_and_a_fork_know_the_calls_that_they_go_on_from(run, refund, paid):
    clerk = desk(each_time(*refunds(3_000)), name="clerk", policy=None, tools=[refund])
    script = [refunds(3_001), call("clerk", task="Pay."), ModelError("permanent", "No.")]
    first = await run(
        desk(
            *script,
            refunds(3_002, 3_003),
            "Done.",
            refunds(3_004, 3_005, 3_006),
            "Done.",
            tools=[refund, clerk.as_tool()],
        )
    )
    assert (await first.result()).ending == "llm_permanent_error"
    await (await first.retry()).result()
    assert paid == [3_001, 3_000, 3_002]
    await (await first.fork(step=2, live_tools=True)).result()
    assert paid[3:] == [3_004, 3_005]


async def test_the_calls_of_a_sub_agent_that_was_terminated_still_count(client, run, refund, paid):
    clerk = desk(refunds(9_000), call("ask"), name="clerk", policy=None, tools=[refund, ask])
    handle = await run(desk(call("clerk", task="Pay."), refunds(2_000), "Done.", tools=[refund, clerk.as_tool()]))
    await seen(handle, "asked")
    await client.temporal.get_workflow_handle(f"{handle.id}/call_1").terminate()
    await handle.result()
    assert paid == [9_000]


async def test_read_before_you_write_sees_a_read_of_the_same_round():
    def policy(call, context):
        read = {each.arguments["path"] for each in call.earlier if each.tool == "read"}
        return Deny("Read it first.") if call.tool == "write" and call.arguments["path"] not in read else Allow()

    written = []
    tools = [tool(name="read")(_path_tool([])), tool(name="write")(_path_tool(written))]
    calls = [call("write", path="a"), call("read", path="a"), call("read", path="b"), call("write", path="b")]
    await run_in_memory(
        desk(calls, call("write", path="a"), call("write", path="c"), "Done.", tools=tools, policy=policy), "Go."
    )
    assert written == ["b", "a"]


def _path_tool(log):
    def handler(path: str) -> str:
        log.append(path)
        return "Fine."

    return handler


async def test_earlier_arguments_are_those_that_ran_with_their_types_and_defaults():
    @tool
    def pay(amount: Decimal, currency: str = "EUR", note: str = "") -> str:
        if amount == 3:
            raise RuntimeError("The bank is closed.")
        return "Paid."

    looks = []

    def policy(call, context):
        looks.append([(dict(each.arguments), each.status) for each in call.earlier])
        amount = call.arguments["amount"]
        return Deny() if amount == 2 else Rewrite({"amount": 5}) if amount > 5 else Allow()

    calls = [call("pay", amount="1.50"), call("pay", amount=2), call("pay", amount=99), call("pay", amount="x")]
    script = [calls, call("pay", amount=3, note="n" * 20_000), call("pay", amount=4), "Done."]
    await run_in_memory(desk(*script, tools=[pay], policy=policy), "Go.")
    first, rewritten, (long, status) = looks[-1]
    assert first == ({"amount": Decimal("1.50"), "currency": "EUR", "note": ""}, "ok")
    assert rewritten == ({"amount": Decimal(5), "currency": "EUR", "note": ""}, "ok")
    assert (long["amount"], status) == (3, "failed")
    assert "characters left out" in long["note"]


async def test_a_policy_never_rules_by_a_part_of_the_calls(refund, paid, monkeypatch):
    monkeypatch.setitem(VERSIONS, latest().number, replace(latest(), largest_trail=100))
    async with conversation_in_memory(desk(each_time(*refunds(1)), tools=[refund])) as chat:
        for _ in range(3):
            await (await chat.send("Go.")).result()
        assert paid == [1, 1]
        assert "too many calls" in (await chat.transcript())[-2].content


async def test_the_calls_of_a_tool_that_is_not_parallel_go_one_at_a_time_in_order(run):
    log, other_ran = [], threading.Event()

    @tool(parallel=False)
    def book(seat: int) -> str:
        log.append(("began", seat))
        assert other_ran.wait(60)
        log.append(("ended", seat))
        return "Booked."

    @tool
    def other() -> str:
        other_ran.set()
        return "Fine."

    calls = [*(call("book", seat=seat) for seat in range(3)), call("other")]
    handle = await run(desk(calls, "Done.", tools=[book, other], policy=None))
    await handle.result()
    assert log == [(what, seat) for seat in range(3) for what in ("began", "ended")]


async def test_calls_that_wait_behind_an_approval_use_up_no_working_time():
    @tool(parallel=False, approval=True, approval_timeout=600)
    def book(seat: int) -> str:
        return "Booked."

    agent = desk([call("book", seat=1), call("book", seat=2)], "Done.", tools=[book], budget=Budget(max_duration=300))
    async with conversation_in_memory(agent) as chat:
        assert (await (await chat.send("Go.")).result()).parsed == "Done."
