"""A worker that is only silent loses nothing: it is frozen, or the server is away, until its activity times out."""

import asyncio
import signal
import threading
from dataclasses import replace

import pytest
from temporalio import activity
from temporalio.client import Client as TemporalClient
from temporalio.client import Interceptor as ClientInterceptor
from temporalio.worker import ActivityInboundInterceptor, Interceptor

from endstop import Client, Worker
from endstop.loop.versions import VERSIONS, latest
from endstop.server import LocalServer
from tests.support.calls import until
from tests.support.provider import call, calls, gated, hang, say
from tests.support.runs import happened, journal, results, seen, statuses
from tests.workflows import durable_agents

AGENTS = durable_agents.__name__
QUICK = {"heartbeat_interval": 0.2, "heartbeat_timeout": 2}
TIMED_OUT = "activity_task_timed_out"


@pytest.fixture
def window(monkeypatch):
    """Sets how long the workflows in this process wait for a claim, so that no test races with that."""

    def set(seconds):
        rules = replace(latest(), claim_window=seconds, longest_claim_window=seconds)
        monkeypatch.setitem(VERSIONS, rules.number, rules)

    return set


@pytest.fixture
async def apart(client, spawn, serve, log):
    """Starts a run whose tools are on a worker process, and whose workflow is here. Gives both."""

    async def start(**options):
        worker = await spawn(AGENTS, task_queue=(queue := f"{client.task_queue}-tools"), **QUICK)
        await serve(agent := durable_agents.with_tools_on(queue), **QUICK | options)
        return worker, await client.start(agent.name, "Go.")

    return start


async def test_a_frozen_worker_loses_neither_a_reply_nor_a_result(spawn, client, provider, log, release):
    gate = threading.Event()
    provider.script(gated(gate, calls(("charge", {}), ("look", {}))), say("Done."))
    worker = await spawn(AGENTS, **QUICK)
    run = await client.start("durable", "Go.")

    await provider.until(requests=1)
    worker.process.send_signal(signal.SIGSTOP)
    gate.set()
    await happened(client, run.id, TIMED_OUT)
    worker.process.send_signal(signal.SIGCONT)

    await until(lambda: log("charge") and log("look"))
    worker.process.send_signal(signal.SIGSTOP)
    await happened(client, run.id, TIMED_OUT, 3)
    worker.process.send_signal(signal.SIGCONT)
    await happened(client, run.id, "workflow_execution_signaled", 3)
    release()

    result = await run.result()
    assert (result.parsed, result.usage.llm_calls, len(provider.requests)) == ("Done.", 2, 2)
    assert (await statuses(run), len(log("charge")), len(log("look"))) == (["ok", "ok"], 1, 1)


async def freeze_until_claimed(worker, client, run, log):
    await until(lambda: log("charge"))
    worker.process.send_signal(signal.SIGSTOP)
    await happened(client, run.id, TIMED_OUT)
    worker.process.send_signal(signal.SIGCONT)
    await happened(client, run.id, "workflow_execution_signaled")


@pytest.mark.parametrize("options", [{}, {"max_history_events": 1}], ids=["one-execution", "continued"])
async def test_a_step_is_claimed_from_another_process(apart, window, client, provider, log, release, options):
    window(60)
    provider.script(call("charge"), say("Done."))
    worker, run = await apart(**options)
    await freeze_until_claimed(worker, client, run, log)
    release()
    assert ((await run.result()).parsed, await statuses(run)) == ("Done.", ["ok"])
    assert not await journal(run, "signal_refused")


@pytest.mark.parametrize("how", ["ours", "temporals"])
async def test_a_cancel_reaches_a_claimed_step(apart, window, client, provider, log, how):
    window(60)
    provider.script(call("charge"))
    worker, run = await apart()
    await freeze_until_claimed(worker, client, run, log)
    await (run.cancel() if how == "ours" else client.temporal.get_workflow_handle(run.id).cancel())
    assert ((await run.result()).ending, await statuses(run)) == ("cancelled", ["cancelled"])


@pytest.mark.parametrize("options", [{}, {"max_history_events": 1}], ids=["one-execution", "continued"])
async def test_a_result_that_comes_too_late_is_recorded_and_told(apart, window, provider, log, release, options):
    window(0.1)
    provider.script(call("charge"), call("ask_user", question="Charge again?"), say("Done."))
    worker, run = await apart(**options)
    await until(lambda: log("charge"))
    worker.process.send_signal(signal.SIGSTOP)
    asked = await seen(run, "asked")
    worker.process.send_signal(signal.SIGCONT)
    release()
    late = (await seen(run, "late_result")).result
    await run.answer(asked.pending.id, "Wait.")

    result = await run.result()
    assert (late.call_id, late.status, late.content) == ("call_1", "ok", "held")
    assert await statuses(run) == ["outcome_unknown", "ok"]
    assert provider.requests[-1].user_texts[-1] == (
        "Your call to charge (call_1), whose outcome was unknown, has ended after all. Its result: held"
    )
    assert "its result came later" in result.warnings[0]


@pytest.mark.slow
async def test_nothing_is_lost_while_the_server_is_away(tmp_path, provider, log, release):
    gate = threading.Event()
    provider.script(calls(("charge", {}), ("look", {})), gated(gate, say("Replied.")), say("Done."))
    await (server := LocalServer(tmp_path / "server", ui_port=0)).start()
    try:
        client = await Client.connect(server.address)
        async with Worker(client, [durable_agents.agent], **QUICK):
            working = await client.start("durable", "Go.")
            await until(lambda: log("charge") and log("look"))
            replying = await client.start("durable", "Go.")
            await provider.until(requests=2)
            await server.kill()
            release()
            gate.set()
            await until(lambda: log("charge-done") and log("look-done"))
            await asyncio.sleep(QUICK["heartbeat_timeout"])  # Any longer only makes the time-outs surer.
            await server.start()
            assert [(await run.result()).parsed for run in (working, replying)] == ["Done.", "Replied."]
        assert [(result.status, result.content) for result in await results(working)] == [("ok", "held")] * 2
        assert (len(provider.requests), len(log("charge")), len(log("look"))) == (3, 1, 1)
    finally:
        await server.kill()


async def test_tools_that_hold_the_gil_lose_nothing(spawn, client, provider, log):
    provider.respond = lambda request: say("Done.") if request.turns else call("crunch", seconds=0.15)
    await spawn(AGENTS, heartbeat_interval=0.2, heartbeat_timeout=0.4)
    runs = [await client.start("durable", "Go.") for _ in range(20)]
    assert [(await run.result()).parsed for run in runs] == ["Done."] * 20
    assert [request.results for request in provider.requests if request.turns] == [["crunched"]] * 20
    assert (len(provider.requests), len(log("crunch"))) == (40, 20)


@pytest.mark.parametrize("step", [hang("So"), call("charge")], ids=["model", "tool"])
async def test_a_cancel_needs_no_heartbeat_in_the_workflows_own_process(serve, client, provider, log, step):
    provider.script(step)
    await serve(durable_agents.agent, heartbeat_interval=600, heartbeat_timeout=1200)
    run = await client.start("durable", "Go.")
    await until(lambda: log("charge") if step.calls else provider.requests)
    await run.cancel()
    assert ((await run.result()).ending, await statuses(run)) == ("cancelled", ["cancelled"] if step.calls else [])
    await provider.until(disconnects=0 if step.calls else 1)


async def test_a_malformed_or_stray_claim_changes_nothing(run, client, provider):
    provider.script(call("ask_user", question="Sure?"), say("Done."))
    handle = await run(durable_agents.agent)
    asked = await seen(handle, "asked")
    result = {"call_id": "call_1", "tool": "charge", "status": "ok", "content": "made up"}
    for claim in (7, {"step_id": "step-0", "outcome": {"type": "returned", "result": result}}):
        await client.temporal.get_workflow_handle(handle.id).signal("endstop.claim", claim)
    await handle.answer(asked.pending.id, "Yes.")
    assert (await handle.result()).warnings == ()
    assert (len(await journal(handle, "signal_refused")), await journal(handle, "late_result")) == (1, [])


class Swallow(ClientInterceptor, Interceptor):
    """Loses the first tool call on its way to Endstop, as a busy server does."""

    def __init__(self):
        self.swallowed = threading.Event()

    def intercept_activity(self, next):
        swallowed = self.swallowed

        class Inbound(ActivityInboundInterceptor):
            async def execute_activity(self, input):
                if activity.info().activity_type == "endstop.CallTool" and not swallowed.is_set():
                    swallowed.set()
                    activity.raise_complete_async()
                return await super().execute_activity(input)

        return Inbound(next)


async def test_a_step_that_the_server_never_delivered_is_sent_again(client, provider, log, release, window):
    window(60)
    release()
    provider.script(call("charge"), say("Done."))
    lossy = Client(
        TemporalClient(**client.temporal.config() | {"interceptors": [Swallow()]}), task_queue=client.task_queue
    )
    async with Worker(lossy, [durable_agents.agent], **QUICK):
        run = await client.start("durable", "Go.")
        await run.result()
    await happened(client, run.id, TIMED_OUT)
    assert (await statuses(run), len(log("charge"))) == (["ok"], 1)
