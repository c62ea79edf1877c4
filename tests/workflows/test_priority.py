"""Who goes first when a worker is full. The model is scripted."""

import asyncio
import json
import threading

import pytest

from endstop import AgentConfig, Client
from endstop.activities.resources.limits import ModelLimits
from endstop.batch import run_batch
from tests.support.provider import gated, say

agent = AgentConfig(name="queued", model="claude-sonnet-5-5")


async def test_calls_that_wait_for_a_workers_limit_go_by_priority_and_then_by_turns(
    client, serve, provider, monkeypatch
):
    gate, joined, admitted = threading.Event(), asyncio.Queue(), ModelLimits.admitted
    loop = asyncio.get_running_loop()

    def watched(*arguments):
        loop.call_soon_threadsafe(joined.put_nowait, None)
        return admitted(*arguments)

    monkeypatch.setattr(ModelLimits, "admitted", watched)
    provider.respond = lambda request: gated(gate, say("Done."))
    await serve(agent, max_concurrent_model_calls=1)
    runs = {}
    for name, priority in {"a0": None, "c1": 4, "a1": None, "a2": None, "a3": None, "b1": 3, "b2": 3, "d1": 1}.items():
        runs[name] = await client.start(agent, name, labels={"tenant": name[0]}, priority=priority)
        await joined.get()
    await runs["a2"].cancel()
    await runs["a2"].result()
    gate.set()
    await asyncio.gather(*(run.result() for run in runs.values()))
    assert [request.user_texts[0] for request in provider.requests] == ["a0", "d1", "a1", "b1", "a3", "b2", "c1"]


@pytest.mark.parametrize(("options", "priority"), [({}, 4), ({"priority": 2}, 2)])
async def test_a_batch_gives_way_unless_it_is_told_otherwise(client, provider, tmp_path, options, priority):
    provider.script(say("Done."))
    labels, out = {"tenant": client.task_queue}, tmp_path / "out.jsonl"
    await run_batch(client, agent, ["Go."], out=out, own_worker=True, labels=labels, **options)
    id = json.loads(out.read_text())["run_id"]
    place = (await client.temporal.get_workflow_handle(id).describe()).raw_info.priority
    assert (place.priority_key, place.fairness_key) == (priority, client.task_queue)


async def test_fairness_may_go_by_another_label(client, monkeypatch):
    monkeypatch.setenv("ENDSTOP_FAIR_BY", "team")
    run = await Client(client.temporal).start(agent, "Go.", labels={"tenant": "acme", "team": "red"})
    assert (await client.temporal.get_workflow_handle(run.id).describe()).raw_info.priority.fairness_key == "red"


async def test_a_schedules_runs_have_its_labels_and_priority(client):
    labels = {"tenant": client.task_queue}
    schedule = await client.schedule(agent, "Go.", id=client.task_queue, every=86_400, labels=labels, priority=5)
    await schedule.trigger()
    async with asyncio.timeout(60):
        while not (runs := [run async for run in client.list(labels=labels)]):
            await asyncio.sleep(0.1)
    await schedule.delete()
    assert (await client.temporal.get_workflow_handle(runs[0].id).describe()).raw_info.priority.priority_key == 5
