"""A conversation's transcript is true after a stop, and no open question or old delivery holds it up."""

import asyncio
from dataclasses import replace
from datetime import timedelta

import pytest

from endstop import AgentConfig, ControlError, File, WaitFor, tool
from endstop.loop.versions import VERSIONS, latest
from endstop.models import Reply, Turn, register_adapter, routing
from endstop.testing import ScriptedModel, call, conversation_in_memory
from endstop.tools import ask_user
from tests.support.samples import image


async def first(turn, type):
    return await anext(event async for event in turn.events() if event.type == type)


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, "1. Train 2. Ferry"),
        ({"output_schema": list[str]}, '1. Train 2. Ferry\n{"value": ["Fer'),
        ({"accept": lambda answer, context: True}, ""),
    ],
    ids=["text", "typed", "draft"],
)
async def test_what_the_user_read_of_a_stopped_reply_is_kept_and_marked(options, kept, monkeypatch):
    class Slow:
        signs_prefix = False

        async def generate(self, request, stream):
            stream.write("1. Train 2. Ferry")
            stream.write_answer("submit_output", '{"value": ["Fer')
            has_written.set()
            await asyncio.Future()
            return Reply(turn=Turn())

    has_written = asyncio.Event()
    monkeypatch.setattr(routing, "routes", dict(routing.routes))
    register_adapter("slow", Slow())
    async with conversation_in_memory(AgentConfig(name="trips", model="slow/model", **options)) as chat:
        turn = await chat.send("To Oslo?")
        await has_written.wait()
        await turn.cancel()
        await turn.result()
    replies = [each.text for each in (await chat.transcript())[1:]]
    assert replies == ([f"{kept}\n[This reply was stopped here, before its end.]"] if kept else [])


async def test_an_interrupt_in_the_round_of_a_handoff_leaves_a_true_transcript():
    model = ScriptedModel([call("transfer_to_billing"), call("refund")], "Still the desk.")
    billing = AgentConfig(name="billing", model=ScriptedModel("Billing.").name)
    refund = tool(name="refund", approval=True)(lambda: "Done.")
    async with conversation_in_memory(
        AgentConfig(name="desk", model=model.name, tools=[refund], handoffs=[billing])
    ) as chat:
        turn = await chat.send("Go.")
        await first(turn, "tool_ended"), await first(turn, "asked")
        assert (await (await chat.send("Stop.", when_busy="interrupt")).result()).parsed == "Still the desk."
    told = model.requests[-1].messages[2]
    assert told.text == "[not_run] The run ended before the conversation could pass to billing, so it has not."


@tool
def export(key: str) -> WaitFor:
    return WaitFor(key, timeout=timedelta(hours=1))


async def test_old_deliveries_make_room_but_a_turns_own_early_ones_are_kept():
    model = ScriptedModel("Hello.", call("ask_user", question="Ready?"), call("export", key="new 0"), "Done.")
    async with conversation_in_memory(AgentConfig(name="desk", model=model.name, tools=[export, ask_user])) as chat:
        await (turn := await chat.send("Hi.")).result()
        for number in range(101):
            await turn.deliver(f"old {number}")
        item = (await first(turn := await chat.send("Export."), "asked")).pending
        for number in range(100):
            await turn.deliver(f"new {number}", "12 rows")
        with pytest.raises(ControlError, match="At most 100 deliveries"):
            await turn.deliver("one too many")
        await turn.answer(item.id, "Yes.")
        await turn.result()
    assert model.requests[-1].messages[-1].text == "12 rows"


@pytest.mark.parametrize("when_busy", ["queue", "steer"])
@pytest.mark.parametrize("asker", ["agent", "sub-agent"])
async def test_a_plain_reply_answers_the_open_question_and_shares_its_turn(asker, when_busy):
    asking = ScriptedModel(
        call("ask_user", question="Which order?"), lambda request: f"Got {request.messages[-1].text}"
    )
    agent = AgentConfig(name="clerk", model=asking.name, tools=[ask_user])
    if asker == "sub-agent":
        above = ScriptedModel(call("clerk", task="Ask."), lambda request: request.messages[-1].text)
        agent = AgentConfig(name="desk", model=above.name, tools=[agent.as_tool()])
    async with conversation_in_memory(agent) as chat:
        await first(turn := await chat.send("Refund it."), "asked")
        reply = await chat.send("1042", when_busy=when_busy)
        assert [(await each.result()).parsed for each in (turn, reply)] == ["Got 1042"] * 2


async def test_a_replys_files_reach_the_model_and_an_earlier_message_is_no_answer():
    async def ask(request):
        await may_ask.wait()
        return call("ask_user", question="A photo?")

    may_ask, model = asyncio.Event(), ScriptedModel(ask, "Seen.", "You too.")
    async with conversation_in_memory(AgentConfig(name="desk", model=model.name, tools=[ask_user])) as chat:
        turn, earlier = await chat.send("It broke."), await chat.send("Nice day.")
        may_ask.set()
        await first(turn, "asked")
        reply = await chat.send(["Here.", File(data=image(), name="a.png")])
        assert [(await each.result()).parsed for each in (turn, reply, earlier)] == ["Seen.", "Seen.", "You too."]
    assert len(model.requests[1].files) == 1


async def test_a_reply_from_someone_else_is_no_answer(client, serve):
    model = ScriptedModel(call("ask_user", question="Sure?"), lambda request: f"Got {request.messages[-1].text}")
    await serve(desk := AgentConfig(name="desk", model=model.name, tools=[ask_user]))
    owner, other = (client.conversation(client.task_queue, desk, context={"user": name}) for name in "ab")
    await first(turn := await owner.send("Refund it."), "asked")
    queued = await other.send("Yes!")
    await owner.send("No.")
    assert [(await each.result()).parsed for each in (turn, queued)] == ["Got No.", "Got Yes!"]


async def test_within_one_turn_a_delivery_that_came_too_late_makes_room(monkeypatch):
    monkeypatch.setitem(VERSIONS, latest().number, replace(latest(), most_deliveries=1))
    model = ScriptedModel(
        call("export", key="late"), call("ask_user", question="Again?"), call("export", key="early"), "Done."
    )
    async with conversation_in_memory(AgentConfig(name="desk", model=model.name, tools=[export, ask_user])) as chat:
        item = (await first(turn := await chat.send("Export."), "asked")).pending
        await turn.deliver("late")
        await turn.deliver("early", "12 rows")
        await turn.answer(item.id, "Yes.")
        await turn.result()
    assert model.requests[-1].messages[-1].text == "12 rows"
