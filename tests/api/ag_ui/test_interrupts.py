"""Interrupts and resumes, as the official client sees them. The model is the scripted provider on loopback."""

import asyncio
import threading
from datetime import UTC, datetime

import pytest

from endstop import AgentConfig, Ask, Worker, ask_user, tool
from endstop.api import Principal
from endstop.api.ag_ui import stream
from endstop.records.ids import call_of_item
from endstop.runs.handles import signalling
from endstop.runs.reading import reader
from tests.api.ag_ui.official import cancelled, resolved, user
from tests.api.harness import STAFF, TOKEN, by_table
from tests.support.provider import MODELS, call, calls, gated, say
from tests.support.runs import item_id

MODEL = MODELS["messages"]


@pytest.fixture
def refunded():
    return []


@pytest.fixture
def refund(refunded):
    @tool(approval=True, approval_timeout=3_600)
    async def refund(cents: int) -> str:
        """Refund an order."""
        refunded.append(cents)
        return f"Refunded {cents}."

    return refund


@pytest.fixture
def begin(api, client, own, monkeypatch):
    """Begins a turn, and waits for so many items. A busy machine may not ask them all while an interrupt gathers."""
    monkeypatch.setattr(stream, "GATHER", 0.1)

    async def begin(text, items, token=TOKEN):
        body = {"agent": "desk", "input": text, "id": "m1"}
        sent = await api().caller(token).ok("POST", f"/v1/conversations/{own}/messages", body)
        async for event in client.get(sent["run_id"]).events():
            if not (items := items - (event.type == "asked")):
                break
        return user(text, "m1")

    return begin


def by_argument(ran):
    return {next(iter(each["metadata"]["endstop"]["arguments"].values())): each for each in ran.interrupts}


def decisions(ran):
    return {call_of_item(each["id"]): (each["decision"], each["by"]) for each in ran.custom("decided")}


async def test_several_interrupts_are_decided_once_each_while_another_tool_runs(
    page, api, serve, provider, client, own, refund, refunded, begin
):
    release = asyncio.Event()

    @tool(read_only=True)
    async def slow() -> str:
        """Take a while."""
        await release.wait()
        return "Slow."

    @tool(approval=True, approval_timeout=1.5)
    async def urgent(cents: int) -> str:
        """Pay at once."""
        return "Paid."

    await serve(AgentConfig(name="desk", model=MODEL, tools=[refund, slow, urgent, ask_user]))
    batch = [*(("refund", {"cents": n}) for n in range(1, 6)), ("ask_user", {"question": "Which?"}), ("slow", {})]
    provider.script(calls(*batch, ("urgent", {"cents": 6}), input_tokens=100), say("All done.", input_tokens=7))
    first = await (chat := page()).run(question := await begin("Refund them.", 7))
    asked = by_argument(first)
    assert asked.keys() >= {1, 2, 3, 4, 5, "Which?"} and (asked[1]["reason"], asked["Which?"]["reason"]) == (
        "tool_call",
        "input_required",
    )
    assert asked[1]["toolCallId"] == first.messages[1]["toolCalls"][0]["id"]
    assert "editedArgs" in asked[1]["responseSchema"]["properties"] and asked["Which?"]["message"] == "Which?"
    assert datetime.fromisoformat(asked[1]["expiresAt"]) > datetime.now(UTC) and "expiresAt" not in asked["Which?"]

    release.set()
    await client.get(own).approve(await item_id(client.get(own), "call_5"), by="another")
    async for event in client.get(own).events():
        if event.type == "decided" and event.decision == "expired":
            break
    resume = [
        resolved(asked[1], approved=True),
        resolved(asked[2], approved=True, editedArgs={"cents": "many"}),
        resolved(asked[3], approved=False, reason="Too old."),
        cancelled(asked[4]),
        resolved(asked[5], approved=False),
        resolved(asked["Which?"], answer="The blue one."),
        *([cancelled(asked[6])] if 6 in asked else []),  # On a slow machine it has expired unseen.
    ]
    chat.token = "viewer"
    assert "403" in (await chat.run(resume=resume, may_throw=True)).thrown
    chat.token = "globex"
    assert "no interrupt" in (await chat.run(resume=resume, may_throw=True)).thrown
    chat.token, chat.url = "approver", page(served=api()).url
    misspelt = [*resume[1:], resolved(asked[1], approved=True, editedArguments={})]
    assert "editedArguments" in (await chat.run(resume=misspelt, may_throw=True)).thrown
    assert refunded == [5]

    second = await chat.run(resume=resume)
    [refused] = second.interrupts
    assert refused["toolCallId"] == asked[2]["toolCallId"] and "cents" in refused["metadata"]["endstop"]["refusal"]
    assert decisions(first) | decisions(second) == {
        "call_1": ("approved", "dana"),
        "call_3": ("denied", "dana"),
        "call_4": ("denied", "dana"),
        "call_5": ("approved", "another"),
        "call_6": ("answered", "dana"),
        "call_8": ("expired", ""),
    }
    third = await chat.run(resume=(last := [resolved(refused, approved=True, editedArgs={"cents": 20})]))
    assert third.result == "All done." and refunded == [5, 1, 20]
    assert {"Slow.", "The blue one."} < set(results := provider.requests[1].results) and "Too old." in results[2]

    # Nothing is lost or repeated: the three runs add up to the turn, as a new page is told it in one.
    whole = await page().run(question)
    runs = (first, second, third)
    assert third.messages == whole.messages
    for type in ("STEP_STARTED", "TOOL_CALL_START", "TOOL_CALL_RESULT", "CUSTOM"):
        assert [event for ran in runs for event in ran.of(type)] == whole.of(type)
    assert [[each["inputTokens"] for each in ran.events[-1]["usage"]] for ran in runs] == [[100], [], [7]]
    for repeated in (last, resume):
        assert (await chat.run(resume=repeated)).messages == third.messages
    assert refunded == [5, 1, 20] and len(provider.requests) == 2


async def test_a_sub_agents_approvals_a_confirmation_and_messages_that_come_meanwhile(
    page, serve, provider, refund, refunded, begin
):
    clerk = AgentConfig(name="clerk", model=MODEL, tools=[refund]).as_tool(description="Ask the clerk.")
    await serve(AgentConfig(name="desk", model=MODEL, tools=[clerk], accept=lambda answer, context: Ask("Check it.")))
    provider.script(
        call("clerk", task="Refund."),
        calls(("refund", {"cents": 1}), ("refund", {"cents": 2})),
        say("One was refunded."),
        say("A draft."),
        say("The letter."),
    )
    first = await page(token="acme").run(await begin("Refund them.", 2, "acme"))
    [started], [suspended] = first.of("SUBAGENT_STARTED"), first.of("SUBAGENT_FINISHED")
    assert suspended["outcome"] == {"type": "suspended", "interruptIds": [each["id"] for each in first.interrupts]}
    assert {each["subagentRunId"] for each in first.interrupts} == {started["subagentRunId"]}

    # A page that was reloaded knows of no interrupt, and sends no resume. It is asked again.
    second = await (chat := page(token="acme")).run(*first.messages, "Only the first.")
    asked = by_argument(second)
    assert asked[1]["message"] == 'Let clerk call refund with {"cents":1}?' and len(asked) == 2 and not refunded

    third = await chat.run("And write to me.", resume=[resolved(asked[1], approved=True), cancelled(asked[2])])
    assert (
        third.of("SUBAGENT_STARTED") == [started] and third.of("SUBAGENT_FINISHED")[0]["result"] == "One was refunded."
    )
    assert provider.requests[3].user_texts == ["Refund them.", "Only the first.", "And write to me."]
    assert refunded == [1] and decisions(third)["call_1.call_1"] == ("approved", "ann")
    [draft] = third.interrupts
    assert draft["reason"] == "confirmation" and "Check it." in draft["message"] and "A draft." in draft["message"]

    [letter] = (await chat.run(resume=(denial := [resolved(draft, approved=False, reason="Be formal.")]))).interrupts
    assert "Be formal." in provider.requests[4].user_texts[-1]
    # The earlier resume, come late, doesn't decide the later interrupt.
    assert (await page(token="acme").run(resume=denial)).interrupts == [letter]
    assert (await chat.run(resume=[resolved(letter, approved=True)])).result == "The letter."


async def test_a_message_behind_another_senders_turn_shows_that_turn_and_all_that_its_round_asks(
    page, api, serve, provider, client, own, refund, monkeypatch
):
    monkeypatch.setattr(stream, "GATHER", 600)
    await serve(AgentConfig(name="desk", model=MODEL, tools=[refund]))
    both = gated(gate := threading.Event(), calls(("refund", {"cents": 1}), ("refund", {"cents": 2})))
    provider.script(say("Hello."), both, say("Refunded."), say("Yours."))
    theirs = client.conversation(own, "desk", context={"user": 1})
    for text in ("Hi.", "Refund."):
        await theirs.send(text)
    await provider.until(requests=2)
    chat = page(served=api(auth=by_table({"two": Principal("two", may=STAFF, context={"user": 2})})), token="two")
    asked = by_argument(await chat.run("And mine?", on_event=lambda event: gate.set()))
    ran = await chat.run(resume=[cancelled(asked[1]), resolved(asked[2], approved=True)])
    assert ran.shown[:2] == ["And mine?", "refund"] and ran.shown[4:] == ["Refunded 2.", "Refunded.", "Yours."]
    assert ran.result == "Yours."

    chat.url = chat.url.replace("/desk", "/other")
    assert "is with agent 'desk'" in (await chat.run(may_throw=True)).thrown


async def test_an_edit_and_a_new_turn_wait_for_a_worker(
    page, client, provider, worker_options, refund, refunded, monkeypatch
):
    monkeypatch.setattr(signalling, "VERDICT_TIMEOUT", 0.3)
    monkeypatch.setattr(reader, "QUERY_PATIENCE", 0.3)
    desk = AgentConfig(name="desk", model=MODEL, tools=[refund])
    provider.script(call("refund", cents=1), say("Done."), say("Bye."))

    async def with_late_worker(*messages, **parameters):
        began = asyncio.Event()
        running = asyncio.create_task(chat.run(*messages, on_event=lambda event: began.set(), **parameters))
        await asyncio.wait([running, asyncio.create_task(began.wait())], return_when=asyncio.FIRST_COMPLETED)
        async with Worker(client, [desk], **worker_options):
            return await running

    chat = page()
    [asked] = (await with_late_worker("Refund.")).interrupts
    [asked] = (await with_late_worker(resume=[resolved(asked, approved=True, editedArgs={"cents": "x"})])).interrupts
    assert "cents" in asked["metadata"]["endstop"]["refusal"]
    ran = await with_late_worker(resume=[resolved(asked, approved=True, editedArgs={"cents": 2})])
    assert ran.result == "Done." and refunded == [2]
    ran = await with_late_worker("Thanks.")
    assert ran.result == "Bye." and len(ran.of("STEP_STARTED")) == 1
