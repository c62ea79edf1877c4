"""Deleting runs, on a real server with real stores. The model is scripted."""

import asyncio
import os
import sqlite3
from contextlib import closing
from pathlib import Path
from unittest.mock import AsyncMock

import pytest
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import DeleteWorkflowExecutionRequest
from temporalio.converter import DataConverter

from endstop import (
    AgentConfig,
    Client,
    ConfigError,
    ControlError,
    EndstopError,
    File,
    RunNotFoundError,
    SyncClient,
    Worker,
    run_agent,
    tool,
)
from endstop.artifacts import KEY, FolderStore
from endstop.memory import SQLiteFeedback, SQLiteMemory
from endstop.runs.deleting import deleter, forgetting
from endstop.runs.reading import reader
from endstop.testing import ScriptedModel, call
from tests.runs.test_reads import Zip, variant
from tests.support.runs import histories, seen
from tests.support.samples import image


@tool(undo=lambda: None)
def dump() -> list:
    return ["x" * 50_000, File(data=image(9), name="chart.png")]


@tool(approval=True)
def pay() -> str:
    return "paid"


def reply(request):
    """A message that begins with a tool's name calls it, and a sub-agent gets the rest."""
    last = request.messages[-1]
    name, _, rest = last.text.replace("\n", " ").partition(" ")
    if last.role == "user" and name in [each.name for each in request.tools]:
        return call(name, task=rest) if name in ("middle", "leaf") else call(name)
    return "Done."


MODEL = ScriptedModel(reply).name


def agent(name="desk", **options):
    return AgentConfig(name=name, model=MODEL, **{"tools": [dump, pay]} | options)


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    """Temporal takes seconds to remove a history, so the tests wait for that only where they look."""
    monkeypatch.setattr(deleter, "GONE_PATIENCE", 0)


def stored():
    return {file.name for file in Path(os.environ["ENDSTOP_ARTIFACTS"]).glob("*") if KEY.fullmatch(file.name)}


def episodes(path):
    with closing(sqlite3.connect(path)) as database:
        return sorted(input for (input,) in database.execute("SELECT input FROM episodes"))


def said(deletion, words):
    return [sentence for sentence in deletion.remains if words in sentence]


async def until(look):
    async with asyncio.timeout(90):
        while not await look():
            await asyncio.sleep(0.1)


async def listed(client, count, query):
    async def has_them():
        return (await client.temporal.count_workflows(query)).count == count

    await until(has_them)


async def test_a_run_goes_with_all_that_is_its_own_and_nothing_else(client, serve, tmp_path, monkeypatch):
    memory, id = SQLiteMemory(database := tmp_path / "memory.db", scope=None), f'it\'s \\ "{client.task_queue}" %'
    middle = agent("middle", tools=[agent("leaf", memory=memory).as_tool()])
    await serve(desk := agent(tools=[middle.as_tool()], memory=memory), max_history_events=12)
    own, shared = File(data=image(1)), File(data=image(2), name="image.png")
    run = await client.start(desk, ["middle leaf dump", own, shared], id=id)
    stranger = await client.start(desk, ["Other.", shared], id=f"{id}/call_7")
    await asyncio.gather(run.result(), stranger.result())
    await run.undo()
    executions = {history.run_id for history in await histories(client, id)}
    assert (len(executions) > 1, len(stored()), len(episodes(database))) == (True, 4, 3)
    for part in (f"{id}/call_1", f"{id}/undo"):
        with pytest.raises(ControlError, match="is a part of run"):
            await client.delete(part, force=True)

    async def broken(*_):
        raise OSError("The disk is away.")

    with monkeypatch.context() as patch, pytest.raises(EndstopError, match="no history was deleted"):
        patch.setattr(FolderStore, "delete", broken)
        await client.delete(id)
    await listed(client, 0, f"TaskQueue = '{client.task_queue}' AND ExecutionStatus = 'Running'")
    monkeypatch.setattr(deleter, "GONE_PATIENCE", 90)
    deletion = await client.delete(id)

    runs = (id, f"{id}/call_1", f"{id}/call_1/call_1")
    assert sorted(deletion.runs) == sorted([*runs, *(f"{each}/undo" for each in runs)])
    assert (deletion.files, deletion.memories, episodes(database)) == (3, 2, ["Other.\n[file: image.png]"])
    [kept] = stored()
    assert (len(deletion.remains), kept in deletion.remains[0], "after=" in deletion.remains[1]) == (2, True, True)
    assert not [key for key in reader._replays._entries if key[1] in executions]
    await listed(client, len(await histories(client, stranger.id)), f"TaskQueue = '{client.task_queue}'")
    for again in (run.result(), client.delete(id)):
        with pytest.raises(RunNotFoundError):
            await again
    monkeypatch.setattr(deleter, "GONE_PATIENCE", 0)
    monkeypatch.setattr(deleter.Deleter, "_delete_history", AsyncMock())  # A server that has yet to get to it.
    last = await asyncio.to_thread(SyncClient(client).delete, stranger.id)
    assert (last.files, last.memories, len(said(last, "still removing"))) == (1, 1, 1)
    assert not [path for path in Path(os.environ["ENDSTOP_ARTIFACTS"]).rglob("*") if KEY.fullmatch(path.name)]


async def test_follow_ups_forks_and_schedules_keep_what_they_use(client, serve):
    await serve(desk := agent())
    id, photo = client.task_queue, File(data=image(1))
    await (run := await client.start(desk, ["dump", photo], id=id)).result()
    later, fork = await client.start(desk, "More.", after=id), await run.fork()
    schedule = await client.schedule(desk, ["Go.", photo], id=f"timed-{id}", cron="0 0 1 1 *")
    await asyncio.gather(later.result(), fork.result(), schedule.trigger())
    await listed(client, 4, f"TaskQueue = '{id}' AND ExecutionStatus = 'Completed'")

    deletion = await client.delete(id)
    assert (deletion.runs, deletion.files, len(stored())) == ((id,), 0, 3) and said(deletion, fork.id)
    assert [(await client.delete(each.id)).files for each in (later, fork)] == [0, 2]
    [timed] = (await schedule.describe()).runs
    await schedule.delete()

    async def is_released():
        return (await client.delete(timed)).files == 1

    await until(is_released)
    assert not stored()


async def test_by_label_what_is_in_flight_needs_force(client, serve, tmp_path):
    class Notes:
        def recall(self, context, query):
            return []

        def store(self, context, episode):
            pass

    database, labels = tmp_path / "memory.db", {"tenant": client.task_queue}
    billing = agent("billing", memory=Notes(), feedback=SQLiteFeedback(database, scope="who"))
    desk = agent(tools=[agent("leaf").as_tool()], handoffs=[billing], memory=SQLiteMemory(database, scope="who"))
    await serve(desk)
    for who, text in enumerate([["First.", File(data=image(1))], "Second.", "transfer_to_billing"]):
        chat = client.conversation(f"chat-{client.task_queue}", desk, context={"who": who}, labels=labels)
        await (await chat.send(text)).result()
    other = await client.start(desk, "Other.", context={"who": 0}, labels={"tenant": "other"})
    busy = await client.start(desk, "leaf pay", labels=labels)
    await asyncio.gather(other.result(), seen(busy, "asked"))
    await listed(client, 4, f"TaskQueue = '{client.task_queue}'")
    for wrong in ({}, {"labels": {}}, {"run_id": busy.id, "labels": labels}, {"run_id": ""}):
        with pytest.raises(ConfigError):
            await client.delete(**wrong)
    with pytest.raises(ControlError, match="in flight"):
        await client.delete(busy.id)

    deletion = await client.delete(labels=labels)
    assert (deletion.runs, deletion.skipped, deletion.files, deletion.memories) == ((chat.id,), (busy.id,), 1, 3)
    assert said(deletion, busy.id) and said(deletion, "Notes has no method") and episodes(database) == ["Other."]
    assert len(await busy.pending()) == 1
    forced = await client.delete(labels=labels, force=True)
    assert ({busy.id, f"{busy.id}/call_1"} <= set(forced.runs), forced.skipped) == (True, ())
    await listed(client, 0, f"TaskQueue = '{client.task_queue}' AND ExecutionStatus = 'Running'")
    assert (await other.result()).output == "Done."


async def test_memory_waits_for_a_worker_that_has_the_agent(client, tmp_path, monkeypatch, worker_options):
    client = variant(client, data_converter=DataConverter(payload_codec=Zip()))
    desk = agent(memory=SQLiteMemory(database := tmp_path / "memory.db", scope=None))
    ids = [(await run_agent(desk, text, client=client)).run_id for text in ("dump", "Second.")]
    with monkeypatch.context() as patch:
        patch.setattr(forgetting, "WORKER_PATIENCE", 0)
        first = await client.delete(ids[0])
    assert (first.files, first.memories) == (2, 0) and client.task_queue in said(first, "No worker has taken")[0]
    async with Worker(client, [agent("another")], **worker_options):
        assert said(await client.delete(ids[1]), "doesn't have the agent")
    assert len(episodes(database)) == 2
    async with Worker(client, [desk], **worker_options):
        await listed(client, 2, f"TaskQueue = '{client.task_queue}' AND ExecutionStatus = 'Completed'")
    assert episodes(database) == []


async def test_what_expired_histories_stored_is_found_too(client, serve, tmp_path):
    database, id = tmp_path / "memory.db", client.task_queue
    desk = agent(handoffs=[agent("billing")], memory=SQLiteMemory(database, scope=None))
    await serve(desk, max_history_events=30)
    chat, run = client.conversation(id, desk), await client.start(agent(), ["Go.", File(data=image(1))])
    for text in ("dump", "transfer_to_billing", "Last."):
        await (await chat.send(text)).result()
    await run.result()
    *earlier, _ = await histories(client, id)
    assert "endstop.Remember" in earlier[0].to_json()
    for history in [*earlier, *await histories(client, run.id)]:
        which = WorkflowExecution(workflow_id=history.workflow_id, run_id=history.run_id)
        request = DeleteWorkflowExecutionRequest(namespace="default", workflow_execution=which)
        await client.temporal.workflow_service.delete_workflow_execution(request)
    await listed(client, 1, f"TaskQueue = '{id}'")

    deletion, files_alone = await client.delete(id), await client.delete(run.id)
    assert (deletion.files, deletion.memories, files_alone.runs, files_alone.files) == (2, 1, (), 1)
    assert said(deletion, "no longer keeps") and said(files_alone, "no longer keeps")


async def test_a_client_with_another_store_says_so(client, run, tmp_path):
    await (handle := await run(agent(), "dump")).result()
    deletion = await Client(client.temporal, artifacts=str(tmp_path / "other")).delete(handle.id)
    assert (deletion.files, len(stored())) == (0, 2) and said(deletion, "ENDSTOP_ARTIFACTS")
