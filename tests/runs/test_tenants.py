"""Labels, usage, the inbox and cancelling by label, with and without search attributes. The model is scripted."""

import asyncio
import uuid
from datetime import UTC, datetime, timedelta

import pytest
from temporalio.api.enums.v1 import IndexedValueType
from temporalio.api.operatorservice.v1 import AddSearchAttributesRequest
from temporalio.api.workflowservice.v1 import RegisterNamespaceRequest
from temporalio.converter import DataConverter

from endstop import AgentConfig, Client, ConfigError, Price, Usage, Worker, tool
from endstop.client import reader_of
from endstop.runs.finding import filters, listing, paging, scans
from endstop.runs.reading import replay
from endstop.runs.reading.reader import Reader
from endstop.server import SEARCH_ATTRIBUTES
from tests.runs.test_reads import Zip, variant
from tests.support.provider import call, hang, refusal, say
from tests.support.runs import histories, seen

MODEL = "anthropic/claude-sonnet-4-5"


@tool(approval=True)
def pay(note: str) -> str:
    return "paid"


@tool
def look() -> str:
    return "seen"


clerk = AgentConfig(name="clerk", model=MODEL, tools=[pay, look], prices={MODEL: Price(input=3, output=15)})
boss = clerk.with_(name="boss", tools=[clerk.as_tool(description="Ask the clerk.")])


def respond(request):
    """The task says what to do."""
    task = request.user_texts[-1]
    if request.results and len(request.results) >= len(request.user_texts):
        return say("Done.")
    verb, _, rest = task.partition(" ")
    return {
        "pass": call("clerk", task=rest),
        "pay": call("pay", note=rest * (20_000 if rest == "!" else 1)),
        "look": call("look"),
        "hang": hang(),
        "refuse": refusal(),
    }.get(verb, say("Done."))


async def settles(read, expected):
    """A listing follows the runs a moment later."""
    for _ in range(600):
        if (found := await read()) == expected:
            return
        await asyncio.sleep(0.1)
    assert found == expected


@pytest.fixture
def tenant(provider):
    provider.respond = respond
    return f"t{uuid.uuid4().hex[:8]}"


@pytest.fixture(params=["registered", "the release's", "none"])
async def anywhere(request, client):
    """A client of a namespace with all our search attributes, with those of the first release, or with none."""
    if request.param == "registered":
        return client
    name = f"plain-{uuid.uuid4().hex[:8]}"
    await client.temporal.workflow_service.register_namespace(
        RegisterNamespaceRequest(namespace=name, workflow_execution_retention_period={"seconds": 86_400})
    )
    client = await Client.connect(namespace=name)
    if request.param != "none":
        attributes = dict.fromkeys(SEARCH_ATTRIBUTES, IndexedValueType.INDEXED_VALUE_TYPE_KEYWORD)
        await client.temporal.operator_service.add_search_attributes(
            AddSearchAttributesRequest(namespace=name, search_attributes=attributes)
        )
        await settles(lambda: listing.registered(client.temporal), (True, False))
    return client


def ids(client, **filters):
    async def read():
        return {run.id async for run in client.list(**filters)}

    return read


def inbox(client, **filters):
    async def read():
        return sorted([(item.run_id, item.call_id) async for item in client.pending(**filters)])

    return read


async def test_a_tenants_runs_are_found_counted_and_cancelled_with_no_replay(anywhere, tenant, monkeypatch):
    client, ours, began = anywhere, {"tenant": tenant}, datetime.now(UTC)
    # A query compares words, and is itself text.
    others = [{"tenant": tenant.upper()}, {"tenant": f"{tenant}-2"}, {"tenant": f"{tenant}' OR 1=1 \\ \"é"}]
    async with Worker(client, [boss, clerk], drain_timeout=0.1):
        done = await client.start(boss, "pass look", labels=ours | {"plan": "pro"})
        refused = await client.start(clerk, "refuse", labels=ours)
        asking = await client.start(boss, "pass pay 5", labels=ours)
        paused = await client.start(clerk, "pay 6", labels=ours)
        strangers = [await client.start(clerk, "pay 7", labels=labels) for labels in others]
        results = [await done.result(), await refused.result()]
        for run in (asking, paused, *strangers):
            await seen(run, "asked")
        await paused.pause()
        await settles(ids(client, labels=ours, state="paused"), {paused.id})
        spent = [(await client.get(id).status()).usage for id in (asking.id, f"{asking.id}/call_1", paused.id)]

    with monkeypatch.context() as patch:
        patch.delattr(replay, "replay")
        patch.delattr(Reader, "read")
        everything = {done.id, f"{done.id}/call_1", refused.id, asking.id, f"{asking.id}/call_1", paused.id}
        await settles(ids(client, labels=ours), everything)
        await settles(ids(client, labels=ours, state="ended"), {done.id, f"{done.id}/call_1", refused.id})
        await settles(inbox(client, labels=ours), sorted([(asking.id, "call_1.call_1"), (paused.id, "call_1")]))
        for run, labels in zip(strangers, others, strict=True):
            await settles(inbox(client, labels=labels), [(run.id, "call_1")])
        [item] = [item async for item in client.pending(labels=ours, agent="boss")]
        assert (item.agent, item.run_agent, item.arguments, item.labels) == ("clerk", "boss", {"note": "5"}, ours)
        assert [item.run_id async for item in client.pending(labels=ours) if item.is_paused] == [paused.id]
        assert began < item.asked_at < datetime.now(UTC)

        rows = {run.id: run async for run in client.list(labels=ours | {"plan": "pro"})}
        assert {id: run.parent_id for id, run in rows.items()} == {done.id: None, f"{done.id}/call_1": done.id}
        assert rows[done.id].usage == results[0].usage
        assert await done.summary() == rows[done.id]
        at = (await refused.summary()).started_at
        assert await ids(client, labels=ours, since=at, until=at + timedelta(microseconds=1))() == {refused.id}
        assert refused.id not in await ids(client, labels=ours, until=at)()

        [row] = await client.usage(by="tenant", labels=ours)
        total = sum([*spent, *(result.usage for result in results)], Usage())
        assert (row.group, row.runs, row.sub_runs, row.endings) == (tenant, 4, 2, {"success": 1, "refused": 1})
        # A parent that waits has told what it had spent by then.
        assert (row.usage.llm_calls, row.usage.total_tokens) == (total.llm_calls, total.total_tokens)
        assert row.usage.cost_usd == pytest.approx(total.cost_usd) != 0
        by_agent = await client.usage(by="agent", labels={"tenant": tenant, "plan": "pro"})
        assert [(row.group, row.usage.llm_calls) for row in by_agent] == [("boss", 2), ("clerk", 2)]

        assert set(await client.cancel(labels=ours)) == {asking.id, paused.id}
    async with Worker(client, [boss, clerk], drain_timeout=0.1):
        assert [(await run.result()).ending for run in (asking, paused)] == ["cancelled"] * 2
        await settles(inbox(client, labels=ours), [])
        assert [(await run.status()).state for run in strangers] == ["needs_approval"] * 3


async def test_a_conversation_keeps_its_labels_and_usage_when_it_continues_as_new(client, serve, tenant):
    await serve(boss, max_history_events=20)
    chat, labels = client.conversation(tenant, boss, labels={"tenant": tenant}, priority=1), {"tenant": tenant}
    results = [await (await chat.send("pass look")).result() for _ in range(2)]
    total = sum((result.usage for result in results), Usage())

    async def spent():
        return [(row.runs, row.sub_runs, row.usage.total_tokens) for row in await client.usage(labels=labels)]

    await settles(spent, [(1, 2, total.total_tokens)])
    summary = await client.get(tenant).summary()
    assert (summary.kind, summary.labels, summary.usage.llm_calls) == ("conversation", labels, 8)
    found = await histories(client, tenant)
    assert len(found) > 1
    starts = [each.events[0].workflow_execution_started_event_attributes for each in found]
    assert {(start.priority.priority_key, start.priority.fairness_key) for start in starts} == {(1, tenant)}

    turns = [await chat.send("hang"), await chat.send("hang")]
    await settles(ids(client, labels=labels, state="running"), {tenant})
    assert await client.cancel(labels=labels) == [tenant]
    assert [(await turn.result()).ending for turn in turns] == ["cancelled"] * 2
    assert (await chat.status()).state == "idle"


async def test_sub_agents_retries_forks_and_undos_inherit_labels_and_priority(client, serve, tenant):
    await serve(boss)
    labels = {"tenant": tenant * 20}
    run = await client.start(boss, "pass pay 1", labels=labels, priority=2)
    await seen(run, "asked")
    await run.cancel()
    await run.result()
    await run.undo()
    others = [await run.retry(), await run.fork(), client.get(f"{run.id}/call_1"), client.get(f"{run.id}/undo")]
    places = set()
    for other in (run, *others):
        assert (await other.summary()).labels == labels
        place = (await client.temporal.get_workflow_handle(other.id).describe()).raw_info.priority
        places.add((place.priority_key, len(place.fairness_key)))
    assert places == {(2, 16)}
    assert [(await other.summary()).parent_id for other in others] == [None, None, run.id, None]


async def test_an_id_never_gives_another_tenants_run_and_a_follow_up_stays_the_tenants(client, serve, tenant):
    await serve(clerk)
    labels, chat = {"tenant": tenant}, f"{tenant}-chat"
    await (await client.start(clerk, "Go.", id=tenant, labels=labels)).result()
    await client.conversation(chat, clerk, labels=labels).send("Go.")
    with pytest.raises(ConfigError, match="label 'tenant' differs"):
        await client.start(clerk, "Go.", id=tenant, labels={"tenant": "other"})
    with pytest.raises(ConfigError, match="label 'tenant' differs"):
        await client.conversation(chat, clerk, labels={"tenant": "other"}).send("Go.")
    assert (await client.start(clerk, "Go.", id=tenant, labels=labels)).id == tenant
    follow_up = await client.start(clerk, "More.", after=tenant, labels={"plan": "pro"})
    assert (await follow_up.summary()).labels == labels | {"plan": "pro"}


async def test_an_item_too_large_for_the_memo_is_read_from_its_run(client, run, tenant):
    handle = await run(clerk, "pay !", labels={"tenant": tenant})
    await settles(inbox(client, labels={"tenant": tenant}), [(handle.id, "call_1")])
    [item] = [item async for item in client.pending(labels={"tenant": tenant})]
    assert item.arguments == {"note": "!" * 20_000}
    assert (await client.temporal.get_workflow_handle(handle.id).describe()).raw_info.memo.ByteSize() < 1_000


async def test_a_start_from_another_language_has_labels(client, serve, tenant):
    await serve(clerk)
    for id, labels in ((tenant, {"tenant": tenant}), (f"{tenant}-bad", {"no spaces": "x"})):
        input = {"agent": "clerk", "input": "Go.", "labels": labels}
        await client.temporal.start_workflow("AgentRun", input, id=id, task_queue=client.task_queue)
    await settles(ids(client, labels={"tenant": tenant}, ending="success"), {tenant})
    assert "A label's name is" in (await client.get(f"{tenant}-bad").result()).error.message


async def test_an_encrypted_run_is_listed_as_far_as_it_can_be_read(client, tenant, caplog):
    secret, labels = variant(client, data_converter=DataConverter(payload_codec=Zip())), {"tenant": tenant}
    async with Worker(secret, [clerk]):
        run = await secret.start(clerk, "pay 1", labels=labels)
        await settles(inbox(secret, labels=labels), [(run.id, "call_1")])
    [row] = [row async for row in client.list(labels=labels)]
    assert (row.agent, row.state, row.usage, row.is_readable) == ("clerk", "needs_approval", None, False)
    assert [(row.runs, row.unknown) for row in await client.usage(labels=labels)] == [(1, 1)]
    assert await inbox(client, labels=labels)() == []
    assert "may await a person" in caplog.text


async def test_pages_have_each_run_once(client, tenant, monkeypatch):
    monkeypatch.setattr(scans, "PAGE", 4)
    started = {(await client.start("clerk", "Go.", labels={"tenant": tenant})).id for _ in range(9)}
    await settles(ids(client, labels={"tenant": tenant}), started)
    wanted = filters.Filter(labels={"tenant": tenant})
    for limit in (1, 3, 4, 5, 9):
        rows, cursor = await paging.page(reader_of(client), wanted, limit, None)
        while cursor:
            more, cursor = await paging.page(reader_of(client), wanted, limit, cursor)
            assert 0 < len(more) <= limit
            rows += more
        assert sorted(row.id for row in rows) == sorted(started)
    for cursor in ("nonsense", "AAAA.0.0123456789abcdef"):
        with pytest.raises(ConfigError):
            await paging.page(reader_of(client), wanted, 1, cursor)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"labels": ["a"]}, "Labels are a dict"),
        ({"labels": {"a=b": "c"}}, "name is a letter"),
        ({"labels": {"tenant": 7}}, "printable text, not 7"),
        ({"labels": {"tenant": " "}}, "printable text"),
        ({"labels": {f"l{n}": "x" for n in range(17)}}, "16 labels"),
        ({"labels": {"tenant": "語" * 200}}, "1,000 bytes"),
        ({"priority": 0}, "from 1"),
        ({"priority": True}, "from 1"),
    ],
)
async def test_bad_labels_and_priorities_are_refused(client, options, cause):
    with pytest.raises(ConfigError, match=cause):
        await client.start("clerk", "Go.", **options)
    with pytest.raises(ConfigError, match=cause):
        client.conversation("chat", "clerk", **options)


async def test_bad_filters_are_refused(client):
    with pytest.raises(ConfigError, match="every run"):
        await client.cancel(labels={})
    with pytest.raises(ConfigError, match="time zone"):
        await client.usage(since=datetime(2026, 1, 1))
    assert await client.usage(since=datetime.max.replace(tzinfo=UTC), until=datetime.min.replace(tzinfo=UTC)) == []
