"""A server that refuses requests makes runs slower, and nothing else."""

import asyncio

import pytest
from temporalio.service import RetryConfig, RPCError, RPCStatusCode

from endstop import AgentConfig, Client, ControlError, ServerError, Worker
from endstop.activities.temporal import host
from endstop.runs.reading import patience
from endstop.server import LocalServer, local
from tests.support.provider import call, say
from tests.support.runs import histories, journal, seen, statuses
from tests.workflows import durable_agents

pytestmark = pytest.mark.slow

THROTTLE = RPCStatusCode.RESOURCE_EXHAUSTED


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


def refuse(monkeypatch, client, name, *statuses, after_sending=False):
    """The next requests of this kind fail with these statuses. Gives those that are yet to come."""
    service, left = client.temporal.workflow_service, list(statuses)
    send = getattr(service, name)

    async def refusing(*args, **options):
        if not left:
            return await send(*args, **options)
        if after_sending:
            await send(*args, **options)
        raise RPCError("Not now.", left.pop(0), b"")

    monkeypatch.setattr(service, name, refusing)
    return left


async def test_steering_whose_answer_was_lost_is_taken_once(client, monkeypatch):
    run = await client.start("durable", "Go.")
    # The SDK reports only its last try, and an earlier one may have got through.
    left = refuse(monkeypatch, client, "signal_workflow_execution", THROTTLE, after_sending=True)
    await run.steer("Be brief.")
    [history] = await histories(client, run.id)
    assert (left, sum(each.HasField("workflow_execution_signaled_event_attributes") for each in history.events)) == (
        [],
        1,
    )


async def test_only_a_caller_that_expects_an_answer_gives_up_on_throttling(run, client, provider, monkeypatch):
    provider.script(say("Done."))
    handle = await run(AgentConfig(name="a", model="compat/local"))
    monkeypatch.setattr(patience, "PATIENCE", 0)
    left = refuse(monkeypatch, client, "describe_workflow_execution", *[THROTTLE] * 3)
    with pytest.raises(ServerError, match="Not now"):
        await handle.status()
    assert ((await handle.result()).parsed, left) == ("Done.", [])


async def test_a_step_outlasts_an_outage_while_it_reads_its_transcript(run, client, provider, monkeypatch):
    provider.script(say("Done."))
    monkeypatch.setattr(host, "LOCAL_RUNS", {})
    left = refuse(monkeypatch, client, "query_workflow", RPCStatusCode.UNAVAILABLE, RPCStatusCode.FAILED_PRECONDITION)
    handle = await run(AgentConfig(name="a", model="compat/local"))
    assert ((await handle.result()).parsed, left, await journal(handle, "model_failed")) == ("Done.", [], [])
    assert len(await journal(handle, "model_started")) == 1


async def test_a_client_connects_to_a_throttled_namespace(strict_client):
    client = await strict_client(frontend_namespaceRPS="2")
    address = client.temporal.service_client.config.target_host
    clients = await asyncio.gather(*(Client.connect(address) for _ in range(30)))
    assert {each.temporal.namespace for each in clients} == {"default"}
