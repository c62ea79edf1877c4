"""Conversations: every accepted message is read once and in order, and each turn is a run of its own."""

import asyncio
import threading

import pytest
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import DeleteWorkflowExecutionRequest

from endstop import AgentConfig, Budget, Client, ConfigError, ControlError, File, RunNotFoundError, SyncClient, tool
from tests.support.provider import MODELS, call, gated, hang, http_error, say
from tests.support.runs import histories, history_bytes, journal, seen, statuses
from tests.support.samples import image


@tool(approval=True)
def refund(cents: int) -> str:
    return "Refunded."


desk = AgentConfig(name="desk", model="compat/local", tools=[refund])


def echo(request):
    last = [text for text in request.user_texts if "out of turns" not in text][-1]
    return say(f"Re: {last[:20]}")


@pytest.fixture
def chat(client):
    return client.conversation(client.task_queue, desk)


async def answers(*turns):
    return [(result := await turn.result()).parsed or result.ending for turn in turns]


async def test_turns_follow_one_another_with_fresh_budgets_and_outlast_an_error(client, serve, provider):
    provider.script(echo, http_error(400), echo)
    await serve(desk)
    chat = client.conversation(client.task_queue, desk.with_(budget=Budget(max_llm_calls=1)))
    assert await chat.transcript() == []
    turns = [await chat.send(text) for text in (["One.", File(data=image(), name="a")], "Two.", "Three.")]
    assert await answers(*turns) == ["Re: One.\n[file: a]", "llm_permanent_error", "Re: Three."]
    assert (provider.requests[-1].user_texts[1:3], len(provider.requests[-1].files)) == (["Two.", "Three."], 1)
    status, last = await chat.status(), await turns[-1].status()
    assert (status.state, status.usage.llm_calls, last.ending, last.usage.llm_calls) == ("idle", 3, "success", 1)
    kinds = [event.type for event in await journal(turns[-1]) if event.type != "message_received"]
    assert kinds == ["turn_started", "run_started", "model_started", "model_replied", "run_ended", "turn_ended"]
    await chat.close()
    assert (await client.get(chat.id).result()).parsed == "Re: Three."
    with pytest.raises(ControlError, match="closed"):
        await chat.send("Four.")
    assert await answers(await chat.send("Two again.", id=turns[1].message_id)) == ["llm_permanent_error"]


@pytest.mark.parametrize("has_worker", [True, False])
async def test_racing_senders_lose_double_and_reorder_nothing(has_worker, client, serve, provider):
    provider.respond = echo
    if has_worker:
        await serve(desk, max_history_events=40)

    async def replica(name):
        chat = Client(client.temporal, task_queue=client.task_queue).conversation(client.task_queue, "desk")
        ways = ("queue", "steer", "queue", "steer")
        return [await chat.send(f"{name}{n}", id=f"{name}{n}", when_busy=way) for n, way in enumerate(ways)]

    sent = await asyncio.gather(*map(replica, "abcab"))
    if not has_worker:
        await serve(desk, max_history_events=40)
    assert {answer[:3] for turns in sent for answer in await answers(*turns)} == {"Re:"}
    read = provider.requests[-1].user_texts
    assert read == [event.id for event in await journal(client.get(client.task_queue), "message_received")]
    assert sorted(read, key=lambda text: text[0]) == [f"{name}{n}" for name in "abc" for n in range(4)]
    executions = await histories(client, client.task_queue)
    assert len(executions) > 1
    markers = {event.marker_recorded_event_attributes.marker_name for each in executions for event in each.events}
    assert "core_patch" in markers and "core_local_activity" not in markers  # Among signals, one may not replay.


async def test_steering_joins_the_turn_before_it_and_never_overtakes(chat, serve, provider):
    provider.script(gated(gate := threading.Event(), say("Stale.")))
    provider.respond = echo
    await serve(desk)
    first = await chat.send("a")
    await provider.until(requests=1)
    turns = [await chat.send(text, when_busy=way) for text, way in (("b", "steer"), ("c", "queue"), ("d", "steer"))]
    assert (await turns[1].status()).state == "waiting"
    gate.set()
    assert await answers(first, *turns) == ["Re: b", "Re: b", "Re: d", "Re: d"]
    assert provider.requests[-1].user_texts == ["a", "b", "c", "d"]


async def test_steering_that_a_turn_never_read_gets_its_own(client, serve, provider):
    provider.script(gated(gate := threading.Event(), say("Only.")), echo)
    await serve(desk)
    chat = client.conversation(client.task_queue, desk.with_(budget=Budget(max_llm_calls=1)))
    first = await chat.send("a")
    await provider.until(requests=1)
    second = await chat.send("b", when_busy="steer")
    gate.set()
    assert (await answers(first, second), (await first.result()).undelivered) == (["Only.", "Re: b"], ())


async def test_steering_never_borrows_anothers_context(client, serve, provider):
    provider.respond = echo
    staff, guest = (client.conversation(client.task_queue, desk, context={"role": role}) for role in ("staff", "guest"))
    turns = [await staff.send("a"), await guest.send("b", when_busy="steer")]
    await serve(desk)
    assert await answers(*turns) == ["Re: a", "Re: b"]
    limited = client.conversation(client.task_queue, desk, allowed_tools=[])
    for sender in (limited, client.conversation(client.task_queue, desk), staff):
        await (await sender.send("c")).result()
    assert ["refund" in request.tools for request in provider.requests] == [True, True, False, False, True]


async def test_a_message_is_shown_with_an_approval_and_can_interrupt_it(chat, serve, provider):
    provider.script(call("refund", cents=900), echo)
    await serve(desk)
    first = await chat.send("Refund me.")
    item = (await seen(first, "asked")).pending
    second = await chat.send("Wait.")
    assert ([each.messages for each in await first.pending()], await second.pending()) == ([("Wait.",)], [])
    third = await chat.send("No, don't refund!", when_busy="interrupt")
    with pytest.raises(ControlError, match="withdrawn"):
        await first.approve(item.id)
    assert await answers(first, second, third) == ["cancelled", "cancelled", "Re: No, don't refund!"]
    assert provider.requests[-1].user_texts == ["Refund me.", "Wait.", "No, don't refund!"]
    assert await statuses(third) == ["not_run"]


async def test_a_control_is_for_its_own_turn_alone(chat, serve, provider):
    provider.script(echo, hang("So far"), echo)
    await serve(desk)
    await (old := await chat.send("a")).result()
    running = await chat.send("b")
    assert (await seen(running, "text_delta")).offset == 0
    others = [await chat.send(text, when_busy=way) for text, way in (("c", "steer"), ("d", "queue"), ("e", "queue"))]
    for turn in (old, *others[:2]):
        await turn.cancel()
    with pytest.raises(ControlError, match="isn't running"):
        await old.steer("Too late.")
    assert (await running.status()).state == "running"
    await running.cancel()
    assert await answers(running, *others) == ["cancelled", "cancelled", "cancelled", "Re: e"]
    assert provider.requests[-1].user_texts == ["a", "b", "e"]


@pytest.mark.parametrize("way", ["cancel", "terminate"])
async def test_every_turn_ends_when_temporal_ends_the_conversation(way, client, chat, serve, provider):
    provider.script(echo, hang("So far"))
    await serve(desk)
    turns = [await chat.send(text) for text in "ab"]
    await seen(turns[1], "text_delta")
    turns += [await chat.send("c", when_busy="steer"), await chat.send("d")]
    await getattr(client.temporal.get_workflow_handle(chat.id), way)()
    assert await answers(*turns) == ["Re: a", *[{"cancel": "cancelled", "terminate": "terminated"}[way]] * 3]
    await client.get(chat.id).result()
    assert ((await chat.status()).state, len(await chat.transcript())) == ("ended", 3 + (way == "cancel"))
    with pytest.raises(ControlError):
        await chat.send("e")


async def test_each_turn_has_todays_deploy_and_the_last_context(client, serve, provider):
    provider.respond = lambda request: echo(request).with_(thinking="Hm.")

    def deploy(word):
        return AgentConfig(
            name="desk", model=MODELS["messages"], instructions=lambda ctx: f"{word} {ctx.context['who']}"
        )

    worker = await serve(deploy("Old"))
    await (await client.conversation(client.task_queue, "desk", context={"who": "acme"}).send("a")).result()
    chat = client.conversation(client.task_queue, "desk")
    await (await chat.send("b")).result()
    await worker.__aexit__()
    turn = await chat.send("c")
    await serve(deploy("New"))
    assert await answers(turn) == ["Re: c"]
    assert [request.system for request in provider.requests] == ["Old acme", "Old acme", "New acme"]
    assert ["Hm." in str(request.body) for request in provider.requests] == [False, True, False]


async def test_it_goes_on_after_its_earlier_executions_are_deleted_and_stores_each_message_once(
    client, serve, provider
):
    provider.respond = echo
    await serve(desk, max_history_events=100)
    chat = client.conversation(client.task_queue, desk)
    turns = []
    for number in range(25):
        turns.append(await chat.send(f"{number} ".ljust(2_000, "x"), id=f"m{number}"))
        await turns[-1].result()
        if number == 4:
            assert await history_bytes(client, chat.id) < 5 * (2_000 + 6_000)
    assert await answers(turns[0]) == [f"Re: 0 {'x' * 18}"]
    *earlier, _ = await histories(client, chat.id)
    assert earlier
    for history in earlier:
        execution = WorkflowExecution(workflow_id=chat.id, run_id=history.run_id)
        request = DeleteWorkflowExecutionRequest(namespace=client.temporal.namespace, workflow_execution=execution)
        await client.temporal.workflow_service.delete_workflow_execution(request)
    assert (await chat.send("Again.", id="m0")).message_id == "m0"
    assert await answers(await chat.send("Last.")) == ["Re: Last."]
    assert (len(provider.requests), len(provider.requests[-1].user_texts)) == (26, 26)


async def test_what_is_refused(client, chat, serve, provider):
    provider.respond = lambda request: hang()
    await serve(desk)
    plain = await client.start(desk, "Go.")
    with pytest.raises(ControlError, match="that of a plain run"):
        await client.conversation(plain.id, desk).send("a")
    with pytest.raises(ConfigError, match="taken by a run of agent 'desk'"):
        await client.conversation(plain.id, "other").send("a")
    for bad in ({"input": " "}, {"input": "a", "when_busy": "wait"}, {"input": "a", "id": ""}):
        with pytest.raises(ConfigError):
            await chat.send(**bad)
    for _ in range(5):
        await chat.send("x" * 900_000)
    with pytest.raises(ControlError, match="can wait for their turn"):
        await chat.send("x" * 900_000)
    with pytest.raises(RunNotFoundError, match="has no message 'never'"):
        await chat.turn("never").result()
    await client.temporal.get_workflow_handle(chat.id).terminate()


async def test_from_sync_code_and_from_json(client, serve, provider):
    provider.respond = echo
    await serve(desk)
    await client.temporal.start_workflow(
        "AgentRun",
        {"agent": "desk", "conversation": True},
        id=client.task_queue,
        task_queue=client.task_queue,
        start_signal="message",
        start_signal_args=[{"id": "m1", "input": "a"}],
    )

    def blocking():
        chat = SyncClient.connect().conversation(client.task_queue, desk)
        turn = chat.send("b")
        return turn.result().parsed, turn.status().state, chat.turn("m1").result().parsed, len(chat.transcript())

    assert await asyncio.to_thread(blocking) == ("Re: b", "ended", "Re: a", 4)
