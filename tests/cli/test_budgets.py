"""A budget that asks for more, and the retry of a run that was cut short, by each way in. The models are scripted."""

import json
from collections import Counter

import pytest

from endstop import AgentConfig, Budget, ConfigError, ControlError, ToolResult, Turn, Worker, tool
from endstop.api import Principal
from endstop.cli.display.comparison import print_report
from endstop.evals import Case, evaluate
from endstop.runs.handles.exporting import export
from endstop.testing import ScriptedModel, call, conversation_in_memory, replay, run_in_memory
from tests.api.harness import api, by_table, eventually, path_of  # noqa: F401
from tests.support.runs import journal, seen


def payer(name, paid, count, **options):
    """It pays each invoice that its transcript doesn't show as paid, one a round, until it is told to stop."""

    @tool
    def pay(invoice: int) -> str:
        paid.append(invoice)
        return "Paid."

    def reply(request):
        results = [each for each in request.messages if isinstance(each, ToolResult)]
        done = sum(each.status == "ok" for each in results)
        must_stop = "No tool calls are left" in request.messages[-1].text
        return f"Paid {done}." if must_stop or done >= count else call("pay", invoice=done)

    return AgentConfig(name=name, model=ScriptedModel(reply).name, tools=[pay], **options)


def boss(name, below, tasks=("Pay.",), **options):
    """It hands the tasks down whenever it has been told something, and repeats what comes back."""

    def reply(request):
        if isinstance(last := request.messages[-1], ToolResult):
            return last.text
        return [call(below.name, task=task) for task in tasks]

    return AgentConfig(name=name, model=ScriptedModel(reply).name, tools=[below.as_tool()], **options)


async def test_a_held_family_is_raised_with_no_worker_up_and_goes_on(
    cli, client, worker_options, monkeypatch, tmp_path
):
    monkeypatch.setattr("endstop.runs.reading.reader.QUERY_PATIENCE", 0.1)
    monkeypatch.setattr("endstop.cli.pollers.PATIENCE", 0.1)
    paid = []
    lead = boss("lead", payer("clerk", paid, 3), ["A", "B"], budget=Budget(max_tokens=900, on_max="ask"))
    async with Worker(client, [lead], **worker_options):
        run = await client.start(lead, "Go.")
        item = (await seen(run, "asked")).pending
    assert await run.pending() == [item] and (await run.status()).state == "needs_approval"
    assert item.spending.held_sub_agents == 2 and item.spending.done.get("pay", 0) == len(paid) < 6
    assert item.spending.usage.total_tokens == item.spending.ran_out["max_tokens"] >= 900
    assert "more budget for lead" in (await eventually(lambda: cli("inbox"), lambda shown: run.id in shown.out)).out

    too_small = await cli("approve", run.id, "--arguments", '{"max_tokens": 900}')
    assert too_small.status == 2 and "max_tokens must be given, and be more than" in too_small.err
    assert (await cli("approve", run.id, "--arguments", '{"max_tokens": 90000}')).out == f"Approved {item.id}.\n"
    async with Worker(client, [lead], **worker_options):
        assert (await run.result()).parsed == "Paid 3."
    assert sorted(paid) == [0, 0, 1, 1, 2, 2] and len(await journal(run, "asked")) == 1
    assert (await run.status()).budget.max_tokens == 90_000


async def test_a_customer_sees_only_that_their_turn_waits_and_staff_raise_it(client, serve, api, tmp_path):  # noqa: F811
    paid = []
    await serve(desk := payer("desk", paid, 3, budget=Budget(max_tool_calls=2, on_max="ask")))
    own = {"customer": "c7"}
    people = {"c7": Principal("c7", labels=own), "sam": Principal("sam", may=["read", "decide"], labels=own)}
    served = api(auth=by_table(people))
    customer, staff = served.caller("c7"), served.caller("sam")
    turn = await client.conversation("chat-" + tmp_path.name, desk, labels=own).send("Pay.", id="m1")
    item = (await seen(turn, "asked")).pending

    outside = [await customer.ok("GET", path_of(turn.id)), await customer.until(turn.id, "asked")]
    assert outside[1]["pending"]["kind"] == "approval"
    assert not any(word in json.dumps(outside) for word in ("budget", "max_tool_calls", "spending"))
    for verb, body in (("approve", {}), ("deny", {}), ("answer", {"text": "Yes."})):
        assert (await customer.post(path_of(turn.id, f"/{verb}"), json={"id": item.id, **body})).status_code == 403
    shown = (await staff.until(turn.id, "asked"))["pending"]
    assert (shown["kind"], shown["spending"]["done"], shown["spending"]["waiting"]) == (
        "budget",
        {"pay": 2},
        {"pay": 1},
    )

    # The same item as an interrupt, for a chat front end.
    body = {"threadId": turn.id, "runId": "r1", "messages": [{"id": "m1", "role": "user", "content": "Pay."}]}
    stream = await served.caller().post("/v1/ag-ui/desk", json=body)
    [interrupt] = json.loads(stream.text.rpartition("data: ")[2])["outcome"]["interrupts"]
    assert interrupt["message"].endswith('Raise the budget of desk to {"max_tool_calls":4}?')

    await staff.control(turn.id, "approve", id=item.id)
    assert (await turn.result()).parsed == "Paid 3." and paid == [0, 1, 2]
    await export(turn, path := tmp_path / "turn.json")
    assert (await replay(desk, path)).parsed == "Paid 3."
    rehearsed = await (await turn.fork()).result()
    assert rehearsed.parsed == "Paid 2." and "nobody is" in rehearsed.warnings[0]


async def test_a_retry_reaches_a_sub_agent_that_was_cut_short_two_levels_down(cli, client, serve):
    paid = []
    await serve(lead := boss("lead", boss("middle", payer("clerk", paid, 6, budget=Budget(max_tool_calls=1)))))
    first = await (run := await client.start(lead, "Go.")).result()
    assert first.parsed == "Paid 1."
    assert [(each.run_id, each.agent, each.limit) for each in first.cut_short] == [
        (f"{run.id}/call_1/call_1", "clerk", 1)
    ]
    assert "Tool calls ran out for clerk" in (await cli("result", run.id)).err

    again = client.get((await cli("retry", run.id, "--max-tool-calls", "5")).out.strip())
    result = await again.result()
    assert (result.parsed, result.cut_short, paid) == ("Paid 6.", (), [0, 1, 2, 3, 4, 5])
    assert len(await again.effects()) == 6
    with pytest.raises(ControlError, match="succeeded"):
        await again.retry()


async def test_a_turn_that_was_cut_short_is_retried_over_http_and_then_after_its_close(client, serve, api, tmp_path):  # noqa: F811
    paid = []
    await serve(lead := boss("lead", payer("clerk", paid, 6, budget=Budget(max_tool_calls=1))))
    chat = client.conversation("chat-" + tmp_path.name, lead)
    assert (await (await chat.send("Go.", id="m1")).result()).cut_short

    sent = await api().caller().ok("POST", path_of(chat.id, "/retry?message=m1"), {"budget": {"max_tool_calls": 3}})
    second = await (turn := chat.turn(sent["message"])).result()
    assert (second.parsed, second.cut_short[0].limit) == ("Paid 4.", 3)
    assert [each.text for each in await turn.transcript() if isinstance(each, Turn) and each.text] == [
        "Paid 1.",
        "Paid 4.",
    ]

    await chat.close()
    assert (await (await turn.retry()).result()).parsed == "Paid 6." and paid == [0, 1, 2, 3, 4, 5]


async def test_a_run_that_was_cut_short_itself_goes_on_from_its_answer(run):
    paid = []
    first = await run(payer("clerk", paid, 3, budget=Budget(max_tool_calls=1)))
    assert [each.run_id for each in (await first.result()).cut_short] == [first.id]
    again = await first.retry(budget=Budget(max_tool_calls=9))
    assert (await again.result()).parsed == "Paid 3." and paid == [0, 1, 2]


async def test_a_raise_lasts_for_one_turn_and_neither_a_message_nor_a_bad_edit_settles_its_item():
    @tool
    def look() -> str:
        return "Seen."

    model = ScriptedModel(
        lambda request: "Done." if isinstance(request.messages[-1], ToolResult) else [call("look")] * 3
    )
    budget = Budget(max_tool_calls=1, max_tokens=10**6, on_max="ask")
    async with conversation_in_memory(AgentConfig(name="desk", model=model.name, tools=[look], budget=budget)) as chat:
        item = (await seen(first := await chat.send("Look."), "asked")).pending
        second = await chat.send("Yes, go on.")
        for edit, reason in (
            ({}, "max_tool_calls must be given, and be more than 2"),
            ({"max_tool_calls": 2}, "be more than 2"),
            ({"max_tool_calls": 3.5}, "whole number"),
            ({"max_tool_calls": None}, "whole number"),
            ({"max_tool_calls": 3, "deadline": 9}, "'deadline' can't be raised"),
            ({"max_tool_calls": 3, "max_tokens": 9}, "can't be lowered"),
            ({"max_tool_calls": 3, "max_tokens": None}, "on or off"),
            ({"max_tool_calls": 3, "max_cost_usd": 9}, "on or off"),
            ({"max_tool_calls": 3, "max_cost_usd": 10**400}, "not taken"),
        ):
            with pytest.raises(ControlError, match=reason):
                await first.approve(item.id, edit)
        assert [each.arguments for each in await first.pending()] == [{"max_tool_calls": 3}]
        await first.approve(item.id, {"max_tool_calls": 30})
        assert (await first.result()).usage.tool_calls == 3

        item = (await seen(second, "asked")).pending
        assert item.spending.budget == budget and not item.spending.done
        await second.deny(item.id)
        result = await second.result()
        assert (result.parsed, result.usage.tool_calls, result.cut_short[0].limit) == ("Done.", 1, 1)


async def test_in_memory_a_denial_ends_the_run_as_stop_does_and_hooks_hear_of_the_item():
    heard = Counter()
    hooks = [lambda record: heard.update(event.type for event in record.events)]
    endings = []
    for on_max, decision in (("stop", False), ("ask", False), ("ask", True)):
        clerk = payer("clerk", paid := [], 3, budget=Budget(max_llm_calls=2, on_max=on_max), hooks=hooks)
        result = await run_in_memory(clerk, "Go.", decide=lambda item, decision=decision: decision)
        endings.append((result.error, paid))
    assert endings[0] == endings[1] and endings[0][0].category == "max_llm_calls"
    assert endings[2] == (None, [0, 1, 2]) and heard["asked"] == heard["decided"] == 2
    with pytest.raises(ConfigError, match="approval_timeout"):
        Budget(on_max="ask", approval_timeout=0)


async def test_a_batch_and_an_eval_tell_of_rows_that_were_cut_short_after_a_handoff(
    cli, client, serve, tmp_path, capfd
):
    paid, two = [], Budget(max_tool_calls=2)
    till = payer("till", paid, 5)  # It takes each handoff's result for a payment.
    hands_on = ScriptedModel(lambda request: call("transfer_to_till"))
    front = AgentConfig(name="front", model=hands_on.name, handoffs=[till], budget=two)
    await serve(boss("lead", front))
    (inputs := tmp_path / "in.txt").write_text("Go.\n")
    command = ("batch", "lead", str(inputs), "--out", str(out := tmp_path / "out.jsonl"))
    first = await cli(*command)
    assert "cut short   1 of those" in first.out and "--retry-cut-short N" in first.err
    assert [each["agent"] for each in json.loads(out.read_text())["cut_short"]] == ["till"]
    assert (await cli(*command, "--json")).json["cut_short"] == 1
    again = await cli(*command, "--retry-cut-short", "20")
    assert "cut short" not in again.out
    assert (json.loads(out.read_text())["parsed"], paid) == ("Paid 5.", [1, 3, 4])

    report = await evaluate(client, front, [Case(id="a", input="Go.")])
    print_report(report, [])
    assert report.variants[0].cut_short == 1 and "a: till at 2" in capfd.readouterr().out
