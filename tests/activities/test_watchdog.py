"""The health of a worker that takes no tasks. Each test makes the watchdog look, so none waits for a clock."""

import asyncio
import dataclasses
import threading

import pytest
from temporalio import client as temporal
from temporalio.converter import PayloadCodec

from endstop import AgentConfig, Client, Worker, background, tool
from endstop import worker as worker_module
from endstop.activities.temporal import watchdog
from endstop.cli.health import Health
from endstop.testing import ScriptedModel, call
from tests.support.calls import until

POLLING = {"state": "polling"}


@pytest.fixture(autouse=True)
def no_looks_of_its_own(monkeypatch):
    monkeypatch.setattr(watchdog, "LOOK_EVERY", 3600)


async def health_after(client, worker, looks=watchdog.PATIENCE + 2, *, loop_runs=True):
    for _ in range(looks):
        await worker._watchdog.look()
        if loop_runs:
            await background.run(asyncio.sleep(0))
    (health := Health()).started(client, worker)
    return await health.report()


def counts(worker, kind):
    return getattr(worker._watchdog, kind)._slots.counts()


def desk():
    return AgentConfig(name="desk", model=ScriptedModel(lambda _: "Done.").name)


async def test_an_idle_worker_is_healthy_however_old_its_polls_are(client, serve):
    worker = await serve(agent := desk())
    await (await client.start(agent, "Go.")).result()
    dog = worker._watchdog
    while not all([await dog._server_sees_polls(each) for each in (dog._workflows, dog._steps)]):
        await asyncio.sleep(0.02)
    await until(lambda: (now := counts(worker, "_workflows")).open_polls and now.taken == now.finished)
    assert await health_after(client, worker, watchdog.LONGEST_POLL + 2 * watchdog.PATIENCE) == POLLING


async def test_a_full_worker_is_healthy(client, serve):
    began, may_end = asyncio.Event(), asyncio.Event()

    @tool
    async def work() -> None:
        began.set()
        await may_end.wait()

    agent = AgentConfig(name="desk", model=ScriptedModel(call("work"), "Done.").name, tools=[work])
    worker = await serve(agent, max_concurrent_steps=1)
    run = await client.start(agent, "Go.")
    await began.wait()
    await until(lambda: (now := counts(worker, "_workflows")).open_polls and now.taken == now.finished)
    assert not counts(worker, "_steps").open_polls
    assert await health_after(client, worker) == POLLING
    may_end.set()
    assert (await run.result()).ending == "success"


@pytest.mark.parametrize(("kind", "tasks"), [("_workflows", "workflow tasks"), ("_steps", "steps")])
async def test_a_worker_that_stops_polling_says_so_until_it_polls_again(client, serve, caplog, kind, tasks):
    worker = await serve(agent := desk())
    slots = getattr(worker._watchdog, kind)._slots
    await until(lambda: counts(worker, kind).open_polls)
    # As if the SDK had mislaid every slot. Runs then use up the polls that are open.
    slots._most_reserved, runs = lambda: 0, []
    while counts(worker, kind).open_polls:
        taken = counts(worker, kind).taken
        runs.append(await client.start(agent, "Go."))
        await until(lambda: (now := counts(worker, kind)).finished == now.taken > taken)  # noqa: B023
    while (report := await health_after(client, worker)) == POLLING:  # A sticky poll may yet bring a task.
        pass
    assert report["state"] == "stalled" and f"stopped polling for {tasks}" in report["reason"]
    assert f"stopped polling for {tasks}" in caplog.text

    del slots._most_reserved
    slots._wake()
    assert all([(await run.result()).ending == "success" for run in runs])
    assert await health_after(client, worker, 1) == POLLING
    assert "takes tasks again" in caplog.text


async def test_polls_that_never_reach_the_server_are_noticed(client, serve, monkeypatch):
    worker = await serve(desk())
    await until(lambda: counts(worker, "_workflows").open_polls and counts(worker, "_steps").open_polls)
    monkeypatch.setattr(watchdog, "STALE", -watchdog.STALE)  # Whatever the server lists is too old.
    assert await health_after(client, worker, watchdog.LONGEST_POLL) == POLLING
    assert "don't reach the server" in (await health_after(client, worker, watchdog.LONGEST_POLL))["reason"]


async def test_a_blocked_event_loop_is_named(client, serve):
    worker, is_blocked, may_go_on = await serve(desk()), threading.Event(), threading.Event()

    async def export_and_wait():
        is_blocked.set()
        may_go_on.wait()

    background.submit(export_and_wait())
    try:
        await until(is_blocked.is_set)
        report = await health_after(client, worker, loop_runs=False)
    finally:
        may_go_on.set()
    assert report["state"] == "stalled" and "export_and_wait" in report["reason"]


async def test_a_worker_that_finishes_no_workflow_task_is_stalled_and_still_stops(client, monkeypatch, caplog):
    is_stuck, may_go_on = threading.Event(), threading.Event()

    class Hanging(PayloadCodec):
        async def encode(self, payloads):
            return list(payloads)

        async def decode(self, payloads):
            is_stuck.set()
            await until(may_go_on.is_set)
            return list(payloads)

    config, agent = client.temporal.config(), desk()
    config["data_converter"] = dataclasses.replace(config["data_converter"], payload_codec=Hanging())
    coded = Client(temporal.Client(**config), task_queue=client.task_queue)
    monkeypatch.setattr(worker_module, "SHUTDOWN_PATIENCE", 0.1)
    try:
        async with Worker(coded, [agent], drain_timeout=0.1) as worker:
            await coded.start(agent, "Go.")
            await until(is_stuck.is_set)
            report = await health_after(client, worker)
    finally:
        may_go_on.set()
    assert report["state"] == "stalled" and "workflow tasks" in report["reason"]
    assert "didn't shut down" in caplog.text
    await until(lambda: not worker_module._left_behind)
