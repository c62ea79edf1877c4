"""An accepted decision stands, and a stale one is refused: on a real server, with and without a worker."""

import asyncio
import time
from contextlib import suppress

import pytest

from endstop import AgentConfig, Ask, Client, ControlError, Deny, GivenDecision, Worker, ask_user, tool
from endstop.loop.versions import VERSIONS
from endstop.runs.handles import signalling
from endstop.runs.reading import reader
from tests.support.provider import call, calls, say
from tests.support.runs import histories, journal, seen

MODEL = "compat/local"


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(reader, "QUERY_PATIENCE", 0.3)


@pytest.fixture
def paid():
    return []


@pytest.fixture
def family(provider, paid):
    """A lead, whose sub-agent's sub-agent refunds these amounts side by side."""

    def family(*amounts, timeout=None, **options):
        @tool(approval=True, approval_timeout=timeout)
        def refund(cents: int) -> str:
            paid.append(cents)
            return "Paid."

        first = {
            "lead": call("middle", task="Refund."),
            "middle": call("payer", task="Refund."),
            "payer": calls(*(("refund", {"cents": cents}) for cents in amounts)),
        }
        provider.respond = lambda request: say("Done.") if request.turns else first[request.system]
        payer = AgentConfig(name="payer", model=MODEL, instructions="payer", tools=[refund], **options)
        middle = AgentConfig(name="middle", model=MODEL, instructions="middle", tools=[payer.as_tool()])
        return AgentConfig(name="lead", model=MODEL, instructions="lead", tools=[middle.as_tool()])

    return family


async def by_cents(run):
    return {item.arguments["cents"]: item for item in await run.pending()}


async def inbox(client, run, count):
    """The server lists a run a moment after it has changed."""
    async with asyncio.timeout(60):
        while len(items := [item async for item in client.pending() if item.run_id == run.id]) != count:
            await asyncio.sleep(0.1)
    return {item.arguments["cents"]: item for item in items}


async def test_an_old_approval_is_refused_after_the_runs_id_was_reused(client, serve, provider, paid):
    @tool(approval=True)
    def refund(cents: int) -> None:
        paid.append(cents)

    provider.respond = lambda request: say("Done.") if request.turns else call("refund", cents=60)
    await serve(desk := AgentConfig(name="desk", model=MODEL, tools=[refund]))
    run = await client.start(desk, "Go.")
    await run.deny((old := (await seen(run, "asked")).pending).id)
    await run.result()
    await client.delete(run.id)

    run = await client.start(desk, "Go.", id=run.id)
    new = (await seen(run, "asked")).pending
    assert (new.call_id, new.arguments) == (old.call_id, old.arguments)
    for stale in (old.id, old.call_id):
        with pytest.raises(ControlError, match=f"not pending. The run awaits: {new.id}"):
            await run.approve(stale)
    await client.temporal.get_workflow_handle(run.id).signal("approve", old.id)
    await seen(run, "signal_refused", 3)
    assert ([item.id for item in await run.pending()], paid) == ([new.id], [])


async def decide_five_of_six_with_no_worker_up(client, lead):
    async with Worker(client, [lead], max_history_events=1):
        run = await client.start(lead, "Go.")
        await seen(run, "asked", 6)
    payer = client.get(f"{run.id}/call_1/call_1")
    above, below = await by_cents(run), await by_cents(payer)
    assert above[1].expires_at == below[1].expires_at is not None

    await client.temporal.get_workflow_handle(run.id).signal("approve", above[1].id)
    await client.temporal.get_workflow_handle(payer.id).signal("approve", below[2].id)
    assert await run.approve(above[3].id) and await payer.approve(below[4].id)
    await run.deny(above[5].id, by="ann")
    with pytest.raises(ControlError, match="already denied by ann"):
        await payer.approve(below[5].id)
    assert {cents: bool(item.decision) for cents, item in (await by_cents(payer)).items()} == {2: True, 6: False}
    listed = await inbox(client, run, 6)
    assert listed[5].decision == GivenDecision(decision="denied", by="ann")
    assert (listed[6].decision, listed[6].expires_at) == (None, above[6].expires_at)
    return run, payer, above


@pytest.mark.timeout(400)
async def test_a_sub_agents_call_that_was_approved_in_time_runs(client, family, paid):
    # The items expire by the server's clock. A machine that is too busy to decide in time begins again with longer.
    for seconds in (10, 40, 160):
        client = Client(client.temporal, task_queue=f"{client.task_queue}-{seconds}")
        lead = family(1, 2, 3, 4, 5, 6, timeout=seconds)
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds - 1):
                run, payer, above = await decide_five_of_six_with_no_worker_up(client, lead)
            break
    else:
        pytest.fail("The decisions were never all made in time.")

    await asyncio.sleep(max(item.expires_at for item in above.values()).timestamp() + 0.1 - time.time())
    with pytest.raises(ControlError, match="already expired"):
        await run.approve(above[6].id)
    async with Worker(client, [lead]):
        await run.result()
    assert sorted(paid) == [1, 2, 3, 4]
    for each in (run, payer):
        decisions = [event.decision for event in sorted(await journal(each, "decided"), key=lambda event: event.id)]
        assert decisions == [*["approved"] * 4, "denied", "expired"]


async def test_the_inbox_drops_an_item_whose_run_was_cancelled_with_no_worker_up(client, family):
    async with Worker(client, [lead := family(5)]):
        await seen(run := await client.start(lead, "Go."), "asked")
    await inbox(client, run, 1)
    await run.cancel()
    assert await inbox(client, run, 0) == {}


async def test_an_edit_says_that_it_awaits_a_worker_and_then_why_it_was_refused(client, family, paid, monkeypatch):
    async with Worker(client, [lead := family(5)]):
        run = await client.start(lead, "Go.")
        item = (await seen(run, "asked")).pending
    with monkeypatch.context() as patch:
        patch.setattr(signalling, "VERDICT_TIMEOUT", 0)
        assert not await run.approve(item.id, {"cents": "many"}, by="ann")
    given = GivenDecision(decision="approved", by="ann", arguments={"cents": "many"})
    assert (await by_cents(run))[5].decision == (await inbox(client, run, 1))[5].decision == given

    async with Worker(client, [lead]):
        await seen(run, "signal_refused")
        [again] = await run.pending()
        assert (again.id, again.decision, "valid integer" in again.refusal) == (item.id, None, True)
        assert await run.approve(item.id, {"cents": 4})
        await run.result()
    assert paid == [4]


async def test_an_approval_that_takes_no_effect_is_reported_where_it_was_given(client, family, paid):
    verdicts = [Ask("Look."), Ask("Look."), Deny("The account was frozen.")]
    async with Worker(client, [lead := family(1, 2, policy=lambda call, context: verdicts.pop(0))]):
        run = await client.start(lead, "Go.")
        await seen(run, "asked", 2)
        items = await by_cents(run)
        await run.approve(items[1].id, by="ann")
        unused = await seen(run, "approval_unused")
    assert (unused.id, unused.by, "frozen" in unused.reason) == (items[1].id, "ann", True)

    await run.approve(items[2].id, by="bob")
    await run.cancel()
    async with Worker(client, [lead]):
        assert (await run.result()).ending == "cancelled"
    assert ([event.by for event in await journal(run, "approval_unused")], paid) == (["ann", "bob"], [])


@pytest.mark.parametrize("version", [2, 3])
async def test_a_steer_with_an_id_is_taken_once(client, provider, monkeypatch, version):
    newest = VERSIONS[3]
    if version == 2:  # The turn begins on it, as on a worker of that release.
        monkeypatch.delitem(VERSIONS, 3)
    provider.respond = lambda request: say("Done.") if request.results else call("ask_user", question="Sure?")
    desk = AgentConfig(name="desk", model=MODEL, tools=[ask_user])
    async with Worker(client, [desk], max_history_events=1):
        turn = await client.conversation(f"chat-{client.task_queue}", desk).send("Go.")
        item = (await seen(turn, "asked")).pending
        assert (item.call_id, item.id == item.call_id) == ("call_1", version == 2)
        monkeypatch.setitem(VERSIONS, 3, newest)
        await turn.steer("Be brief.", id="s1")
    for text, id in [("Be brief.", "s1"), ("Be kind.", "s2"), ("Be kind.", "s2")]:
        await turn.steer(text, id=id)
    with pytest.raises(ControlError, match="Another message was already sent with the id 's1'"):
        await turn.steer("Be long.", id="s1")
    with pytest.raises(ControlError, match="id: String should have at least 1 character"):
        await turn.steer("Be long.", id="")
    await client.temporal.get_workflow_handle(turn.id).signal("steer", {"text": "Be kind.", "id": "s2"})

    async with Worker(client, [desk]):
        await turn.answer(item.id, "Yes.")
        await turn.result()
        await turn.steer("Be brief.", id="s1")
        await client.conversation(turn.id, desk).close()
        await (run := client.get(turn.id)).result()
    await run.steer("Be kind.", id="s2")
    assert provider.requests[-1].user_texts.count("Be brief.") == 1
    assert [event.text for event in await journal(run, "steered")] == ["Be brief.", "Be kind."]
    assert [event.is_repeat for event in await journal(run, "signal_refused")] == [version == 3]
    assert len(await histories(client, run.id)) > 1
