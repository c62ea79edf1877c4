import asyncio
import json
import socket

import aiohttp
import pytest
import uvicorn

TICKET = {"agent": "desk", "input": "Order 1042 arrived cracked.", "context": {"customer": "c7"}}


@pytest.fixture
async def http(example, refund_desk, serve):
    await serve(refund_desk.desk)
    server = uvicorn.Server(uvicorn.Config(example("service").app, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        serving = asyncio.create_task(server.serve([listener]))
        async with aiohttp.ClientSession(f"http://127.0.0.1:{listener.getsockname()[1]}") as session:
            yield session
        server.should_exit = True
        await serving


@pytest.fixture
async def url(http, client):
    """That of a new run, which will wait for an approval."""
    for _ in range(2):
        async with http.post("/runs", json=TICKET | {"id": client.task_queue}) as response:
            assert (response.status, await response.json()) == (202, {"id": client.task_queue})
    return response.headers["Location"]


async def post(http, url, **body):
    async with http.post(url, json=body) as response:
        return response.status


async def stream(http, url, until=None, after=None):
    """The journal's events, each with its id, up to the first of type `until`."""
    events, fields = [], {}
    async with http.get(f"{url}/events", headers={"Last-Event-ID": after} if after else {}) as response:
        assert response.content_type == "text/event-stream"
        async for line in response.content:
            name, _, value = line.decode().strip().partition(": ")
            if name:
                fields[name] = value
            elif "id" in fields:
                events.append(json.loads(fields["data"]) | {"sse_id": fields.pop("id")})
                if fields["event"] == until:
                    break
    return events


async def test_a_run_is_followed_steered_and_approved_across_a_reconnection(http, url):
    before = await stream(http, url, until="asked")
    [item] = (await (await http.get(url)).json())["pending"]
    approve = f"{url}/pending/{item['id']}/approve"
    assert await post(http, f"{url}/steer", text="They prefer store credit.") == 202
    assert await post(http, approve, argumnets={}) == 422
    assert await post(http, f"{url}/pending/unknown/deny") == 409
    assert await post(http, approve, by="supervisor") == 204
    assert await post(http, approve) == 409

    events = before + await stream(http, url, after=before[-1]["sse_id"])
    assert [int(event["sse_id"]) for event in events] == list(range(1, len(events) + 1))
    assert events[-1]["ending"] == "success"
    assert (await (await http.get(url)).json())["result"]["parsed"]["method"] == "store_credit"
    assert (await http.get(f"{url}/events", headers={"Last-Event-ID": events[-1]["sse_id"]})).status == 204


async def test_a_cancelled_run_takes_no_more_steering(http, url):
    assert await post(http, f"{url}/cancel") == 202
    assert (await stream(http, url))[-1]["ending"] == "cancelled"
    assert await post(http, f"{url}/steer", text="Wait.") == 409
    assert (await http.get(f"{url}/events", headers={"Last-Event-ID": "soon"})).status == 422


async def test_unknown_runs_and_bad_requests_have_their_status_codes(http):
    assert (await http.get("/runs/unknown")).status == 404
    assert (await http.get("/runs/unknown/events")).status == 404
    assert await post(http, "/runs/unknown/cancel") == 404
    assert await post(http, "/runs/unknown/steer", text=" ") == 422
    assert await post(http, "/runs", agent="desk", input=" ") == 422
    assert await post(http, "/runs", agent="desk", input="Go.", id="a/b") == 422
