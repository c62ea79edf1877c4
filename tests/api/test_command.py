"""`endstop serve` and `endstop dev`, as processes."""

import asyncio
import queue
import re
import signal
import socket
import sys

import httpx2
import pytest

from endstop import AgentConfig
from endstop.models import routing
from endstop.models.attachments import FileLimits
from endstop.records.messages import Turn
from endstop.records.models import Reply
from endstop.records.usage import Usage
from tests.api.harness import Http
from tests.cli.conftest import agents, cli, launch, plain_environment  # noqa: F401

# ruff: noqa: F811


class Dictation:
    """A scripted model that streams each piece as the test gives it, until None."""

    signs_prefix, file_limits = False, FileLimits()

    def __init__(self):
        self.pieces = queue.Queue()

    async def generate(self, request, stream):
        text = ""
        while piece := await asyncio.to_thread(self.pieces.get):
            stream.write(piece)
            text += piece
        return Reply(turn=Turn(text=text), usage=Usage())


async def caller_of(process, token=None):
    """From the link that it prints."""
    while not (found := re.match(r"Console +(\S+?)/(?:#token=(\S+))?$", line := await process.next_line())):
        assert line, process.err
    assert bool(found[2]) != bool(token)
    return Http(found[1], token or found[2])


async def test_a_stream_resumes_across_a_crash_and_a_restart_with_no_gap_or_repeat(launch, serve, api, monkeypatch):
    monkeypatch.setitem(routing.routes, "dictated", None)
    routing.register_adapter("dictated", model := Dictation())
    await serve(AgentConfig(name="desk", model="dictated/words"))
    crashing, stopping = launch("serve", "--port", "0"), launch("serve", "--port", "0")
    journal, text = [], ""

    async def read(events, until=None):
        nonlocal text
        async for event in events:
            if event["sse_id"]:
                journal.append(event)
                continue
            known = text[event["offset"] :]
            assert event["offset"] <= len(text) and (event["text"].startswith(known) or known.startswith(event["text"]))
            text += event["text"][len(known) :]
            if text == until:
                return
        assert until is None

    try:
        async with await caller_of(crashing) as http, http.events(id := await http.start()) as events:
            assert (await http.get("/", headers={"Host": "other.test"})).status_code == 403
            model.pieces.put("One é ")
            await read(events, until="One é ")
            crashing.signal(signal.SIGKILL)
            with pytest.raises(httpx2.TransportError):
                await read(events)
        model.pieces.put("two ")
        async with await caller_of(stopping) as http, http.events(id, after=journal[-1]["sse_id"]) as events:
            model.pieces.put("three ")
            await read(events, until="One é two three ")
            stopping.signal(signal.SIGTERM)
            await read(events)
        assert (await stopping.outcome()).status == 0 and "Cancel" not in stopping.err
        model.pieces.put("four.")
        async with api().caller().events(id, after=journal[-1]["sse_id"]) as events:
            await read(events, until="One é two three four.")
            model.pieces.put(None)
            await read(events)
    finally:
        model.pieces.put(None)
    assert [event["sse_id"] for event in journal] == [1, 2, 3, 4]
    assert journal[2]["turn"]["text"] == text == "One é two three four."


async def test_serve_takes_an_auth_function_and_dev_finds_a_free_port(launch, agents, client, monkeypatch, own):
    agents(f"""
        from endstop.api import Principal
        desk = AgentConfig(name="desk", model=ScriptedModel("Hi.").name)

        def auth(request):
            if request.headers.get("authorization") == "Bearer ann":
                return Principal("ann", labels={{"tenant": "{own}"}})
    """)
    allowed = ("--allow-host", "agents.test", "--allow-origin", "https://shop.test")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        dev = launch("dev", "agents.py", "--port", str(taken.getsockname()[1]))
        monkeypatch.setenv("ENDSTOP_API_TOKEN", "the-configured-token")
        server = launch("serve", "--port", "0", "--auth", "agents:auth", *allowed)
        console = await caller_of(dev)
    async with console, await caller_of(server, "ann") as ann:
        assert (await console.result(await ann.start()))["parsed"] == "Hi."
        operator = {"Authorization": "Bearer the-configured-token", "Host": "agents.test"}
        assert (await ann.ok("GET", "/v1/me", headers=operator))["name"] == "operator"
        from_the_shop = await ann.get("/v1/me", headers={"Origin": "https://shop.test"})
        assert from_the_shop.headers["access-control-allow-origin"] == "https://shop.test"
    for process in (dev, server):
        await process.expect("Serving desk" if process is dev else "/v1/me")
        process.signal(signal.SIGINT)
    for outcome in await asyncio.gather(dev.outcome(), server.outcome()):
        assert outcome.status == 0 and "the-configured-token" not in outcome.out + outcome.err


async def test_a_mistake_is_named_before_anything_listens(cli, monkeypatch):
    monkeypatch.setenv("ENDSTOP_TEMPORAL_BIN", "absent")  # If this fails, it must leave no server behind.

    async def refusal(*flags):
        outcome = await cli("serve", *flags)
        assert outcome.status == 2
        return outcome.err

    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Change --port" in await refusal("--port", str(taken.getsockname()[1]))
        assert "not str" in await refusal("--auth", "os:sep")
        monkeypatch.setattr("endstop.api.serving.listen", lambda *_: pytest.fail("It went on to listen."))
        assert "set ENDSTOP_API_TOKEN" in await refusal("--host", "0.0.0.0")
        monkeypatch.setenv("ENDSTOP_API_TOKEN", "short")
        assert "16 characters" in await refusal("--host", "0.0.0.0")
    monkeypatch.setitem(sys.modules, "endstop.api", None)
    assert "pip install '.[serve]'" in await refusal()


async def test_dev_serves_its_agents_without_the_extra(cli, agents, client, monkeypatch):
    async def run(worker):
        async with worker:
            results.append(await (await client.start("desk", "Go.")).result())

    results = []
    monkeypatch.setitem(sys.modules, "endstop.api", None)
    monkeypatch.setattr("endstop.worker.Worker.run", run)  # It would wait for a signal.
    outcome = await cli("dev", agents("desk = AgentConfig(name='desk', model=ScriptedModel('Hi.').name)"))
    assert (outcome.status, results[0].parsed) == (0, "Hi.") and "pip install '.[serve]'" in outcome.out
