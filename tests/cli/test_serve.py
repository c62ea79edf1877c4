import json
import signal
import socket
from pathlib import Path

import aiohttp

from endstop import AgentConfig
from endstop.server import LocalServer, running_local, stop_local
from endstop.server.ports import free_port
from tests.cli.harness import until
from tests.support.provider import say

SLOW = """
@tool
def slow() -> str:
    "Slow."
    logging.getLogger("shop").info("in a thread", extra={"order": 7})
    Path("began").touch()
    while not Path("go").exists():
        time.sleep(0.02)
    return "finished"

@tool
async def quick() -> str:
    "Quick."
    logging.getLogger("shop").info("in a task")
    return "finished"

model = ScriptedModel(call("quick"), call("slow"), "Done.")
desk = AgentConfig(name="desk", model=model.name, tools=[slow, quick])
"""


async def get(url):
    async with aiohttp.ClientSession() as session, session.get(url) as response:
        return response.status, await response.text()


async def test_a_worker_logs_the_run_id_answers_health_and_drains_on_sigterm(launch, client, agents):
    flags = (
        "--health-port",
        "0",
        "--log-format",
        "json",
        "--heartbeat-timeout",
        "1m",
        "--drain-timeout",
        "2m",
    )
    worker = launch("worker", agents(SLOW), *flags)
    url = (await worker.expect(r"http://127.0.0.1:\d+/health"))[0]
    await worker.expect("Serving desk")
    assert await get(url) == (200, '{"state": "polling"}\n')
    assert (await get(f"{url}y"))[0] == 404
    run = await client.start("desk", "Go.")
    await until(Path("began").exists, lambda: worker.err)

    worker.signal(signal.SIGTERM)
    await worker.expect("Draining")
    assert await get(url) == (503, '{"state": "draining"}\n')
    Path("go").touch()

    outcome = await worker.outcome()
    assert (outcome.status, outcome.out) == (0, "")
    records = [json.loads(line) for line in outcome.err.splitlines()]
    assert [(r["message"], r["run_id"], r.get("order")) for r in records if r["logger"] == "shop"] == [
        ("in a task", run.id, None),
        ("in a thread", run.id, 7),
    ]
    history = await client.temporal.get_workflow_handle(run.id).fetch_history()
    ends = [event.activity_task_completed_event_attributes.result.payloads for event in history.events]
    assert sum(b"finished" in payload.data for payloads in ends for payload in payloads) == 2


async def test_a_health_port_that_is_taken_is_named(cli, agents):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        outcome = await cli("worker", agents(SLOW), "--health-port", str(taken.getsockname()[1]))
    assert outcome.status == 2 and "--health-port" in outcome.err


async def test_a_model_worker_serves_dispatch_with_a_compatible_server(launch, client, provider, run):
    provider.script(say("From the GPU."))
    worker = launch("model-worker", name := client.task_queue, "--max-concurrent-model-calls", "1")
    handle = await run(AgentConfig(name="desk", model=f"dispatch/{name}"))
    assert (await handle.result()).parsed == "From the GPU."
    assert (provider.requests[0].api, provider.requests[0].body["model"]) == ("chat", name)
    worker.signal(signal.SIGINT)
    assert (await worker.outcome()).status == 0


async def test_dev_serves_on_a_local_server_until_that_is_stopped(launch, cli, agents, monkeypatch, tmp_path):
    (tmp_path / "temporal.toml").touch()
    monkeypatch.setenv("TEMPORAL_CONFIG_FILE", str(tmp_path / "temporal.toml"))
    monkeypatch.setenv("ENDSTOP_SERVER_PORT", str(port := free_port()))
    monkeypatch.setenv("ENDSTOP_UI_PORT", str(ui_port := free_port(avoid=[port])))
    try:
        dev = launch("dev", agents("desk = AgentConfig(name='desk', model=ScriptedModel('Hi.').name)"))
        await dev.expect(r"Serving desk[\s\S]*The database is sqlite:///\S*endstop.db")
        id = (await cli("start", "desk", "Go.")).out.strip()
        assert (await cli("result", id)).out == "Hi.\n"
        dev.signal(signal.SIGINT)
        outcome = await dev.outcome()
        assert outcome.status == 0
        assert f"127.0.0.1:{port}" in outcome.out and f"http://127.0.0.1:{ui_port}" in outcome.out
        assert (await cli("server", "stop", "--json")).json == {"stopped": True}
        assert running_local() is None and "isn't running" in (await cli("server", "stop")).out
    finally:
        await stop_local()


async def test_a_worker_that_has_lost_its_server_is_unhealthy(launch, agents, monkeypatch, tmp_path):
    await (server := LocalServer(tmp_path / "server", ui_port=0)).start()
    try:
        monkeypatch.setenv("TEMPORAL_ADDRESS", server.address)
        worker = launch("worker", agents(SLOW), "--health-port", "0")
        url = (await worker.expect(r"http://127.0.0.1:\d+/health"))[0]
        await worker.expect("Serving desk")
    finally:
        await server.kill()
    assert await get(url) == (503, '{"state": "server_unreachable"}\n')


async def test_a_webhook_needs_its_secret(cli, agents):
    source = agents('desk = AgentConfig(name="desk", model="compat/local")')
    refused = await cli("worker", source, "--notify", "http://127.0.0.1:1")
    assert (refused.status, "ENDSTOP_WEBHOOK_SECRET, which isn't set" in refused.err) == (2, True)
