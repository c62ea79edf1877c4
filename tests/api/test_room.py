"""What callers who stall can hold: a bounded share of memory, and no connection for long."""

import asyncio
import json
import socket
from contextlib import ExitStack, contextmanager
from urllib.parse import urlsplit

import pytest
import uvicorn
from fastapi import FastAPI, Response

from endstop import background
from endstop.api import connections, create_app, gate, room, sending, serving, streams
from endstop.api.room import Room
from endstop.api.streams import EventStream
from tests.api.harness import PRINCIPALS, TOKEN, Http, by_table, eventually, running

LIMIT = 200_000
# It is refused for what it says, and so has been read to its end.
LARGE = json.dumps({"token": "x" * (LIMIT - 100)}).encode()
JSON = {"Content-Type": "application/json"}


@pytest.fixture(autouse=True)
def watchful(monkeypatch):
    monkeypatch.setattr(room, "LOOK_EVERY", 0.02)
    monkeypatch.setattr(connections, "LOOK_EVERY", 0.02)


@pytest.fixture
def app():
    """With routes of the tests' own behind the gate, so that they need no Temporal server."""
    app = create_app(token=TOKEN, auth=by_table(PRINCIPALS), max_body_bytes=LIMIT)

    async def endless():
        while True:
            yield f"data: {'x' * 100_000}\n\n"
            await asyncio.sleep(0)

    async def taken():
        return "Taken."

    async def large():
        return Response(bytes(20_000_000))

    async def stream():
        return EventStream(endless(), app.state.service.streams, "", PRINCIPALS["viewer"])

    app.post("/take")(taken), app.get("/large")(large), app.get("/stream")(stream)
    return app


@pytest.fixture
async def connect():
    """`await connect(url, sent)` opens a connection, with little room for what it doesn't read."""
    with ExitStack() as stack:

        async def connect(url, sent=b""):
            (plug := socket.socket()).setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64_000)
            plug.connect(("127.0.0.1", urlsplit(url).port))
            reader, writer = await asyncio.open_connection(sock=plug)
            stack.callback(lambda: writer.transport.abort())  # It also keeps the writer, which closes when it goes.
            writer.write(sent)
            return reader, writer

        yield connect


@contextmanager
def mounted(app):
    """In a host's app, on a uvicorn that knows nothing of ours."""
    (host := FastAPI()).mount("/agents", app)
    server = uvicorn.Server(uvicorn.Config(host, log_config=None, ws="none", timeout_graceful_shutdown=0.1))
    with serving.listen("127.0.0.1", 0) as listener:
        stopped = background.submit(server.serve([listener]), thread="host")
        try:
            yield f"{serving.url_of(listener)}/agents"
        finally:
            server.should_exit = True
            stopped.result()


def head(url, method, path, token=TOKEN, length=0):
    lines = f"{method} {urlsplit(url).path}{path} HTTP/1.1", "Host: localhost", f"Authorization: Bearer {token}"
    return "\r\n".join([*lines, "Content-Type: application/json", f"Content-Length: {length}", "\r\n"]).encode()


async def gate_of(app, url):
    async with Http(url) as http:
        await http.post("/take")
    layer = app.middleware_stack
    while not isinstance(layer, gate.Gate):
        layer = layer.app
    return layer


async def until(holds):
    await eventually(lambda: asyncio.sleep(0), lambda _: holds())


async def closed(reader):
    """What arrived before the server closed the connection."""
    async with asyncio.timeout(30):
        try:
            return await reader.read()
        except ConnectionError:
            return b""


@pytest.mark.parametrize("served", [running, mounted])
async def test_stalled_uploads_hold_half_the_room_and_lock_nobody_out(served, app, connect, monkeypatch):
    monkeypatch.setattr(room, "SILENCE_IN_A_CROWD", 1_000)
    with served(app) as url:
        incoming = (await gate_of(app, url))._incoming
        stalled = [await connect(url, head(url, "POST", "/take", "acme", LIMIT) + LARGE[:-1]) for _ in range(30)]
        await until(lambda: len(incoming._waiting) == 25)
        assert incoming.used == 5 * LIMIT
        async with Http(url, "acme") as same, Http(url, "globex") as other:
            assert (await same.post("/take", json={})).json() == "Taken."
            assert (await other.post("/take", content=LARGE, headers=JSON)).json() == "Taken."

            monkeypatch.setattr(room, "LONGEST_WAIT", 0.05)
            refused = await same.post("/take", content=LARGE, headers=JSON)
            assert (refused.status_code, refused.headers["retry-after"]) == (503, "5")

        monkeypatch.setattr(room, "SILENCE_IN_A_CROWD", 0.05)
        [first, *_], _ = await asyncio.wait(
            reads := [asyncio.create_task(closed(reader)) for reader, _ in stalled], return_when="FIRST_COMPLETED"
        )
        assert b"while others waited" in first.result()
        for _, writer in stalled:
            writer.close()
        await asyncio.gather(*reads)
        await until(lambda: incoming.used == 0)


async def test_an_upload_arrives_for_as_long_as_it_moves_and_a_trickle_doesnt(app, connect, monkeypatch):
    async def slowly():
        for start in range(0, len(LARGE), 40_000):
            yield LARGE[start : start + 40_000]
            await asyncio.sleep(0.4)

    async def trickle():
        reader, writer = await connect(url, head(url, "POST", "/take", length=LIMIT))
        answer = asyncio.create_task(reader.read(1_000))
        while not (await asyncio.wait([answer], timeout=0.1))[0]:
            writer.write(b" ")
        return answer.result()

    monkeypatch.setattr(room, "GRACE", 1.5)
    with running(app) as url:
        async with Http(url) as http:
            slow, trickled = await asyncio.gather(http.post("/take", content=slowly(), headers=JSON), trickle())
    assert (slow.json(), trickled[:12]) == ("Taken.", b"HTTP/1.1 408")


async def test_each_further_caller_finds_room_and_the_queue_is_bounded(monkeypatch):
    shared = Room(10)
    assert [sum([await shared.take(caller, 1, patience=0) for _ in range(10)]) for caller in "abcd"] == [5, 3, 1, 1]
    monkeypatch.setattr(room, "MOST_WAITING", 3)
    waiting = [asyncio.create_task(shared.take(caller, 1, patience=60)) for caller in "eaaa"]
    assert await waiting[1] is False
    assert (shared.is_wanted_from("c"), shared.is_wanted_from("a")) == (True, True)
    shared.give_back("a", 1)
    assert await waiting[0] is True
    assert (shared.is_wanted_from("c"), shared.is_wanted_from("a")) == (False, True)
    for task in waiting[2:]:
        task.cancel()


async def test_connections_that_send_no_whole_request_are_closed_and_a_stream_that_is_read_isnt(
    app, connect, monkeypatch
):
    with running(app) as url:
        reader, _ = await connect(url, head(url, "GET", "/stream"))
        await reader.readline()
        monkeypatch.setattr(connections, "LONGEST_IDLE", 0.3)
        beginnings = (b"", b"GET /health HT", head(url, "POST", "/take") + b"GET /", head(url, "POST", "/x", "", 9))
        for idle, _ in [await connect(url, each) for each in beginnings]:
            await closed(idle)
        await reader.readexactly(20_000_000)  # More than any buffer on the way holds.
        app.state.service.streams.close()
        while not (await reader.read(10**6)).endswith(b"0\r\n\r\n") and not reader.at_eof():
            pass


async def test_a_full_server_drops_the_connection_that_has_been_silent_longest(app, connect, monkeypatch):
    monkeypatch.setattr(connections, "most_connections", lambda streams: 3)
    monkeypatch.setattr(connections, "LONGEST_IDLE", 1_000)
    with running(app) as url:
        oldest, *_ = [await connect(url) for _ in range(3)]
        async with Http(url) as http:
            assert (await http.post("/take")).json() == "Taken."
        assert await closed(oldest[0]) == b""


@pytest.mark.parametrize("served", [running, mounted])
async def test_a_reader_that_has_stopped_loses_its_stream(served, app, connect, monkeypatch):
    monkeypatch.setattr(sending, "LONGEST_SILENCE", 0.3)
    with served(app) as url:
        reader, _ = await connect(url, head(url, "GET", "/stream"))
        await reader.readline()
        await until(lambda: app.state.service.streams.count == 0)
        await closed(reader)


async def test_answers_that_nobody_reads_are_capped_and_then_dropped(app, connect, monkeypatch):
    monkeypatch.setattr(gate, "FILES_AT_ONCE", 1)
    monkeypatch.setattr(sending, "SHORT_WAIT", 0)
    with running(app) as url:
        outgoing = (await gate_of(app, url))._outgoing
        reader, _ = await connect(url, head(url, "GET", "/large", "acme"))
        await reader.readline()
        async with Http(url, "acme") as same, Http(url, "globex") as other:
            assert (await same.get("/large")).json()["code"] == "unavailable"
            assert len((await other.get("/large")).content) == 20_000_000
        monkeypatch.setattr(sending, "LONGEST_SILENCE", 0.1)
        await until(lambda: outgoing.used == 0)
        assert len(await closed(reader)) < 20_000_000


async def test_no_keep_alive_lands_inside_a_large_event(app, monkeypatch):
    monkeypatch.setattr(streams, "KEEP_ALIVE", 0.001)
    monkeypatch.setattr(sending, "PIECE", 1_000)
    with running(app) as url:
        async with Http(url) as http, http.stream("GET", "/stream") as response:
            lines = response.aiter_lines()
            seen = {await anext(lines) for _ in range(600)}
    assert seen == {"", ": keep-alive", f"data: {'x' * 100_000}"}
