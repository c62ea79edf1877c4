"""Watchers wait for news, and are shown only what the server has committed. Counted in requests to a real server."""

import asyncio
from contextlib import aclosing, suppress

import pytest
from pydantic_core import to_json
from redis.asyncio import Redis
from redis.asyncio.client import PubSub
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest

from endstop import AgentConfig
from endstop.live import board, subscriptions
from endstop.live.valkey import Channel
from endstop.records.beat import Report
from endstop.records.events import Warned
from endstop.runs.reading import follower, history, reader
from tests.runs.test_reads import Requests, desk, variant
from tests.support.calls import until
from tests.support.provider import call, hang, say
from tests.support.runs import histories, item_id, journal, seen

talker = AgentConfig(name="talker", model="compat/local")
AGENTS = [talker]


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """A busy machine must not look like a missing worker or a lost report."""
    monkeypatch.setattr(reader, "QUERY_PATIENCE", 60)
    monkeypatch.setattr("endstop.runs.reading.listening.REPORT_PATIENCE", 60)
    monkeypatch.setattr("endstop.runs.reading.listening.FIRST_REPORT_PATIENCE", 60)


async def through(events, type):
    """The journal's events, up to the next of this type."""
    found = []
    while not found or found[-1].type != type:
        if (event := await anext(events)).type != "text_delta":
            found.append(event)
    return found


@pytest.mark.parametrize("is_long", [False, True], ids=["short", "long"])
async def test_a_message_that_is_sent_and_awaited_takes_two_queries(client, serve, provider, monkeypatch, is_long):
    provider.script(*[say("Hello.", chunks=3, seconds=0.2)] * 2)
    await serve(talker)
    if is_long:
        monkeypatch.setattr(history, "MOST_BYTES_TO_PASS", 0)
    chat = variant(client, interceptors=[requests := Requests()]).conversation(f"{client.task_queue}-c", talker)
    await (await chat.send("Hi.")).result()
    requests.counts.clear()
    assert (await (await chat.send("Again.")).result()).parsed == "Hello."
    assert requests.counts["query"] <= 2


async def test_with_valkey_a_stream_asks_nothing_and_rests_until_a_worker_wakes_it(
    valkey, spawn, client, provider, monkeypatch
):
    provider.script(*[say("Hello.", chunks=3, seconds=0.2)] * 3)
    await spawn(__name__)
    chat = client.conversation(f"{client.task_queue}-c", "talker")
    await (await chat.send("One.")).result()
    watched = variant(client, interceptors=[requests := Requests()]).get(chat.id)
    async with aclosing(watched.events()) as events, Redis.from_url(valkey.url) as redis:
        shown = await through(events, "turn_ended")
        while not await redis.pubsub_channels():
            await asyncio.sleep(0.01)
        requests.counts.clear()
        read_on, rest, is_resting = history.History.read_on, follower._Follower._rest, asyncio.Event()

        async def expired(self):
            """As the server answers after 20 s, once the turn is over."""
            if self.position.open_steps or self.position.last_lull <= max(self.position.last_signal, began):
                return await read_on(self)
            monkeypatch.setattr(history.History, "read_on", read_on)
            return None

        async def rest_for_good(self, seconds):
            is_resting.set()
            await rest(self, 600)

        began = (await client.temporal.get_workflow_handle(chat.id).describe()).history_length
        monkeypatch.setattr(history.History, "read_on", expired)
        monkeypatch.setattr(follower._Follower, "_rest", rest_for_good)
        for text in ("Two.", "Three."):
            await chat.send(text)
            shown += await through(events, "turn_ended")
            await is_resting.wait()
    assert (requests.counts["query"], shown) == (0, await journal(client.get(chat.id)))


async def test_the_streams_of_many_runs_share_a_connection_to_valkey(valkey, serve, client, provider):
    provider.script(*[hang("So far")] * 3)
    await serve(talker)
    runs = [await client.start(talker, "Go.") for _ in range(3)]
    watchers = [asyncio.create_task(seen(run, "run_ended")) for run in runs * 2]
    async with Redis.from_url(valkey.url) as redis:
        while len(await redis.pubsub_channels()) < len(runs):
            await asyncio.sleep(0.01)
        assert len(await redis.client_list("pubsub")) == 1
    await valkey.kill()  # Or a report could be awaited that was never sent.
    await provider.until(requests=3)
    for run in runs:
        await run.cancel()
    await asyncio.gather(*watchers)
    await until(lambda: not any(key[0] is asyncio.get_running_loop() for key in follower._followers))


@pytest.mark.parametrize("request_name", ["connect", "subscribe"])
async def test_the_connection_to_valkey_ends_with_its_last_listener_even_if_the_cancel_is_lost(
    valkey, client, monkeypatch, request_name
):
    real, is_ending = getattr(PubSub, request_name), asyncio.Event()

    async def losing(self, *names):
        """As `asyncio.wait_for` does on Python 3.11, with a cancel that comes as its work ends."""
        await real(self, *names)
        monkeypatch.setattr(PubSub, request_name, real)
        is_ending.set()
        with suppress(asyncio.CancelledError):
            await asyncio.Future()

    async def listen():
        async for _ in subscriptions.listen(valkey.url, Channel(client.temporal, "run", "execution")):
            pass

    monkeypatch.setattr(PubSub, request_name, losing)
    listener = asyncio.create_task(listen())
    await is_ending.wait()
    subscriber = subscriptions._subscribers[asyncio.get_running_loop(), valkey.url]
    listener.cancel()
    await until(subscriber.task.done)


@pytest.mark.parametrize("fate", ["lost", "of another try"])
async def test_only_the_report_of_the_committed_task_is_believed(run, provider, monkeypatch, fate):
    def tell(self, report):
        real, wrong = report(), to_json([Warned(message="Never committed.")]).decode()
        other = Report(task=real.task, began=real.began - 1, after=real.after, through=real.after + 1, events=wrong)
        for hear in board.WATCHERS.of(self._execution) if fate != "lost" else ():
            hear(other)

    monkeypatch.setattr("endstop.activities.temporal.task_reports.TaskReporter._tell", tell)
    provider.script(call("pay", cents=5), say("Done."))
    handle = await run(desk)
    async with aclosing(handle.events()) as events:
        shown = await through(events, "asked")
        await handle.approve(await item_id(handle, "call_1"))
        shown += await through(events, "run_ended")
    await handle.result()
    assert shown == await journal(handle)


async def test_a_long_history_is_followed_from_its_end(run, client, provider, monkeypatch):
    provider.script(call("pay", cents=5))
    await seen(handle := await run(desk), "asked")
    monkeypatch.setattr(history, "MOST_EVENTS_TO_PASS", 0)
    at = await (reading := reader.Reader(variant(client).temporal)).describe(handle.id)
    assert await (feed := history.History(reading, at)).read_on() == []
    assert feed.position.passed >= at.history_length
    monkeypatch.setattr(history.Position, "take", lambda self, events: [event.event_id for event in events])
    await handle.pause()
    assert (await feed.read_on())[0] == feed.position.passed + 1


async def test_a_follower_with_no_long_poll_to_spare_still_hears_all(run, provider, monkeypatch):
    monkeypatch.setattr(follower, "MOST_LONG_POLLS", 0)
    provider.script(say("Done.", seconds=0.3))
    handle = await run(talker)
    assert [event async for event in handle.events() if event.type != "text_delta"] == await journal(handle)


async def test_a_stream_goes_on_through_a_reset_and_ends_with_a_termination(run, client, provider):
    provider.script(call("pay", cents=5))
    handle = await run(desk)
    async with aclosing(handle.events()) as events:
        shown = await through(events, "asked")
        await handle.pause()
        shown += await through(events, "paused")
        [recorded] = await histories(client, handle.id)
        tasks = [each for each in recorded.events if each.HasField("workflow_task_completed_event_attributes")]
        request = ResetWorkflowExecutionRequest(
            namespace="default",
            workflow_execution=WorkflowExecution(workflow_id=handle.id),
            workflow_task_finish_event_id=tasks[-1].event_id,
            request_id="reset",
        )
        await client.temporal.workflow_service.reset_workflow_execution(request)
        await handle.resume()
        shown += await through(events, "resumed")
        await client.temporal.get_workflow_handle(handle.id).terminate()
        shown += [event async for event in events]
    # The task that was done again has a new time.
    assert [(each.cursor, each.type) for each in shown] == [(each.cursor, each.type) for each in await journal(handle)]
    assert shown[-1].ending == "terminated"
