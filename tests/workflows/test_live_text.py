"""Live text takes the quickest way that there is, and moves only while someone watches."""

import asyncio
import os
import zlib
from contextlib import ExitStack, closing
from types import SimpleNamespace
from unittest import mock

import pytest
from redis.asyncio import Redis
from temporalio import client as temporal
from temporalio.api.common.v1 import Payload
from temporalio.converter import DataConverter

from endstop import AgentConfig, Client, ConfigError, ToolContext, Worker, tool
from endstop.activities.output import Output
from endstop.live import board
from endstop.runs.reading import history, listening
from tests.runs.test_reads import Zip, variant
from tests.support.calls import until
from tests.support.provider import call, hang, say
from tests.support.runs import has_heartbeat, histories, item_id, seen
from tests.workflows import durable_agents

AGENTS = durable_agents.__name__
# With these, text that comes at all has not come in an ordinary heartbeat.
SILENT = {"heartbeat_interval": 600, "heartbeat_timeout": 1200}
TEXT = "".join(f"{number} " for number in range(300))


@tool(name="charge", approval=True)
def gated_charge() -> str:
    return "charged"


@pytest.fixture(params=["one process", "valkey", "temporal"])
def way(request):
    if request.param == "valkey":
        request.getfixturevalue("valkey")
    return request.param


async def test_text_comes_once_in_order_and_within_its_call(way, serve, spawn, client, provider, log, release):
    provider.script(call("charge").with_(text=TEXT, chunks=100, seconds=3), hang("So far"))
    await (serve(durable_agents.agent, **SILENT) if way == "one process" else spawn(AGENTS, **SILENT))
    run, texts, open_calls = await client.start("durable", "Go."), {}, set()
    async for event in run.events():
        key = event.call.id if event.type == "tool_started" else getattr(event, "call_id", None) or event.step
        if event.type in ("model_started", "tool_started"):
            open_calls = {key}
        if event.type == "text_delta":
            assert (key in open_calls, event.offset) == (True, len(texts.get(key, "")))
            texts[key] = texts.get(key, "") + event.text
            if texts[key] == "halfway":
                release()
            if texts[key] == "So far":
                break
    assert texts.pop(1, TEXT) == TEXT
    assert texts == {"call_1": "halfway", 2: "So far"}
    assert await has_heartbeat(client, run) == (way == "temporal")
    [history] = await histories(client, run.id)
    assert not [event for event in history.events if event.HasField("workflow_execution_signaled_event_attributes")]


async def test_a_watcher_that_joins_between_calls_gets_a_calls_start_before_its_text(
    run, client, provider, monkeypatch
):
    provider.script(call("charge"), hang("So far"))
    handle = await run(AgentConfig(name="gated", model="claude-sonnet-5-5", tools=[gated_charge]))
    cursor, read_on = (await seen(handle, "asked")).cursor, history.History.read_on
    other, handle = variant(client).get(handle.id), variant(client).get(handle.id)
    described, describe = [], handle._reader.describe

    async def late(self):
        """The next call's text is heard before the history has shown anything of that call."""
        monkeypatch.setattr(history.History, "read_on", read_on)
        await other.approve(await item_id(other, "call_1"))
        await until(lambda: len(described) > 1)  # The watcher has heard text, and wants to know how far the run is.
        return await read_on(self)

    async def noted(*args):
        described.append(found := await describe(*args))
        return found

    monkeypatch.setattr(handle._reader, "describe", noted)
    monkeypatch.setattr(history.History, "read_on", late)
    types = []
    async for event in handle.events(cursor):
        if event.type == "text_delta":
            break
        types.append(event.type)
    assert types[-1:] == ["model_started"]


async def test_a_watcher_that_joins_late_gets_the_text_so_far(way, serve, spawn, client, provider, log):
    provider.script(hang("So far"))
    await (serve(durable_agents.agent, **SILENT) if way == "one process" else spawn(AGENTS, **SILENT))
    run = await client.start("durable", "Go.")
    await provider.until(requests=1)
    assert not await has_heartbeat(client, run)
    delta = await seen(run, "text_delta")
    assert (delta.offset, "So far".startswith(delta.text)) == (0, True)


async def test_a_step_on_its_way_in_this_process_needs_no_lease(run, client, provider, monkeypatch):
    provider.script(hang("So far"))
    started = await run(AgentConfig(name="a", model="compat/local"))
    await provider.until(requests=1)
    monkeypatch.setattr(board, "SENDERS", board.Listing())  # As just before the step begins, or just after it ends.
    at = await started._reader.describe(started.id)
    with closing(listening.Listener(started._reader, at, print, print, bool)) as listener:
        await listener._look_at(at)
        assert listener._renewal is None


async def test_an_unwatched_reply_sends_nothing_to_valkey(valkey, run, provider):
    provider.script(say(TEXT, chunks=100, seconds=1))
    await (await run(AgentConfig(name="a", model="compat/local"))).result()
    async with Redis.from_url(valkey.url) as redis:
        commands = await redis.info("commandstats")
    assert ("cmdstat_pubsub|numsub" in commands, "cmdstat_publish" in commands) == (True, False)


async def test_valkey_sees_only_what_the_codec_gives(valkey, client, provider):
    provider.script(hang("A secret."))
    config = client.temporal.config() | {"data_converter": DataConverter(payload_codec=Zip())}
    coded = Client(temporal.Client(**config), task_queue=client.task_queue)
    async with Worker(coded, [agent := AgentConfig(name="a", model="compat/local")], drain_timeout=0.1):
        run = await coded.start(agent, "Go.")
        execution = (await client.temporal.get_workflow_handle(run.id).describe()).run_id
        async with Redis.from_url(valkey.url) as redis, redis.pubsub() as subscription:
            await subscription.subscribe(f"endstop:text:{execution}")
            async for message in subscription.listen():
                if message["type"] == "message":
                    payload = Payload.FromString(message["data"])
                    assert payload.metadata["encoding"] == b"zip"
                    if b"A secret." in zlib.decompress(payload.data):
                        break


async def test_the_loss_of_valkey_harms_neither_the_run_nor_the_text(valkey, spawn, client, provider, log):
    provider.script(say(TEXT, chunks=100, seconds=2), hang("So far"))
    await spawn(AGENTS, **SILENT)
    run, text = await client.start("durable", "Go."), ""
    async for event in run.events():
        if event.type == "text_delta":
            text += event.text
            await valkey.kill()
    assert ((await run.result()).parsed, text or TEXT) == (TEXT, TEXT)
    await valkey.kill()
    assert "So far".startswith((await seen(await client.start("durable", "Go."), "text_delta")).text)


async def test_a_stream_url_that_cant_be_used_is_refused(client, monkeypatch):
    monkeypatch.setenv("ENDSTOP_STREAM_URL", "localhost:6379")
    with pytest.raises(ConfigError, match="ENDSTOP_STREAM_URL must be an address such as redis://"):
        await Worker(client, []).__aenter__()


def writer(pieces):
    """An agent whose tool writes each piece that is put in the queue, and returns right after "end"."""

    @tool
    async def write(ctx: ToolContext) -> str:
        while True:
            ctx.write(piece := await pieces.get())
            if piece == "end":
                return "Written."

    return AgentConfig(name="writer", model="compat/local", tools=[write])


@pytest.fixture
def far(monkeypatch):
    """Watchers find no step in this process, and no step finds them, as if each had a process of its own."""
    view = vars(board) | {"SENDERS": board.Listing(), "WATCHERS": board.Listing(), "WORKERS": set()}
    view["ask_for_text"] = lambda execution: None
    monkeypatch.setattr(listening, "board", SimpleNamespace(**view))


@pytest.mark.parametrize("options", [{}, {"max_history_events": 1}], ids=["one-execution", "continued"])
@pytest.mark.parametrize("way", ["one process", "valkey"], indirect=True)
async def test_a_tools_last_text_comes_before_its_end(way, options, serve, client, provider, request):
    if way == "valkey":
        request.getfixturevalue("far")
    provider.script(call("write"), call("write"), say("Done."))
    await serve(writer(pieces := asyncio.Queue()), **SILENT | options)
    run, shown = await client.start("writer", "Go."), []
    async for event in run.events():
        if event.type == "tool_started":
            pieces.put_nowait("start")
        if event.type == "text_delta" and event.call_id:
            shown.append(event.text)
            if event.text == "start":
                pieces.put_nowait("end")
        if event.type == "tool_ended":
            shown.append(event.type)
    assert shown == ["start", "end", "tool_ended"] * 2


async def test_text_goes_on_when_valkey_dies_and_returns(valkey, far, serve, client, provider):
    provider.script(call("write"))
    await serve(writer(pieces := asyncio.Queue()), **SILENT)
    pieces.put_nowait("a")
    run, shown = await client.start("writer", "Go."), ""
    async for event in run.events():
        if event.type != "text_delta":
            continue
        assert event.offset == len(shown)
        shown += event.text
        if shown == "a":
            await valkey.kill()
            pieces.put_nowait("b")
        elif shown == "ab":
            assert await has_heartbeat(client, run)
            await valkey.start()
            async with Redis.from_url(valkey.url) as redis:
                while "cmdstat_publish" not in await redis.info("commandstats"):  # Both sides are back.
                    await asyncio.sleep(0.05)
            pieces.put_nowait("c")
        else:
            break
    assert shown == "abc"


async def test_a_watcher_with_valkey_takes_a_lease_if_its_worker_has_none(valkey, far, serve, client, provider):
    provider.script(hang("So far"))
    with mock.patch.dict(os.environ, ENDSTOP_STREAM_URL=""):
        await serve(agent := AgentConfig(name="a", model="compat/local"))
    run = await client.start(agent, "Go.")
    uid = (await client.temporal.get_workflow_handle(run.id).describe()).run_id
    watcher = asyncio.create_task(seen(run, "run_ended"))
    await until(lambda: board.is_leased(uid))
    await run.cancel()
    assert (await watcher).type == "run_ended"


def test_a_character_that_is_split_between_writes_is_shown_whole():
    output, tails = Output(), []
    for piece in ("a\ud83d", "\ude00b"):
        output.write(piece)
        tails.append(output.tail(10))
    assert (tails, output.length) == ([(0, "a"), (0, "a\U0001f600b")], 3)


def test_many_watched_runs_share_what_a_process_may_ask_of_the_server(monkeypatch):
    for name, empty in (("WATCHERS", board.Listing()), ("SENDERS", board.Listing()), ("_leases", {})):
        monkeypatch.setattr(board, name, empty)
    with ExitStack() as stack:
        for _ in range(300):
            stack.enter_context(board.WATCHERS.holding("0", lambda beat: None))
        assert board.between_polls(0.2) == 0.2

        for run in map(str, range(200)):
            stack.enter_context(board.WATCHERS.holding(run, lambda beat: None))
            stack.enter_context(board.SENDERS.holding(run, lambda: None))
        assert (board.between_polls(0.2), board.between_beats(0.4)) == (2, 0.4)

        for run in map(str, range(200)):
            board.lease(run, run)
        assert board.between_beats(0.4) == 2
    assert (board.between_polls(0.2), board.between_beats(0.4)) == (0.2, 0.4)
