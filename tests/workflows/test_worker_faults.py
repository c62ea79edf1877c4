"""A worker's fault is not the run's: it hands the step back, says why, and is unhealthy."""

import asyncio
import secrets
from contextlib import AsyncExitStack
from dataclasses import replace

import pytest
from temporalio.converter import DataConverter, DefaultFailureConverterWithEncodedAttributes

from endstop import AgentConfig, Client, File, Worker, tool
from endstop.activities.temporal.capacity import Slots
from endstop.activities.temporal.codecs import FIRST_REST
from endstop.activities.temporal.peers import Listing, TemporalPeers
from endstop.cli.health import Health
from endstop.runs.starting.plain_text import pollers
from endstop.server.ports import free_port
from endstop.tools import MCPServer
from examples.encryption import AesGcmCodec
from tests.support.mcp_server import HTTPServer
from tests.support.provider import KEY, call, http_error, say
from tests.support.runs import journal, results, statuses
from tests.support.samples import image

pytestmark = pytest.mark.usefixtures("provider")


@tool
def note() -> str:
    return "Noted."


desk = AgentConfig(name="desk", model="gpt-6-luna", tools=[note])


@pytest.fixture
async def serve(client, worker_options):
    """Each worker has a client of its own, as in a fleet, and is listed by the server before this returns."""
    async with AsyncExitStack() as stack:

        async def serve(agent, **options):
            before = await pollers(client.temporal, client.task_queue)
            worker = await stack.enter_async_context(
                Worker(await Client.connect(), [agent], **worker_options | options)
            )
            await until_listed(client, len(before) + 1)
            return worker

        yield serve


async def until_listed(client, count):
    async with asyncio.timeout(60):
        while len(await pollers(client.temporal, client.task_queue)) < count:
            await asyncio.sleep(0.05)


def obliging(request):
    if request.headers["authorization"] != f"Bearer {KEY}":
        return http_error(401, "Incorrect API key provided.", "invalid_api_key")
    return say("Done.") if request.results else call("note")


async def health_of(client, worker):
    (health := Health()).started(client, worker)
    return await health.report()


async def until_unhealthy(client, worker, start):
    """Start runs until one has met `worker` and it has noticed. Gives its reason, and the runs, which all succeeded."""
    runs = []
    async with asyncio.timeout(120):
        while (health := await health_of(client, worker))["state"] == "polling":
            runs += (new := [await start() for _ in range(3)])
            assert [(await run.result()).error for run in new] == [None] * 3
    assert health["state"] == "misconfigured"
    return health["reason"], runs


@pytest.mark.parametrize(
    ("variable", "value", "reason"),
    [
        ("OPENAI_API_KEY", "sk-wrong-0123456789", "HTTP 401"),
        ("OPENAI_API_KEY", "", "Set OPENAI_API_KEY on the worker"),
        ("OPENAI_BASE_URL", "localhost", "no usable base URL"),
        ("OPENAI_BASE_URL", "http://127.0.0.1:{port}/v1", "ConnectError"),
    ],
    ids=["wrong key", "no key", "no address", "wrong address"],
)
async def test_a_worker_that_cant_reach_the_model_ends_no_run(
    spawn, serve, client, provider, monkeypatch, caplog, variable, value, reason
):
    provider.respond = obliging
    await spawn(__name__)
    await until_listed(client, 1)
    monkeypatch.setenv(variable, value.format(port=free_port()))
    said, runs = await until_unhealthy(client, worker := await serve(desk), lambda: client.start("desk", "Go."))
    assert reason in said
    assert "sk-wrong" not in said + caplog.text
    assert any("misconfigured" in message and reason in message for message in caplog.messages)
    for run in runs:
        assert (await run.result()).usage.llm_calls == 2
        assert not await journal(run, "model_failed")

    monkeypatch.setenv(variable, provider.env[variable])
    async with asyncio.timeout(120):
        while (await health_of(client, worker))["state"] != "polling":
            await (await client.start("desk", "Go.")).result()


async def test_a_lone_worker_fails_after_its_one_request_though_a_stopped_one_is_still_listed(
    serve, client, provider, monkeypatch, worker_options
):
    provider.respond = obliging
    async with Worker(client, [desk], **worker_options):
        await (await client.start(desk, "Go.")).result()
    provider.requests.clear()
    monkeypatch.setenv("OPENAI_API_KEY", "wrong")
    worker = await serve(desk)
    run = await client.start(desk, "Go.")
    assert ((await run.result()).ending, len(provider.requests)) == ("llm_permanent_error", 1)
    history = await client.temporal.get_workflow_handle(run.id).fetch_history()
    assert sum(event.HasField("activity_task_scheduled_event_attributes") for event in history.events) == 1
    assert (await health_of(client, worker))["state"] == "misconfigured"


async def test_a_worker_isnt_alone_because_a_restarted_server_lists_no_others(
    serve, client, provider, monkeypatch, worker_options
):
    async def nobody(self):
        return Listing({}, set())

    provider.respond = obliging
    chat = client.conversation(f"{client.task_queue}-chat", desk)
    async with Worker(client, [desk], **worker_options):
        await (await chat.send("Go.")).result()
    monkeypatch.setattr(TemporalPeers, "listed", nobody)
    monkeypatch.setenv("OPENAI_API_KEY", "wrong")
    await serve(desk)
    turn = await chat.send("Again.")
    async with asyncio.timeout(60):
        while "401" not in ((status := await chat.status()).waiting_for or ""):
            assert status.state != "idle" or len(provider.requests) < 3, await turn.result()
            await asyncio.sleep(0.05)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    await serve(desk)
    assert (await turn.result()).parsed == "Done."


async def test_a_refusal_that_every_worker_gets_ends_the_run_and_blames_none_of_them(serve, client, provider):
    provider.respond = lambda _: http_error(404, "No such model.")
    workers = [await serve(desk) for _ in range(3)]
    result = await (await client.start(desk, "Go.")).result()
    assert (result.ending, result.usage.llm_calls, len(provider.requests)) == ("llm_permanent_error", 1, 3)
    for worker in workers:
        assert await health_of(client, worker) == {"state": "polling"}


async def test_a_worker_with_no_key_doesnt_hide_what_the_others_were_told(spawn, serve, client, provider, monkeypatch):
    provider.respond = lambda _: http_error(404, "No such model.")
    await spawn(__name__)
    await until_listed(client, 1)
    monkeypatch.delenv("OPENAI_API_KEY")
    await serve(desk)
    for run in [await client.start("desk", "Go.") for _ in range(8)]:
        assert "No such model" in (await run.result()).error.message


async def test_the_status_says_that_a_step_looks_for_another_worker(spawn, serve, client, provider, monkeypatch):
    provider.respond = obliging
    killed = await spawn(__name__)
    await until_listed(client, 1)
    await killed.kill()  # The server goes on listing it.
    monkeypatch.setenv("OPENAI_API_KEY", "wrong")
    await serve(desk)
    run = await client.start("desk", "Go.")
    async with asyncio.timeout(60):
        while not (waiting_for := (await run.status()).waiting_for):
            await asyncio.sleep(0.05)
    assert waiting_for.startswith("another worker")
    assert "HTTP 401" in waiting_for
    await run.cancel()
    assert ((await run.result()).ending, len(provider.requests)) == ("cancelled", 1)


async def test_a_worker_with_another_store_ends_no_run_and_drops_no_file(serve, client, provider, tmp_path):
    provider.respond = lambda _: say("Seen.")
    await serve(desk)
    odd = await serve(desk, artifacts=str(tmp_path / "other"))
    shades = iter(range(256))

    async def start():
        # The second turn's file is no longer the task's, and a worker that lacked it would go on without it.
        chat = client.conversation(secrets.token_hex(8), desk)
        await chat.send(["Look.", File(data=image(next(shades)))])
        return await chat.send("Look again.")

    reason, turns = await until_unhealthy(client, odd, start)
    assert "isn't in the artifact store" in reason
    assert not [warning for turn in turns for warning in (await turn.result()).warnings]
    assert all(len(request.files) == 1 for request in provider.requests)


async def test_a_file_that_no_worker_has_blames_none_of_them(serve, client, provider, tmp_path):
    workers = [await serve(desk, artifacts=str(tmp_path / "other")) for _ in range(2)]
    result = await (await client.start(desk, ["Look.", File(data=image())])).result()
    assert (result.ending, provider.requests) == ("invalid_config", [])
    assert [await health_of(client, worker) for worker in workers] == [{"state": "polling"}] * 2


async def test_a_large_result_is_read_by_a_worker_that_has_it(serve, client, provider, tmp_path):
    @tool
    def dump() -> str:
        return "x" * 100_000 + "needle"

    def reader(request):
        if len(request.results) > 6:
            return say("Done.")
        if not request.results:
            return call("dump")
        key = request.results[0].partition("artifact=")[2][:32]
        return call("read_artifact", artifact=key, search="needle", offset=len(request.results))

    provider.respond = reader
    agent = desk.with_(tools=[dump])
    # With one step at a time and no spare slot, steps go through the queue and so to either worker.
    for name in ("one", "other"):
        await serve(agent, artifacts=str(tmp_path / name), max_concurrent_steps=1)
    run = await client.start(agent, "Go.")
    assert (await run.result()).parsed == "Done."
    assert await statuses(run) == ["ok"] * 7


async def test_a_worker_that_an_mcp_server_refuses_ends_no_run(serve, client, provider):
    provider.respond = lambda request: say("Done.") if request.results else call("kit__add", a=1, b=2)
    with HTTPServer(token="right") as server:

        def agent(token):
            kit = MCPServer("kit", url=server.url, headers={"Authorization": f"Bearer {token}"})
            return desk.with_(tools=[kit])

        await serve(agent("right"))
        reason, runs = await until_unhealthy(client, await serve(agent("wrong")), lambda: client.start("desk", "Go."))
        assert "HTTP 401" in reason
        assert [[each.content for each in await results(run)] for run in runs] == [["3"]] * len(runs)


def with_key(key):
    codec, failures = AesGcmCodec(key * 32), DefaultFailureConverterWithEncodedAttributes
    return Client.connect(
        data_converter=replace(DataConverter.default, payload_codec=codec, failure_converter_class=failures)
    )


@pytest.mark.parametrize(("key", "reason"), [(None, "this one has none"), (b"2", "Check its key")])
async def test_a_worker_without_the_fleets_codec_ends_no_run(
    client, provider, worker_options, monkeypatch, key, reason
):
    provider.respond, rests, rest = obliging, [], Slots.rest
    monkeypatch.setattr(Slots, "rest", lambda slots, seconds: rests.append(seconds) or rest(slots, seconds))
    secure, odd = await with_key(b"1"), await with_key(key) if key else client
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(Worker(secure, [desk], **worker_options))
        await until_listed(client, 1)
        worker = await stack.enter_async_context(Worker(odd, [desk], **worker_options))
        said, _ = await until_unhealthy(odd, worker, lambda: secure.start(desk, "Go."))
        assert rests[0] == FIRST_REST, "It went on taking workflow tasks."
    assert reason in said


@pytest.mark.parametrize("key", [None, b"2"])
async def test_a_tool_call_that_a_worker_cant_decode_goes_to_another(client, provider, worker_options, key):
    provider.script(call("far"), say("Done."))
    secure, odd = await with_key(b"1"), await with_key(key) if key else client

    @tool(task_queue=(queue := f"{client.task_queue}-far"))
    def far() -> str:
        return "Far."

    agent = desk.with_(tools=[far])
    async with Worker(secure, [agent], **worker_options):
        async with Worker(odd, [agent], task_queue=queue, **worker_options):
            run = await secure.start(agent, "Go.")
            async with asyncio.timeout(60):
                while "decode" not in ((await run.status()).waiting_for or ""):
                    await asyncio.sleep(0.05)
        async with Worker(secure, [agent], task_queue=queue, **worker_options):
            assert (await run.result()).parsed == "Done."
    assert await statuses(run) == ["ok"]
