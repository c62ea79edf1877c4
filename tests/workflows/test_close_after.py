"""A conversation that closes by itself once it has been idle."""

from datetime import timedelta
from random import Random

import pytest

from endstop import AgentConfig, ConfigError, ControlError, Worker
from endstop.loop import core
from endstop.records import signals
from endstop.records.spec import RunInput, Settings, Spec
from endstop.records.steps import Finish, Wait
from tests.loop.world import World
from tests.support.provider import say
from tests.support.runs import happened

AGENT = AgentConfig(name="desk", model="compat/local")


async def test_an_idle_conversation_closes_and_keeps_its_turns(serve, client, provider):
    provider.script(say("Hello."))
    await serve(AGENT)
    chat = client.conversation(client.task_queue, AGENT, close_after=timedelta(milliseconds=200))
    await chat.send("Hi.", id="first")
    assert (await client.get(chat.id).result()).parsed == "Hello."
    assert (await chat.turn("first").result()).parsed == "Hello."
    with pytest.raises(ControlError, match="closed"):
        await chat.send("Are you there?")


async def test_a_message_that_was_accepted_with_no_worker_up_is_answered(client, provider, worker_options):
    provider.script(say("Hello."), say("Still here."))
    chat = client.conversation(client.task_queue, AGENT, close_after=4)
    async with Worker(client, [AGENT], **worker_options):
        await (await chat.send("Hi.")).result()
    await happened(client, chat.id, "timer_fired")
    turn = await chat.send("Are you there?")
    async with Worker(client, [AGENT], **worker_options):
        assert (await turn.result()).parsed == "Still here."


def test_the_idle_time_begins_anew_after_each_turn_and_survives_a_continue_as_new():
    request = RunInput(agent="agent", input="", conversation=True, close_after=100)
    world = World(Spec(key="agent", settings=Settings(model="first")), Random(0), 0, request)
    for id in ("first", "second"):
        world.learn(signals.ChatMessage(id=id, input=id))
        world.now += 500  # However long a turn takes, the conversation isn't idle.
        world.learn(core.Tick())
        world.learn(signals.Cancel())
        while world.view.state.stage != "idle":
            world.start(core.next_step(world.view.state))
        world.continue_as_new()
        assert core.next_step(world.view.state) == Wait(until=world.now + 100)
        world.now += 99
        world.learn(core.Tick())
    world.now += 1
    world.learn(core.Tick())
    assert isinstance(core.next_step(world.view.state), Finish)


async def test_it_is_a_positive_duration_and_only_for_a_conversation(client):
    with pytest.raises(ConfigError, match="close_after must be a positive"):
        client.conversation("chat", AGENT, close_after=0)
    with pytest.raises(TypeError, match="no option 'close_after'"):
        await client.start(AGENT, "Go.", close_after=5)
