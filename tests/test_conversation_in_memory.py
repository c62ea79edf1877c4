"""A conversation in memory is the same conversation as on a server, but for its clock."""

import asyncio
from contextlib import asynccontextmanager
from datetime import timedelta

import pytest

from endstop import AgentConfig, Budget, ConfigError, ControlError, File, ToolContext, WaitFor, tool
from endstop.models import ModelError
from endstop.testing import ScriptedModel, call, conversation_in_memory, run_in_memory
from endstop.tools import ask_user, sleep
from tests.support.samples import image

DAY = timedelta(days=1)


@tool(approval=True, approval_timeout=DAY)
def refund(ctx: ToolContext, cents: int) -> str:
    return f"Refunded {cents} to {ctx.context.get('customer')}."


@tool
def export() -> WaitFor:
    return WaitFor("job", timeout=DAY)


def desk_saying(*replies, tools=(), **options):
    model = ScriptedModel(*replies)
    return AgentConfig(name="desk", model=model.name, tools=[refund, export, ask_user, sleep, *tools], **options)


async def first(turn, type):
    return await anext(event async for event in turn.events() if event.type == type)


async def results_in(chat):
    return [(message.status, message.content) for message in await chat.transcript() if message.role == "tool"]


def team():
    billing = AgentConfig(name="billing", model=ScriptedModel("Billing here.", "Still billing.", name="billing").name)
    model = ScriptedModel(
        *(call("refund", cents=900), "Refunded, and noted.", "That was queued."),
        *(call("ask_user", question="Which order?"), call("refund", cents=1), call("export"), "Exported."),
        *(call("refund", cents=5), "Stopped."),
        ModelError("permanent", "No."),
        call("transfer_to_billing"),
        name="desk",
    )
    return AgentConfig(name="desk", model=model.name, tools=[refund, export, ask_user], handoffs=[billing])


async def talk(chat):
    """Uses every method that the two kinds of conversation share, and returns all that it saw."""
    seen = []

    async def refused(control):
        with pytest.raises((ControlError, ConfigError)) as error:
            await control
        seen.append((error.type, str(error.value).replace(item.id, item.call_id)))

    turns = [await chat.send(["Refund this.", File(data=image(), name="receipt")], id="refund")]
    item = (await first(turns[0], "asked")).pending
    for id, when_busy in (("steer", "steer"), ("queue", "queue"), ("withdrawn", "queue")):
        turns.append(await chat.send(f"A message to {id}.", id=id, when_busy=when_busy))
    await turns[-1].cancel()
    # An item's id differs between any two runs, and its expiry goes by the clock.
    seen += [each.model_dump(exclude={"id", "expires_at"}) for each in await turns[0].pending()]
    seen += [await turns[2].pending(), (await chat.status()).state]
    await refused(turns[0].approve(item.id, {"cents": "many"}))
    await refused(turns[0].answer(item.id, "It is no question."))
    await refused(turns[0].approve(item))
    await refused(chat.send("Hello.", when_busy="shout"))
    seen.append(await turns[0].approve(item.id, {"cents": 400}, by="dana"))
    await turns[2].result()

    turns.append(turn := await chat.send("Export my order.", id="export"))
    async for event in turn.events():
        if event.type == "asked" and event.pending.kind == "question":
            await turn.answer(event.pending.id, "1042", by="customer")
        elif event.type == "asked":
            await turn.deny(event.pending.id, "Not twice.", by="dana")
        elif event.type == "wait_started":
            await turn.deliver(event.wait.key, {"rows": 12})

    turns.append(await chat.send("Refund more.", id="more"))
    item = (await first(turns[-1], "asked")).pending
    turns.append(await chat.send("No, don't!", id="interrupt", when_busy="interrupt"))
    await turns[-1].result()
    await refused(turns[-2].approve(item.id))
    for id in ("fails", "handoff", "stays", "refund"):  # The last is a repeat, which only finds its turn.
        turns.append(await chat.send(f"A message that {id}.", id=id))
        await turns[-1].result()
    seen.append((await chat.status()).agent)
    await chat.close()
    with pytest.raises(ControlError, match="closed"):
        await chat.send("Too late.")

    for turn in turns:
        seen.append((await turn.result()).model_dump(exclude={"run_id", "duration_ms"}))
        seen.append([(event.cursor, event.type) async for event in turn.events() if "delta" not in event.type])
    return [(await turn.result()).parsed or (await turn.result()).ending for turn in turns], seen


async def test_the_same_chat_goes_the_same_way_in_memory_and_on_a_server(client, serve):
    async with conversation_in_memory(team(), context={"customer": 7}) as in_memory:
        answers, seen = await talk(in_memory)
    await serve(desk := team())
    real = client.conversation(client.task_queue, desk, context={"customer": 7})
    real_answers, real_seen = await talk(real)

    assert real_seen == seen
    assert await real.transcript() == await in_memory.transcript()
    assert (
        real_answers
        == answers
        == [
            *("Refunded, and noted.", "Refunded, and noted.", "That was queued.", "cancelled", "Exported."),
            *(
                "cancelled",
                "Stopped.",
                "llm_permanent_error",
                "Billing here.",
                "Still billing.",
                "Refunded, and noted.",
            ),
        ]
    )
    assert "Refunded 400 to 7." in (await results_in(in_memory))[0][1]


async def test_the_clock_skips_backoff_sleeps_and_time_outs():
    desk = desk_saying(
        ModelError("transient", "Later."), call("sleep", seconds=86_400), call("export"), call("refund", cents=1), "Up."
    )
    async with conversation_in_memory(desk) as chat:
        result = await (await chat.send("Go.")).result()
    assert (result.parsed, result.duration_ms // 86_400_000) == ("Up.", 3)
    assert [status for status, _ in await results_in(chat)] == ["ok", "timed_out", "denied"]


async def test_the_clock_stands_while_the_test_is_not_waiting():
    async with conversation_in_memory(desk_saying(call("export"), "Done.")) as chat:
        await first(turn := await chat.send("Go."), "wait_started")
        for _ in range(100):  # The conversation has every chance to go on.
            await asyncio.sleep(0)
        assert [wait.key for wait in (await chat.status()).waits] == ["job"]
        await turn.deliver("job", "12 rows")
        await turn.result()
    assert await results_in(chat) == [("ok", "12 rows")]


async def test_a_sub_agent_gets_its_delivery_and_its_approval_through_the_turn():
    model = ScriptedModel(call("export"), call("refund", cents=3), "Done.")
    clerk = AgentConfig(name="clerk", model=model.name, tools=[export, refund])
    desk = desk_saying(call("clerk", task="Export."), "Done too.", tools=[clerk.as_tool()])
    async with conversation_in_memory(desk) as chat:
        turn = await chat.send("Go.")
        await turn.deliver("job", "12 rows")
        await turn.approve((await first(turn, "asked")).pending.id)
        assert (await turn.result()).parsed == "Done too."
    results = [message.content for message in model.requests[-1].messages if message.role == "tool"]
    assert results == ["12 rows", "Refunded 3 to None."]


async def test_a_deadline_passes_while_a_sub_agent_sleeps():
    clerk = AgentConfig(name="clerk", model=ScriptedModel(call("sleep", seconds=86_400), "Up.").name, tools=[sleep])
    desk = desk_saying(call("clerk", task="Rest."), tools=[clerk.as_tool()], budget=Budget(deadline=3_600))
    result = await run_in_memory(desk, "Go.")
    assert (result.ending, result.duration_ms // 3_600_000) == ("deadline", 1)


async def test_answers_have_the_agents_type():
    desk = desk_saying(call("submit_output", value=[1, 2]), output_schema=tuple[int, int])
    async with conversation_in_memory(desk) as chat:
        assert (await (await chat.send("Go.")).result()).parsed == (1, 2)


async def test_leaving_the_block_cancels_open_turns_and_closes_the_deps():
    log = []

    @asynccontextmanager
    async def deps():
        yield log.append("opened")
        log.append("closed")

    async def never(request):
        called.set()
        await asyncio.Future()

    called = asyncio.Event()
    async with conversation_in_memory(desk_saying("Hello.", never, deps=deps)) as chat:
        turns = [await chat.send(text) for text in "abc"]
        await called.wait()
    assert [(await turn.result()).ending for turn in turns] == ["success", "cancelled", "cancelled"]
    assert log == ["opened", "closed"]
    with pytest.raises(ControlError, match="has ended"):
        await turns[0].deliver("job")


async def test_a_failure_of_the_driver_reaches_the_test(monkeypatch):
    async def fail(job, step):
        raise ZeroDivisionError

    monkeypatch.setattr("endstop.testing.in_memory.run_step", fail)
    with pytest.raises(ZeroDivisionError):
        async with conversation_in_memory(desk_saying()) as chat:
            await (await chat.send("Go.")).result()
