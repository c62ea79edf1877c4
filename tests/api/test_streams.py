"""How streams are limited, kept alive and ended."""

import asyncio
import signal

import uvicorn
from fastapi import FastAPI
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import DeleteWorkflowExecutionRequest
from temporalio.service import RetryConfig

from endstop import Client
from endstop.api import create_app, serving, streams
from endstop.runs.reading import patience
from endstop.server import LocalServer
from tests.api.harness import TOKEN, Http, eventually, path_of


async def test_streams_are_counted_kept_alive_and_ended_with_their_life_or_their_run(api, desk, client, monkeypatch):
    monkeypatch.setattr(streams, "KEEP_ALIVE", 0.05)
    operator, acme = (served := api(max_streams=2)).caller(), served.caller("acme")
    path = path_of(id := await acme.start(input="refund"), "/events")
    async with acme.stream("GET", path) as first:
        lines = first.aiter_lines()
        while await anext(lines) != ": keep-alive":
            pass
        assert "your limit" in (await acme.get(path)).json()["detail"]
        async with operator.events(id):
            for full in (await operator.get(path), await operator.get(path_of(id, "/result?wait=1"))):
                assert (full.status_code, full.headers["retry-after"]) == (429, "5")
    await eventually(lambda: asyncio.sleep(0, served.app.state.service.streams.count), lambda count: count == 0)

    asked = await acme.until(id, "asked")
    async with api(max_stream_duration=0.1).caller().events(id, after=asked["cursor"]) as brief:
        assert [event async for event in brief] == []

    async with operator.events(id) as events:
        request = DeleteWorkflowExecutionRequest(
            namespace="default", workflow_execution=WorkflowExecution(workflow_id=id)
        )
        await client.temporal.workflow_service.delete_workflow_execution(request)
        *_, last = [event async for event in events]
    # Temporal terminates a run before it deletes it, and the stream may see that first.
    assert last.get("code") == "not_found" or last.get("ending") == "terminated"


async def test_an_outage_of_temporal_is_a_503_and_ends_a_stream_with_its_cause(api, monkeypatch, tmp_path):
    monkeypatch.setattr(patience, "PATIENCE", 0)
    await (server := LocalServer(tmp_path / "server", ui_port=0)).start()
    try:
        http = api(client=await Client.connect(server.address, retry_config=RetryConfig(max_retries=1))).caller()
        async with http.events(id := await http.start()) as events:
            await server.kill()
            [last] = [event async for event in events]
    finally:
        await server.kill()
    assert (last["type"], last["code"]) == ("stream_error", "unavailable")
    for path in ("/health", "/v1/runs", path_of(id)):
        assert (await http.get(path)).status_code == 503


async def test_a_mounted_apps_streams_dont_hold_up_the_uvicorn_of_its_host(client):
    (outer := FastAPI()).mount("/agents", create_app(client, token=TOKEN))
    server = uvicorn.Server(uvicorn.Config(outer, log_config=None, ws="none"))
    before = signal.signal(signal.SIGTERM, lambda *_: None)  # uvicorn raises the signal again once it has stopped.
    try:
        with serving.listen("127.0.0.1", 0) as listener:
            stopped = asyncio.create_task(server.serve([listener]))
            async with Http(f"{serving.url_of(listener)}/agents") as http, http.events(await http.start()) as events:
                signal.raise_signal(signal.SIGTERM)
                assert [event async for event in events] == []
            await stopped
    finally:
        signal.signal(signal.SIGTERM, before)
