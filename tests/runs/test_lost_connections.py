"""Temporal closes each connection after five minutes, which may lose a request. The model is scripted."""

import asyncio
from contextlib import suppress
from datetime import timedelta

import pytest
from temporalio.api.workflowservice.v1 import GetSystemInfoRequest
from temporalio.converter import DataConverter
from temporalio.service import RetryConfig, RPCError

from endstop import Client, CodecError, ServerError, Worker
from endstop.api import create_app
from endstop.cli.health import Health
from endstop.runs.finding.attributes import registered
from endstop.runs.handles.deciding import awaiting_worker
from endstop.runs.reading.patience import THROTTLED, has_status, is_reachable
from endstop.runs.reading.reader import Reader
from endstop.runs.starting.plain_text import HAS_CODEC, pollers
from endstop.server import LocalServer, connect, local
from endstop.testing.namespaces import new_namespace
from tests.api import agents
from tests.api.harness import TOKEN, Http, eventually, running
from tests.runs.test_reads import Zip
from tests.support.runs import seen


class Cable:
    """Relays to the server, and closes the connection in place of each of the next `cuts` things that it is sent."""

    def __init__(self, address):
        self.cuts, self._address, self._writers = 0, address.rsplit(":", 1), []

    async def relay(self, from_client, to_client):
        from_server, to_server = await asyncio.open_connection(*self._address)
        self._writers += [to_client, to_server]
        await asyncio.gather(self._copy(from_client, to_server, may_cut=True), self._copy(from_server, to_client))

    async def _copy(self, source, target, may_cut=False):
        with suppress(ConnectionError):
            while data := await source.read(65_536):
                # Smaller than this are HTTP/2's own frames, such as a ping, whose loss no caller would notice.
                if may_cut and self.cuts and len(data) > 25:
                    self.cuts -= 1
                    break
                target.write(data)
        target.close()

    def close(self):
        for writer in self._writers:
            writer.close()


@pytest.fixture(autouse=True)
def patient_probes(monkeypatch):
    """A busy test machine must not look like a server that is away."""
    monkeypatch.setattr("endstop.runs.reading.patience.PROBE_TIMEOUT", timedelta(seconds=60))


@pytest.fixture
async def cable(client):
    cable = Cable(client.temporal.service_client.config.target_host)
    server = await asyncio.start_server(cable.relay, "127.0.0.1")
    cable.address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
    yield cable
    server.close()
    cable.close()


@pytest.fixture
async def far(client, cable):
    """A client at the other end of the cable."""
    return await Client.connect(cable.address, task_queue=client.task_queue)


@pytest.fixture
async def hasty(client, cable):
    """It gives a request up after two tries, and not after ten seconds."""
    twice = RetryConfig(max_retries=2, initial_interval_millis=1)
    return await Client.connect(cable.address, task_queue=client.task_queue, retry_config=twice)


@pytest.fixture
async def workers_with_a_codec(client):
    address = client.temporal.service_client.config.target_host
    own = await Client.connect(address, task_queue=client.task_queue, data_converter=DataConverter(payload_codec=Zip()))
    async with Worker(own, [agents.desk()], drain_timeout=0.1):
        await eventually(lambda: pollers(client.temporal, client.task_queue), bool)
        yield


@pytest.mark.parametrize("cuts", [1, 4], ids=["one lost request", "a short outage"])
async def test_no_plain_text_gets_past_a_check_that_was_lost(far, cable, workers_with_a_codec, cuts):
    cable.cuts = cuts
    with pytest.raises(CodecError, match="would be stored as plain text"):
        await far.start("desk", "A secret.")
    assert cable.cuts == 0


async def test_a_start_fails_if_the_server_stays_away_for_the_check(hasty, cable):
    cable.cuts = 2
    with pytest.raises(ServerError, match="can't be reached to describe the task queue"):
        await hasty.start("desk", "A secret.")


async def test_an_outage_is_not_taken_for_a_namespace_without_search_attributes(hasty, cable):
    cable.cuts = 100
    with pytest.raises(ServerError, match="can't be reached to count runs"):
        await registered(hasty.temporal)


async def test_a_workers_health_check_passes(far, cable):
    class Idle:
        is_running = True

        def _problems(self):
            return []

    (health := Health()).started(far, Idle())
    cable.cuts = 1
    assert (await health.report(), cable.cuts) == ({"state": "polling"}, 0)
    cable.cuts = 100
    assert await health.report() == {"state": "server_unreachable"}


@pytest.mark.slow
async def test_a_server_that_throttles_is_reachable(tmp_path, monkeypatch):
    monkeypatch.setitem(local.DYNAMIC_CONFIG, "frontend.rps", "10")
    await (server := LocalServer(tmp_path / "server", ui_port=0)).start()
    try:
        temporal = await connect(target_host=server.address, lazy=True)
        answers = []
        while not any(isinstance(each, RPCError) and has_status(each, THROTTLED) for each in answers):
            plain = (temporal.workflow_service.get_system_info(GetSystemInfoRequest()) for _ in range(50))
            probes = (is_reachable(temporal) for _ in range(50))
            answers = await asyncio.gather(*plain, *probes, return_exceptions=True)
            assert answers[50:] == [True] * 50
    finally:
        await server.kill()


async def test_the_apis_health_check_passes(far, cable):
    with running(create_app(far, token=TOKEN)) as url:
        async with Http(url) as http:
            cable.cuts = 1
            assert (await http.ok("GET", "/health"), cable.cuts) == ({"state": "serving"}, 0)


async def test_the_workers_of_a_queue_are_listed(far, cable, workers_with_a_codec):
    cable.cuts = 1
    [worker] = await pollers(far.temporal, far.task_queue)
    assert (worker.endswith(HAS_CODEC), cable.cuts) == (True, 0)


async def test_a_decision_that_awaits_a_worker_is_found(client, far, cable):
    async with Worker(client, [agents.desk()], drain_timeout=0.1):
        asked = await seen(run := await client.start("desk", "refund"), "asked")
    await run.approve(asked.pending.id, by="ann")
    at = await (reader := Reader(far.temporal)).describe(run.id)
    cable.cuts = 1
    assert [given.by for given in (await awaiting_worker(reader, at)).values()] == ["ann"]
    assert cable.cuts == 0


async def test_a_test_gets_its_namespace(far, cable):
    cable.cuts = 1
    namespace = await new_namespace(far.temporal)
    assert ((await Client.connect(cable.address, namespace=namespace)).temporal.namespace, cable.cuts) == (namespace, 0)
