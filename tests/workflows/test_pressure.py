"""More than a worker or a provider can take at once: outages, limits on model calls, and floods of signals."""

import asyncio
import threading

import pytest

from endstop import AgentConfig, Budget, Worker
from tests.support.provider import call, gated, hang, http_error, say
from tests.support.runs import happened, has_heartbeat, journal, seen, statuses
from tests.workflows import durable_agents

AGENT = AgentConfig(name="agent", model="compat/local")


async def test_runs_wait_out_an_outage_while_one_call_probes(serve, client, provider):
    provider.respond = lambda request: http_error(503)
    await serve(agent := AGENT.with_(budget=Budget(max_outage=600)))
    for _ in range(3):
        first = await client.start(agent, "Go.")
        await seen(first, "model_failed")
    probe = threading.Event()
    provider.respond = lambda request: gated(probe, say("Done."))
    await provider.until(requests=len(provider.requests) + 1)
    sent = len(provider.requests)

    runs = [await client.start(agent, "Go.") for _ in range(10)]
    for failed in await asyncio.gather(*(seen(run, "model_failed") for run in runs)):
        assert failed.message.startswith("The call wasn't sent. Its endpoint is down: HTTP 503")
    while not (status := await runs[0].status()).waiting_for:
        pass
    assert (status.state, status.usage.llm_calls, status.waiting_for[:13]) == ("running", 0, "compat/local:")
    assert status.retry_at is not None
    assert len(provider.requests) == sent

    probe.set()
    ended = [await run.result() for run in (first, *runs)]
    assert [(result.parsed, result.usage.llm_calls) for result in ended] == [("Done.", 1)] * 11


async def test_a_run_with_a_fallback_leaves_an_endpoint_that_is_down(serve, client, provider):
    provider.respond = lambda request: http_error(429, retry_after=60) if request.api == "chat" else say("Done.")
    await serve(AGENT)
    for _ in range(3):
        await seen(await client.start(AGENT, "Go."), "model_failed")
    result = await (await client.start(AGENT.with_(fallbacks=["gpt-6-luna"]), "Go.")).result()
    assert (result.parsed, result.usage.llm_calls, len(provider.requests)) == ("Done.", 1, 4)


@pytest.mark.parametrize("status", [429, 503, 529])
async def test_the_default_tries_are_spread_when_the_provider_says_later(client, provider, status):
    provider.script(http_error(status, retry_after=0), http_error(status, retry_after=0))
    async with Worker(client, [AGENT]):
        run = await client.start(AGENT, "Go.")
        first, second = await seen(run, "model_failed"), await seen(run, "model_failed", 2)
        await run.cancel()
    assert first.retry_in < 1
    assert (second.time - first.time).total_seconds() + second.retry_in >= 90


async def test_an_address_that_never_answered_is_not_waited_for(client, provider, monkeypatch, unused_tcp_port):
    monkeypatch.setenv("ENDSTOP_COMPAT_BASE_URL", f"http://127.0.0.1:{unused_tcp_port}/v1")
    async with Worker(client, [AGENT]):
        run = await client.start(AGENT, "Go.")
        assert (await run.result()).ending == "max_llm_retries"
    assert max(event.retry_in or 0 for event in await journal(run, "model_failed")) <= 2


async def test_an_address_that_has_answered_is_waited_for(client, provider, monkeypatch, unused_tcp_port):
    provider.script(say("Done."))
    async with Worker(client, [AGENT]):
        await (await client.start(AGENT, "Go.")).result()
        monkeypatch.setenv("ENDSTOP_COMPAT_BASE_URL", f"http://127.0.0.1:{unused_tcp_port}/v1")
        run = await client.start(AGENT, "Go.")
        assert (await seen(run, "model_failed")).retry_in > 10
        await run.cancel()


async def test_calls_that_wait_for_the_limit_hold_no_slot_and_cost_nothing(serve, client, provider, log):
    provider.script(call("refund"), hang(), hang())
    await serve(durable_agents.agent, max_concurrent_model_calls=2, max_concurrent_steps=4)
    gated_run = await client.start("durable", "Go.")
    asked = await seen(gated_run, "asked")
    runs = [await client.start("durable", "Go.") for _ in range(40)]
    await provider.until(requests=3)
    for run in runs:
        await happened(client, run.id, "activity_task_scheduled")

    await gated_run.approve(asked.pending.id)
    await seen(gated_run, "tool_ended")
    assert (await statuses(gated_run), len(provider.requests)) == (["ok"], 3)

    provider.respond = lambda request: hang()
    for run in (gated_run, *reversed(runs)):
        await run.cancel()
    charged = sum([(await run.result()).usage.llm_calls for run in (gated_run, *runs)])
    assert charged < 10
    await provider.until(requests=3)
    assert len(provider.requests) <= charged


@pytest.mark.parametrize("how", ["killed", "drained"])
async def test_a_call_that_was_still_waiting_on_a_worker_that_went_is_not_charged(spawn, serve, client, provider, how):
    provider.script(hang())
    provider.respond = lambda request: say("Done.")
    options = {"heartbeat_interval": 0.2, "heartbeat_timeout": 2, "drain_timeout": 0.01}
    worker = await spawn(durable_agents.__name__, max_concurrent_model_calls=1, **options)
    sent = await client.start("durable", "Go.")
    await provider.until(requests=1)
    waiting = await client.start("durable", "Go.")
    while not await has_heartbeat(client, waiting):
        await asyncio.sleep(0.05)
    await worker.kill(9 if how == "killed" else 15)
    await serve(durable_agents.agent)
    assert [(await run.result()).usage.llm_calls for run in (sent, waiting)] == [2, 1]


async def test_a_flood_of_signals_ends_typed(serve, client):
    run = await client.start(AGENT, "Go.")
    handle = client.temporal.get_workflow_handle(run.id)

    async def send(numbers):
        for number in numbers:
            await handle.signal("steer", f"Message {number}.")

    await asyncio.gather(*(send(range(start, 2_500, 4)) for start in range(4)))
    await handle.signal("cancel")
    await serve(AGENT)
    result = await run.result()
    assert (result.ending, len(result.undelivered)) == ("cancelled", 1_000)
    refused = await journal(run, "signal_refused")
    assert (len(refused), refused[0].reason) == (1_500, "At most 1,000 messages can wait for the model.")
