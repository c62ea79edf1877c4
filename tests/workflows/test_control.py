"""Cancel, steer, pause, approvals and questions. Every test also runs with continue-as-new at every step."""

import asyncio
import random
import threading
import time

import pytest
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue

from endstop import (
    AgentConfig,
    Allow,
    Ask,
    Budget,
    ConfigError,
    ControlError,
    Deny,
    Rewrite,
    ToolContext,
    Worker,
    ask_user,
    tool,
)
from tests.loop.world import check_conversation
from tests.support.calls import until
from tests.support.provider import MODELS, broken, call, calls, gated, hang, say
from tests.support.runs import histories, item_id, journal, results, seen, statuses


@pytest.fixture(params=[{}, {"max_history_events": 1}], ids=["one-execution", "continued-at-every-step"])
def worker_options(request, worker_options):
    return worker_options | request.param


@pytest.fixture
def paid():
    return []


@pytest.fixture
def desk(paid, provider):
    @tool(approval=lambda cents: cents > 100)
    def pay(cents: int) -> str:
        paid.append(cents)
        return f"paid {cents}"

    @tool
    async def wait(ctx: ToolContext) -> None:
        ctx.write("begun")
        paid.append("waiting")
        try:
            await asyncio.Future()
        finally:
            paid.append("stopped")

    return AgentConfig(name="desk", model=MODELS["messages"], tools=[pay, wait, ask_user])


async def test_temporals_own_cancel_stops_a_tool_and_a_follow_up_is_valid(desk, run, client, provider, paid):
    provider.script(calls(("wait", {}), ("pay", {"cents": 500}), ("pay", {"cents": 1}), thinking="hm"), say("Fine."))
    first = await run(desk)
    await seen(first, "asked")
    await until(lambda: set(paid) == {"waiting", 1})
    await client.temporal.get_workflow_handle(first.id).cancel()
    assert (await first.result()).ending == "cancelled"
    assert "stopped" in paid
    waited, *_ = await results(first)
    assert (waited.partial, waited.content.endswith("begun")) == (True, True)
    assert await statuses(first) == ["cancelled", "not_run", "ok"]
    assert await first.pending() == []

    second = await (await client.start(desk, "And now?", after=first.id)).result()
    assert (second.parsed, second.usage.llm_calls) == ("Fine.", 1)
    assert provider.requests[1].user_texts == ["Go.", "And now?"]
    assert len(provider.requests[1].results) == 3


async def test_cancelling_at_any_moment_gives_cancelled(desk, serve, client, provider):
    provider.respond = lambda request: calls(*[("pay", {"cents": -request.turns - n}) for n in range(2)])
    endless = desk.with_(budget=Budget(max_llm_calls=10_000, max_tool_calls=99_999), detect_repeats=False)
    await serve(desk)

    async def cancel(seed):
        run = await client.start(endless, "Go.")
        await asyncio.sleep(random.Random(seed).choice([0, 0.02, 0.1, 0.5, 1]) * random.Random(seed).random())
        await (run.cancel() if seed % 2 else client.temporal.get_workflow_handle(run.id).cancel())
        result = await run.result()
        check_conversation(await run.transcript())
        return result.ending

    for seeds in (range(10), range(10, 20)):
        assert await asyncio.gather(*map(cancel, seeds)) == ["cancelled"] * 10


async def test_a_sync_tool_that_ignores_a_cancel_is_said_to_run_on(run, provider):
    began, release = threading.Event(), threading.Event()

    @tool
    def block() -> None:
        began.set()
        release.wait(60)

    provider.script(call("block"))
    handle = await run(AgentConfig(name="desk", model=MODELS["chat"], tools=[block]))
    await until(began.is_set)
    await handle.cancel()
    assert (await handle.result()).ending == "cancelled"
    [result] = await results(handle)
    assert (result.status, "may still be running" in result.content) == ("cancelled", True)
    release.set()


async def test_steering_waits_for_the_results_of_the_calls_in_flight(desk, run, provider):
    provider.script(call("pay", cents=500), say("Done."))
    handle = await run(desk)
    asked = await seen(handle, "asked")
    await handle.steer("Be brief.")
    await handle.steer("And kind.")
    await handle.approve(asked.pending.id)
    assert (await handle.result()).undelivered == ()
    assert [entry.text for entry in provider.requests[1].entries[-3:]] == [
        "paid 500",
        "Be brief.",
        "And kind.",
    ]


@pytest.mark.parametrize(("calls_allowed", "answer", "undelivered"), [(2, 2, ()), (1, 1, ("Wait!",))])
async def test_steering_overtakes_an_answer_if_budget_remains(desk, run, provider, calls_allowed, answer, undelivered):
    gate = threading.Event()
    provider.script(gated(gate, call("submit_output", value=1)), call("submit_output", value=2))
    budget = Budget(max_llm_calls=calls_allowed, max_parse_retries=0)
    handle = await run(desk.with_(output_schema=int, budget=budget))
    await provider.until(requests=1)
    await handle.steer("Wait!")
    gate.set()
    result = await handle.result()
    assert (result.parsed, result.undelivered) == (answer, undelivered)
    assert await statuses(handle) == ["not_run", "ok"][-calls_allowed:]
    with pytest.raises(ControlError, match="has ended"):
        await handle.steer("Too late.")


async def test_a_paused_run_starts_nothing_until_it_is_resumed(desk, run, provider, paid):
    gate = threading.Event()
    provider.script(gated(gate, call("pay", cents=1)), say("Done."))
    handle = await run(desk)
    await provider.until(requests=1)
    await handle.pause()
    gate.set()
    await seen(handle, "model_replied")
    assert ((await handle.status()).state, paid) == ("paused", [])
    await handle.resume()
    assert (await handle.result()).parsed == "Done."
    types = [event.type for event in await journal(handle)]
    assert types.index("resumed") < types.index("tool_started")


async def test_each_decision_reaches_its_own_call_and_ungated_calls_dont_wait(desk, run, provider, paid):
    provider.script(calls(*[("pay", {"cents": cents}) for cents in (500, 600, 5)]), say("Done."))
    handle = await run(desk)
    await seen(handle, "asked", 2)
    await until(lambda: paid == [5])
    ids = {item.arguments["cents"]: item.id for item in await handle.pending()}
    assert (await handle.status()).state == "needs_approval"

    await handle.deny(ids[500], "Over the limit.", by="risk")
    with pytest.raises(ControlError, match="already denied by risk"):
        await handle.approve(ids[500])
    with pytest.raises(ControlError, match=f"not pending. The run awaits: {ids[600]}"):
        await handle.approve("call_99")
    with pytest.raises(ControlError, match="not a question"):
        await handle.answer(ids[600], "Yes.")
    with pytest.raises(ControlError, match="cents: Input should be a valid integer"):
        await handle.approve(ids[600], {"cents": "lots"})
    assert await handle.approve(ids[600], {"cents": 550}, by="lead")

    await handle.result()
    assert paid == [5, 550]
    denied, edited, plain = provider.requests[1].results
    assert (denied, plain) == ("[denied] A person denied this call. Over the limit.", "paid 5")
    assert edited == 'A person changed the arguments to {"cents":550}.\npaid 550'
    assert [(e.decision, e.by) for e in await journal(handle, "decided")] == [
        ("denied", "risk"),
        ("approved", "lead"),
    ]


async def test_of_two_conflicting_decisions_exactly_one_stands(desk, run, provider, paid):
    provider.script(calls(("pay", {"cents": 500}), ("wait", {})))
    handle = await run(desk)
    id = (await seen(handle, "asked")).pending.id
    approved, denied = await asyncio.gather(handle.approve(id), handle.deny(id), return_exceptions=True)
    assert isinstance(approved, ControlError) != isinstance(denied, ControlError)
    assert (await seen(handle, "tool_ended")).result.status == ("ok" if approved is True else "denied")
    await handle.cancel()
    await handle.result()


async def test_an_approval_that_times_out_is_denied(run, provider):
    @tool(approval=True, approval_timeout=0.2)
    def pay() -> None:
        raise AssertionError

    provider.script(call("pay"), say("Done."))
    handle = await run(AgentConfig(name="desk", model=MODELS["chat"], tools=[pay]))
    await handle.result()
    assert provider.requests[1].results == ["[denied] Nobody decided in time."]


async def test_a_policy_allows_denies_rewrites_and_asks_and_denies_if_it_fails(desk, run, provider, paid):
    def policy(call, context):
        cents = call.arguments["cents"]
        rulings = {1: Allow(), 2: Deny("Not twos."), 3: Rewrite({"cents": context["cap"]}), 4: Ask("Four?")}
        return (rulings | {6: None, 7: Rewrite({"cents": "x"})})[cents]

    provider.script(calls(*[("pay", {"cents": cents}) for cents in range(1, 8)]), say("Done."))
    handle = await run(desk.with_(policy=policy), context={"cap": 30})
    pending = (await seen(handle, "asked")).pending
    assert (pending.reason, pending.arguments) == ("Four?", {"cents": 4})
    await handle.approve(pending.id)
    await handle.result()
    assert await statuses(handle) == ["ok", "denied", "ok", "ok", "denied", "denied", "denied"]
    assert sorted(paid) == [1, 4, 30]
    assert "Not twos." in provider.requests[1].results[1]
    assert "cap" not in str(provider.requests[1].body)


async def test_what_was_approved_runs_as_it_was_shown(desk, run, provider, paid):
    provider.script(call("pay", cents=500), say("Done."))
    handle = await run(desk.with_(policy=lambda call, context: Rewrite({"cents": call.arguments["cents"] * 2})))
    pending = (await seen(handle, "asked")).pending
    await handle.approve(pending.id)
    await handle.result()
    assert paid == [pending.arguments["cents"]] == [1000]


async def test_a_tool_outside_the_allowlist_is_neither_offered_nor_run(desk, run, provider, paid):
    provider.script(call("pay", cents=1), say("Done."))
    handle = await run(desk, allowed_tools=["wait"])
    await handle.result()
    assert (provider.requests[0].tools, await statuses(handle), paid) == (
        ["wait", "read_artifact"],
        ["denied"],
        [],
    )


async def test_a_question_waits_for_its_answer(desk, run, provider):
    provider.script(call("ask_user", question="Which order?"), say("Done."))
    handle = await run(desk)
    pending = (await seen(handle, "asked")).pending
    assert ((await handle.status()).state, pending.arguments) == ("needs_input", {"question": "Which order?"})
    with pytest.raises(ControlError, match="is a question"):
        await handle.approve(pending.id)
    await handle.answer(pending.id, "1042")
    await handle.result()
    assert provider.requests[1].results == ["1042"]


async def test_controls_and_reads_need_no_worker(desk, client, provider, paid, worker_options, monkeypatch):
    monkeypatch.setattr("endstop.runs.reading.reader.QUERY_PATIENCE", 0.1)
    provider.script(call("pay", cents=500), say("Done."))
    handle = await client.start(desk, "Go.")
    assert (await handle.status()).state == "running"
    async with Worker(client, [desk], **worker_options):
        await seen(handle, "asked")
    [pending] = await handle.pending()
    recorded = await journal(handle)
    await handle.steer("Be brief.")
    assert ((await handle.status()).cursor, await journal(handle)) == (len(recorded) + 1, recorded)
    assert await handle.approve(pending.id)
    with pytest.raises(ControlError, match="already approved"):
        await handle.deny(pending.id)
    assert (await handle.pending(), paid) == ([], [])
    async with Worker(client, [desk], **worker_options):
        assert (await handle.result()).parsed == "Done."
    assert paid == [500]
    assert [message.text for message in await client.get(handle.id).transcript()][-2:] == [
        "Be brief.",
        "Done.",
    ]


async def test_malformed_signals_are_recorded_and_harm_nothing(desk, run, client, provider, paid):
    provider.script(call("pay", cents=500), say("Done."))
    handle = await run(desk)
    id = (await seen(handle, "asked")).pending.id
    junk = [RawValue(Payload(metadata={"encoding": kind}, data=b"{\xff")) for kind in (b"json/plain", b"odd")]
    signals = [
        *[("steer", args) for args in ([], [7], [""], ["a", "b"], ["x" * 300_000], ["\ud83d"], *zip(junk))],
        ("approve", [{"id": id, "argumnets": {"cents": 1}}]),
        ("approve", [{"id": id, "arguments": {"cents": float("nan")}}]),
        ("aprove", [id]),
        ("answer", [id]),
    ]
    raw = client.temporal.get_workflow_handle(handle.id)
    for name, args in signals:
        await raw.signal(name, args=args)
    await seen(handle, "signal_refused", len(signals))
    assert ([item.id for item in await handle.pending()], paid) == ([id], [])
    await raw.signal("approve", id)
    assert (await handle.result()).parsed == "Done."


async def test_watchers_see_text_once_and_add_nothing_to_history(desk, run, client, provider):
    provider.script(call("pay", cents=1), hang("Half a th"), broken(), say("Whole."))
    handle = await run(desk.with_(model_timeout=4))

    async def watch():
        return [event async for event in client.get(handle.id).events()]

    watched = await asyncio.gather(watch(), watch(), watch())
    recorded = await journal(handle)
    assert [event.cursor for event in recorded] == list(range(1, len(recorded) + 1))
    for events in watched:
        assert [event for event in events if not event.type.startswith("text_")] == recorded
        live = [getattr(event, "text", None) for event in events if event.type.startswith("text_")]
        assert live[:2] == ["Half a th", None]
        assert "".join(live[2:]) in ("", "Whole.")
    assert [event async for event in handle.events(after=5)] == recorded[5:]
    kinds = {event.WhichOneof("attributes") for past in await histories(client, handle.id) for event in past.events}
    assert not [kind for kind in kinds if "signal" in kind or "update" in kind]


async def test_hooks_get_every_event_once_and_their_failure_ends_nothing(desk, run, provider):
    records = []

    def failing(record):
        raise RuntimeError("no audit log")

    provider.script(call("pay", cents=500), say("Done."))
    handle = await run(desk.with_(hooks=[failing, records.append]), context={"tenant": 7})
    await until(lambda: any(event.type == "asked" for record in records for event in record.events))
    await handle.approve(await item_id(handle, "call_1"))
    result = await handle.result()
    assert (result.parsed, result.warnings) == ("Done.", ("Hook failing failed. RuntimeError: no audit log",))
    assert [event for record in records for event in record.events] == (await journal(handle))[:-1]
    assert (records[-1].events[-1].type, records[-1].context) == ("run_ended", {"tenant": 7})


async def test_a_follow_up_of_a_terminated_run_is_valid_and_has_fresh_budgets(desk, run, client, provider, paid):
    provider.script(call("wait"), call("pay", cents=1), say("Done."))
    desk = desk.with_(budget=Budget(max_llm_calls=2))
    first = await run(desk)
    await until(lambda: paid)
    with pytest.raises(ConfigError, match="hasn't ended"):
        await client.start(desk, "More.", after=first.id)
    await client.temporal.get_workflow_handle(first.id).terminate()
    second = await client.start(desk, "More.", after=first.id)
    assert (await second.result()).parsed == "Done."
    assert [(r.call_id, r.status) for r in await results(second)] == [
        ("call_1", "outcome_unknown"),
        ("call_2", "ok"),
    ]


async def test_with_no_worker_a_decision_counts_by_when_it_was_sent(client, provider, worker_options, monkeypatch):
    monkeypatch.setattr("endstop.runs.reading.reader.QUERY_PATIENCE", 0.1)
    provider.script(calls(*[("pay", {})] * 3), say("Done."))
    pay = tool(name="pay", approval=True, approval_timeout=6)(lambda: "paid")
    agent = AgentConfig(name="desk", model=MODELS["chat"], tools=[pay])
    async with Worker(client, [agent], **worker_options):
        handle = await client.start(agent, "Go.")
        expired_by = (await seen(handle, "asked", 3)).time.timestamp() + 6
    raw = client.temporal.get_workflow_handle(handle.id)
    *in_time, late = sorted(item.id for item in await handle.pending())
    for id in in_time:
        await raw.signal("approve", {"id": id, "sent_at": expired_by - 5})
    await asyncio.sleep(expired_by + 0.1 - time.time())
    with pytest.raises(ControlError, match="already expired"):
        await handle.approve(late)
    async with Worker(client, [agent], **worker_options):
        await handle.result()
    assert await statuses(handle) == ["ok", "ok", "denied"]


async def test_a_follow_up_that_never_began_passes_the_transcript_on(desk, run, client, provider):
    provider.script(say("One."), say("Three."))
    await (first := await run(desk, "First.")).result()
    second = await client.start("nobody", "Second.", after=first.id)
    assert (await second.result()).ending == "invalid_config"
    await (await client.start(desk, "Third.", after=second.id)).result()
    assert provider.requests[1].user_texts == ["First.", "Third."]


async def test_signals_that_come_with_the_start_are_taken(desk, serve, client, provider):
    provider.script(say("Done."))
    handle = await client.start(desk, "Go.")
    await client.temporal.get_workflow_handle(handle.id).signal("steer", "Be brief.")
    await serve(desk)
    await handle.result()
    assert provider.requests[0].user_texts == ["Go.", "Be brief."]


@pytest.mark.parametrize("signal_too", [False, True])
async def test_temporals_cancel_is_not_lost_to_continue_as_new(desk, client, provider, worker_options, signal_too):
    provider.script(call("pay", cents=500))
    async with Worker(client, [desk], **worker_options):
        await seen(handle := await client.start(desk, "Go."), "asked")
    raw = client.temporal.get_workflow_handle(handle.id)
    if signal_too:
        await raw.signal("pause")
    await raw.cancel()
    async with Worker(client, [desk], **worker_options):
        assert (await handle.result()).ending == "cancelled"
