"""Real runs, and what their receivers are told. Only the model is scripted."""

import asyncio
import logging
import threading
import uuid

import pytest
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest
from temporalio.worker import Worker as TemporalWorker

from endstop import AgentConfig, ConfigError, EndstopPlugin, Webhook, Worker
from endstop.client import reader_of
from endstop.database import notification_tables, tables
from endstop.notifications import delivery, tries
from tests.database import shop as agents
from tests.database.marks import on_postgres, on_sqlite
from tests.database.shop import shop
from tests.support.calls import until
from tests.support.databases import archived, dump, eventually, rows
from tests.support.provider import call, http_error, say
from tests.support.receiver import SECRET, receiving
from tests.support.runs import histories, seen
from tests.test_docs import ROOT, blocks

clerk = AgentConfig(name="clerk", model="compat/local", tools=[agents.refund])
lead = AgentConfig(name="lead", model="compat/local", tools=[agents.charge, clerk.as_tool()])


@pytest.fixture(autouse=True)
def quick_tries(monkeypatch):
    monkeypatch.setattr(tries, "FIRST_PAUSE", 0.01)
    monkeypatch.setattr(delivery, "LAST_PATIENCE", 0.5)


def gist(told):
    """Of a `Notification` or its JSON."""
    told = dict(told)
    detail = told["item_kind"] or told["decision"] or told["ending"]
    return " ".join([told["run_id"], told["kind"], *told["message_ids"], told["type"], detail])


async def told_in_all(client):
    """Each notification that there is, once all have been delivered."""

    async def delivered():
        found = await rows(client, notification_tables.notifications)
        return not any(row.due_at for row in found) and found

    return await eventually(delivered)


async def test_each_item_and_ending_reaches_a_flaky_receiver_and_a_function_that_reads_the_run_at_once(
    client, serve, provider, quick_sweeps, database_url, request, caplog, monkeypatch
):
    caplog.set_level(logging.INFO)
    heard, read, threads = [], [], set()

    async def decide(told):
        heard.append(told)
        run = client.get(told.run_id)
        if told.type == "asked":
            read.append(told.item_id in [item.id for item in await run.pending()])
            await run.approve(told.item_id, by="hidden person")
        elif told.type == "ended":
            ended = client.conversation(run.id, lead).turn(told.message_ids[0]) if told.kind == "turn" else run
            read.append((await ended.status()).ending == told.ending)

    def fail_once(told):
        threads.add(threading.current_thread())
        if len(threads) == 1:
            raise RuntimeError("The chat service is away.")

    provider.script(call("charge", cents=1), call("clerk", task="hidden"), call("refund", cents=2), say("Below."))
    provider.script(say("hidden answer"), say("Rehearsed."), say("Hello."), http_error(401))
    async with receiving(lambda earlier: 503 if earlier < 2 else 200) as flaky:
        webhook = Webhook(flaky.url.replace("//", "//me:hidden@") + "/hidden", secret=SECRET, on=["asked", "ended"])
        worker = await serve(lead, notify=[webhook, decide, fail_once], max_history_events=40)
        run = await client.start(lead, "hidden task", id="order.2", labels={"tenant": "acme"})
        await run.result()
        assert len(await histories(client, run.id)) > 1  # To continue as new is no ending.
        await (rehearsal := await run.fork(step=3)).result()
        await run.undo()
        chat = client.conversation("chat", lead)
        for id in "ab":
            await (await chat.send("hidden message", id=id)).result()
        await chat.close()
        await client.get("chat").result()
        await archived(client, run.id, "order.2/call_2", rehearsal.id, "order.2/undo", "chat")
        stored = await told_in_all(client)
        await worker.__aexit__()

    expected = [
        "chat conversation ended llm_permanent_error",
        "chat turn a ended success",
        "chat turn b ended llm_permanent_error",
        "order.2 run asked approval",
        "order.2 run ended success",
        "order.2 run settled approved",
        "order.2/undo undo ended success",
    ]
    assert sorted(map(gist, heard)) == expected
    assert read == [True] * 6
    assert sorted(map(gist, flaky.taken)) == [each for each in expected if "settled" not in each]
    assert (len(flaky.posts), len({post.body for post in flaky.posts}), len(stored)) == (18, 6, 6 + 7 + 7)
    assert all(post.is_signed_with(SECRET) and post.json["id"] == post.headers["webhook-id"] for post in flaky.posts)
    monkeypatch.setenv("ENDSTOP_WEBHOOK_SECRET", SECRET)
    exec(blocks(ROOT / "docs/notifications.md", "python")[1], guide := {})
    assert gist(guide["read_post"](flaky.posts[0].body, flaky.posts[0].headers)) == gist(flaky.posts[0].json)
    [asked] = [each for each in heard if each.type == "asked"]
    assert (asked.agent, asked.labels, asked.item_id[:14]) == ("lead", {"tenant": "acme"}, "call_2.call_1-")
    assert (len(threads), threading.current_thread() in threads) == (8, False)
    assert not any(b"hidden" in post.body for post in flaky.posts)
    assert "hidden" not in caplog.text
    everything = dump(database_url, "postgres" in database_url and request.getfixturevalue("postgres"))
    assert not [each for each in ("/hidden", "me:hidden", SECRET[6:], "service is away") if each.encode() in everything]


@on_sqlite
async def test_a_receiver_hears_what_ended_while_its_workers_were_down_and_nothing_from_before_it_came(
    client, serve, provider, quick_sweeps
):
    heard, elsewhere = [], []
    await client.start(clerk, "Go.", id="before")
    await client.temporal.get_workflow_handle("before").terminate()
    provider.script(*[call("refund", cents=2)] * 3)
    worker = await serve(clerk, notify=[heard.append])
    for id in ("terminated", "reset"):
        await seen(await client.start(clerk, "Go.", id=id), "asked")
    chat = client.conversation("chat", clerk)
    await seen(await chat.send("Go.", id="running"), "asked")
    await chat.send("And then?", id="waiting")
    await until(lambda: len(heard) == 3)
    await worker.__aexit__()

    await client.start(clerk, "Go.", id="unseen")
    for id in ("terminated", "chat", "unseen"):
        await client.temporal.get_workflow_handle(id).terminate()
    history = await client.temporal.get_workflow_handle("reset").fetch_history()
    last = [each for each in history.events if each.HasField("workflow_task_completed_event_attributes")][-1]
    replaced = (await reader_of(client).describe("reset")).id
    resetting = ResetWorkflowExecutionRequest(
        namespace=client.temporal.namespace,
        workflow_execution=WorkflowExecution(workflow_id="reset"),
        workflow_task_finish_event_id=last.event_id,
        request_id=str(uuid.uuid4()),
    )
    await client.temporal.workflow_service.reset_workflow_execution(resetting)

    async def has_the_replaced_one():
        return any(row.id == replaced and row.snapshot for row in await rows(client, tables.executions))

    async with Worker(client, [], task_queue="tools", notify=[elsewhere.append]):  # It has the same name.
        await archived(client, "before", "terminated", "chat", "unseen")
        await eventually(has_the_replaced_one)
    assert (len(heard), elsewhere) == (3, [])
    plugin = EndstopPlugin([clerk], notify=[heard.append])
    async with TemporalWorker(client.temporal, task_queue=client.task_queue, plugins=[plugin], build_id="test"):
        await told_in_all(client)
    assert sorted({gist(each) for each in heard[3:]} - {"reset run asked approval"}) == [
        "chat conversation ended terminated",
        "chat conversation settled withdrawn",
        "chat turn running ended terminated",
        "chat turn waiting ended terminated",
        "terminated run ended terminated",
        "terminated run settled withdrawn",
        "unseen run ended terminated",
    ]
    turn = next(each for each in heard if each.message_ids == ("waiting",))
    assert (await chat.turn("waiting").result()).ending == turn.ending


@on_postgres
async def test_a_worker_that_starts_with_its_database_away_tells_all_and_a_receiver_that_hangs_holds_up_nothing(
    client, serve, provider, quick_sweeps, postgres, monkeypatch
):
    monkeypatch.setattr(delivery, "AT_ONCE", 1)
    heard, let_go = [], threading.Event()
    provider.script(say("One."), say("Two."))
    async with receiving(lambda _: None) as silent, receiving(lambda _: 410) as gone:
        await asyncio.to_thread(postgres.stop)
        named = Webhook(gone.url, secret=SECRET, name="crm")
        stuck = [Webhook(silent.url, secret=SECRET), lambda _: let_go.wait()]
        worker = await serve(shop, notify=[*stuck, named, heard.append])
        await (await client.start(shop, "Go.", id="in-outage")).result()
        await asyncio.to_thread(postgres.start)
        await until(lambda: heard and silent.posts)
        await (await client.start(shop, "Go.", id="after")).result()
        await until(lambda: len(heard) == len(gone.posts) == 2)
        await worker.__aexit__()
        let_go.set()
        assert ([each.run_id for each in heard], len(silent.posts)) == (["in-outage", "after"], 1)
        failed = [each async for each in client.failed_notifications()]
        assert [(each.receiver, each.tries, each.next_try_at) for each in failed] == [("crm", 1, None)] * 2

        silent.answer = lambda _: 200
        await serve(notify=[stuck[0], Webhook(f"{silent.url}/moved", secret=SECRET, name="crm")])
        assert await client.resend_notifications(receiver="crm") == 2
        await until(lambda: len(silent.taken) == 4)
    assert {post.body for post in silent.posts if post.path == "/moved"} == {post.body for post in gone.posts}


@on_sqlite
async def test_a_worker_that_stops_just_after_a_run_still_tells_of_it(client, provider, no_sweeps, monkeypatch):
    monkeypatch.setattr(delivery, "LAST_PATIENCE", 30)
    heard = []
    provider.script(say("Done."))
    async with Worker(client, [shop], notify=[heard.append]):
        await (await client.start(shop, "Go.", id="last")).result()
    assert list(map(gist, heard)) == ["last run ended success"]


async def test_with_no_database_notifications_are_refused(endstop_client):
    client = endstop_client
    with pytest.raises(ConfigError, match=r"`notify` needs a database\. Set ENDSTOP_DATABASE_URL"):
        await Worker(client, [], notify=[print]).__aenter__()
    with pytest.raises(ConfigError, match="needs a database"):
        await anext(client.failed_notifications())
    with pytest.raises(ConfigError, match="needs a database"):
        await client.resend_notifications()
    with pytest.raises(ConfigError, match="A model worker has no runs"):
        Worker.for_model(client, "local", "compat/local", notify=[print])
