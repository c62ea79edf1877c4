"""What a turn leaves out of its history, and that a deploy and a listing still get all that they need."""

import asyncio
import threading
from dataclasses import replace

import pytest
from pydantic import BaseModel

from endstop import AgentConfig, Budget, tool
from endstop.loop.versions import VERSIONS, latest
from tests.support.databases import eventually
from tests.support.provider import call, hang, say
from tests.support.runs import QUIET_TURN, actions_of, journal, seen


@tool(approval=True)
def refund(cents: int) -> str:
    return "Refunded."


class Order(BaseModel):
    number: int


desk = AgentConfig(name="desk", model="compat/local", instructions="Old.", tools=[refund])


@pytest.fixture(autouse=True)
def rules(monkeypatch, provider):
    """`rules(...)` changes today's. By default no turn counts as slow, however busy the machine is."""

    def rules(**changes):
        monkeypatch.setitem(VERSIONS, latest().number, replace(latest(), **changes))

    provider.respond = lambda request: say("Yes.")
    rules(list_turn_after=3_600)
    return rules


@pytest.fixture
async def chat(client):
    yield client.conversation(client.task_queue, "desk", labels={"tenant": client.task_queue})
    await client.temporal.get_workflow_handle(client.task_queue).terminate()


async def turn_of(chat, text="Hello."):
    return await (await chat.send(text)).result()


async def listed(client, state):
    async def rows():
        return [each async for each in client.list(labels={"tenant": client.task_queue}, state=state)]

    return (await eventually(rows))[0]


@pytest.mark.parametrize(
    "agent", ["desk", desk, desk.with_(protocol="json", instructions="Other.")], ids=["name", "config", "json"]
)
async def test_a_message_is_one_signal_one_model_call_and_one_write(agent, client, chat, serve, provider):
    if getattr(agent, "protocol", "") == "json":
        provider.respond = lambda request: say('{"type": "final_answer", "output": "Yes."}')
    worker, chat = await serve(desk), client.conversation(chat.id, agent, labels={"tenant": chat.id})
    await turn_of(chat)
    assert await actions_of(client, chat, "Two.") == QUIET_TURN
    await worker.__aexit__()
    await serve(desk)  # It has to replay the turn that left no marker.
    assert await actions_of(client, chat, "Three.") == QUIET_TURN
    assert (await client.get(chat.id).summary()).usage.llm_calls == len(provider.requests) == 3


@pytest.mark.parametrize(
    ("changes", "is_told"),
    [
        ({"instructions": "New."}, lambda request, start: request.system == start.instructions == "New."),
        ({"instructions": lambda ctx: "New."}, lambda request, start: request.system == start.instructions == "New."),
        ({"model": "compat/new"}, lambda request, start: (request.body["model"], start.model) == ("new", "compat/new")),
        ({"tools": []}, lambda request, start: not request.tools),
        ({"budget": Budget(max_llm_calls=7)}, lambda request, start: start.budget.max_llm_calls == 7),
    ],
    ids=["instructions", "function", "model", "tools", "budget"],
)
async def test_a_deploy_reaches_the_next_turn_before_any_call(changes, is_told, client, chat, serve, provider):
    worker = await serve(desk)
    await turn_of(chat)
    await turn_of(chat)
    await worker.__aexit__()
    worker = await serve(desk.with_(**changes))
    await (turn := await chat.send("Three.")).result()
    await worker.__aexit__()
    [start] = await journal(turn, "run_started")  # With no worker up, this is a replay's.
    assert len(provider.requests) == 3 and is_told(provider.requests[-1], start)
    await serve(desk.with_(**changes))
    is_function = callable(changes.get("instructions"))
    after = await actions_of(client, chat, "Four.")
    assert after == sorted([*QUIET_TURN, *["endstop.Prepare"] * is_function])


async def test_a_deploy_that_adds_an_input_schema_or_removes_the_agent_stops_the_next_message(chat, serve, provider):
    worker = await serve(desk)
    await turn_of(chat)
    for deployed in (desk.with_(input_schema=Order), desk.with_(name="other")):
        await worker.__aexit__()
        worker = await serve(deployed)
        assert (await turn_of(chat)).ending == "invalid_config"
    assert len(provider.requests) == 1


async def test_a_conversation_whose_agent_keeps_changing_stops_looking(client, chat, serve, provider, rules):
    rules(most_marked_changes=1)
    await serve(desk)
    await turn_of(chat)
    senders = [client.conversation(chat.id, desk.with_(instructions=text)) for text in ("A.", "B.")]
    assert ["marker" in await actions_of(client, sender, "Hello.") for sender in senders] == [True, False]
    assert [request.system for request in provider.requests] == ["Old.", "A.", "B."]


async def test_a_slow_turn_is_listed_as_running_and_a_waiting_one_as_waiting(client, chat, serve, provider, rules):
    rules(list_turn_after=0.01)
    provider.script(say("Yes."), hang(), call("refund", cents=5))
    await serve(desk)
    await turn_of(chat)
    await listed(client, "idle")
    slow = await chat.send("Think.")
    await listed(client, "running")
    await provider.until(requests=2)
    await slow.cancel()
    assert (await listed(client, "idle")).usage.llm_calls == 2
    assert not await journal(client.get(chat.id), "signal_refused")
    rules(list_turn_after=3_600)
    await chat.send("Refund me.")
    await listed(client, "needs_approval")


async def test_a_turn_that_is_not_listed_yet_has_a_true_summary_and_is_cancelled_by_its_labels(
    client, chat, serve, provider
):
    provider.script(say("Yes."), hang("So far"))
    await serve(desk)
    await turn_of(chat)
    await listed(client, "idle")
    assert await client.cancel(labels={"tenant": chat.id}) == []
    await seen(turn := await chat.send("Think."), "text_delta")
    assert (await client.get(chat.id).summary()).state == "running"
    assert await client.cancel(labels={"tenant": chat.id}) == [chat.id]
    assert (await turn.result()).ending == "cancelled"


@pytest.mark.parametrize("trouble", ["slow", "away"])
async def test_a_turn_that_is_still_being_set_up_is_running_and_is_cancelled_by_its_labels(
    client, chat, serve, trouble
):
    is_troubled = threading.Event()

    async def instructions(ctx):
        if not ctx.context:
            return "Help."
        is_troubled.set()
        if trouble == "slow":
            await asyncio.Future()
        raise ConnectionError("The store of prompts is away.")

    await serve(desk.with_(instructions=instructions), retry_span=3_600)
    await turn_of(chat)
    await listed(client, "idle")
    turn = await client.conversation(chat.id, "desk", context={"is_troubled": True}).send("Again.")
    assert await asyncio.to_thread(is_troubled.wait, 60)
    if trouble == "away":
        await listed(client, "running")
    assert (await client.get(chat.id).summary()).state == "running"
    assert await client.cancel(labels={"tenant": chat.id}) == [chat.id]
    assert (await turn.result()).ending == "cancelled"
    await listed(client, "idle")
