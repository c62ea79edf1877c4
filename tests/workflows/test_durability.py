"""Real worker processes are killed and drained, and the server is restarted."""

import asyncio
import signal
import threading

from temporalio.worker import Worker as TemporalWorker

from endstop import Allow, Deny, EndstopPlugin, Worker
from tests.support.calls import until
from tests.support.provider import call, calls, gated, hang, say
from tests.support.runs import history_bytes, item_id, journal, results, seen, statuses
from tests.workflows import durable_agents

AGENTS = durable_agents.__name__


async def test_a_kill_in_a_model_call_repeats_only_that_call(spawn, serve, client, provider, log):
    provider.script(call("note"), hang("So"), say("Done."))
    worker = await spawn(AGENTS)
    run = await client.start("durable", "Go.")
    await provider.until(requests=2)
    await worker.kill()
    await serve(durable_agents.agent)
    result = await run.result()
    assert (result.parsed, result.usage.llm_calls, len(provider.requests), len(log("note"))) == (
        "Done.",
        3,
        3,
        1,
    )
    assert [event.kind for event in await journal(run, "model_failed")] == ["lost"]


async def test_a_kill_in_tools_repeats_only_the_idempotent_one(spawn, serve, client, provider, log, release):
    provider.script(call("note"), calls(("look", {}), ("charge", {}), ("ship", {})), say("Done."))
    worker = await spawn(AGENTS)
    run = await client.start("durable", "Go.")
    streaming = set()
    async for event in run.events():
        streaming |= {event.call_id} if event.type == "text_delta" else set()
        if len(streaming) == 3:
            break
    await worker.kill()
    release()
    await serve(durable_agents.agent)
    assert (await run.result()).parsed == "Done."
    assert await statuses(run) == ["ok", "ok", "outcome_unknown", "outcome_unknown"]
    assert (len(provider.requests), len(log("note")), len(log("charge")), len(log("ship"))) == (3, 1, 1, 1)
    first, second = log("look")
    assert first == second, "the idempotency key is the same for both attempts"
    charged, shipped = provider.requests[2].results[2:]
    assert charged.startswith("[outcome_unknown] Its worker was lost.")
    assert "may still be running" in charged
    assert charged.endswith("Partial output:\nhalfway")
    assert shipped.startswith("[outcome_unknown, verified]")


async def test_a_tool_that_crashes_its_worker_gets_three_attempts(spawn, serve, client, provider, log):
    provider.script(call("crash"), say("Done."))
    run = await client.start("durable", "Go.")
    for _ in range(3):
        worker = await spawn(AGENTS)
        assert await worker.wait() == 1
    await serve(durable_agents.agent)
    await run.result()
    assert (await statuses(run), len(log("crash"))) == (["outcome_unknown"], 3)


async def test_every_control_holds_across_a_kill(spawn, serve, client, provider, log):
    provider.respond = lambda request: (
        say("Done.") if request.turns else calls(("refund", {}), ("refund", {}), ("ask_user", {"question": "?"}))
    )
    worker = await spawn(AGENTS)
    run, doomed = await client.start("durable", "Go."), await client.start("durable", "Stop.")
    await asyncio.gather(seen(run, "asked", 3), seen(doomed, "asked", 3))
    await run.steer("Before the kill.")
    await run.pause()
    await seen(run, "paused")
    await worker.kill()
    await asyncio.gather(run.approve(await item_id(run, "call_1")), run.steer("After the kill."), doomed.cancel())
    await serve(durable_agents.agent)
    await run.deny(await item_id(run, "call_2"), "Once is enough.")
    await run.answer(await item_id(run, "call_3"), "Yes.")
    assert ((await run.status()).state, log("refund")) == ("paused", [])
    await run.resume()
    assert [(await each.result()).ending for each in (run, doomed)] == ["success", "cancelled"]
    assert (await statuses(run), len(log("refund"))) == (["ok", "denied", "ok"], 1)
    assert provider.requests[-1].user_texts == ["Go.", "Before the kill.", "After the kill."]


async def test_sigterm_lets_a_tool_finish(spawn, serve, client, provider, log, release):
    provider.script(call("charge"), say("Done."))
    worker = await spawn(AGENTS, heartbeat_timeout=30)
    run = await client.start("durable", "Go.")
    await until(lambda: log("charge"))
    draining = asyncio.create_task(worker.kill(signal.SIGTERM))
    await asyncio.sleep(1)
    assert not draining.done()
    release()
    assert await draining == 0
    await serve(durable_agents.agent)
    assert ((await run.result()).parsed, await statuses(run)) == ("Done.", ["ok"])


async def test_a_tool_that_draining_cuts_short_is_outcome_unknown(client, serve, provider, log, release):
    provider.script(calls(("charge", {}), ("look", {})), say("Done."))
    async with Worker(client, [durable_agents.agent], drain_timeout=0.1, heartbeat_timeout=30):
        run = await client.start("durable", "Go.")
        await until(lambda: log("charge") and log("look"))
    release()
    await serve(durable_agents.agent)
    await run.result()
    assert (await statuses(run), len(log("charge")), len(log("look"))) == (["outcome_unknown", "ok"], 1, 2)


async def test_a_tool_that_blocks_the_event_loop_starves_no_heartbeat(serve, client, provider, log, caplog):
    provider.script(calls(("hog", {"seconds": 6}), ("note", {}), ("hog", {"seconds": 0})), say("Done."))
    await serve(durable_agents.agent, heartbeat_timeout=5)
    handle = await client.start("durable", "Go.")
    await handle.result()
    assert await statuses(handle) == ["ok"] * 3
    assert "Tool hog blocked the event loop" in caplog.text


async def test_history_is_linear_with_two_workers_sharing_the_run(client, provider, log, spawn):
    provider.respond = lambda request: call("page", n=request.turns) if request.turns < 100 else say("Done.")
    provider.script(gated(gate := threading.Event(), call("page", n=0)))
    plugin = EndstopPlugin([durable_agents.agent], heartbeat_timeout=30)
    # With no eager dispatch here, activities are shared out, and the other process has to query for messages.
    async with TemporalWorker(
        client.temporal, task_queue=client.task_queue, plugins=[plugin], disable_eager_activity_execution=True
    ):
        run = await client.start("durable", "Go.")
        await provider.until(requests=1)
        other = await spawn(AGENTS, heartbeat_timeout=30)
        gate.set()
        assert (await run.result()).parsed == "Done."
    assert provider.requests[-1].results == [f"{n:04}" * 1024 for n in range(100)]
    assert len(provider.requests) == 101
    assert f"page {other.pid}" in log("page")
    assert len(set(log("page"))) == 2
    assert await history_bytes(client, run.id) < 1_140_000


async def test_a_second_attempt_that_is_denied_doesnt_deny_the_first(client, serve, provider, log):
    provider.script(call("look"), say("Done."))
    agent = durable_agents.agent.with_(policy=lambda call, context: Deny("Done already.") if log("look") else Allow())
    async with Worker(client, [agent], drain_timeout=0.1, heartbeat_timeout=30):
        run = await client.start(agent, "Go.")
        await until(lambda: log("look"))
    await serve(agent)
    await run.result()
    [result] = await results(run)
    assert (result.status, result.content.endswith("Done already.")) == ("outcome_unknown", True)
