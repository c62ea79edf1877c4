"""A short scene for each feature that 0.3.0 added, of which a release records real histories. The model is scripted.

Releases run this file, so it uses only public names. Each scene checks that it shows what its name says.
"""

import asyncio
import os
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

from temporalio.converter import DataConverter, PayloadCodec

from endstop import AgentConfig, Budget, Client, Quota, Worker, ask_user
from endstop.memory import SQLiteMemory
from endstop.tools import MCPServer
from tests.support import release
from tests.support.mcp_server import HTTPServer
from tests.support.provider import RateLimit, Search, call, calls, hang, http_error, say
from tests.support.provider_picky import Picky
from tests.support.runs import QUIET_TURN, actions_of, has_heartbeat, histories, journal, seen, statuses
from tests.support.samples import image
from tests.upgrades import features
from tests.upgrades.agents_of_0_3 import cap, fragile, guide, lead, repay, repay_renamed
from tests.upgrades.feature_agents import MODEL, front
from tests.upgrades.features import BOOK, DELEGATE, DONE, QUICK, REFUND, approve, close, endings

SCENES = {}
feature = partial(features.feature, scenes=SCENES)

AGENTS = "tests.upgrades.agents_of_0_3"
LOOK, READ, FETCH = call("look"), call("reader", task="Read."), call("fetch")
ACME = {"tenant": "acme"}


def costly(step):
    """It costs just over three dollars."""
    return step.with_(output_tokens=200_000)


async def awaiting(scene, run, words):
    await scene.until(run.status, lambda status: words in (status.waiting_for or ""))


async def item_asked(run, count):
    """The id of the run's `count`th item."""
    return (await seen(run, "asked", count)).pending.id


# A database and quotas. These come first, since a new database takes in every run that the server has.


async def with_database(scene, agent):
    scene.client = Client(scene.client.temporal, database=f"sqlite:///{scene.folder / scene.name}.db")
    await scene.serve(agent)


@feature(costly(LOOK), agent=None)
async def quota_spent(scene):
    await with_database(scene, lead)
    await scene.client.set_quota(Quota("monthly", per="tenant", usd=3, period="month"))
    assert await endings(await scene.client.start(lead, "Go.", id=scene.name, labels=ACME)) == ["quota_spent"]


@feature(costly(READ), DONE, DONE, agent=None)
async def quota_awaited_by_a_sub_agent(scene):
    await with_database(scene, lead)
    await scene.client.set_quota(Quota("monthly", per="tenant", usd=3, period="month", when_spent="wait"))
    await awaiting(scene, run := await scene.client.start(lead, "Go.", id=scene.name, labels=ACME), "is spent")
    await scene.client.delete_quota("monthly")
    assert await endings(run) == ["success"]


@feature(DONE, REFUND, DONE, agent=None)
async def chat_with_a_database(scene):
    await with_database(scene, front)
    await (await (chat := scene.chat()).send("One.")).result()
    await approve(turn := await chat.send("Two."))
    assert await endings(turn) == ["success"]
    await close(scene, chat)


# Budgets that ask, and runs that are cut short


@feature(LOOK, LOOK, LOOK, agent=lead.with_(budget=Budget(max_llm_calls=1, on_max="ask")), max_history_events=1)
async def budget_raised_edited_and_denied(scene):
    await (run := await scene.start()).approve(await item_asked(run, 1))
    await run.approve(await item_asked(run, 2), {"max_llm_calls": 3})
    await run.deny(await item_asked(run, 3))
    assert await endings(run) == ["max_llm_calls"]


@feature(READ, costly(LOOK), DONE, DONE, agent=lead.with_(budget=Budget(max_cost_usd=1, on_max="ask")))
async def budget_raised_for_a_sub_agent(scene):
    item = (await seen(run := await scene.start(), "asked")).pending
    await run.approve(item.id)
    assert (item.spending.held_sub_agents, await endings(run)) == (1, ["success"])


@feature(LOOK, LOOK, LOOK, agent=lead.with_(budget=Budget(max_tool_calls=1, on_max="ask")))
async def budget_left_held(scene):
    await approve(run := await scene.start())
    await item_asked(run, 2)


@feature(READ, calls(*[("look", {"size": n}) for n in range(3)]), DONE, DONE, READ, LOOK, DONE, DONE, agent=lead)
async def cut_short_and_retried(scene):
    run = await scene.start()
    assert (await run.result()).cut_short
    scene.also((again := await run.retry(budget=Budget(max_tool_calls=20))).id)
    assert not (await again.result()).cut_short


# What a provider refuses


@feature()
async def chat_with_a_message_set_aside(scene):
    scene.provider.respond, chat = Picky(words={"RUDE"}), scene.chat()
    results = [await (await chat.send(text, id=text)).result() for text in ("One", "RUDE", "Two")]
    assert [result.set_aside for result in results] == [(), ("RUDE",), ()] and scene.provider.trials
    await close(scene, chat)


@feature()
async def chat_with_a_result_withheld(scene):
    scene.provider.respond, chat = Picky(words={"xxxxxxxxxx"}), scene.chat()
    assert await endings(await chat.send("Please use look"), await chat.send("Two.")) == ["success"] * 2
    assert any(message.withheld for message in await chat.transcript())
    await close(scene, chat)


@feature(call("photos", count=2))
async def file_refused(scene):
    scene.provider.respond = Picky(files={image(1)})
    await (run := await scene.start()).result()
    assert (await endings(run), len(scene.provider.requests[-1].files)) == (["success"], 1)


@feature(call("photos", count=3), call("photos", count=3, shade=9))
async def files_let_go(scene):
    """The provider has no room for them all."""
    scene.provider.respond = Picky(most_files=4)
    assert await endings(await scene.start()) == ["success"]
    assert 0 < len(scene.provider.requests[-1].files) <= 4


@feature(agent=lead.with_(strict=True))
async def strict_refused(scene):
    scene.provider.respond = Picky(most_strict=0)
    result = await (await scene.start()).result()
    assert result.ending == "success" and any("strict" in warning for warning in result.warnings)


# A conversation's turns


@feature(BOOK, http_error(401), DONE)
async def turn_retried(scene):
    await (turn := await (chat := scene.chat()).send("One.")).result()
    assert await endings(turn, await turn.retry()) == ["llm_permanent_error", "success"]
    await close(scene, chat)


@feature(BOOK, DONE, DONE)
async def turn_undone_by_hand(scene):
    await (turn := await (chat := scene.chat()).send("One.")).result()
    assert [effect.state for effect in await turn.undo()] == ["undone"]
    await (await chat.send("Two.")).result()
    assert "no longer stand" in " ".join(scene.provider.requests[-1].user_texts)
    await close(scene, chat)

    async def undos():
        return [each.id async for each in scene.client.list(id_prefix=f"{chat.id}/")]

    scene.ids += await scene.until(undos, bool)


@feature(DONE, REFUND, DONE, REFUND, DONE)
async def turn_forked_with_a_later_message(scene):
    await (await (chat := scene.chat()).send("One.")).result()
    await seen(turn := await chat.send("Two."), "asked")
    await chat.send("Be brief.", when_busy="steer")
    await approve(turn)
    await turn.result()
    await (await turn.fork(step=1, id=scene.also("fork-of-a-turn"))).result()
    assert scene.provider.requests[-1].user_texts == ["One.", "Two.", "Be brief."]
    await close(scene, chat)


@feature(call("ask_user", question="Which room?"), DONE, hang("So far"))
async def chat_with_a_question_answered_and_a_reply_stopped(scene):
    await seen(first := await (chat := scene.chat()).send("One."), "asked")
    assert await (await chat.send("The attic.")).result() == await first.result()
    await seen(last := await chat.send("Two."), "text_delta")
    await last.cancel()
    assert (await last.result()).usage.estimated_calls == 1
    assert any("So far" in message.text for message in await chat.transcript())
    await close(scene, chat)


@feature(DONE)
async def chat_closed_by_itself(scene):
    await scene.chat(close_after=0.5).send("One.")
    assert await endings(scene.client.get(scene.name)) == ["success"]


@feature(DONE, DONE, say("Slowly.", seconds=7), DONE, agent=None)
async def chat_of_quick_turns_a_slow_one_and_a_deploy(scene):
    chat = scene.client.conversation(scene.name, lead.name)
    async with Worker(scene.client, [lead], heartbeat_timeout=30):
        await (await chat.send("One.")).result()
        assert await actions_of(scene.client, chat, "Two.") == QUIET_TURN
        assert len(await actions_of(scene.client, chat, "Three.")) > len(QUIET_TURN)
    await scene.serve(lead.with_(instructions="New."))
    await (await chat.send("Four.")).result()
    assert scene.provider.requests[-1].system == "New."
    await close(scene, chat)


@feature(DONE, DONE, agent=None)
async def chat_begun_on_0_2(scene):
    folder = Path(scene.enter_context(tempfile.TemporaryDirectory()))
    worker = await scene.spawn(features.AGENTS, await asyncio.to_thread(release.install, "0.2.0", folder))
    await (await (chat := scene.client.conversation(scene.name, front.name)).send("One.")).result()
    await worker.kill()
    await scene.serve(front)
    assert await endings(await chat.send("Two.")) == ["success"]
    await close(scene, chat)


# Untrusted results, rulings and decisions


@feature(FETCH, BOOK, DONE, BOOK, DONE, agent=lead)
async def untrusted_result_and_its_follow_up(scene):
    item = (await seen(run := await scene.start(), "asked")).pending
    await run.approve(item.id)
    await run.result()
    strict = lead.with_(after_untrusted="deny")
    await (later := await scene.client.start(strict, "Again.", after=run.id, id=scene.also("after-untrusted"))).result()
    assert (item.untrusted, await statuses(later)) == (("fetch",), ["ok", "ok", "denied"])


PAY_AND_NOTE = calls(*[("pay", {"cents": 60})] * 2, ("note", {"text": "a"}), ("note", {"text": "b"}))


@feature(PAY_AND_NOTE, DONE, agent=lead.with_(policy=cap))
async def rulings_in_order(scene):
    await (run := await scene.start()).result()
    assert await statuses(run) == ["ok", "denied", "ok", "ok"]


@feature(calls(("reader", {"task": "One."}), ("reader", {"task": "Two."})), agent=lead.with_(policy=cap))
async def rulings_across_sub_agents(scene):
    scene.provider.respond = lambda request: DONE if request.results else call("pay", cents=60)
    await (run := await scene.start()).result()
    children = [scene.client.get(event.run_id) for event in await journal(run, "sub_agent_started")]
    assert sorted([await statuses(child) for child in children]) == [["denied"], ["ok"]]


@feature(DELEGATE, REFUND)
async def sub_agent_paused_approved_and_cancelled(scene):
    await seen(run := await scene.start(), "asked")
    child = scene.client.get((await seen(run, "sub_agent_started")).run_id)
    await run.pause()
    await seen(child, "paused")
    await approve(child)
    for _ in range(2):
        await run.steer("Be brief.", id="s1")
    await run.cancel()
    assert (await run.result()).undelivered == ("Be brief.",) and await journal(run, "approval_unused")


@feature(call("book", room="cellar"), DONE)
async def undo_tried_again(scene):
    await (run := await scene.start()).result()
    await run.undo()
    await run.undo(retry_failed=True)
    scene.also(f"{run.id}/undo")
    assert await journal(scene.client.get(scene.also(f"{run.id}/undo-2")), "undo_started")


# Found tools, searches and reasoning


@feature(
    *(call("find_tools", query="give money back"), call("repay", cents=5), call("ask_user", question="More?")),
    *(call("give_back", euros=2), DONE),
    agent=None,
)
async def tool_found_and_renamed_by_a_deploy(scene):
    before = AgentConfig(name="finder", model=MODEL, tools=[repay, ask_user])
    async with Worker(scene.client, [before], heartbeat_timeout=30):
        await seen(run := await scene.client.start(before.name, "Go.", id=scene.name), "asked")
    await scene.serve(before.with_(tools=[repay_renamed, ask_user]))
    await run.answer(await item_asked(run, 1), "Yes.")
    await run.result()
    assert scene.provider.requests[-1].results[-1] == "repaid 2 euros"


TIDES = ("https://tides.example/oslo", "Tides at Oslo")
SEARCH = Search("tides", (TIDES,))


@feature(
    BOOK.with_(searches=(SEARCH,)),
    say(
        "High tide is at six.", searches=(SEARCH, Search("ferry", is_open=True)), cites=(("six", TIDES),), stop="paused"
    ),
    say(" Go at five.", searches=(SEARCH,), cites=(("five", TIDES),)),
    agent=guide,
)
async def web_search_with_a_pause(scene):
    await approve(run := await scene.start())
    result = await run.result()
    assert [result.parsed[each.start : each.end] for each in result.citations] == ["six", "five"]


@feature(*(step.with_(thinking="Hm.") for step in (LOOK, say("The kettle is mended."), DONE, DONE)), agent=None)
async def chat_with_reasoning_and_memory(scene):
    scene.agent = lead.with_(memory=SQLiteMemory(scene.folder / "kettles.db", scope=None))
    await scene.serve(scene.agent)
    for text in ("Mend the kettle.", "Thanks.", "How is the kettle?"):
        await (await (chat := scene.chat()).send(text)).result()
    assert (await chat.transcript())[-1].reasoning == "Hm."
    assert "The kettle is mended." in " ".join(scene.provider.requests[-1].user_texts)
    await close(scene, chat)


# Waits for a provider or a server, and workers that fail


def on_its_own_queue(scene):
    """A step that fails looks for the other workers that the server lists, which includes those that were killed."""
    scene.client = Client(scene.client.temporal, task_queue=scene.name)


@feature(LOOK, DONE, agent=lead.with_(model="compat/limited", budget=Budget(max_llm_retries=1)))
async def rate_limit_waited_out(scene):
    limit = RateLimit(requests=1, period=1, is_bare=True)
    scene.provider.limit = lambda request: limit
    result = await (await scene.start()).result()
    assert (result.ending, result.usage.llm_calls) == ("success", 2) and scene.provider.refusals


@feature(DONE, agent=None)
async def start_held_up_by_an_mcp_server(scene):
    on_its_own_queue(scene)
    scene.agent = AgentConfig(name="sums", model=MODEL, tools=[MCPServer("kit", url=(server := HTTPServer()).url)])
    await scene.serve(scene.agent)
    await awaiting(scene, run := await scene.start(), "can't be listed")
    with server:
        assert await endings(run) == ["success"]


async def two_workers_with_one_key(scene):
    on_its_own_queue(scene)
    with mock.patch.dict(os.environ, ANTHROPIC_API_KEY=""):
        await scene.spawn(AGENTS, task_queue=scene.name)
    await scene.spawn(AGENTS, task_queue=scene.name)


async def save_the_first_run_that(scene, is_wanted):
    """Which worker gets a step is up to the server. `is_wanted` is given a run's result and its activities' results."""
    for number in range(200):
        result = await (run := await scene.client.start(lead.name, "Go.", id=f"{scene.name}-{number}")).result()
        [history] = await histories(scene.client, run.id)
        ended = (event.activity_task_completed_event_attributes.result.payloads for event in history.events)
        if is_wanted(result, [payloads[0].data for payloads in ended if payloads]):
            scene.ids[:] = [run.id]
            return
    raise AssertionError("No run went that way.")


@feature(agent=None)
async def step_handed_back(scene):
    scene.provider.respond = lambda request: DONE
    await two_workers_with_one_key(scene)
    await save_the_first_run_that(scene, lambda result, steps: result.parsed and b"handed_back" in b"".join(steps))


@feature(agent=None)
async def step_failed_by_every_worker(scene):
    scene.provider.respond = lambda request: http_error(404, "No such model.")
    await two_workers_with_one_key(scene)
    await save_the_first_run_that(
        scene, lambda result, steps: "No such model" in result.error.message and b"API_KEY" in steps[-1]
    )


class UnfitCodec(PayloadCodec):
    async def encode(self, payloads):
        return list(payloads)

    async def decode(self, payloads):
        raise ValueError("Wrong key.")


@feature(call("ring"), DONE, agent=fragile)
async def step_that_a_worker_cant_decode(scene):
    unfit = await Client.connect(data_converter=replace(DataConverter.default, payload_codec=UnfitCodec()))
    async with Worker(unfit, [fragile], task_queue="far"):
        await awaiting(scene, run := await scene.start(), "decode")
    await scene.serve(fragile, task_queue="far")
    await run.result()
    assert await statuses(run) == ["ok"]


@feature(hang("So far"), DONE, agent=None)
async def model_call_lost_and_estimated(scene):
    worker, run = await scene.spawn(AGENTS, **QUICK), await scene.client.start(lead.name, "Go.", id=scene.name)
    await scene.provider.until(requests=1)
    await scene.until(partial(has_heartbeat, scene.client, run), bool)
    await worker.kill()
    await scene.serve(lead)
    assert (await run.result()).usage.estimated_calls == 1


@feature(agent=None)
async def tool_crashed(scene):
    scene.provider.respond = lambda request: call("crash")
    run = await scene.client.start(fragile.name, "Go.", id=scene.name)
    for _ in range(3):
        await (await scene.spawn(AGENTS, **QUICK)).wait()
    await scene.serve(fragile)
    assert await endings(run) == ["tool_crashed"]
