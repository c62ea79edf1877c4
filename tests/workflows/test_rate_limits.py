"""Runs under the loopback provider's rate limits, through the real SDKs."""

import asyncio
import threading

import pytest
from openai import AsyncOpenAI

from endstop import AgentConfig, Budget, ModelGrader, Worker
from endstop.models import ChatAdapter, ModelError, register_adapter, routing
from endstop.testing import ScriptedModel
from tests.support.provider import MODELS, RateLimit, gated, http_error, say
from tests.support.runs import journal, seen

# One failure that counted would end its run.
AGENT = AgentConfig(name="agent", model="compat/local", budget=Budget(max_llm_retries=1))


@pytest.fixture
def worker_options(worker_options):
    return worker_options | {"retry_span": 90}


@pytest.fixture
def limit(provider):
    """`limit(...)` puts every request under that `RateLimit`, and `limit()` lifts it."""
    provider.respond = lambda request: say("Done.")

    def limit(**options):
        made = RateLimit(**options) if options else None
        provider.limit = lambda request: made

    return limit


async def endings(runs):
    return [(result.ending, result.usage.llm_calls) for result in [await run.result() for run in runs]]


async def waits_in_its_worker(turn):
    async with asyncio.timeout(60):
        while not (status := await turn.status()).waiting_for or status.retry_at or status.state != "running":
            assert status.state != "ended"
            await asyncio.sleep(0.05)
    return status.waiting_for


@pytest.mark.parametrize(
    ("api", "options"),
    [
        ("messages", {"tokens": 600_000, "output_tokens": 60_000}),
        ("responses", {"tokens": 500, "period": 1}),
        ("chat", {"requests": 4, "period": 1}),
        ("chat", {"requests": 4, "period": 1, "is_bare": True}),
    ],
    ids=["anthropic", "openai", "requests", "bare"],
)
async def test_no_run_pays_for_a_rate_limit(client, serve, provider, limit, api, options):
    await serve(agent := AGENT.with_(model=MODELS[api]))
    await (await client.start(agent, "A call that is served.")).result()
    limit(**options, full=0)
    runs = await asyncio.gather(*(client.start(agent, "Go. " * 100, priority=1) for _ in range(6)))
    assert await endings(runs) == [("success", 1)] * 6
    assert provider.refusals


async def test_a_waiting_call_is_shown_holds_up_no_other_model_and_can_be_cancelled(client, serve, provider, limit):
    await serve(AGENT, max_concurrent_model_calls=1, max_concurrent_steps=2)
    limit(requests=1, period=140)
    await (await client.start(AGENT, "Takes all that there is.")).result()
    chats = [client.conversation(f"{client.task_queue}-{number}", AGENT) for number in range(3)]
    turns = [await chat.send("Go.") for chat in chats]
    for turn in turns:
        assert await waits_in_its_worker(turn) == "compat/local: Its provider's rate limit is used up."

    limit()
    assert (await (await client.start(AGENT.with_(model="compat/other"), "Go.")).result()).ending == "success"
    for turn in turns:
        await turn.cancel()
    assert (await endings(turns), len(provider.requests)) == ([("cancelled", 0)] * 3, 2)


async def test_a_waiting_call_outlives_its_worker_at_no_cost(client, serve, provider, limit, worker_options):
    async with Worker(client, [AGENT], **worker_options):
        limit(requests=1, period=140)
        await (await client.start(AGENT, "Takes all that there is.")).result()
        await waits_in_its_worker(turn := await client.conversation(client.task_queue, AGENT).send("Go."))
    limit()
    await serve(AGENT)
    assert (await endings([turn]), await journal(turn, "model_failed")) == ([("success", 1)], [])


async def test_the_wait_ends_by_the_runs_own_limits_or_at_a_fallback(client, serve, provider, limit):
    await serve(AGENT)
    scarce = RateLimit(requests=1, period=140)
    provider.limit = lambda request: scarce if request.model == "local" else None
    await (await client.start(AGENT, "Takes all that there is.")).result()
    budgets = Budget(max_outage=0.5), Budget(max_duration=1), Budget(deadline=1)
    agents = [AGENT.with_(budget=budget) for budget in budgets]
    runs = [await client.start(each, "Go.") for each in (*agents, agents[0].with_(fallbacks=["compat/other"]))]
    assert await endings(runs) == [("max_llm_retries", 0), ("max_duration", 0), ("deadline", 0), ("success", 1)]
    assert "waited 0.5 s for its turn under the rate limit of compat/local" in (await runs[0].result()).error.message
    assert not provider.refusals


@pytest.mark.parametrize("api", MODELS)
async def test_a_request_larger_than_the_limit_fails_at_once(client, serve, provider, limit, api):
    await serve(agent := AGENT.with_(model=MODELS[api], budget=Budget()))
    limit(tokens=3_000, full=0.1)
    for _ in range(2):  # The second time, the worker knows that little is left.
        error = (await (await client.start(agent, "word " * 5_000)).result()).error
        assert (error.category, "larger than the whole rate limit" in error.message) == ("llm_permanent_error", True)
    assert len(provider.requests) == 2


async def test_a_spend_limit_stays_permanent_while_other_calls_are_served(client, serve, provider):
    provider.script(say("Done."), http_error(429, code="enforced_spend_limit_reached"))
    await serve(agent := AGENT.with_(model=MODELS["messages"]))
    found = [(await (await client.start(agent, "Go.")).result()).ending for _ in range(2)]
    assert found == ["success", "llm_permanent_error"]


async def test_a_refusal_is_free_while_an_older_call_has_yet_to_be_answered(client, serve, provider):
    provider.script(gated(gate := threading.Event(), say("Done.")), http_error(429), say("Done."))
    await serve(AGENT)
    first = await client.start(AGENT, "Go.")
    await provider.until(requests=1)
    assert await endings([await client.start(AGENT, "Go.")]) == [("success", 1)]
    gate.set()
    await first.result()


async def test_a_tenants_own_key_has_a_queue_of_its_own(client, serve, provider, limit, monkeypatch):
    monkeypatch.setattr(routing, "routes", dict(routing.routes))
    clients = {name: AsyncOpenAI(base_url=f"{provider.url}/v1", api_key=f"key-of-{name}") for name in ("a", "b")}
    register_adapter("own", ChatAdapter(lambda context: clients[context["tenant"]]))
    scarce = RateLimit(requests=1, period=140)
    provider.limit = lambda request: scarce if request.headers["authorization"].endswith("-a") else None
    await serve(agent := AGENT.with_(model="own/local"))
    await (await client.start(agent, "Go.", context={"tenant": "a", "order": 1})).result()

    turn = await client.conversation(client.task_queue, agent, context={"tenant": "a", "order": 2}).send("Go.")
    await waits_in_its_worker(turn)
    assert await endings([await client.start(agent, "Go.", context={"tenant": "b"})]) == [("success", 1)]
    await turn.cancel()
    assert (await endings([turn]), provider.refusals) == ([("cancelled", 0)], [])


async def test_the_429_of_a_users_adapter_is_free_though_each_run_has_its_own_context(client, serve):
    model = ScriptedModel("Done.", ModelError("transient", "Slow down.", status=429), "Done.")
    await serve(agent := AGENT.with_(model=model.name))
    for order in range(2):
        assert await endings([await client.start(agent, "Go.", context={"order": order})]) == [("success", 1)]


async def test_a_grader_and_a_dispatched_model_wait_their_turn_too(client, serve, provider):
    refusal = http_error(429, retry_after=0)
    provider.script(say("Done."), say('{"good": 1}'), refusal, say("Done."), refusal, say('{"good": 1}'))
    agent = AGENT.with_(model=f"dispatch/{client.task_queue}", grader=ModelGrader("compat/judge", {"good": "It is."}))
    await serve(agent)
    async with Worker.for_model(client, client.task_queue, "compat/local"):
        await (await client.start(agent, "Go.")).result()
        await seen(run := await client.start(agent, "Go."), "model_failed")
        result = await run.result()
    assert (result.parsed, result.scores, result.usage.llm_calls, result.warnings) == ("Done.", {"good": 1}, 2, ())
