"""Which runs a worker keeps in memory."""

import asyncio
import gc
import threading
import time
from contextlib import suppress

import pytest
from temporalio import workflow
from temporalio.worker import Interceptor, WorkflowInboundInterceptor
from temporalio.worker import Worker as TemporalWorker

from endstop import AgentConfig, ConfigError, EndstopPlugin, ask_user, tool
from endstop.activities.temporal import run_cache
from endstop.activities.temporal.weighing import weigh
from endstop.testing import ScriptedModel, call
from endstop.workflows.view import LOCAL_RUNS
from tests.support.calls import until
from tests.support.runs import histories, seen

LARGE = 300_000
# Room for two conversations of that size, each of which also has the SDK's copies of its first message.
TWO_LARGE = 3_600_000


@pytest.fixture(autouse=True)
def no_rest(monkeypatch):
    monkeypatch.setattr(run_cache, "IDLE_REST", 0)
    monkeypatch.setattr(run_cache, "BUSY_REST", 3600)
    monkeypatch.setattr(run_cache, "SWEEP_EVERY", 0.05)


@pytest.fixture
def counter():
    """It answers with the number of characters that it has been sent."""
    model = ScriptedModel(lambda request: str(sum(len(each.text) for each in request.messages if each.role == "user")))
    return AgentConfig(name="counter", model=model.name, context_window=10_000_000)


def kept(client, plugin):
    runs = [each.run for each in list(plugin._caches[client.task_queue]._runs.values())]
    return {view.state.run.id.removeprefix(client.task_queue) for run in runs if run and (view := run.view)}


async def until_kept(client, plugin, names, *, latest):
    """The run that was used last always stays, so this goes on using `latest`."""
    async with asyncio.timeout(60):
        while kept(client, plugin) != names:
            await client.get(client.task_queue + latest).status()
            await asyncio.sleep(0.05)


async def say(client, agent, name, text):
    return (await (await client.conversation(client.task_queue + name, agent).send(text)).result()).parsed


async def test_the_oldest_large_conversations_are_let_go_at_once_and_wake_whole(client, serve, counter):
    worker = await serve(counter, max_cached_bytes=TWO_LARGE)
    gc.disable()  # Their memory must not wait for a collection.
    try:
        for name in "abcd":
            await say(client, counter, name, name * LARGE)
        await until(lambda: kept(client, worker._plugin) == {"c", "d"})
        ids = {client.task_queue + name for name in "ab"}
        await until(lambda: not any(view.state.run.id in ids for view in list(LOCAL_RUNS.values())))
    finally:
        gc.enable()
    [history] = await histories(client, client.task_queue + "a")
    assert not any(event.HasField("workflow_task_failed_event_attributes") for event in history.events)
    assert await say(client, counter, "a", "more") == str(LARGE + 4)


async def test_many_small_runs_all_stay_until_one_grows(client, serve, counter):
    worker = await serve(counter, max_cached_bytes=TWO_LARGE)
    for name in "abcdefgh":
        await say(client, counter, name, "Hi.")
    [cache] = worker._plugin._caches.values()
    await until(lambda: not cache._has_changed.is_set())
    assert kept(client, worker._plugin) == set("abcdefgh")
    # Each of these characters takes four bytes in memory, though the transcript has under 1 MB of JSON.
    await say(client, counter, "h", "x" * 3 * LARGE + "🙂")
    await until(lambda: kept(client, worker._plugin) == {"h"})


async def test_a_run_with_a_step_under_way_stays_and_a_parent_that_waits_goes(client, serve, counter):
    began, may_end = asyncio.Event(), asyncio.Event()

    @tool
    async def work() -> None:
        began.set()
        await may_end.wait()

    busy = AgentConfig(name="busy", model=ScriptedModel(call("work"), "Done.").name, tools=[work])
    asker = AgentConfig(name="asker", model=ScriptedModel(call("ask_user", question="?"), "Ok.").name, tools=[ask_user])
    lead = AgentConfig(name="lead", model=ScriptedModel(call("asker", task="."), "Ok.").name, tools=[asker.as_tool()])
    worker = await serve(busy, lead, counter, max_cached_bytes=1)
    working = await client.start(busy, "Go.", id=client.task_queue + "busy")
    await began.wait()
    waiting = await client.start(lead, "Go.", id=client.task_queue + "lead")
    asked = await seen(waiting, "asked")
    await say(client, counter, "latest", "Hi.")
    await until_kept(client, worker._plugin, {"busy", "latest"}, latest="latest")
    may_end.set()
    await waiting.answer(asked.pending.id, "Yes.")
    assert [(await run.result()).ending for run in (working, waiting)] == ["success", "success"]


async def test_a_step_is_not_lost_when_its_run_is_let_go_after_all(client, serve, counter, monkeypatch):
    monkeypatch.setattr(run_cache, "BUSY_REST", 0)
    calls, may_end = [], asyncio.Event()

    @tool
    async def pay() -> str:
        calls.append("pay")
        await may_end.wait()
        return "Paid."

    model = ScriptedModel(call("pay"), lambda request: request.messages[-1].text)
    payer = AgentConfig(name="payer", model=model.name, tools=[pay])
    worker = await serve(payer, counter, max_cached_bytes=1)
    run = await client.start(payer, "Go.", id=client.task_queue + "payer")
    await until(lambda: calls)
    await say(client, counter, "latest", "Hi.")
    await until_kept(client, worker._plugin, {"latest"}, latest="latest")
    may_end.set()
    assert ((await run.result()).parsed, calls) == ("Paid.", ["pay"])


async def test_conversations_that_continue_as_new_between_evictions_stay_whole(client, serve, counter):
    worker = await serve(counter, max_cached_bytes=1, max_history_events=1)
    for turn in (1, 2):
        for name in "ab":
            assert await say(client, counter, name, "Hi.") == str(3 * turn)
            await until_kept(client, worker._plugin, {name}, latest=name)
    assert len(await histories(client, client.task_queue + "a")) > 1


async def test_a_small_cache_keeps_its_busy_runs_until_they_are_idle(client, serve):
    began, may_answer = [], threading.Event()

    async def answer(request):
        began.append(request)
        await until(may_answer.is_set)
        return "Hi."

    worker = await serve(slow := AgentConfig(name="slow", model=ScriptedModel(answer).name), max_cached_runs=2)
    turns = asyncio.gather(*(say(client, slow, name, "Hi.") for name in "abcde"))
    await until(lambda: len(began) == 5)
    assert kept(client, worker._plugin) == set("abcde")
    may_answer.set()
    await turns
    await until(lambda: len(kept(client, worker._plugin)) == 2)


def on_every_workflow(prelude):
    """An interceptor, as a team might have, that awaits `prelude()` at the start of each workflow."""

    class Inbound(WorkflowInboundInterceptor):
        async def execute_workflow(self, input):
            await prelude()
            return await super().execute_workflow(input)

    class Intercepting(Interceptor):
        def workflow_interceptor_class(self, input):
            return Inbound

    return Intercepting()


async def test_a_workflow_that_wont_be_torn_down_holds_up_no_task(client, counter, caplog):
    async def wait_for_good():
        while True:
            with suppress(asyncio.CancelledError):
                await asyncio.get_running_loop().create_future()

    async def leave_a_task_behind():
        tasks.append(asyncio.create_task(wait_for_good()))

    tasks, plugin = [], EndstopPlugin([counter], heartbeat_timeout=30)
    options = {"plugins": [plugin], "interceptors": [on_every_workflow(leave_a_task_behind)], "max_cached_workflows": 2}
    async with asyncio.timeout(60), TemporalWorker(client.temporal, task_queue=client.task_queue, **options):
        for _ in range(4):
            assert (await (await client.start(counter, "Go.")).result()).parsed == "3"
    assert "can't be torn down" in caplog.text


async def test_a_workflow_task_that_is_taken_for_deadlocked_is_not_broken_off(client, counter, caplog):
    endings = []

    async def be_slow_once():
        if not endings:
            endings.append("broken off")
            while "TMPRL1101" not in caplog.text:  # The SDK has given up on it.
                time.sleep(0.02)
            endings[0] = "ran to its end"

    options = {"plugins": [EndstopPlugin([counter])], "interceptors": [on_every_workflow(be_slow_once)]}
    async with TemporalWorker(client.temporal, task_queue=client.task_queue, **options):
        assert (await (await client.start(counter, "Go.")).result()).parsed == "3"
    assert endings == ["ran to its end"]


@workflow.defn(sandboxed=False)
class Order:
    @workflow.run
    async def run(self) -> None: ...


async def test_the_plugin_bounds_runs_on_a_teams_worker_and_leaves_its_setting_alone(client, counter):
    plugins = [EndstopPlugin([counter], heartbeat_timeout=30, max_cached_bytes=TWO_LARGE)]
    options = {"task_queue": client.task_queue, "max_cached_workflows": 50}
    async with TemporalWorker(client.temporal, workflows=[Order], plugins=plugins, **options) as worker:
        for name in "abc":
            await say(client, counter, name, name * LARGE)
        await until(lambda: kept(client, plugins[0]) == {"b", "c"})
        await client.temporal.execute_workflow(Order.run, id=client.task_queue, task_queue=client.task_queue)
        assert worker.config(active_config=True)["max_cached_workflows"] == 50


@pytest.mark.parametrize("value", [0, -1, 1.5, "1GB", True])
def test_a_bad_limit_is_named(value):
    with pytest.raises(ConfigError, match="max_cached_bytes"):
        EndstopPlugin(max_cached_bytes=value)


async def test_a_text_that_two_values_share_weighs_once():
    text = "x" * 100_000
    assert 100_000 < await weigh([text], {"again": text}) < 101_000
    assert await weigh({text: 1}) > 100_000
