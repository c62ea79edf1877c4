"""What reading costs, counted in requests to a real server."""

import asyncio
import json
import sys
import threading
import zlib
from collections import Counter

import pytest
from temporalio import client as temporal
from temporalio.api.common.v1 import Payload
from temporalio.converter import DataConverter, PayloadCodec

from endstop import AgentConfig, Client, RunStatus, SyncClient, Worker, tool
from endstop.runs.reading import reader, replay
from endstop.runs.reading.cache import SizedCache
from tests.support.provider import call, hang, refusal, say
from tests.support.runs import histories, journal, seen


@tool(approval=True)
def pay(cents: int) -> str:
    return "paid"


desk = AgentConfig(name="desk", model="compat/local", tools=[pay])


class Requests(temporal.Interceptor):
    """Counts describes and queries. After `hold`, the next answer of that kind is kept back until `release`."""

    def __init__(self):
        self.counts, self.hold = Counter(), None
        self.held, self.release = threading.Event(), threading.Event()

    def intercept_client(self, next):
        async def watch(kind, request):
            self.counts[kind] += 1
            answer = await request
            if self.hold == kind:
                self.hold = None
                self.held.set()
                await asyncio.to_thread(self.release.wait, 60)
            return answer

        class Outbound(temporal.OutboundInterceptor):
            async def describe_workflow(self, input):
                return await watch("describe", super().describe_workflow(input))

            async def query_workflow(self, input):
                return await watch("query", super().query_workflow(input))

        return Outbound(next)


class Zip(PayloadCodec):
    async def encode(self, payloads):
        return [Payload(metadata={"encoding": b"zip"}, data=zlib.compress(p.SerializeToString())) for p in payloads]

    async def decode(self, payloads):
        return [Payload.FromString(zlib.decompress(p.data)) for p in payloads]


def variant(client, **changes):
    return Client(temporal.Client(**client.temporal.config() | changes), task_queue=client.task_queue)


@pytest.fixture
def replays(monkeypatch):
    """The id of the run, for each replay."""
    ids, real = [], replay.replay

    async def counted(client, history, interceptors):
        ids.append(history.workflow_id)
        return await real(client, history, interceptors)

    monkeypatch.setattr(replay, "replay", counted)
    return ids


@pytest.fixture
def ended(client, serve, provider):
    async def ended(count):
        provider.script(*[say("Done.")] * count)
        await serve(desk)
        runs = [await client.start(desk, "Go.") for _ in range(count)]
        await asyncio.gather(*(run.result() for run in runs))
        return runs

    return ended


@pytest.fixture
async def waiting(run, provider, monkeypatch):
    monkeypatch.setattr(reader, "QUERY_PATIENCE", 60)
    provider.script(call("pay", cents=5), say("Done."))
    await seen(handle := await run(desk), "asked")
    return handle


async def test_clients_threads_and_loops_share_one_replay(ended, client, replays):
    [run] = await ended(1)
    found = await asyncio.gather(
        *(journal(Client(client.temporal).get(run.id)) for _ in range(50)),
        asyncio.to_thread(asyncio.run, journal(Client(client.temporal).get(run.id))),
        asyncio.to_thread(list, SyncClient(Client(client.temporal)).get(run.id).events()),
    )
    assert found[0]
    assert (found, replays) == ([found[0]] * 52, [run.id])


async def test_another_temporal_client_shares_nothing(ended, client, replays):
    [run] = await ended(1)
    await asyncio.gather(run.transcript(), variant(client).get(run.id).transcript())
    await variant(client).get(run.id).transcript()
    assert replays == [run.id] * 3


async def test_readers_share_describes_and_queries(waiting, client):
    watched = variant(client, interceptors=[requests := Requests()])
    reading = reader.Reader(watched.temporal)
    at = await reading.describe(waiting.id)
    for kind, read in (("describe", lambda: reading.describe(waiting.id)), ("query", lambda: reading.status(at))):
        requests.counts.clear()
        requests.release.clear()
        requests.hold = kind
        reads = asyncio.gather(*(read() for _ in range(50)))
        await asyncio.sleep(0)
        await reader.Reader(client.temporal).describe(waiting.id)  # This is queued behind them all.
        requests.release.set()
        await reads
        assert requests.counts in ({kind: 1}, {"describe": 2})


@pytest.mark.parametrize("kind", ["describe", "query"])
async def test_no_answer_is_older_than_its_callers_signal(waiting, client, kind):
    watched = variant(client, interceptors=[requests := Requests()])
    reading = reader.Reader(watched.temporal)

    async def read():
        at = await reading.describe(waiting.id)
        return at.version if kind == "describe" else (await reading.status(at)).state

    requests.hold = kind
    before = asyncio.create_task(read())
    await asyncio.to_thread(requests.held.wait, 60)
    await waiting.pause()
    after = asyncio.create_task(read())
    await seen(waiting, "paused")
    requests.release.set()
    assert await before != await after


async def test_the_cache_holds_several_runs_up_to_its_limit(ended, replays, monkeypatch):
    runs = await ended(3)
    for run in runs * 2:
        await run.transcript()
    assert replays == [run.id for run in runs]
    replays.clear()
    monkeypatch.setattr(reader, "_replays", SizedCache(1_000))
    for run in runs * 2:
        await run.transcript()
    assert replays == [run.id for run in runs] * 2


async def test_a_replay_serves_all_the_history_that_it_fetched(waiting, client, replays):
    reading = reader.Reader(client.temporal)
    earlier = await reading.describe(waiting.id)
    await waiting.cancel()
    await waiting.result()
    await reading.replay(earlier)
    assert ((await journal(waiting))[-1].cursor, replays) == ((await waiting.status()).cursor, [waiting.id])


async def test_a_replay_from_before_a_termination_does_not_hide_it(waiting, client):
    reading = reader.Reader(client.temporal)
    earlier = await reading.describe(waiting.id)
    await client.temporal.get_workflow_handle(waiting.id).terminate()
    later = await reading.describe(waiting.id)
    views = await asyncio.gather(reading.replay(earlier), reading.replay(later))
    assert [view.status().ending for view in views] == [None, "terminated"]


async def test_only_so_many_replays_run_at_once(ended, monkeypatch):
    runs, real, running, counts = await ended(reader.REPLAYS_AT_ONCE * 2), replay.replay, set(), []
    full = asyncio.Event()

    async def crowded(client, history, interceptors):
        running.add(history.workflow_id)
        counts.append(len(running))
        if len(running) == reader.REPLAYS_AT_ONCE:
            full.set()
        await full.wait()
        view = await real(client, history, interceptors)
        running.remove(history.workflow_id)
        return view

    monkeypatch.setattr(replay, "replay", crowded)
    await asyncio.gather(*(run.transcript() for run in runs))
    assert max(counts) == reader.REPLAYS_AT_ONCE


async def test_each_run_without_a_worker_is_asked_once(client, monkeypatch):
    watched = variant(client, interceptors=[requests := Requests()])
    monkeypatch.setattr(reader, "QUERY_PATIENCE", 0.1)
    monkeypatch.setattr(reader, "time", type("Stopped", (), {"monotonic": lambda: 1.0}))
    runs = [await watched.start(desk, "Go.") for _ in range(2)]
    for run in runs * 2:
        await run.pause()  # The last replay is then out of date.
        assert (await run.status()).state == "paused"
    assert requests.counts["query"] == 2


@pytest.mark.parametrize("codec", [None, Zip()], ids=["plain", "codec"])
@pytest.mark.parametrize("reply", [say("Done."), refusal()], ids=["success", "error"])
async def test_an_ended_runs_status_takes_no_replay(client, provider, worker_options, replays, codec, reply):
    client = variant(client, data_converter=DataConverter(payload_codec=codec))
    provider.script(reply)
    async with Worker(client, [desk], **worker_options):
        result = await (run := await client.start(desk, "Go.")).result()
    status = await run.status()
    assert (status.state, status.ending, await run.pending(), replays) == ("ended", result.ending, [], [])
    reading = reader.Reader(client.temporal)
    assert status == await reading.read(await reading.describe(run.id), RunStatus, "status")
    [history] = await histories(client, run.id)
    [stored] = history.events[-1].workflow_execution_completed_event_attributes.result.payloads
    if codec:
        assert dict(stored.metadata) == {"encoding": b"zip"}
    else:
        assert json.loads(stored.data) == result.model_dump(mode="json") | {
            "final_status": status.model_dump(mode="json")
        }


async def test_a_result_without_a_status_is_replayed(ended, replays, monkeypatch):
    monkeypatch.setattr("endstop.workflows.final_status.attach", lambda result, status: result)
    [run] = await ended(1)
    assert ((await run.status()).ending, replays) == ("success", [run.id])


async def test_a_terminated_run_is_replayed_for_its_status_and_awaits_nothing(waiting, client, replays):
    await client.temporal.get_workflow_handle(waiting.id).terminate()
    assert (await waiting.pending(), replays) == ([], [])
    status = await waiting.status()
    assert (status.ending, status.awaiting, replays) == ("terminated", (), [waiting.id])


@pytest.mark.parametrize("how", ["return", "cancel", "ctrl-c", "sync ctrl-c"])
async def test_a_process_exits_during_a_replay(ended, how, pytestconfig):
    [run] = await ended(1)
    pipe = asyncio.subprocess.PIPE
    command = [sys.executable, "-m", "tests.runs.leaving_reader", run.id, how]
    process = await asyncio.create_subprocess_exec(*command, cwd=pytestconfig.rootpath, stdout=pipe, stderr=pipe)
    try:
        output, errors = await asyncio.wait_for(process.communicate(), 60)
    finally:
        if process.returncode is None:
            process.kill()
    assert (process.returncode, output, errors) == (0, b"left during a replay\n", b"")


async def test_a_codec_and_an_interceptor_are_called_on_their_callers_loop(client, provider, worker_options):
    loops = set()

    class Bound(Zip):
        async def decode(self, payloads):
            loops.add(asyncio.get_running_loop())
            return await super().decode(payloads)

    class Watching(temporal.Interceptor):
        def intercept_client(self, next):
            class Outbound(temporal.OutboundInterceptor):
                async def describe_workflow(self, input):
                    loops.add(asyncio.get_running_loop())
                    return await super().describe_workflow(input)

            return Outbound(next)

    provider.script(call("pay", cents=5), say("Done."))
    service = variant(client, data_converter=DataConverter(payload_codec=Bound()), interceptors=[Watching()])
    async with Worker(variant(client, data_converter=DataConverter(payload_codec=Zip())), [desk], **worker_options):
        run = await service.start(desk, "Go.")
        await run.approve((await seen(run, "asked")).pending.id)
        assert (await run.result()).parsed == (await run.transcript())[-1].text == "Done."
    assert loops == {asyncio.get_running_loop()}


async def test_a_cancel_holds_though_the_worker_lacks_the_clients_codec(client, provider, worker_options):
    provider.script(hang())
    async with Worker(client, [desk], **worker_options):
        run = await client.start(desk, "Go.")
        await provider.until(requests=1)
        await variant(client, data_converter=DataConverter(payload_codec=Zip())).get(run.id).cancel()
        assert (await run.result()).ending == "cancelled"
