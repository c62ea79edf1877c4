"""A pause holds sub-agents and queued turns, on a real server. The model is scripted."""

import asyncio

from endstop import AgentConfig, tool
from endstop.testing import ScriptedModel, call
from tests.support.runs import journal, seen

PAID = []


@tool(approval=True)
def pay() -> str:
    PAID.append(1)
    return "Paid."


def reply(request):
    if request.messages[-1].role != "user":
        return "Done."
    name = request.tools[0].name
    return call(name) if name == "pay" else call(name, task="Go.")


MODEL = ScriptedModel(reply).name
leaf = AgentConfig(name="leaf", model=MODEL, tools=[pay])
middle = AgentConfig(name="middle", model=MODEL, tools=[leaf.as_tool()])
top = AgentConfig(name="top", model=MODEL, tools=[middle.as_tool()])


async def test_a_plain_signal_holds_sub_agents_at_any_depth_until_a_resume(client, run):
    PAID.clear()
    started = await run(top)
    item = (await seen(started, "asked")).pending
    plain, lowest = client.temporal.get_workflow_handle(started.id), client.get(f"{started.id}/call_1/call_1")
    await plain.signal("pause")
    await started.approve(item.id)
    await seen(lowest, "decided")
    assert ((await lowest.status()).state, len(await journal(lowest, "tool_started"))) == ("paused", 1)
    await plain.signal("resume")
    assert ((await started.result()).parsed, PAID) == ("Done.", [1])


async def test_with_no_worker_up_the_sub_agents_are_held_before_any_can_go_on(client, serve):
    worker = await serve(top)
    started = await client.start(top, "Go.")
    item = (await seen(started, "asked")).pending
    await worker.__aexit__()
    await started.pause()
    family = [client.get(started.id + "/call_1" * depth) for depth in range(3)]
    assert [status.state for status in await asyncio.gather(*(each.status() for each in family))] == ["paused"] * 3
    await started.resume()
    await serve(top)
    await started.approve(item.id)
    assert (await started.result()).parsed == "Done."


async def test_a_sub_agent_whose_start_is_under_way_is_held(client, serve):
    started = await client.start(top, "Go.")
    async with asyncio.timeout(90):
        await serve(top)
        await seen(started, "sub_agent_started")
        await client.temporal.get_workflow_handle(started.id).signal("pause")
        await seen(started, "paused")
        while (
            not (await client.temporal.get_workflow_handle(started.id).describe())
            .raw_description.pending_children[0]
            .run_id
        ):
            await asyncio.sleep(0.05)
    await seen(client.get(f"{started.id}/call_1"), "paused")
    await started.cancel()
    assert (await started.result()).ending == "cancelled"


async def test_a_queued_turn_begins_paused(client, serve):
    await serve(leaf, max_history_events=10)
    chat = client.conversation(client.task_queue, leaf)
    first, second = await chat.send("One."), await chat.send("Two.")
    await second.pause()
    await first.deny((await seen(first, "asked")).pending.id)
    await first.result()
    await seen(second, "run_started")
    assert ((await second.status()).state, await journal(second, "model_started")) == ("paused", [])
    await second.resume()
    await second.deny((await seen(second, "asked")).pending.id)
    assert (await second.result()).parsed == "Done."
