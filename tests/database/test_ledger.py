"""The ledger has a row for each request in the provider's log. The provider is scripted, on loopback."""

import asyncio
import threading
from collections import Counter
from datetime import UTC, datetime

import pytest

from endstop import AgentConfig, Budget, Client, ConfigError, ModelGrader, Price, Usage, Worker
from endstop.activities.model_calls import admission
from endstop.activities.temporal import recorder
from endstop.client import reader_of
from endstop.database import ledger
from endstop.records.usage import without
from endstop.runs.archiving import backlog, sweeps
from endstop.runs.billing import from_archive, totals
from endstop.runs.finding.filters import Filter
from endstop.server.ports import free_port
from tests.database import priced
from tests.database.marks import on_postgres, on_sqlite
from tests.database.priced import MODEL, clerk, desk
from tests.support.databases import archived, eventually, rows, without_database
from tests.support.provider import broken, call, hang, http_error, say
from tests.support.runs import has_heartbeat, seen

ACME = {"tenant": "acme", "plan": "pro"}
LONG = "word " * 400


def counted(step, tokens):
    return step.with_(input_tokens=tokens, output_tokens=tokens // 10)


async def billed(client, count):
    async def look():
        found = await rows(client, ledger.calls.select().order_by(ledger.calls.c.sent_at))
        return found if len(found) >= count else None

    return await eventually(look)


async def calls_by(client, by, **filters):
    return {row.group: row.usage.llm_calls for row in await client.usage(by=by, **filters) if row.usage.llm_calls}


async def has_heard_of_output(client, run):
    described = await client.temporal.get_workflow_handle(run.id).describe()
    beats = [
        beat.data for each in described.raw_description.pending_activities for beat in each.heartbeat_details.payloads
    ]
    return any(b'"output_tokens":500' in beat for beat in beats)


@pytest.fixture(params=["from the steps", "from the histories"])
def one_way(request, monkeypatch):
    """Either way into the ledger must be whole by itself."""
    if request.param == "from the steps":
        monkeypatch.setattr(recorder, "GATHER_FOR", 0.02)
        monkeypatch.setattr(from_archive, "_lines", lambda update: ())
    else:
        monkeypatch.setattr(recorder.Recorder, "record", lambda *_: None)


@on_sqlite
async def test_each_kind_of_request_has_one_row(client, serve, provider, no_sweeps, one_way, monkeypatch):
    grader = ModelGrader(model=MODEL, criteria={"kind": "It is kind."})
    graded = AgentConfig(
        name="graded", model=MODEL, prices=priced.PRICES, grader=grader, budget=Budget(max_llm_retries=5)
    )
    far = AgentConfig(name="far", model="dispatch/far", prices={"dispatch/far": Price(input=1, output=1)})
    # Nothing listens at this address, and the second model has no key. Neither gets a request.
    monkeypatch.setenv("ENDSTOP_OLLAMA_BASE_URL", f"http://127.0.0.1:{free_port()}/v1")
    monkeypatch.delenv("OPENROUTER_API_KEY")
    unsent = AgentConfig(
        name="unsent", model="ollama/gone", fallbacks=["openrouter/keyless"], budget=Budget(max_llm_retries=1)
    )
    await serve(desk, graded, far, unsent, retry_span=5)

    async def play(agent, *steps):
        provider.script(*steps)
        run = await client.start(agent, "Go.", labels=ACME)
        return run, await run.result()

    limited = http_error(429, retry_after=0)
    scores = counted(say('{"kind": 1}'), 20)
    results = [
        await play(graded, http_error(500, retry_after=0), broken(LONG), counted(say("Done."), 10), limited, scores)
    ]
    results.append(await play(unsent))
    provider.respond = lambda request: counted(say("OK"), 30) if request.is_trial else http_error(400, "No.")
    chat = client.conversation("chat", desk, labels=ACME)  # Only a run with a future looks for a refusal's cause.
    results.append((client.get("chat"), await (await chat.send("Go.")).result()))
    await chat.close()
    await client.get("chat").result()
    async with Worker.for_model(client, "far", MODEL):
        results.append(await play(far, counted(say("Far."), 40)))
    provider.script(counted(say("Forked."), 50))
    results.append((fork := await results[-1][0].fork(step=1, model=MODEL), await fork.result()))
    # Each of two workers tries its key once. The last to get the step gives the failure that it remembers.
    async with Worker(await Client.connect(task_queue=client.task_queue), [desk]):
        results.append(await play(desk, http_error(401), http_error(401)))
        await archived(client, *(run.id for run, _ in results))

    # The first worker asks alone if the server doesn't list the second yet.
    trials, refused_keys = len(provider.trials), 2 - len(provider.steps)
    found = await billed(client, sent := len(provider.requests) + trials)
    assert len(found) == sent and trials
    # One trial is the whole request again, which the provider can't tell from a turn.
    assert Counter(row.purpose for row in found) == {"turn": 6 + refused_keys, "grade": 2, "trial": trials + 1}
    exact = [row.input_tokens for row in found if not row.is_estimated]
    assert sorted(exact) == [*[0] * (4 + refused_keys), 10, 20, *[30] * trials, 40, 50]
    [cut] = [row for row in found if row.is_estimated]
    assert (cut.output_tokens, cut.agent, cut.tenant, cut.labels) == (500, "graded", "acme", ACME)
    assert await calls_by(client, "model") == {MODEL: sent - 1, "dispatch/far": 1}
    [row], spent = await client.usage(), sum((result.usage for _, result in results), Usage())
    assert (row.usage.total_tokens, row.usage.estimated_calls) == (spent.total_tokens, 1)
    assert row.usage.cost_usd == pytest.approx(spent.cost_usd)


async def test_each_call_is_where_it_belongs(client, serve, provider, quick_sweeps):
    """After a handoff, in a sub-agent that still runs, and in a run that was terminated or deleted."""
    await serve(desk)
    provider.script(call("transfer_to_billing"), call("clerk", task="Go."), call("note"), call("refund"))
    run = await client.start(desk, "Go.", id="order", labels=ACME)
    await seen(run, "asked")
    await billed(client, 4)
    assert await calls_by(client, "agent") == {"desk": 1, "billing": 1, "clerk": 2}

    async def asked(by=None, **filters):
        found = await totals.usage(reader_of(client), Filter(**filters), by)
        return [(row.group, row.runs, row.sub_runs, row.usage.llm_calls) for row in found]

    async def both_wait():
        return await asked(state="needs_approval") == [(None, 1, 1, 4)]

    await eventually(both_wait)
    assert await asked("tenant") == [("acme", 1, 1, 4)]
    assert await asked(state="ended") == []
    # This is what a principal gets who is confined to some agents.
    assert await asked("agent", agents=frozenset(["desk"]), top_level=True) == [("desk", 1, 0, 4)]
    assert await asked(agents=frozenset(["clerk"]), top_level=True) == []

    await client.temporal.get_workflow_handle("order").terminate()
    await archived(client, "order", "order/call_2")
    assert await asked("ending") == [("cancelled", 0, 1, 2), ("terminated", 1, 0, 2)]
    assert await asked(ending="terminated", top_level=True) == [(None, 1, 0, 4)]
    [before] = await client.usage(by="plan")
    assert (before.endings, before.usage.tool_calls, before.is_partial) == ({"terminated": 1}, 4, False)

    await client.delete("order")
    [after] = await client.usage(by="tenant", labels={"tenant": "acme"})
    assert (after.group, after.runs, after.usage) == ("acme", 0, without(before.usage, Usage(tool_calls=4)))
    assert await calls_by(client, "plan") == await calls_by(client, "agent") == {None: 4}


async def test_a_step_that_was_taken_for_lost_and_never_sent_its_request_has_no_row(
    client, serve, provider, quick_sweeps, monkeypatch
):
    is_taken = threading.Event()

    async def stuck(*_):
        is_taken.set()
        await asyncio.Event().wait()

    monkeypatch.setattr(admission, "endpoint_of", stuck)
    worker = await serve(clerk)
    run = await client.start(clerk, "Go.")
    await asyncio.to_thread(is_taken.wait)
    await eventually(lambda: has_heartbeat(client, run))
    await client.temporal.get_workflow_handle(run.id).terminate()
    await eventually(lambda: rows(client, ledger.never_sent))
    await archived(client, run.id)
    await worker.__aexit__()
    assert (await rows(client, ledger.calls), provider.requests) == ([], [])


@on_sqlite
async def test_a_conversation_is_billed_by_the_time_of_each_call(client, serve, provider, no_sweeps):
    provider.script(counted(say("One."), 100), *[hang(LONG)] * 3, counted(say("Two."), 200))
    await serve(clerk, max_history_events=25)
    chat = Client(client.temporal, fair_by="org").conversation("chat", clerk, labels={"org": "acme"})
    await (await chat.send("In December.", id="december")).result()
    new_year = datetime.now(UTC)
    for _ in range(3):
        turn = await chat.send("Stop soon.")
        await eventually(lambda: has_heard_of_output(client, client.get("chat")))
        await turn.cancel()
        usage = (await turn.result()).usage
        assert (usage.estimated_calls, usage.output_tokens) == (1, 500)
    await (await chat.send("In January.")).result()

    async def is_all_settled():
        return (await client.usage(by="model"))[0].usage.total_tokens == (await chat.status()).usage.total_tokens

    found = await billed(client, 5)
    await eventually(is_all_settled)
    assert (found[0].turn, found[0].tenant_label, found[0].tenant) == ("december", "org", "acme")
    [december], [january] = await client.usage(until=new_year), await client.usage(since=new_year)
    assert (december.usage.llm_calls, december.usage.total_tokens, december.usage.estimated_calls) == (1, 110, 0)
    assert (january.usage.llm_calls, january.usage.output_tokens, january.usage.estimated_calls) == (4, 1_520, 3)

    # With no database neither month gets a figure, although the conversation's latest execution began in the second.
    await chat.close()
    await client.get("chat").result()
    whole, plain = (await chat.status()).usage, without_database(client)

    async def is_listed():
        return [row.usage for row in await plain.usage() if row.endings] == [whole]

    await eventually(is_listed)
    assert (await client.get("chat").summary()).started_at > new_year
    for period in ({"until": new_year}, {"since": new_year}):
        [row] = await plain.usage(**period)
        assert (row.usage, row.unknown, row.is_partial) == (Usage(), 1, True)
    [row] = await plain.usage(since=found[0].sent_at.replace(year=2020), until=datetime.now(UTC))
    assert (row.usage, row.unknown, row.is_partial) == (whole, 0, True)  # Temporal doesn't keep runs for so long.


@on_postgres
async def test_what_a_worker_held_when_it_was_killed_in_an_outage_is_billed(
    client, serve, spawn, provider, postgres, no_sweeps
):
    worker = await spawn(priced.__name__, heartbeat_interval=0.1, heartbeat_timeout=1.5)
    await asyncio.to_thread(postgres.stop)
    provider.script(counted(call("note"), 100), hang(LONG), counted(say("Done."), 200))
    run = await client.start(clerk, "Go.", labels=ACME)
    await eventually(lambda: has_heard_of_output(client, run))
    await worker.kill()
    await asyncio.to_thread(postgres.start)
    assert await rows(client, ledger.calls) == []
    await serve(clerk)
    usage = (await run.result()).usage
    assert (usage.llm_calls, usage.estimated_calls, usage.output_tokens) == (3, 1, 10 + 500 + 20)
    await archived(client, run.id)
    found = await billed(client, 3)
    assert [(row.output_tokens, row.is_estimated) for row in found] == [(10, False), (500, True), (20, False)]
    [row] = await client.usage()
    assert row.usage.model_copy(update={"cost_usd": usage.cost_usd}) == usage
    assert row.usage.cost_usd == pytest.approx(usage.cost_usd)


@on_postgres
async def test_a_worker_holds_its_lines_through_an_outage_and_writes_them_as_it_stops(
    client, serve, provider, postgres, no_sweeps, monkeypatch, caplog
):
    monkeypatch.setattr(from_archive, "_lines", lambda update: ())
    monkeypatch.setattr(recorder, "GATHER_FOR", 0.05)
    provider.script(say("One."), say("Two."))
    worker = await serve(clerk)
    await asyncio.to_thread(postgres.stop)
    await (await client.start(clerk, "Go.")).result()

    async def has_failed():
        return any(record.name == "endstop.database" for record in caplog.records)

    await eventually(has_failed)
    await asyncio.to_thread(postgres.start)
    await billed(client, 1)
    monkeypatch.setattr(recorder, "GATHER_FOR", 3600)
    await (await client.start(clerk, "Go.")).result()
    await worker.__aexit__()
    assert len(await rows(client, ledger.calls)) == 2


async def test_a_database_that_lacks_runs_never_gives_a_total_as_whole(client, serve, provider, no_sweeps, tmp_path):
    provider.script(say("One."), say("Two."))
    await serve(clerk)
    await (await client.conversation("open", clerk, labels=ACME).send("Go.")).result()
    await (await client.start(clerk, "Go.", id="ended", labels=ACME)).result()
    await archived(client, "ended")
    await billed(client, 2)

    async def totals_of(asked, **filters):
        return [(row.group, row.unknown, row.is_partial) for row in await asked.usage(by="tenant", **filters)]

    async def is_listed():
        return sorted([run.state async for run in without_database(client).list()]) == ["ended", "idle"]

    await eventually(is_listed)
    assert await totals_of(client) == [("acme", 0, False)]
    other = Client(client.temporal, database=f"sqlite:///{tmp_path / 'typo.db'}")
    with pytest.raises(ConfigError, match=r"No worker has ever used the database .*typo\.db"):
        await other.usage(until=datetime(2020, 1, 1, tzinfo=UTC))

    reader = reader_of(other)
    await sweeps.make(other.temporal, reader.database, "open")
    assert await totals_of(other) == [("acme", 2, True)]
    await backlog.take_in(reader, reader.database, await reader.describe("ended"))
    assert (await totals_of(other), len(await rows(other, ledger.elsewhere))) == ([("acme", 2, True)], 1)
    assert await totals_of(other, labels={"tenant": "beta"}) == []
    assert await totals_of(other, labels={"plan": "free"}) == [(None, 1, True)]
    assert await totals_of(other, since=datetime.now(UTC)) == [("acme", 1, True)]


@on_sqlite
async def test_a_new_database_is_partial_until_it_has_taken_the_runs_in(client, provider, monkeypatch):
    provider.script(say("One."), say("Two."))
    monkeypatch.delenv("ENDSTOP_DATABASE_URL")
    reader, plain = reader_of(client), await Client.connect()
    async with Worker(plain, [clerk]):
        await (await plain.conversation("open", clerk).send("Go.")).result()
        await (await plain.start(clerk, "Go.", id="ended")).result()

    async def total():
        return [(row.usage.llm_calls, row.unknown, row.is_partial) for row in await client.usage()]

    async def lacks_both():
        return await total() == [(0, 2, True)]

    await eventually(lacks_both)
    for id in ("open", "ended"):
        await backlog.take_in(reader, reader.database, await reader.describe(id))
    assert await total() == [(2, 0, False)]
