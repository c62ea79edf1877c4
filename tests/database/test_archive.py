"""An archived run reads as its history did. Only the model is scripted."""

import asyncio
import logging
from dataclasses import replace

import pytest
import sqlalchemy as sql
from temporalio.converter import DataConverter

from endstop import Client, CodecError, ConfigError, ControlError, DatabaseError, RunNotFoundError, Worker, diff
from endstop.client import reader_of
from endstop.database import tables
from endstop.loop.versions import VERSIONS, latest
from endstop.runs.archiving import archiver
from endstop.runs.reading import archive, replay
from endstop.runs.reading.cache import SizedCache
from endstop.testing import export
from examples.encryption import AesGcmCodec
from tests.database.marks import on_postgres, on_sqlite
from tests.database.shop import shop
from tests.support.databases import (
    all_that_is_read,
    archived,
    dump,
    eventually,
    outlive_retention,
    rows,
    without_database,
)
from tests.support.provider import call, http_error, say
from tests.support.runs import QUIET_TURN, actions_of, histories, journal, seen

FAIL = http_error(401)
REPLAY = replay.replay


@pytest.fixture
def forbid_replays(monkeypatch):
    async def replayed(*_):
        raise AssertionError("It was replayed.")

    return lambda: monkeypatch.setattr(replay, "replay", replayed)


async def test_a_run_is_read_retried_forked_and_undone_after_its_history_has_gone(
    client, serve, provider, no_sweeps, forbid_replays, tmp_path
):
    provider.script(call("helper", task="Go."), call("charge", cents=1), say("Below."), call("refund", cents=2))
    provider.script(call("transfer_to_billing"), call("charge", cents=3), FAIL)
    await serve(shop, max_history_events=15)
    run = await client.start(shop, "Go.", id="old", labels={"tenant": "acme"}, priority=2)
    await run.approve((await seen(run, "asked")).pending.id)
    assert (await run.result()).ending == "llm_permanent_error"
    assert len(await histories(client, "old")) > 2

    ids, from_history = ("old", "old/call_1"), without_database(client)
    before = [await all_that_is_read(from_history.get(id)) for id in ids]
    await export(from_history.get("old"), tmp_path / "before.json")
    forbid_replays()  # The quick way needs none either.
    await outlive_retention(client, *ids)
    with pytest.raises(RunNotFoundError):
        await from_history.get("old").status()
    assert [await all_that_is_read(client.get(id)) for id in ids] == before
    await export(run, tmp_path / "after.json")
    assert (tmp_path / "after.json").read_text() == (tmp_path / "before.json").read_text()

    again = await client.start(shop, "Another.", id="old")
    assert await again.result() == before[0]["result"]
    with pytest.raises(ConfigError, match="whose label 'tenant' differs"):
        await client.start(shop, "Another.", id="old", labels={"tenant": "other"})
    with pytest.raises(ControlError, match="has ended"):
        await run.steer("More.")

    sent = list(provider.requests)
    provider.script(say("Forked."), say("Retried."))
    fork = await run.fork(step=2)
    assert (await fork.result()).parsed == "Forked."
    assert provider.requests[-1].body == sent[3].body
    retry = await run.retry()
    assert (await retry.result()).parsed == "Retried."
    assert (provider.requests[-1].results, (await retry.summary()).labels) == (sent[-1].results, {"tenant": "acme"})
    await archived(client, fork.id, retry.id)
    assert (await diff(run, fork)).parts_at == 2


async def test_a_conversations_turns_are_kept_as_they_end_and_read_with_no_worker_and_no_replay(
    client, serve, provider, no_sweeps, forbid_replays, monkeypatch
):
    provider.script(call("charge", cents=1), say("One."), FAIL, call("charge", cents=2), say("Three."))
    worker, chat = await serve(shop, max_history_events=30), client.conversation("chat", shop)
    for id in "abc":
        await (await chat.send(f"Message {id}.", id=id)).result()
    await chat.turn("a").undo()
    whole, from_history = client.get("chat"), without_database(client)

    async def is_all_kept():
        at, kept = await client.temporal.get_workflow_handle("chat").describe(), tables.executions.c
        return await rows(client, sql.select(kept.id).where(kept.id == at.run_id, kept.whole_at == at.history_length))

    await archived(client, "chat/undo@1")
    await eventually(is_all_kept)
    turns = sorted((turn.message_id, turn.ending) for turn in await rows(client, tables.turns))
    assert turns == [("a", "success"), ("b", "llm_permanent_error"), ("c", "success")]
    before = await journal(from_history.get("chat")), await from_history.get("chat").effects()
    await worker.__aexit__()
    reader_of(client).forget(each.run_id for each in await histories(client, "chat"))
    forbid_replays()
    # The worker's undo read this execution in this process, perhaps before the archive had any of it.
    monkeypatch.setattr(archive, "_kept_through", SizedCache(10))
    assert (await journal(whole), await whole.effects()) == before
    assert [effect.state for effect in before[1]] == ["undone", "done"]

    monkeypatch.setattr(replay, "replay", REPLAY)
    await serve(shop)
    await chat.close()
    await whole.result()
    before = [await all_that_is_read(from_history.conversation("chat", shop).turn(id)) for id in "abc"]
    await outlive_retention(client, "chat", "chat/undo@1")
    assert [await all_that_is_read(chat.turn(id)) for id in "abc"] == before
    assert await (await chat.send("Message a.", id="a")).result() == before[0]["result"]
    with pytest.raises(ControlError, match="has been closed"):
        await chat.send("A new one.")
    with pytest.raises(RunNotFoundError):
        await from_history.get("chat").status()


@on_sqlite
async def test_a_quick_turn_is_kept_at_the_cost_of_one_write(client, serve, provider, no_sweeps, monkeypatch):
    monkeypatch.setitem(VERSIONS, latest().number, replace(latest(), list_turn_after=3_600))
    provider.script(say("One."), say("Two."))
    await serve(shop)
    await (await (chat := client.conversation("chat", shop)).send("Hi.")).result()
    assert await actions_of(client, chat, "Again.") == QUIET_TURN

    async def both_are_kept():
        return len(await rows(client, tables.turns)) == 2

    await eventually(both_are_kept)


async def test_what_the_quick_way_missed_is_caught_up_with(client, serve, provider, quick_sweeps, monkeypatch):
    monkeypatch.setattr(archiver.Archiver, "hear", lambda *_: None)
    provider.script(say("Done."), say("Hello."), call("charge", cents=1), call("refund", cents=2))
    await serve(shop)
    await (await client.start(shop, "Go.", id="ended")).result()
    await (await client.conversation("chat", shop).send("Hi.")).result()
    await seen(await client.start(shop, "Go.", id="terminated"), "asked")
    await Client(client.temporal, task_queue="nobody").start(shop, "Go.", id="unseen")
    for id in ("terminated", "unseen"):
        await client.temporal.get_workflow_handle(id).terminate()

    ids = ("ended", "terminated", "unseen")
    before = [await all_that_is_read(without_database(client).get(id)) for id in ids]
    await outlive_retention(client, *ids)
    assert [await all_that_is_read(client.get(id)) for id in ids] == before
    assert [each["result"].ending for each in before] == ["success", "terminated", "terminated"]
    assert [turn.ending for turn in await eventually(lambda: rows(client, tables.turns))] == ["success"]


@on_sqlite
async def test_news_of_a_task_that_was_never_committed_is_not_written(client, serve, provider, no_sweeps, monkeypatch):
    """A signal that comes while the last task runs makes the server refuse that task, and the run ends otherwise."""
    hear, loop, heard = archiver.Archiver.hear, asyncio.get_running_loop(), []

    def steer_first(self, news):
        if news.is_last and not heard:
            sending = client.temporal.get_workflow_handle("raced").signal("steer", {"text": "Wait."})
            asyncio.run_coroutine_threadsafe(sending, loop).result()
        heard.append(news)
        hear(self, news)

    monkeypatch.setattr(archiver.Archiver, "hear", steer_first)
    provider.script(say("First."), say("Second."))
    await serve(shop)
    run = await client.start(shop, "Go.", id="raced")
    assert (await run.result()).parsed == "Second."
    assert b'"First."' in heard[0].result.payload.data
    before = await all_that_is_read(without_database(client).get("raced"))
    await outlive_retention(client, "raced")
    assert await all_that_is_read(run) == before


@on_postgres
async def test_runs_go_on_while_the_database_is_away_and_it_catches_up(
    client, serve, provider, quick_sweeps, postgres, caplog
):
    await serve(shop)
    await asyncio.to_thread(postgres.stop)
    provider.script(call("charge", cents=1), say("Done."))
    run = await client.start(shop, "Go.", id="in-outage")
    assert (await run.result()).parsed == "Done."
    assert [effect.state for effect in await run.undo()] == ["undone"]
    before = await all_that_is_read(run)
    with pytest.raises(DatabaseError):  # It may be in the archive.
        await client.get("unknown").status()
    await asyncio.to_thread(postgres.start)
    await outlive_retention(client, run.id, f"{run.id}/undo")
    assert await all_that_is_read(run) == before
    assert 1 <= sum(record.name == "endstop.database" for record in caplog.records) <= 2


@on_sqlite
async def test_a_worker_with_a_codec_takes_in_each_run_as_plain_or_as_encrypted_as_it_was(client, database_url):
    sealed = await Client.connect(data_converter=DataConverter(payload_codec=AesGcmCodec(b"k" * 32)))
    for id in ("plain", "mixed"):
        await Client(client.temporal, task_queue="nobody").start(shop, "open message", id=id)
    await sealed.temporal.get_workflow_handle("mixed").signal("steer", {"text": "secret steering"})
    for id in ("plain", "mixed"):
        await client.temporal.get_workflow_handle(id).terminate()
    async with Worker(sealed, [shop]):
        await outlive_retention(sealed, "plain", "mixed")
    assert (await client.get("plain").result()).ending == "terminated"
    assert (await sealed.get("mixed").result()).ending == "terminated"
    assert b"secret" not in dump(database_url, None)
    with pytest.raises(CodecError):
        await client.get("mixed").result()


async def test_an_encrypted_runs_text_is_nowhere_in_the_database(client, database_url, provider, request):
    async def with_key(key):
        return await Client.connect(data_converter=DataConverter(payload_codec=AesGcmCodec(key * 32)))

    provider.script(call("ask_user", question="secret question"), say("secret answer"), say("open answer"))
    sealed = await with_key(b"k")
    async with Worker(sealed, [shop]):
        chat = sealed.conversation("sealed", shop, context={"who": "secret context"})
        turn = await chat.send("secret message")
        item = (await seen(turn, "asked")).pending
        await eventually(lambda: rows(client, tables.events))
        await turn.answer(item.id, "secret reply", by="secret person")
        await chat.close()
        await sealed.get("sealed").result()
        await outlive_retention(sealed, "sealed")
    async with Worker(plain := Client(client.temporal, task_queue="plain"), [shop]):
        await (await plain.start(shop, "open message", id="open")).result()
        await archived(client, "open")

    stored = dump(database_url, "postgres" in database_url and request.getfixturevalue("postgres"))
    assert (b"open message" in stored, b"secret" in stored) == (True, False)
    assert (await turn.result()).parsed == "secret answer"
    for stranger in (client, await with_key(b"x")):
        assert (await stranger.get("sealed").summary()).ending == "success"
        for read in (lambda run: run.result(), lambda run: run.transcript(), journal):
            with pytest.raises(CodecError):
                await read(stranger.get("sealed"))


@on_sqlite
async def test_a_process_with_another_database_or_none_is_told(client, serve, provider, caplog, monkeypatch, tmp_path):
    provider.script(say("Done."))
    await serve(shop)
    await (await client.start(shop, "Go.", id="kept")).result()
    monkeypatch.delenv("ENDSTOP_DATABASE_URL")
    for url, said in ((f"sqlite:///{tmp_path}/other.db", "has another, sqlite"), (None, "has none")):
        with caplog.at_level(logging.WARNING, "endstop.database"):
            assert (await Client(client.temporal, database=url).get("kept").result()).parsed == "Done."
        assert f"Run 'kept' is kept in a database, and this process {said}" in caplog.text
