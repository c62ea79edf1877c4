"""The official client, with a token that sees only the outside."""

import json

from endstop import AgentConfig
from endstop.api import Principal
from endstop.testing import ScriptedModel
from tests.api.ag_ui.official import resolved
from tests.api.harness import by_table, eventually
from tests.api.planting import MARKERS
from tests.api.test_outside import shop


async def test_a_customer_answers_questions_and_waits_for_an_approver(page, api, serve, client, own):
    await serve(shop())
    labels = {"customer": own}
    principals = {
        "c7": Principal("c7", labels=labels),
        "dana": Principal("dana", may=["read", "decide"], labels=labels),
    }
    served = api(auth=by_table(principals))
    chat, approver = page(served=served, token="c7"), page(served=served, token="dana")

    asked = await chat.run("Refund.")
    [question] = asked.interrupts
    assert (question["reason"], question["message"]) == ("input_required", "Which order?")
    run = client.get((await served.caller("c7").ok("GET", f"/v1/runs/{own}"))["summary"]["id"])
    await eventually(run.pending, lambda items: len(items) == 3)

    # An approver gets interrupts that stand alone, and a customer can't resolve one with its id.
    theirs = [each for each in (await approver.run(*asked.messages)).interrupts if each["reason"] == "confirmation"]
    assert len(theirs) == 2 and "INSIDE-denied" in json.dumps(theirs) and not any("toolCallId" in e for e in theirs)
    stolen = await page(served=served, token="c7").run(resume=[resolved(theirs[0], approved=True)], may_throw=True)
    assert "403" in stolen.thrown and len(await run.pending()) == 3

    async def decide_meanwhile(event):
        if event.get("name") == "endstop.decided" and event["value"]["decision"] == "answered":
            for item in await run.pending():
                await run.approve(item.id, by="INSIDE-decider")
            await run.deliver("INSIDE-key")

    done = await chat.run(resume=[resolved(question, answer="Number 9")], on_event=decide_meanwhile)
    assert (done.result, done.shown) == ("Refunded.", ["Refund.", "Refunded."])
    awaited = [each["pending"] for ran in (asked, done) for each in ran.custom("asked")]
    assert [(item["kind"], "tool" in item) for item in awaited] == [("approval", False)] * 2

    worked, failed = await chat.run("Work."), await chat.run("Break.")
    assert worked.shown[2:] == ["Work.", "One moment.", "All done."]
    assert failed.of("RUN_ERROR")[0]["code"] == "llm_permanent_error"
    assert not MARKERS.findall(str([asked, done, worked, failed]))


async def test_an_answer_that_is_checked_comes_once_it_has_passed(page, serve):
    model = ScriptedModel("INSIDE-rejected", "Fine.").name
    await serve(AgentConfig(name="desk", model=model, accept=lambda answer, context: answer == "Fine."))
    ran = await page(token="customer").run("Hello.")
    assert ran.shown == ["Hello.", "Fine."] and not MARKERS.findall(str(ran))
