"""A workflow that an operator has paused in Temporal is an open run. The model is scripted."""

import asyncio
import uuid

import pytest
from temporalio.api.workflowservice.v1 import PauseWorkflowExecutionRequest, UnpauseWorkflowExecutionRequest

from endstop import Client, ControlError, Worker
from endstop.batch import run_batch
from endstop.server import LocalServer, local
from tests.api import agents
from tests.api.harness import eventually
from tests.support.runs import seen

pytestmark = pytest.mark.slow

LABELS = {"tenant": "acme"}


@pytest.fixture
async def client(tmp_path, monkeypatch):
    monkeypatch.setitem(local.DYNAMIC_CONFIG, "frontend.WorkflowPauseEnabled", "true")
    await (server := LocalServer(tmp_path / "server", ui_port=0)).start()
    yield await Client.connect(server.address)
    await server.kill()


async def set_paused(client, id, is_paused):
    service, fields = client.temporal.workflow_service, {"workflow_id": id, "request_id": uuid.uuid4().hex}
    if is_paused:
        await service.pause_workflow_execution(PauseWorkflowExecutionRequest(namespace="default", **fields))
    else:
        await service.unpause_workflow_execution(UnpauseWorkflowExecutionRequest(namespace="default", **fields))


async def collected(items):
    return [item async for item in items]


async def test_a_paused_workflow_is_an_open_run_everywhere(client, tmp_path):
    receipts = []

    async def latest():
        return receipts[-1]

    async with Worker(client, [agents.desk()], drain_timeout=0.1):
        runs = [await client.start("desk", "refund", labels=LABELS) for _ in range(3)]
        approved, cancelled, deleted = runs
        for run in runs:
            await seen(run, "asked")
            await set_paused(client, run.id, True)
        await eventually(lambda: client.temporal.count_workflows("ExecutionStatus = 'Paused'"), lambda n: n.count == 3)
        results = asyncio.gather(approved.result(), cancelled.result())

        rows = await collected(client.list(labels=LABELS, state="needs_approval"))
        assert [(row.ending, row.ended_at) for row in rows] == [(None, None)] * 3
        assert await collected(client.list(state="ended")) == []
        assert [(row.runs, row.endings, row.usage.llm_calls) for row in await client.usage()] == [(3, {}, 3)]
        assert (await approved.status()).state == "needs_approval"
        items = {item.run_id: item async for item in client.pending(labels=LABELS)}
        assert {id: item.is_paused for id, item in items.items()} == {run.id: True for run in runs}

        with pytest.raises(ControlError, match="hasn't ended"):
            await deleted.retry()
        with pytest.raises(ControlError, match="in flight"):
            await client.delete(deleted.id)
        assert (await client.delete(deleted.id, force=True)).runs == (deleted.id,)

        await approved.approve(items[approved.id].id, by="ann")
        decided = {item.run_id: item.decision and item.decision.by async for item in client.pending()}
        assert decided == {approved.id: "ann", cancelled.id: None}
        assert not results.done()
        await set_paused(client, approved.id, False)
        await approved.result()
        assert await client.cancel(labels=LABELS) == [cancelled.id]
        await set_paused(client, cancelled.id, False)
        assert [result.ending for result in await results] == ["success", "cancelled"]

    # With no worker, the first row would hold the only place.
    options = {"concurrency": 1, "labels": {"batch": "b"}, "on_progress": receipts.append}
    batch = asyncio.create_task(run_batch(client, "desk", ["a", "b"], out=tmp_path / "out.jsonl", **options))
    [row] = await eventually(lambda: collected(client.list(labels={"batch": "b"})), bool)
    await set_paused(client, row.id, True)
    await eventually(latest, lambda receipt: receipt.waiting == {row.id: "paused"})
    async with Worker(client, [agents.desk()], drain_timeout=0.1):
        await eventually(latest, lambda receipt: receipt.unfinished == 1)
        await client.temporal.get_workflow_handle(row.id).terminate()
        assert (await batch).endings == {"success": 1, "terminated": 1}
