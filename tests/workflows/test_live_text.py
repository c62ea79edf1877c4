"""Live text takes the quickest way that there is, and moves only while someone watches."""

import asyncio
import os
import zlib

import pytest
from redis.asyncio import Redis
from temporalio import client as temporal
from temporalio.api.common.v1 import Payload
from temporalio.converter import DataConverter

from endstop import AgentConfig, Client, ConfigError, Worker
from tests.runs.test_reads import Zip
from tests.support.provider import call, hang, say
from tests.support.runs import histories, seen
from tests.support.valkey import NoValkeyError, Valkey
from tests.workflows import durable_agents

AGENTS = durable_agents.__name__
# With these, text that comes at all has not come in an ordinary heartbeat.
SILENT = {"heartbeat_interval": 600, "heartbeat_timeout": 1200}
TEXT = "".join(f"{number} " for number in range(300))


@pytest.fixture
async def valkey(client, monkeypatch):
    try:
        server = await asyncio.to_thread(Valkey)
    except NoValkeyError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))
    await server.start()
    monkeypatch.setenv("ENDSTOP_STREAM_URL", server.url)
    yield server
    await server.kill()


@pytest.fixture(params=["one process", "valkey", "temporal"])
def way(request):
    if request.param == "valkey":
        request.getfixturevalue("valkey")
    return request.param


async def has_heartbeat(client, run):
    described = await client.temporal.get_workflow_handle(run.id).describe()
    return any(each.heartbeat_details.payloads for each in described.raw_description.pending_activities)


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


async def test_a_watcher_that_joins_late_gets_the_text_so_far(way, serve, spawn, client, provider, log):
    provider.script(hang("So far"))
    await (serve(durable_agents.agent, **SILENT) if way == "one process" else spawn(AGENTS, **SILENT))
    run = await client.start("durable", "Go.")
    await provider.until(requests=1)
    assert not await has_heartbeat(client, run)
    delta = await seen(run, "text_delta")
    assert (delta.offset, "So far".startswith(delta.text)) == (0, True)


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
