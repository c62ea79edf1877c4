"""A deletion without force, beside what else may happen to a run. The server is real, and the model is scripted."""

import asyncio

import pytest
from temporalio.api.workflowservice.v1 import PauseWorkflowExecutionRequest, UnpauseWorkflowExecutionRequest

from endstop import AgentConfig, Client, ControlError, Worker, ask_user
from endstop.runs.deleting import deleter, stopping, stored_files
from endstop.runs.handles.handle import start_undo
from endstop.server import LocalServer, local
from endstop.testing import ScriptedModel, call
from tests.runs.test_deleting import until
from tests.support.runs import seen

desk = AgentConfig(name="desk", model=ScriptedModel(lambda request: "Hello.").name)


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(deleter, "GONE_PATIENCE", 0)


@pytest.mark.parametrize("has_worker", [True, False])
async def test_of_a_message_and_a_deletion_the_later_is_refused(client, serve, monkeypatch, has_worker):
    worker, chat = await serve(desk), client.conversation(client.task_queue, desk)
    await (await chat.send("One.")).result()
    if not has_worker:
        await worker.__aexit__()
    close, sent = stopping.send_signal, []

    async def message_comes_first(*arguments):
        sent.append(await chat.send("Two."))
        await close(*arguments)

    monkeypatch.setattr(stopping, "send_signal", message_comes_first)
    with pytest.raises(ControlError, match="wasn't deleted"):
        await client.delete(chat.id)
    worker = worker if has_worker else await serve(desk)
    sent.append(await chat.send("Three."))  # The refused deletion has left it open.
    assert [(await turn.result()).ending for turn in sent] == ["success", "success"]
    if not has_worker:
        await worker.__aexit__()

    async def message_comes_second(*arguments):
        await close(*arguments)
        for act in (lambda: chat.send("Four."), lambda: client.get(chat.id).deliver("key")):
            with pytest.raises(ControlError, match=r"closed|ended"):
                await act()

    monkeypatch.setattr(stopping, "send_signal", message_comes_second)
    assert (await client.delete(chat.id)).runs == (chat.id,)


async def test_an_undo_that_begins_during_a_deletion_keeps_the_history(client, run, monkeypatch):
    await (started := await run(desk)).result()
    release = stored_files.release

    async def undo_begins(*arguments):
        await start_undo(started)
        return await release(*arguments)

    monkeypatch.setattr(stored_files, "release", undo_begins)
    with pytest.raises(ControlError, match="history is kept"):
        await client.delete(started.id)
    assert (await client.get(f"{started.id}/undo").result()).ending == "success"
    assert (await client.delete(started.id)).runs == (started.id, f"{started.id}/undo")


@pytest.mark.slow
async def test_a_run_that_temporal_has_paused_is_open(tmp_path, monkeypatch):
    monkeypatch.setitem(local.DYNAMIC_CONFIG, "frontend.WorkflowPauseEnabled", "true")
    server = LocalServer(tmp_path / "temporal", ui_port=0)
    await server.start()
    try:
        monkeypatch.setenv("TEMPORAL_ADDRESS", server.address)
        await pause_and_unpause(await Client.connect(task_queue="paused"))
    finally:
        await server.kill()


async def pause_and_unpause(client):
    model = ScriptedModel(call("ask_user", question="Sure?"), "Done.").name
    asker, service = AgentConfig(name="asker", model=model, tools=[ask_user]), client.temporal.workflow_service
    async with Worker(client, [asker]):
        run = await client.start(asker, "Go.")
        item = (await seen(run, "asked")).pending
        which = {"namespace": client.temporal.namespace, "workflow_id": run.id, "reason": "test"}
        await service.pause_workflow_execution(PauseWorkflowExecutionRequest(**which, request_id="pause"))
        result = asyncio.create_task(run.result())

        async def is_listed_as_paused():
            return (await client.temporal.count_workflows("ExecutionStatus = 'Paused'")).count

        await until(is_listed_as_paused)
        assert [(each.id, each.state) async for each in client.list(state="needs_input")] == [(run.id, "needs_input")]
        assert [each async for each in client.list(state="ended")] == []
        assert ((await run.status()).state, len(await run.pending())) == ("needs_input", 1)
        with pytest.raises(ControlError, match="in flight"):
            await client.delete(run.id)
        with pytest.raises(ControlError, match="hasn't ended"):
            await run.undo()
        await run.answer(item.id, "Yes.")
        assert not result.done()
        await service.unpause_workflow_execution(UnpauseWorkflowExecutionRequest(**which, request_id="unpause"))
        assert (await result).parsed == "Done."
