"""Listings are scarce, so callers share them and take turns. Few runs here have a worker, and the model is scripted."""

import asyncio
import uuid
from datetime import UTC, datetime, timedelta

import pytest
from temporalio import client as temporal
from temporalio.api.enums.v1 import IndexedValueType
from temporalio.api.operatorservice.v1 import AddSearchAttributesRequest
from temporalio.api.workflowservice.v1 import RegisterNamespaceRequest

from endstop import Client, background
from endstop.api import Principal, create_app
from endstop.client import reader_of
from endstop.records.data import digest
from endstop.records.spec import RunInput
from endstop.runs.finding import attributes, filters, in_temporal, listing, paging, scans
from endstop.runs.reading import replay
from endstop.server import SEARCH_ATTRIBUTES, LocalServer, local
from endstop.workflows.index import Registered, attributes_at_start, memo_at_start
from tests.api import agents
from tests.api.harness import Http, api, by_table, eventually, path_of, running  # noqa: F401
from tests.support.databases import new_namespace


class Counting(temporal.Interceptor):
    """Keeps the query of each listing and count, and the id of each run that is described."""

    def __init__(self):
        self.listings, self.counts, self.described = [], [], []

    def intercept_client(self, next):
        counting = self

        class Outbound(temporal.OutboundInterceptor):
            def list_workflows(self, input):
                counting.listings.append(input.query)
                return super().list_workflows(input)

            async def count_workflows(self, input):
                counting.counts.append(input.query)
                return await super().count_workflows(input)

            async def describe_workflow(self, input):
                counting.described.append(input.id)
                return await super().describe_workflow(input)

        return Outbound(next)


@pytest.fixture
def counting():
    return Counting()


@pytest.fixture
async def counted(client, counting):
    return await Client.connect(interceptors=[counting])


@pytest.fixture
def client(client, monkeypatch):
    """Each search also reads the runs that have no search attributes, so other tests' runs would add to its pages."""
    monkeypatch.setenv("TEMPORAL_NAMESPACE", background.submit(new_namespace(client.temporal)).result())
    return background.submit(Client.connect()).result()


def tenants(count):
    return [{"tenant": f"t{uuid.uuid4().hex[:8]}"} for _ in range(count)]


async def listed(client, **filters):
    return [run.id async for run in client.list(**filters)]


async def started(client, labels, count):
    """The ids of so many new runs, in the order of a listing that has them all."""
    await asyncio.gather(*(client.start("desk", "Go.", labels=labels) for _ in range(count)))
    return await eventually(lambda: listed(client, labels=labels), lambda ids: len(ids) == count)


async def test_fifteen_tenants_inboxes_lists_and_totals_take_two_listings(client, serve, counted, counting):
    await serve(agents.desk())
    everyone = tenants(15)
    runs = [await client.start("desk", "refund", labels=labels) for labels in everyone]

    async def inbox(client, labels):
        return [item.run_id async for item in client.pending(labels=labels)]

    async def totals(labels):
        return [(row.group, row.runs) for row in await counted.usage(by="tenant", labels=labels)]

    for labels in everyone:
        await eventually(lambda labels=labels: inbox(client, labels), bool)
    for round in (1, 2):
        inboxes, lists, sums = await asyncio.gather(
            asyncio.gather(*(inbox(counted, labels) for labels in everyone)),
            asyncio.gather(*(listed(counted, labels=labels) for labels in everyone)),
            asyncio.gather(*map(totals, everyone)),
        )
        assert inboxes == lists == [[run.id] for run in runs]
        assert sums == [[(labels["tenant"], 1)] for labels in everyone]
        assert (len(counting.listings), len(counting.counts)) == (2 * round, 2)


async def test_many_first_starts_ask_once_which_attributes_there_are(counted, counting):
    await asyncio.gather(*(Client(counted.temporal).start("desk", "Go.") for _ in range(5)))
    assert len(counting.counts) == 1


async def test_an_apps_first_requests_share_one_client(client):
    service = create_app(token="a-token-that-is-long-enough").state.service
    first, second = await asyncio.gather(service.connected(), service.connected())
    assert first is second


async def test_a_crowd_of_one_tenants_runs_costs_the_others_little_and_changes_no_answer(
    client, counted, counting, monkeypatch
):
    everyone = tenants(4)
    expected = [await started(client, labels, count) for labels, count in zip(everyone, (1, 2, 0, 25), strict=True)]
    monkeypatch.setattr(scans, "PAGE", 4)
    pages = await asyncio.gather(
        *(paging.page(reader_of(counted), filters.Filter(labels=labels), 3, None) for labels in everyone)
    )
    assert [[run.id for run in rows] for rows, _ in pages] == [ids[:3] for ids in expected]
    # One page serves all, and a second the three others. The crowd reads on, and looks for runs that have just ended.
    assert len(counting.listings) == 4
    assert [cursor and cursor.split(".")[-1] for _, cursor in pages] == [None] * 3 + [digest(expected[3][2])]

    assert await asyncio.gather(*(listed(counted, labels=labels) for labels in everyone)) == expected
    whole = [listed(counted, labels=everyone[3], agent=agent) for agent in ("desk", "other")]
    assert await asyncio.gather(*whole) == [expected[3], []]
    assert not scans._waiting


async def test_a_caller_that_leaves_takes_no_scan_from_the_others(client, counted, counting):
    everyone = tenants(2)
    expected = [await started(client, labels, 1) for labels in everyone]
    leaving, staying = (asyncio.create_task(listed(counted, labels=labels)) for labels in everyone)
    while not counting.listings:
        await asyncio.sleep(0)
    leaving.cancel()
    assert await staying == expected[1]


async def test_an_inbox_describes_few_runs_and_yet_shows_its_callers_decision_at_once(
    counted, counting, serve, monkeypatch
):
    client = counted
    monkeypatch.setattr("endstop.runs.handles.inbox.TRUSTED_FOR", 600)
    await serve(agents.desk())
    [labels] = tenants(1)
    run = await client.start("desk", "refund", labels=labels)

    async def inbox():
        return [item async for item in client.pending(labels=labels)]

    [item] = await eventually(inbox, bool)
    stale = [found async for found in in_temporal.find(client.temporal, filters.Filter(labels=labels))]

    async def lagging(*_):
        for found in stale:
            yield found

    monkeypatch.setattr(in_temporal, "find", lagging)
    assert await inbox() == [item]
    counting.described.clear()
    assert (await inbox(), counting.described) == ([item], [])
    await run.approve(item.id)
    assert await inbox() == []


async def test_a_search_by_label_finds_runs_that_lack_the_attribute_however_old(client, counting, monkeypatch):
    name, [labels] = f"ns-{uuid.uuid4().hex[:8]}", tenants(1)
    await client.temporal.workflow_service.register_namespace(
        RegisterNamespaceRequest(namespace=name, workflow_execution_retention_period={"seconds": 86_400})
    )
    client = await Client.connect(namespace=name, interceptors=[counting])
    kinds = dict.fromkeys(SEARCH_ATTRIBUTES, IndexedValueType.INDEXED_VALUE_TYPE_KEYWORD)
    kinds["EndstopLabels"] = IndexedValueType.INDEXED_VALUE_TYPE_KEYWORD_LIST
    await client.temporal.operator_service.add_search_attributes(
        AddSearchAttributesRequest(namespace=name, search_attributes=kinds)
    )
    await eventually(lambda: listing.registered(client.temporal), all)
    monkeypatch.setattr(attributes, "SETTLED_AFTER", timedelta())
    request, ids = RunInput(agent="desk", input="Go.", labels=labels), set()

    async def is_found(id, known):
        """Start a run as a client does that knows of only some attributes."""
        given = {"memo": memo_at_start(request), "search_attributes": attributes_at_start(request, known)}
        await client.temporal.start_workflow("AgentRun", id=id, task_queue="nobody", **given)
        ids.add(id)
        await eventually(lambda: listed(client), lambda found: set(found) == ids)
        return set(await listed(client, labels=labels)) == ids

    unindexed = "OR (EndstopLabels IS NULL)"
    assert await is_found("none", Registered(states=False, labels=False))
    assert await is_found("all", Registered(states=True, labels=True))
    assert await is_found("some", Registered(states=True, labels=False))
    assert unindexed not in counting.listings[-1]
    attributes.forget(client.temporal)
    assert set(await listed(client, labels=labels)) == ids
    assert unindexed in counting.listings[-1]


async def test_one_principals_replays_leave_slots_for_the_others(client, api, monkeypatch):  # noqa: F811
    loud, quiet = ({"tenant": name} for name in ("acme", "globex"))
    *held, other = [(await client.start("desk", "Go.", labels=labels)).id for labels in [loud] * 5 + [quiet]]
    for id in (*held, other):
        await client.temporal.get_workflow_handle(id).terminate()
    begun, is_free, real = [], [], replay.replay

    async def slow(client, history, interceptors):
        if history.workflow_id in held:
            begun.append(history.workflow_id)
            while not is_free:
                await asyncio.sleep(0.02)
        return await real(client, history, interceptors)

    monkeypatch.setattr(replay, "replay", slow)
    served = api()
    flood = asyncio.gather(*(served.caller("acme").get(path_of(id, "/journal")) for id in held))
    try:
        async with asyncio.timeout(30):
            while len(begun) < 2:
                await asyncio.sleep(0.02)
            await served.caller("globex").ok("GET", path_of(other, "/journal"))
        assert len(begun) == 2
    finally:
        is_free.append(True)
    assert [response.status_code for response in await flood] == [200] * 5


@pytest.mark.slow
async def test_one_principals_flood_of_listings_does_not_keep_another_waiting(tmp_path, monkeypatch):
    monkeypatch.setitem(local.DYNAMIC_CONFIG, "frontend.namespaceRPS.visibility", "10")
    await (server := LocalServer(tmp_path / "server", ui_port=0)).start()
    try:
        client = await Client.connect(server.address)
        principals = {name: Principal(name, labels={"tenant": name}) for name in ("loud", "quiet")}
        own = await started(client, {"tenant": "quiet"}, 1)
        with running(create_app(client, auth=by_table(principals))) as url:
            async with Http(url, "loud") as loud, Http(url, "quiet") as quiet:
                # Each asks for another time, so none can share a listing.
                times = [(datetime.now(UTC) + timedelta(seconds=number)).isoformat() for number in range(50)]
                flood = [asyncio.create_task(loud.ok("GET", "/v1/runs", params={"until": time})) for time in times]
                while len(unanswered := [each for each in flood if not each.done()]) > 38:
                    await asyncio.wait(unanswered, return_when=asyncio.FIRST_COMPLETED)
                before = sum(each.done() for each in flood)
                assert [run["id"] for run in (await quiet.ok("GET", "/v1/runs"))["runs"]] == own
                assert sum(each.done() for each in flood) - before <= 15
                assert [answer["runs"] for answer in await asyncio.gather(*flood)] == [[]] * 50
    finally:
        await server.kill()
