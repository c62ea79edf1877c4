"""A message, a result or a file that a provider refuses costs a conversation only that."""

import asyncio
import json

import pytest
from pydantic import BaseModel, field_validator

from endstop import AgentConfig, Allow, Budget, File, ToolContext, tool
from endstop.api import Principal
from endstop.api.outside import View
from endstop.cli.display.dialogue import Dialogue
from endstop.models import ModelError
from endstop.testing import ScriptedModel, conversation_in_memory, run_in_memory
from tests.support.provider import MODELS, call, http_error, say
from tests.support.runs import history_bytes, journal
from tests.support.samples import image

PLAN, SOFA = File(data=image(10), name="plan.png"), File(data=image(200), name="sofa.png")


def desk(**options):
    return AgentConfig(**{"name": "desk", "model": "compat/local"} | options)


async def talk(chat, *messages):
    return [
        await (await chat.send(each, id=each if isinstance(each, str) and len(each) < 50 else None)).result()
        for each in messages
    ]


@pytest.mark.parametrize("way", [400, 403, 413, 500, "stop"])
@pytest.mark.parametrize("api", MODELS)
async def test_a_filtered_message_is_set_aside_even_if_it_is_the_first(api, way, picky):
    picky.way = way
    async with conversation_in_memory(desk(model=MODELS[api])) as chat:
        results = await talk(chat, "RUDE 1", "One.", "RUDE 2", "Two.")
    assert [each.set_aside for each in results] == [("RUDE 1",), (), ("RUDE 2",), ()]
    assert ["was set aside" in each.error.message for each in results[::2]] == [True, True]
    assert [each.text for each in await chat.transcript()] == ["One.", "Noted.", "Two.", "Noted."]


@pytest.mark.parametrize(("status", "trials"), [(400, 2), (401, 0), (402, 0), (404, 2), (500, 1), (503, 0)])
async def test_a_failure_that_any_request_would_meet_leaves_the_message(status, trials, picky, provider):
    async with conversation_in_memory(desk()) as chat:
        await talk(chat, "One.")
        picky.down = status
        [failed] = await talk(chat, "Two.")
        picky.down = None
        await talk(chat, "Three.")
    assert (failed.set_aside, len(provider.trials)) == ((), trials)
    assert picky.answered[-1].user_texts == ["One.", "Two.", "Three."]


async def test_a_spent_budget_leaves_the_message_and_a_small_one_still_clears_a_refused_one(picky):
    async with conversation_in_memory(
        desk(budget=Budget(max_llm_calls=1), tools=[tool(name="look")(lambda: 1)])
    ) as chat:
        picky.down = 401
        await talk(chat, "RUDE")
        picky.down = None
        plain, spent = await talk(chat, "Hello.", "use look")
    assert (plain.parsed, plain.set_aside, plain.usage.llm_calls) == ("Noted.", ("RUDE",), 1)
    assert ("use look" in [each.text for each in await chat.transcript()], spent.set_aside) == (True, ())


async def test_a_refusal_that_passes_costs_nothing(provider):
    failures = [http_error(400)]
    provider.respond = lambda request: failures.pop() if failures and request.turns else say("Noted.")
    async with conversation_in_memory(desk()) as chat:
        results = await talk(chat, "One.", "Two.")
    assert ([each.parsed for each in results], len(await chat.transcript())) == (["Noted.", "Noted."], 4)


async def test_of_queued_steered_and_interrupted_messages_only_the_refused_ones_go(picky):
    async with conversation_in_memory(desk(tools=[tool(name="look", approval=True)(lambda: 1)])) as chat:
        first = await chat.send("use look")
        item = await anext(event.pending async for event in first.events() if event.type == "asked")
        for text, way in (("RUDE a", "steer"), ("b", "steer"), ("RUDE c", "queue"), ("d", "queue")):
            last = await chat.send(text, id=text, when_busy=way)
        await first.approve(item.id)
        await last.result()
        assert ((await first.result()).parsed, (await first.result()).set_aside) == ("Noted.", ("RUDE a",))
        await chat.send("RUDE e", id="e")
        await (await chat.send("f", when_busy="interrupt")).result()
    assert picky.answered[-1].user_texts == ["use look", "b", "d", "f"]


@pytest.mark.parametrize("way", [400, "stop"])
async def test_a_refused_result_leaves_its_effect_its_mark_and_its_place_among_the_earlier_calls(way, picky):
    picky.way, seen = way, []

    def policy(call, context):
        seen.append(([each.tool for each in call.earlier], tuple(call.untrusted)))
        return Allow()

    fetch = tool(name="fetch", untrusted=True)(lambda: "RUDE")
    look = tool(name="look", read_only=True)(lambda: "Fine.")
    async with conversation_in_memory(desk(tools=[fetch, look], policy=policy)) as chat:
        first, second = await talk(chat, "use fetch", "use look")
    assert (first.ending, first.set_aside) == (("success", ()) if way == 400 else ("refused", ("use fetch",)))
    assert (second.parsed, seen[-1]) == ("Noted.", (["fetch"], ("fetch",)))
    assert picky.answered[-1].texts("call") == ["fetch", "look"]
    assert "has ended as ok, and any effect of it stands" in picky.answered[-1].results[0]


async def test_only_the_refused_picture_goes_and_a_customer_is_told_its_name(picky):
    picky.files = {image(200)}
    async with conversation_in_memory(desk()) as chat:
        _, failed, last = await talk(chat, ["My flat:", PLAN], ["Both:", PLAN, SOFA], "How wide?")
    assert ([file.data for file in picky.answered[-1].files], last.warnings) == ([image(10)], ())
    assert "a file of this message: sofa.png." in failed.error.message
    outside = View(Principal("c7", labels={"customer": "c7"})).data(failed)
    assert (outside["set_aside"], outside["dropped_files"]) == (list(failed.set_aside), ["sofa.png"])
    assert outside["error"] == {"category": "llm_permanent_error"}


async def test_past_a_limit_on_files_the_oldest_goes_and_a_tools_is_not_named_to_the_user(picky):
    picky.most_files = 2
    shot = tool(name="shot")(lambda: File(data=image(1), name="inside.png"))
    async with conversation_in_memory(desk(tools=[shot])) as chat:
        *_, third, fourth = await talk(chat, "use shot", [PLAN], [SOFA], [File(data=image(5), name="new.png")])
    assert (third.dropped_files, "oldest files: inside.png." in third.warnings[0]) == ((), True)
    assert fourth.dropped_files == ("plan.png",)
    assert [file.data for file in picky.answered[-1].files] == [image(200), image(5)]


async def test_a_file_that_leaves_for_the_window_is_named_and_one_that_left_for_a_paste_comes_back(provider):
    provider.respond = lambda request: say("Seen.", input_tokens=1_000 * len(request.files))
    pictures = [[File(data=image(shade, size=(1_000, 750)), name=f"{shade}.png")] for shade in range(5)]
    async with conversation_in_memory(desk(context_window=6_000)) as chat:
        results = await talk(chat, *pictures[:4], "log " * 20_000, "Hello.")
        assert (len(provider.requests[-1].files), [each.dropped_files for each in results]) == (4, [()] * 6)
        [last] = await talk(chat, pictures[4])
    assert (last.dropped_files[0], "0.png" in last.warnings[0]) == ("0.png", True)


async def test_an_error_that_mentions_documentation_is_not_blamed_on_a_file(provider):
    blocked = http_error(400, "The prompt was blocked. See our documentation, and the profile of this image.")
    provider.respond = lambda request: blocked if "RUDE" in json.dumps(request.body) else call("receipt")
    receipt = tool(name="receipt")(lambda: ["RUDE", PLAN])
    result = await run_in_memory(desk(tools=[receipt]), "Go.")
    assert (result.ending, result.warnings, "plan.png" in result.error.message) == ("llm_permanent_error", (), False)


@pytest.mark.parametrize("knows", ["the window", "the error's words", "nothing"])
@pytest.mark.parametrize("was_sent_in_outage", [False, True])
async def test_a_paste_that_is_too_large_fails_alone(knows, was_sent_in_outage, picky, provider):
    provider.window, picky.largest = 8_000 if knows != "nothing" else None, 32_000
    async with conversation_in_memory(desk(context_window=8_000 if knows == "the window" else None)) as chat:
        await talk(chat, "My booking is KX-4471.", "Is breakfast included?")
        picky.down, window = 401 if was_sent_in_outage else None, provider.window
        provider.window = None if was_sent_in_outage else window
        paste = await chat.send("log " * 50_000, id="paste")
        failed, picky.down, provider.window = await paste.result(), None, window
        [last] = await talk(chat, "My code?")
    assert (failed.error is not None, failed.set_aside + last.set_aside) == (True, ("paste",))
    assert picky.answered[-1].user_texts == ["My booking is KX-4471.", "Is breakfast included?", "My code?"]


@pytest.mark.parametrize(("earlier", "paste"), [(2_000, 28_000), (15_000, 24_000)])
async def test_a_paste_that_nearly_fills_the_window_erases_nothing(earlier, paste, picky):
    async with conversation_in_memory(desk(context_window=8_000)) as chat:
        results = await talk(chat, f"FACT-1 {'a' * (earlier // 2)}", "b" * (earlier // 2), "c" * paste, "And now?")
    assert [each.ending for each in results] == ["success"] * 4
    assert ["FACT-1" in json.dumps(each.body) for each in picky.answered] == [True] * 4


async def test_what_was_trimmed_during_an_outage_is_put_back(picky):
    async with conversation_in_memory(desk(context_window=8_000)) as chat:
        await talk(chat, *(f"FACT-{number} {'a' * 6_000}" for number in range(4)))
        picky.down = 401
        [failed] = await talk(chat, "b" * 6_000)
        picky.down = None
        await talk(chat, "Hello.")
    assert (failed.set_aside, "put back" in failed.warnings[-1]) == ((), True)
    assert all(f"FACT-{number}" in picky.last_read for number in range(4))


async def test_of_a_summary_that_is_refused_only_the_sentence_goes(picky):
    async with conversation_in_memory(desk(context_window=8_000)) as chat:
        await talk(chat, *(f"FACT-{number} {'a' * 6_000}" for number in range(4)))
        picky.words = {". FACT-1"}
        [result] = await talk(chat, "b" * 6_000)
    assert "A sentence was taken out of the summary" in result.warnings[0]
    assert ["FACT-0" in picky.last_read, "FACT-1" in picky.last_read, "FACT-3" in picky.last_read] == [
        True,
        False,
        True,
    ]


async def test_what_the_agent_of_a_handoff_refuses_is_still_there_for_the_first(picky):
    picky.only, picky.files = "picky", {image(10)}
    billing = AgentConfig(name="billing", model="compat/picky", handoffs=["desk"])
    async with conversation_in_memory(desk(handoffs=[billing])) as chat:
        *_, handed = await talk(chat, "RUDE", [PLAN], "use transfer_to_billing")
        assert (handed.parsed, handed.dropped_files, handed.set_aside) == ("Noted.", ("plan.png",), ())
        assert (picky.answered[-1].model, picky.answered[-1].files) == ("picky", [])
        await talk(chat, "use transfer_to_desk")
    assert (picky.answered[-1].user_texts[0], len(picky.answered[-1].files)) == ("RUDE", 1)


@pytest.mark.parametrize("fallback_works", [True, False])
async def test_a_fallback_is_asked_first_and_one_that_is_broken_hides_no_cause(fallback_works, picky, provider):
    picky.only = "local"
    provider.respond = lambda request: picky(request) if fallback_works or request.model == "local" else http_error(401)
    async with conversation_in_memory(desk(fallbacks=["compat/other"])) as chat:
        rude, plain = await talk(chat, "RUDE", "Hello.")
    assert (rude.set_aside, plain.parsed) == (() if fallback_works else ("RUDE",), "Noted.")
    assert ("RUDE" in picky.last_read) == fallback_works


async def test_a_scripted_400_refuses_its_message_and_trials_use_up_no_reply():
    model = ScriptedModel("One.", ModelError("permanent", "No.", status=400), ModelError("permanent", "No."), "Four.")
    async with conversation_in_memory(desk(model=model.name)) as chat:
        results = await talk(chat, *"abcd")
    assert [each.set_aside for each in results] == [(), ("b",), (), ()]
    assert ([each.text for each in model.requests[-1].messages], len(model.requests)) == (["a", "One.", "c", "d"], 4)


class Question(BaseModel):
    text: str

    @field_validator("text")
    @classmethod
    def has_no_card(cls, text):
        if "4111" in text:
            raise ValueError("Don't send card numbers.")
        return text


async def test_a_message_that_its_schema_rejects_is_never_read_however_it_came(client, serve, picky):
    chat = client.conversation(client.task_queue, "desk")
    cancelled = await chat.send({"text": "4111 cancelled"}, id="cancelled")
    await cancelled.cancel()
    ways = {"4111 interrupted": "queue", "interrupted": "queue", "first": "interrupt", "4111 steered": "steer"}
    turns = [await chat.send({"text": text}, id=text, when_busy=way) for text, way in ways.items()]
    turns.append(await chat.send({"text": "last"}))
    await serve(desk(input_schema=Question))
    results = await asyncio.gather(*(turn.result() for turn in (cancelled, *turns)))
    assert {id for each in results for id in each.set_aside} == {"cancelled", "4111 interrupted", "4111 steered"}
    assert [json.loads(text)["text"] for text in picky.answered[-1].user_texts] == ["interrupted", "first", "last"]
    assert not [each for each in picky.answered if "4111" in json.dumps(each.body)]


async def test_on_a_server_it_holds_across_continuations_in_json_and_for_a_follow_up(client, serve, picky, provider):
    @tool
    def whose(ctx: ToolContext) -> str:
        return "RUDE"

    await serve(agent := desk(tools=[whose]), max_history_events=1)
    chat = client.conversation(client.task_queue, agent)
    results = await talk(chat, "One.", "RUDE", "use whose")
    assert [each.ending for each in results] == ["success", "llm_permanent_error", "success"]
    told = await client.temporal.get_workflow_handle(chat.id).query("message", "RUDE")
    assert told["result"]["set_aside"] == ["RUDE"]
    events = await journal(chat.turn("RUDE"))
    assert [each.was_taken for each in events if each.type == "trial_ended"] == [True, False]
    assert (
        sum(each.usage.total_tokens for each in events if each.type == "trial_ended") == results[1].usage.total_tokens
    )

    before = len(provider.trials)
    failed = await client.start(agent, "RUDE")
    assert ((await failed.result()).ending, len(provider.trials)) == ("llm_permanent_error", before)
    result = await (await client.start(agent, "Sorry.", after=failed.id)).result()
    assert ("was set aside" in result.warnings[0], picky.answered[-1].user_texts) == (True, ["Sorry."])


async def test_trials_add_nothing_of_the_transcript_to_history(client, serve, picky):
    await serve(agent := desk())
    chat = client.conversation(client.task_queue, agent)
    await talk(chat, "a" * 200_000)
    before = await history_bytes(client, chat.id)
    await talk(chat, "RUDE")
    assert await history_bytes(client, chat.id) - before < 20_000


async def test_the_command_lines_chat_says_so_and_names_the_file(picky):
    picky.files, dialogue = {image(200)}, Dialogue("id", "desk", answers=True)
    async with conversation_in_memory(desk()) as chat:
        turn = await chat.send([PLAN, SOFA])
        shown = [line.body.plain async for event in turn.events() for line in dialogue.lines(event)]
    assert "of this message: sofa.png.\nThe message was set aside" in "\n".join(shown)


async def test_a_message_that_was_set_aside_can_be_retried_on_another_model(client, serve, picky):
    picky.only = "local"
    await serve(agent := desk())
    chat = client.conversation(client.task_queue, agent)
    await talk(chat, "One.", "RUDE")
    again = await chat.turn("RUDE").retry()
    assert "RUDE" in (await again.result()).set_aside
    assert (await (await again.retry(model="compat/other")).result()).parsed == "Noted."
    assert picky.answered[-1].user_texts == ["One.", "RUDE"]
