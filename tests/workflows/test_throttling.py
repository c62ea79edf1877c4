"""A server that refuses requests makes runs slower, and nothing else."""

import asyncio

import pytest
from temporalio.service import RetryConfig, RPCError, RPCStatusCode

from endstop import Client, ControlError, Worker
from endstop.server import LocalServer, local
from tests.support.provider import call, say
from tests.support.runs import seen, statuses
from tests.workflows import durable_agents


@pytest.fixture
async def strict_client(tmp_path, monkeypatch):
    """Gives a client of a server with these settings. It has no retries of its own to hide behind."""
    server = LocalServer(tmp_path / "server", ui_port=0)

    async def start(**settings):
        monkeypatch.setattr(
            local, "DYNAMIC_CONFIG", {name.replace("_", "."): value for name, value in settings.items()}
        )
        await server.start()
        return await Client.connect(server.address, retry_config=RetryConfig(max_retries=1))

    yield start
    await server.kill()


async def test_a_throttled_namespace_loses_nothing(strict_client, provider, log):
    provider.respond = lambda request: say("Done.") if request.turns else call("note")
    client = await strict_client(frontend_namespaceRPS="15")
    runs = await asyncio.gather(*(client.start("durable", "Go.") for _ in range(8)))
    handle = client.temporal.get_workflow_handle(runs[0].id)
    refusals = await asyncio.gather(*(handle.describe() for _ in range(100)), return_exceptions=True)
    assert RPCStatusCode.RESOURCE_EXHAUSTED in [each.status for each in refusals if isinstance(each, RPCError)]
    async with Worker(client, [durable_agents.agent]):
        results = await asyncio.gather(*(run.result() for run in runs), runs[0].status(), seen(runs[1], "run_ended"))
    assert [result.parsed for result in results[:8]] == ["Done."] * 8
    assert await asyncio.gather(*map(statuses, runs)) == [["ok"]] * 8
    assert (len(provider.requests), len(log("note"))) == (16, 8)


async def test_a_run_that_has_had_all_its_signals_can_still_be_cancelled(strict_client):
    client = await strict_client(history_maximumSignalsPerExecution="1")
    run = await client.start("durable", "Go.")
    await run.pause()
    with pytest.raises(ControlError, match="all the signals that Temporal allows"):
        await run.resume()
    await run.cancel()
    async with Worker(client, [durable_agents.agent]):
        assert (await run.result()).ending == "cancelled"
