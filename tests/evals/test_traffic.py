"""Evals on real traffic. Only the model is scripted."""

import json
from datetime import UTC, datetime

import pytest
from pydantic import BaseModel

from endstop import AgentConfig, AgentResult, ConfigError, File, RunNotFoundError, ToolContext, tool
from endstop.batch import Item, identity
from endstop.batch.parts import PastRun
from endstop.evals import Case, cases_from_runs, evaluate, read_cases, write_cases
from endstop.evals.judging import Judge
from endstop.memory import SQLiteMemory
from endstop.records import ids
from endstop.records.errors import AgentCancelledError, AgentRefusedError
from tests.support.databases import eventually
from tests.support.provider import call, http_error, say
from tests.support.runs import journal, seen
from tests.support.samples import image

LOG = []


@tool
def charge(cents: int) -> str:
    LOG.append(cents)
    return f"Charged {cents}."


@tool(approval=True)
def refund(cents: int) -> str:
    LOG.append(-cents)
    return "Refunded."


@tool(read_only=True)
def whoami(ctx: ToolContext) -> str:
    return ctx.context["who"]


helper = AgentConfig(name="helper", model="compat/old", tools=[charge])
billing = AgentConfig(name="billing", model="compat/old", instructions="Bill.")


@pytest.fixture(autouse=True)
def empty_log():
    LOG.clear()


def desk_for(client, **more):
    """Other tests' runs are in this namespace, so the agent has a name of its own."""
    tools = [charge, refund, whoami, helper.as_tool()]
    return AgentConfig(name=client.task_queue, model="compat/old", tools=tools, handoffs=[billing], **more)


async def picked(client, count, **wanted):
    async def once_listed():
        return cases if len(cases := await cases_from_runs(client, **wanted)) >= count else None

    return await eventually(once_listed)


async def test_runs_are_picked_and_rehearsed_with_no_effect_and_the_report_says_what_changed(
    client, serve, provider, tmp_path
):
    def model(request):
        task, is_new = request.user_texts[0], request.model == "new"
        if "helper" not in request.tools:
            return say("Done.") if request.results else call("charge", cents=7)
        if task in ("breaks", "mends"):
            return say("Fine.") if is_new == (task == "mends") else say("")
        if task == "rewords":
            return say("Hi." if is_new else "Hello.")
        if request.results:
            return say(" ".join(["Done.", *request.user_texts[1:]]))
        first = {"overcharges": call("charge", cents=5 + is_new), "delegates": call("helper", task="Go.")}
        return first.get(task) or call("refund", cents=1)

    provider.respond, heard = model, []
    desk = desk_for(client, hooks=[heard.append], memory=SQLiteMemory(tmp_path / "memory.db", scope=None))
    await serve(desk)
    runs = {}
    for task in ("breaks", "mends", "rewords", "overcharges", "delegates", "asks"):
        runs[task] = run = await client.start(desk, task, id=f"{desk.name}-{task}", labels={"tenant": task})
        if task == "asks":
            item = (await seen(run, "asked")).pending
            await run.steer("And thanks.")
            await run.approve(item.id)
        await run.result()
    failure = (await runs["mends"].result()).ending
    for other in (
        await runs["mends"].retry(),
        await runs["rewords"].fork(),
        await runs["rewords"].fork(live_tools=True),
        await client.start(desk, "No model reads this.", allowed_tools=["unknown"]),
    ):
        await other.result()
    await evaluate(client, desk, [Case(id="1", input="rewords")])
    await (await client.start(desk, "rewords", id=f"{desk.name}-last")).result()

    async def is_last_listed():
        return [case.run for case in await cases_from_runs(client, agent=desk, limit=1)] == [f"{desk.name}-last"]

    await eventually(is_last_listed)
    cases = (await cases_from_runs(client, agent=desk))[1:]
    assert [case.run for case in cases] == [run.id for run in reversed(runs.values())]
    since, until = [(await runs[task].summary()).ended_at for task in ("mends", "overcharges")]
    assert await cases_from_runs(client, agent=desk.name, since=since, until=until) == cases[3:5]
    assert await cases_from_runs(client, agent=desk.name, labels={"tenant": "asks"}) == cases[:1]

    before, asked = (list(LOG), len(heard), desk.memory.recall({}, "rewords")), len(provider.requests)
    report = await evaluate(client, desk.with_(model="compat/new"), cases)
    assert (LOG, len(heard), desk.memory.recall({}, "rewords")) == before
    assert not any("Output: Hello." in str(request.entries) for request in provider.requests[asked:])
    [variant] = report.variants
    trials = {trial.case.removeprefix(f"{desk.name}-"): trial for trial in variant.trials}
    assert {task: (each.comparison.verdict, *each.comparison.changed) for task, each in trials.items()} == {
        "breaks": ("worse", "ending"),
        "mends": ("better", "ending"),
        "rewords": ("changed", "answer"),
        "overcharges": ("changed", "arguments"),
        "delegates": ("same",),
        "asks": ("same",),
    }
    assert trials["asks"].answer == "Done. And thanks."
    overcharged, totals = trials["overcharges"].comparison, variant.comparisons
    assert [each.arguments["cents"] for each in (*overcharged.dropped_calls, *overcharged.unrecorded_calls)] == [5, 6]
    assert (totals.count, totals.worse, totals.better, totals.changed, totals.same) == (6, 1, 1, 2, 2)
    assert (totals.endings, totals.unrecorded) == ({f"success to {failure}": 1, f"{failure} to success": 1}, 1)
    assert totals.usage_before.llm_calls == sum([(await run.result()).usage.llm_calls for run in runs.values()])
    assert totals.usage_after.llm_calls == len(provider.requests) - asked
    assert (await trials["overcharges"].diff(client)).parts_in == "calls"
    assert ids.is_copy_of(trials["asks"].run_id, runs["asks"].id)
    assert not await journal(client.get(trials["asks"].run_id), "asked")


async def test_turns_of_an_open_conversation_are_rehearsed_as_they_were_and_it_never_hears_of_that(
    client, serve, provider, tmp_path
):
    desk = desk_for(client, memory=SQLiteMemory(tmp_path / "memory.db", scope=None))
    await serve(desk)
    allowed = ["whoami", "refund", "transfer_to_billing"]
    chat = client.conversation(desk.name, desk, context={"who": "Kim"}, allowed_tools=allowed)
    provider.script(say("Kettles."), call("whoami"), say("Hello Kim."), http_error(401), say("Again."))
    provider.script(call("refund", cents=1), say("Refunded."))
    await (await chat.send(["My kettle.", File(data=image(), name="kettle.png")], id="first")).result()
    await (await chat.send("Whose kettle?", id="who")).result()
    await (failed := await chat.send("Fail.", id="failed")).result()
    await (await failed.retry()).result()
    item = (await seen(shared := await chat.send("Refund it.", id="shared"), "asked")).pending
    await chat.send("And this.", id="joined", when_busy="steer")
    await (await chat.send("Never mind.", id="withdrawn")).cancel()
    await shared.approve(item.id)
    await shared.result()
    provider.respond = lambda request: say("Billed.") if "Bill." in request.system else call("transfer_to_billing")
    for id in ("handed", "billed"):
        await (await chat.send("The bill.", id=id)).result()
    cases = await picked(client, 6, agent=desk)
    assert [case.message_id for case in cases] == ["billed", "handed", "shared", "failed", "who", "first"]

    by_id, events, sent = (
        {case.message_id: case for case in cases},
        await journal(client.get(chat.id)),
        provider.requests,
    )
    changed = desk.with_(model="compat/new", tools=[whoami, charge])
    provider.script(call("whoami"), say("Hello Kim."), say("Fine."), say("Fine."))
    provider.respond, asked = lambda request: say("Billed."), len(sent)
    report = await evaluate(client, changed, [by_id[id] for id in ("who", "failed", "billed")], concurrency=1)
    assert [trial.comparison.verdict for trial in report.variants[0].trials] == ["same", "changed", "changed"]
    assert sent[asked].body["messages"] == sent[1].body["messages"]
    assert ("Output: Kettles." in str(sent[asked].user_texts), len(sent[asked].files)) == (True, 1)
    assert (sent[asked].model, "charge" in sent[asked].tools, sent[asked + 1].results) == ("new", False, ["Kim"])
    assert (sent[-1].model, sent[-1].system) == ("old", "Bill.")
    assert (await report.variants[0].trials[0].diff(client)).left.message_id == "who"

    # With no such handoff any more, the first agent has to answer.
    await evaluate(client, changed.with_(handoffs=[]), [by_id["billed"]])
    assert (sent[-1].model, await journal(client.get(chat.id))) == ("new", events)

    await (await chat.turn("who").fork()).result()
    assert sent[-1].body["messages"] == sent[1].body["messages"]


async def test_a_run_that_is_deleted_at_any_point_is_skipped_and_its_erasure_reaches_the_rehearsal(
    client, serve, provider, tmp_path
):
    early, midway, late, kept = (f"{client.task_queue}-{name}" for name in ("early", "midway", "late", "kept"))

    @tool(read_only=True)
    async def erase() -> None:
        await client.delete(midway, force=True)

    def model(request):
        erases = "erase" in request.tools and request.user_texts == [midway] and not request.results
        return call("erase") if erases else say("Hi.")

    provider.respond = model
    await serve(desk := desk_for(client))
    for id in (early, midway, late, kept):
        await (await client.start(desk, id, id=id, labels={"tenant": id})).result()
    write_cases(await picked(client, 4, agent=desk), file := tmp_path / "cases.jsonl")
    await client.delete(early)
    await (await client.start(desk, "Another's.", id=early)).result()

    changed, out = desk.with_(tools=[erase]), tmp_path / "out"
    first = await evaluate(client, changed, read_cases(file), out=out)
    assert ([trial.case for trial in first.variants[0].trials], set(first.skipped)) == ([kept, late], {early, midway})

    async def with_label(tenant):
        return {run.id async for run in client.list(labels={"tenant": tenant})}

    async def has_listing_caught_up():
        return (await with_label(midway), len(await with_label(late))) == (set(), 2)

    await eventually(has_listing_caught_up)
    assert set((await client.delete(labels={"tenant": late})).runs) == {late, first.variants[0].trials[1].run_id}
    asked = len(provider.requests)
    again = await evaluate(client, changed, read_cases(file), out=out)
    assert (again.variants[0].trials, len(again.skipped)) == (first.variants[0].trials[:1], 3)
    assert len(provider.requests) == asked


class Reply(BaseModel):
    cents: int


def ended(parsed=None, error=None, **scores):
    return AgentResult(run_id=repr(parsed), parsed=parsed, error=error, scores=scores, terminal="submit_output")


ONE, TWO, REFUSED = {"cents": 1}, {"cents": 2}, AgentRefusedError(message="No.", reason="refusal")


@pytest.mark.parametrize(
    ("before", "after", "expected", "verdict"),
    [
        (ended(ONE), ended(TWO), None, "changed"),
        (ended(ONE), ended(TWO), ONE, "worse"),
        (ended(ONE), ended(TWO), TWO, "better"),
        (ended(ONE), ended({"cents": 13}), None, "worse"),
        (ended({"old": "shape"}), ended({"cents": 13}), None, "changed"),
        (ended(ONE, kind=0.9), ended(TWO, kind=0.6), None, "changed"),
        (ended(ONE, kind=0.9, true=0), ended(TWO, kind=0.1, true=1), None, "worse"),
        (ended(ONE), ended(TWO, kind=0.1), None, "changed"),
        (ended(ONE), ended(error=REFUSED), None, "worse"),
        (ended(error=REFUSED), ended(ONE), None, "better"),
        (ended(error=AgentCancelledError(message="Stopped.")), ended(ONE), None, "changed"),
    ],
)
async def test_only_a_test_that_both_have_had_says_worse_or_better(before, after, expected, verdict):
    agent = AgentConfig(name="till", model="compat/old", output_schema=Reply)
    judge = Judge(agent, lambda case, result: result.parsed.cents != 13, 0.5)
    assert await judge.verdict(Case(id="1", run="old", expected=expected), before, after) == verdict


def test_cases_are_saved_and_read_again(tmp_path):
    cases = [
        Case(id="chat#0", run="chat", message_id="0", run_uid="u", step=2, expected={"cents": 0}),
        Case(id="b", input="Grüße\u2028", context={"who": "Kim"}, expected=False),
    ]
    write_cases(cases, file := tmp_path / "new" / "cases.jsonl")
    assert read_cases(file) == cases
    for bad, name, cause in ((cases, "a.csv", ".jsonl"), ([Case(id="c", input=File(data=b"a"))], file, "has a file")):
        with pytest.raises(ConfigError, match=cause):
            write_cases(bad, tmp_path / name)
    assert read_cases(file) == cases
    file.write_text(json.dumps({"input": "Hi.", "message_id": 7}))
    assert read_cases(file) == [Case(id="1", input="Hi.")]


def test_a_past_runs_row_has_the_id_that_earlier_results_gave_it():
    row = identity.of_run("batch", Item(id="1", input=PastRun(run="old", step=1)))
    assert row == ids.row_id("batch", ["1", [["object", '{"run": "old", "step": 1}']], "{}"])


async def test_bad_picks_are_refused_and_cases_that_have_all_gone_are_an_error(client):
    for wanted in ({"limit": 0}, {"since": datetime(2026, 1, 1)}, {"labels": {"tenant": 1}}, {"agent": 1}):
        with pytest.raises(ConfigError):
            await cases_from_runs(client, **wanted)
    assert await cases_from_runs(client, agent="nobody", since=datetime.now(UTC)) == []
    with pytest.raises(RunNotFoundError, match="None of these cases"):
        await evaluate(client, helper, [Case(id="1", run="nobody", run_uid="u")])


async def test_a_search_for_a_deferred_tool_is_no_change(client, serve, provider):
    @tool(deferred=True, read_only=True)
    def track() -> str:
        return "In Leeds."

    await serve(desk := AgentConfig(name=client.task_queue, model="compat/old", tools=[track]))
    rest = (call("use_tool", name="track", arguments={}), say("In Leeds."))
    provider.script(call("find_tools", query="track"), *rest)
    await (run := await client.start(desk, "Where is it?")).result()
    provider.script(call("find_tools", query="parcel"), call("find_tools", query="track it"), *rest)
    [variant] = (await evaluate(client, desk, [Case(id="where", run=run.id)])).variants
    assert [(each.comparison.verdict, each.comparison.changed) for each in variant.trials] == [("same", ())]
