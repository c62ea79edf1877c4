"""Deleting and expiring what the database keeps. Only the model is scripted."""

import asyncio
import os
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

import httpx2 as httpx
import pytest
import sqlalchemy as sql
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import DeleteWorkflowExecutionRequest

from endstop import Client, ConfigError, DatabaseError, File, RunNotFoundError, SyncClient
from endstop.activities.temporal import bookkeeping
from endstop.api import Principal, create_app
from endstop.artifacts import open_store
from endstop.client import reader_of
from endstop.database import ledger, tables
from endstop.memory import SQLiteMemory
from endstop.runs.archiving import archiver, backlog, writing
from endstop.runs.deleting import archived as erasing
from endstop.runs.deleting import deleter
from endstop.server.ports import free_port
from tests.database.marks import on_sqlite
from tests.runs.test_deleting import agent, episodes, said, stored
from tests.support.databases import archived, dump, eventually, outlive_retention, rows, without_database
from tests.support.runs import histories, seen
from tests.support.samples import image


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch, no_sweeps):
    monkeypatch.setattr(deleter, "GONE_PATIENCE", 0)


@pytest.fixture
def dumped(database_url, request):
    return lambda: dump(database_url, "postgres" in database_url and request.getfixturevalue("postgres"))


async def ids_in_archive(client):
    return sorted(row.id for row in await rows(client, tables.runs))


async def calls_by_tenant(client):
    calls = ledger.calls.c
    return dict(await rows(client, sql.select(calls.tenant, sql.func.count()).group_by(calls.tenant)))


async def test_a_deleted_run_leaves_nothing_but_its_spending_however_much_temporal_still_had(
    client, serve, dumped, tmp_path, monkeypatch
):
    written, write = [], writing.write

    def noting(connection, updates, **more):
        written.extend(updates)
        write(connection, updates, **more)

    monkeypatch.setattr(writing, "write", noting)
    memory = SQLiteMemory(memories := tmp_path / "memory.db", scope=None)
    desk = agent(tools=[agent("leaf", memory=memory).as_tool()], memory=memory)
    await serve(desk, max_history_events=30)
    labels, photo = {"tenant": "acme", "customer": "secret-label"}, File(data=image(1))
    kept = await client.start(desk, "Stays.", id="kept", labels={"tenant": "other"})
    old = await client.start(desk, ["leaf dump secret", photo], id="secret-old", labels=labels)
    part = await client.start(desk, "leaf secret", id="secret-part", labels=labels)
    chat = client.conversation("secret-chat", desk, labels=labels)
    for text in ("leaf secret one", "secret two", "secret three"):
        await (await chat.send(text)).result()
    await asyncio.gather(kept.result(), old.result(), part.result())
    await old.undo()
    family = [old.id, f"{old.id}/call_1", f"{old.id}/undo", f"{old.id}/call_1/undo"]
    await outlive_retention(client, *family, f"{part.id}/call_1", f"{chat.id}/call_1")
    first, *later = await histories(client, chat.id)
    is_complete = tables.executions.c.snapshot.is_not(None)
    await eventually(lambda: rows(client, tables.executions.select().filter_by(id=first.run_id).where(is_complete)))
    which = WorkflowExecution(workflow_id=chat.id, run_id=first.run_id)
    request = DeleteWorkflowExecutionRequest(namespace=client.temporal.namespace, workflow_execution=which)
    await client.temporal.workflow_service.delete_workflow_execution(request)
    await archived(client, kept.id, part.id)
    assert (bool(later), len(stored()), len(episodes(memories)), b"secret-old" in dumped()) == (True, 3, 9, True)

    monkeypatch.setattr(archiver.Archiver, "hear", lambda *_: None)
    await (await client.start(desk, "secret", id="secret-unkept", labels=labels)).result()
    for url, error in ((f"postgresql://127.0.0.1:{free_port()}/db", DatabaseError), (tmp_path / "x.db", ConfigError)):
        stranger = Client(client.temporal, database=url if isinstance(url, str) else f"sqlite:///{url}")
        for id in (old.id, chat.id):
            with pytest.raises(error):
                await stranger.delete(id)
    assert (len(stored()), len(episodes(memories)), (await client.get(chat.id).status()).state) == (3, 10, "idle")

    deletion = await client.delete(old.id)
    assert (sorted(deletion.runs), deletion.files, deletion.memories) == (sorted(family), 3, 2)
    assert not said(deletion, "no longer keeps")
    with monkeypatch.context() as patch, pytest.raises(DatabaseError):
        patch.setattr(erasing.outbox, "forget", lambda connection, _: connection.exec_driver_sql("It fails halfway"))
        await client.delete(labels=labels)
    assert (stored(), episodes(memories)) == (set(), ["Stays."])
    deletion = await client.delete(labels=labels)
    assert sorted(deletion.runs) == [chat.id, f"{chat.id}/call_1", part.id, f"{part.id}/call_1", "secret-unkept"]
    assert not said(deletion, "no longer keeps")

    database = reader_of(client).database
    missed = [backlog.Missed(each.at.id, each.at.run_id, datetime.now(UTC)) for each in written]
    await database.write(partial(write, updates=written))  # As if each had still been on its way.
    await database.write(partial(backlog.add, missed=missed))
    assert (b"secret" in dumped(), b"Stays." in dumped(), await ids_in_archive(client)) == (False, True, ["kept"])
    assert await calls_by_tenant(client) == {"acme": 13, "other": 1}
    for gone in (old.result(), client.delete(old.id)):
        with pytest.raises(RunNotFoundError):
            await gone


@on_sqlite
async def test_a_run_that_began_in_an_outage_isnt_deleted_through_a_mistyped_database(
    client, serve, tmp_path, monkeypatch
):
    monkeypatch.setattr(bookkeeping, "START_PATIENCE", 0)
    monkeypatch.setattr(bookkeeping, "TRY_EVERY", 3600)
    await serve(desk := agent())
    await (await (chat := client.conversation("chat", desk)).send("Go.")).result()
    await eventually(lambda: rows(client, tables.turns))
    with pytest.raises(ConfigError, match="wasn't deleted"):
        await Client(client.temporal, database=f"sqlite:///{tmp_path / 'mistyped.db'}").delete(chat.id)
    assert (await chat.status()).state == "idle"
    assert (await client.delete(chat.id)).runs == (chat.id,)


async def test_old_families_expire_whole_and_their_files_stay_until_then(
    client, serve, cli, dumped, tmp_path, monkeypatch
):
    monkeypatch.setattr(deleter, "FAMILIES_AT_ONCE", 2)
    memory = SQLiteMemory(memories := tmp_path / "memory.db", scope=None)
    await serve(desk := agent(tools=[agent("leaf").as_tool()], memory=memory))
    shared, labels = File(data=image(1)), {"tenant": "acme", "customer": "secret-label"}
    old = await client.start(desk, ["leaf dump", shared], id="secret-old", labels=labels)
    in_temporal, undone = [await client.start(desk, "Go.", id=id, labels=labels) for id in ("secret-too", "undone")]
    await (await client.conversation("open", desk).send(["leaf", shared])).result()
    await asyncio.gather(old.result(), in_temporal.result(), undone.result())
    await archived(client, in_temporal.id, "open/call_1")
    await outlive_retention(client, old.id, f"{old.id}/call_1", undone.id)
    cutoff = datetime.now(UTC)
    await undone.undo()
    await archived(client, "undone/undo")

    await open_store().put(orphan := "a" * 32, b"No run's.")
    with monkeypatch.context() as patch:
        patch.delenv("ENDSTOP_DATABASE_URL")
        for command in (("artifacts", "expire"), ("expire",)):
            refused = await cli(*command, "--older-than", "0s")
            assert (refused.status, "ENDSTOP_DATABASE_URL" in refused.err) == (2, True)
    assert (await cli("artifacts", "expire", "--older-than", "0s", "--json")).json == {"expired": 1}
    assert (len(stored()), orphan in stored()) == (3, False)
    assert (await cli("expire", "--older-than", "1h")).out == "Removed 0 runs, 0 files and 0 memories.\n"
    for wrong in (-1, "30d", None, float("nan")):
        with pytest.raises(ConfigError):
            await client.expire(older_than=wrong)

    # A call's second report may still come, which changes only the line's source.
    bill = sql.select(*(column for column in ledger.calls.columns if column.name != "source")).order_by("id")
    spent = await rows(client, bill)
    monkeypatch.setattr("endstop.client.cutoff_of", lambda _: cutoff)
    expiry = await asyncio.to_thread(SyncClient(client).expire, older_than=timedelta(seconds=1))
    assert (expiry.runs, expiry.files, expiry.skipped, expiry.remains, len(stored())) == (3, 2, 0, (), 1)
    assert await ids_in_archive(client) == ["open", "open/call_1", "undone", "undone/undo"]
    assert (await rows(client, bill), len(episodes(memories))) == (spent, 2)
    assert expiry.memories == 2
    assert b"secret-old" in dumped()
    assert said(await client.delete(old.id), "had expired earlier: 2")
    assert said(await client.delete(labels=labels), "had expired earlier: 1")
    assert (b"secret" in dumped(), len(await rows(client, ledger.calls))) == (False, len(spent))

    outcome = await cli("artifacts", "expire", "--older-than", "0s", "--even-archived", "--json")
    assert outcome.json == {"expired": 1} and any(Path(os.environ["ENDSTOP_ARTIFACTS"], "by-holder").iterdir())


async def test_a_deletion_never_takes_another_tenants_run_that_has_the_same_id(client, serve, tmp_path, monkeypatch):
    memory = SQLiteMemory(memories := tmp_path / "memory.db", scope=None)
    await serve(desk := agent(tools=[agent("leaf").as_tool()], memory=memory))
    acme, beta = ({"tenant": name, "customer": f"of-{name}"} for name in ("acme", "beta"))
    shared, own = File(data=image(1)), File(data=image(2))
    await (await client.start(desk, ["leaf Acme's", shared], id="twice", labels=acme)).result()
    await outlive_retention(client, "twice", "twice/call_1")
    blind = without_database(client)
    await (await blind.start(desk, ["Beta's", shared, own], id="twice", labels=beta)).result()
    await (await blind.start(desk, "Unrelated.", id="twice/retry", labels=beta)).result()
    await client.schedule(desk, "Nightly.", id="nightly", cron="0 3 1 6 *", labels=acme)
    await archived(client, "twice", "twice/retry")

    async def billed():
        return {row.group: (row.runs, row.usage.llm_calls) for row in await client.usage(by="customer")}

    assert await billed() == {"of-acme": (1, 3), "of-beta": (2, 2)}
    assert [run.id async for run in client.list(labels=acme) if not run.parent_id] == []
    app = create_app(client, auth=lambda _: Principal("beta", may=["read", "inspect", "delete"], labels=beta))
    # While Temporal still has Beta's run, Acme's deletion would spare the file that the two share.
    monkeypatch.setattr(deleter, "GONE_PATIENCE", 90)
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1") as http:
        deleted = (await http.delete("/v1/runs/twice")).json()
    assert (deleted["runs"], deleted["memories"], "twice" in str(deleted["remains"])) == (["twice"], 1, False)
    assert (len(stored()), len(episodes(memories))) == (1, 2)
    assert await billed() == {"of-acme": (1, 3), "of-beta": (1, 1), None: (0, 1)}

    deletion = await client.delete(labels={"customer": "of-acme"})
    assert (sorted(deletion.runs), episodes(memories), stored()) == (["twice", "twice/call_1"], ["Unrelated."], set())
    assert "'nightly'" in said(deletion, "schedules keep")[0] and not said(deletion, "hold a copy")


@on_sqlite
async def test_a_run_whose_end_was_never_heard_expires_and_its_ledger_outlasts_a_namesakes_deletion(client, serve):
    await serve(desk := agent())
    for id in ("lost", "waits"):
        await seen(await client.start(desk, "pay", id=id, labels={"tenant": "acme"}), "asked")
    await (await client.start(desk, "Go.", id="reused", labels={"tenant": "acme"})).result()
    await archived(client, "reused")
    await eventually(lambda: rows(client, tables.runs.select().filter_by(id="lost")))
    which = WorkflowExecution(workflow_id="lost")
    request = DeleteWorkflowExecutionRequest(namespace=client.temporal.namespace, workflow_execution=which)
    await client.temporal.workflow_service.delete_workflow_execution(request)

    async def has_gone(id):
        with suppress(RunNotFoundError):
            return (await reader_of(client).describe(id)).is_archived
        return True

    await eventually(partial(has_gone, "lost"))
    assert ((await client.expire(older_than=0)).runs, await ids_in_archive(client)) == (2, ["waits"])

    await eventually(partial(has_gone, "reused"))
    await (await client.start(desk, "Go.", id="reused", labels={"tenant": "beta"})).result()
    assert not said(await client.delete("reused"), "had expired")
    assert [row.tenant for row in await rows(client, ledger.tallies)] == ["acme"]
