"""Real runs under quotas. The provider is scripted, on loopback."""

import asyncio
import threading
from dataclasses import replace

import pytest

from endstop import AgentConfig, Budget, Client, ModelGrader, Price, Quota, Worker
from endstop.activities.model_calls import quota_gate
from endstop.activities.temporal import recorder
from endstop.database.quota_tables import reservations, waiters
from endstop.loop.versions import VERSIONS
from endstop.quotas import book, gatekeeper
from endstop.runs.archiving import archiver
from endstop.workflows import versioning
from tests.database.marks import on_postgres, on_sqlite
from tests.database.priced import MODEL, billing, clerk, desk
from tests.support.databases import eventually, rows, without_database
from tests.support.provider import call, gated, say

ACME = {"tenant": "acme"}
MONTHLY = Quota("monthly", per="tenant", usd=3, period="month")


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(archiver, "LOOK_EVERY", 0.3)
    monkeypatch.setattr(recorder, "GATHER_FOR", 0.05)
    monkeypatch.setattr(gatekeeper, "BUSY_GATHER_FOR", 0.05)


def costly(step):
    """It costs three dollars, which is more than it reserves."""
    return step.with_(input_tokens=999_990, output_tokens=2)


async def waiting(run, words):
    async def look():
        status = await run.status()
        return status if words in (status.waiting_for or "") else None

    return await eventually(look)


async def used(client, **wanted):
    async def look():
        [use] = (await client.quotas(labels=ACME))[0].used
        return wanted.items() <= dict(use).items()

    await eventually(look)


@on_sqlite
async def test_a_spent_cap_ends_runs_and_turns_which_are_retried_once_it_is_raised(client, serve, provider):
    graded = replace(clerk, name="graded", grader=ModelGrader(model=MODEL, criteria={"kind": "It is kind."}))
    unpriced, told = AgentConfig(name="unpriced", model=MODEL), []
    await serve(billing, clerk, graded, unpriced, notify=[lambda each: told.append(each)])
    await client.set_quota(MONTHLY)
    refused = await (await client.start(unpriced, "Go.", labels=ACME)).result()
    assert refused.ending == "invalid_config" and "`prices`" in refused.error.message

    # The call that spends the cap starts a sub-agent. That is refused, and then so is its parent.
    provider.script(costly(call("clerk", task="Look.")))
    run = await client.start(billing, "Go.", labels=ACME)
    await used(client, is_spent=True)
    error = (await run.result()).error
    assert (error.category, error.quota, error.limit, error.used) == ("quota_spent", "monthly", 3, 3)
    turn = await client.conversation("chat", clerk, labels=ACME).send("Hello.")
    assert ((result := await turn.result()).ending, result.set_aside, result.usage.llm_calls) == ("quota_spent", (), 0)
    assert (len(provider.requests), provider.trials) == (1, [])

    provider.respond = lambda request: say("Done.")
    for labels in ({"tenant": "globex"}, {}):
        assert (await (await client.start(clerk, "Go.", labels=labels)).result()).parsed == "Done."
    await client.set_quota(replace(MONTHLY, usd=5))
    for failed in (run, turn):
        assert (await (await failed.retry()).result()).parsed == "Done."
    provider.script(costly(say("Last.")))
    result = await (await client.start(graded, "Go.", labels=ACME)).result()
    assert (result.parsed, result.scores) == ("Last.", {}) and "'monthly' is spent" in result.warnings[0]

    async def of_quotas():
        found = sorted((each.limit, each.type) for each in told if each.labels == ACME and each.kind == "quota")
        return found if len(found) >= 4 else None

    assert await eventually(of_quotas) == [(cap, f"quota_{how}spent") for cap in (3, 5) for how in ("nearly_", "")]
    [row] = await client.usage(labels=ACME)
    await used(client, usd=pytest.approx(row.usage.cost_usd), calls=0)
    assert await rows(client, reservations) == []


@on_sqlite
async def test_a_call_that_costs_more_than_it_reserved_stops_a_handoff_and_a_fork(client, serve, provider, monkeypatch):
    monkeypatch.setattr(recorder, "GATHER_FOR", 1)  # So the next call asks before the ledger has the first.
    await serve(desk, billing, clerk)
    await client.set_quota(MONTHLY)
    provider.script(costly(call("transfer_to_billing")))
    provider.respond = lambda request: say("Done.")
    run = await client.start(desk, "Go.", labels=ACME)
    assert (await run.result()).ending == "quota_spent"
    assert (await (await run.fork()).result()).ending == "quota_spent"
    assert len(provider.requests) == 1


@on_sqlite
async def test_runs_wait_with_no_slot_for_money_and_for_their_turn(client, serve, provider):
    await serve(billing, clerk, max_concurrent_steps=2)
    await client.set_quota(replace(MONTHLY, when_spent="wait"))
    provider.script(costly(call("clerk", task="Look.")))
    provider.respond = lambda request: say("Done.")
    parent = await client.start(billing, "Go.", labels=ACME)
    assert (await waiting(parent, "'monthly' is spent")).state == "waiting"
    erased = await client.start(clerk, "Go.", labels=ACME)
    await waiting(erased, "'monthly' is spent")
    await erased.cancel()
    assert (await erased.result()).ending == "cancelled"
    await client.delete(erased.id)
    assert len(await rows(client, waiters)) == 1
    await client.delete_quota("monthly")
    assert (await parent.result()).parsed == "Done."

    await client.set_quota(Quota("pace", per="tenant", max_concurrent_calls=1))
    provider.requests.clear()
    provider.script(gated(gate := threading.Event(), say("Done.")))
    runs = [await client.start(clerk, "first", labels=ACME)]
    await provider.until(requests=1)
    runs += [await client.start(clerk, f"priority {each}", labels=ACME, priority=each) for each in (5, 3, 1)]
    await asyncio.gather(*(waiting(run, "its turn under the quota 'pace'") for run in runs[1:]))
    await (await client.start(clerk, "other", labels={"tenant": "globex"})).result()
    gate.set()
    await asyncio.gather(*(run.result() for run in runs))
    order = [request.user_texts[0] for request in provider.requests]
    assert order == ["first", "other", "priority 1", "priority 3", "priority 5"]


@on_postgres
async def test_only_calls_under_a_quota_wait_for_the_database(client, serve, provider, postgres):
    await client.set_quota(MONTHLY)
    async with Worker(client, [clerk]):
        pass
    postgres.stop()
    book.KNOWN.clear()  # The next worker is as one in a new process, and has only the file that the first has left.
    await serve(clerk, retry_span=90)
    provider.respond = lambda request: say("Done.")
    held = await client.start(clerk, "Go.", labels=ACME)
    hasty = await client.start(replace(clerk, budget=Budget(max_outage=0.5)), "Go.", labels=ACME)
    assert (await (await client.start(clerk, "Go.")).result()).parsed == "Done."
    error = (await hasty.result()).error
    assert error.category == "internal_error" and "under a quota, and the database" in error.message
    await waiting(held, "the database")
    assert len(provider.requests) == 1
    postgres.start()
    assert (await held.result()).parsed == "Done."


@on_sqlite
async def test_a_worker_with_no_database_makes_no_call_for_a_run_under_a_quota(client, serve, provider, monkeypatch):
    far = AgentConfig(name="far", model="dispatch/far", prices={"dispatch/far": Price(input=1, output=1)})
    await serve(far)
    await client.set_quota(MONTHLY)
    monkeypatch.delenv("ENDSTOP_DATABASE_URL")
    provider.respond = lambda request: say("Done.")
    async with Worker.for_model(Client(without_database(client).temporal), "far", MODEL):
        error = (await (await client.start(far, "Go.", labels=ACME)).result()).error
        assert (await (await client.start(far, "Go.")).result()).parsed == "Done."
    assert (error.category, error.message, len(provider.requests)) == ("invalid_config", quota_gate.NO_DATABASE, 1)


@on_sqlite
@pytest.mark.parametrize("version", [1, 2])
async def test_a_run_on_a_released_version_of_the_loop_is_held_to_the_cap(client, run, provider, monkeypatch, version):
    monkeypatch.setattr(versioning, "record", lambda *_: VERSIONS[version])
    await client.set_quota(MONTHLY)
    provider.script(costly(call("note")))
    error = (await (await run(clerk, labels=ACME)).result()).error
    assert (error.category, len(provider.requests)) == ("invalid_config", 1) and "'monthly' is spent" in error.message
