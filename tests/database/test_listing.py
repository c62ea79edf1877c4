"""Listings read Temporal and the archive as one. The first tests have rows that were generated, and the rest runs."""

import asyncio
from datetime import UTC, datetime

import pytest

from endstop import Client, ConfigError, DatabaseError
from endstop.client import reader_of
from endstop.runs.archiving import backlog
from endstop.runs.finding import endings, in_database, in_temporal, listing, scans
from endstop.runs.finding.filters import EARLIEST, Filter
from endstop.sync import SyncClient
from tests.database.listings import ACME, FAILURE, at, listed, paged, put, swept
from tests.database.marks import on_postgres, on_sqlite
from tests.database.shop import shop
from tests.support.databases import archived, eventually, outlive_retention, without_database
from tests.support.provider import call, http_error, say
from tests.support.runs import seen


async def test_the_archive_is_searched_and_paged_and_gives_its_endings(client, monkeypatch):
    monkeypatch.setattr(endings, "AT_ONCE", 2)
    await put(client, "order_1", 10, labels=ACME | {"a.b": "it's"})
    await put(client, "Order_2", 20, ending="max_cost", agent="billing")
    await put(client, "order%3", 30, ending="cancelled", labels={"tenant": "other"})
    await put(client, "order_1/call_1", 9, parent_id="order_1")
    await put(client, "order_1/fork", 11, is_rehearsal=True)
    await put(client, "chat", 40, turns=[(["a", "b", "c"], FAILURE, 15), (["d"], "success", 35)])
    await put(client, "calm", 50, turns=[(["withdrawn"], "cancelled", 44), (["a"], "success", 45)])
    await put(client, "lost", None, turns=[(["a"], "max_cost", 25)])
    for number in range(7):
        await put(client, f"tie-{number}", 5, labels={})
    await swept(client, datetime.now(UTC))

    everything = await listed(client)
    assert everything[:7] == ["calm", "chat", "order%3", "Order_2", "order_1/fork", "order_1", "order_1/call_1"]
    for limit in (1, 3):
        pages = await paged(client, limit)
        assert (pages[:7], sorted(pages)) == (everything[:7], sorted(everything))
    assert len(everything) == len(set(everything)) == 14
    for filters, expected in [
        ({"id_prefix": "order_"}, ["order_1/fork", "order_1", "order_1/call_1"]),
        ({"id_prefix": "order%"}, ["order%3"]),
        ({"id_prefix": "' OR 1=1 --"}, []),
        ({"failed": True}, ["chat", "Order_2"]),
        ({"turn_ending": FAILURE, "labels": ACME}, ["chat"]),
        ({"turn_ending": "cancelled"}, []),
        ({"labels": ACME | {"a.b": "it's"}}, ["order_1"]),
        ({"labels": {"tenant": "other"}, "ending": "cancelled"}, ["order%3"]),
        ({"agent": "billing", "since": datetime.min.replace(tzinfo=UTC)}, ["Order_2"]),
        ({"since": at(19), "until": at(39)}, ["order%3", "Order_2"]),
        ({"state": "idle"}, []),
    ]:
        assert await listed(client, **filters) == expected, filters
    assert await paged(client, 2, labels=ACME, top_level=True) == ["calm", "chat", "Order_2", "order_1/fork", "order_1"]
    assert [run.failed_turns async for run in client.list(labels=ACME)][:3] == [0, 1, None]
    thorough = listing.find(reader_of(client), Filter(labels=ACME), is_thorough=True)
    assert {row.run.id async for rows in thorough for row in rows} == {*await listed(client, labels=ACME), "lost"}

    async def ended(**filters):
        return [tuple(each) async for each in endings.endings(reader_of(client).database, **filters)]

    found = await ended(labels=ACME, agent="shop")
    assert found[:3] == [
        ("calm", "a", "success", at(45)),
        ("chat", "d", "success", at(35)),
        ("lost", "a", "max_cost", at(25)),
    ]
    assert [(id, time) for id, _, _, time in found[3:]] == [("chat", at(15)), ("order_1", at(10))]
    assert [each[0] for each in await ended(ending="max_cost")] == ["lost", "Order_2"]
    assert [each[0] for each in await ended(since=at(20), until=at(35))] == ["order%3", "lost", "Order_2"]
    assert len(await ended(until=at(6))) == 7


async def test_the_database_is_complete_only_before_what_its_sweeps_and_its_backlog_still_hold(client):
    database = reader_of(client).database
    assert await database.read(in_database.complete_before) == EARLIEST
    await swept(client, at(60))
    await put(client, "unreadable", 5)
    missed = [backlog.Missed("1", "unreadable", at(5), tries=3), backlog.Missed("2", "new", at(30))]
    assert await database.read(in_database.complete_before) == at(60)
    await database.write(lambda connection: backlog.add(connection, missed))
    assert await database.read(in_database.complete_before) == at(30)


@on_sqlite
@pytest.mark.parametrize("has_database", [True, False])
async def test_pages_have_each_run_once_while_runs_start_end_and_continue(
    client, serve, provider, no_sweeps, monkeypatch, has_database
):
    monkeypatch.setattr(scans, "PAGE", 3)
    provider.script(say("Done."), call("refund", cents=1))
    await serve(shop, max_history_events=25)
    lister, unserved = client if has_database else without_database(client), Client(client.temporal, task_queue="none")

    async def end(*ids):
        for id in ids:
            await client.temporal.get_workflow_handle(id).terminate()

    async def settled(count, ended):
        async def is_listed():
            states = [run.state async for run in lister.list()]
            return (len(states), states.count("ended")) == (count, ended)

        await eventually(is_listed)

    await (put(client, "a", 0) if has_database else unserved.start(shop, "Go.", id="a"))
    await (await client.start(shop, "Go.", id="b")).result()
    await archived(client, "b")  # It is in both stores.
    await seen(await client.start(shop, "Go.", id="c"), "asked")
    for id in "defghi":
        await unserved.start(shop, "Go.", id=id)
    if not has_database:
        await end("a")
    horizon = datetime.now(UTC)
    monkeypatch.setattr(in_temporal, "horizon", lambda: horizon)
    await end("f")
    await settled(9, 3)
    assert await listed(lister) == [*"ihgedc", *("fba" if has_database else "fab")]

    async def churn(page):
        if page == 0:  # One that has been shown ends, and so does one that hasn't. Another moves to the top.
            await end("i", "d")
            describe = client.temporal.get_workflow_handle("c").describe
            execution = (await describe()).run_id
            while (await describe()).run_id == execution:
                await client.get("c").steer("More.")
        await unserved.start(shop, "Go.", id=f"new-{page}")
        await settled(10 + page, 5)

    assert sorted(await paged(lister, 2, churn)) == [*"abcdefghi"]


async def test_failed_turns_are_found_in_open_and_archived_conversations(
    client, serve, provider, no_sweeps, monkeypatch
):
    provider.script(http_error(401), say("Two."), say("Fine."), http_error(401), http_error(401), say("Later."))
    await serve(shop)
    for id, messages in (("open", 2), ("fine", 1), ("closed", 1)):
        for _ in range(messages):
            await (await client.conversation(id, shop, labels=ACME).send("Hi.")).result()
    await (await client.start(shop, "Go.", id="failed")).result()
    await (await (chat := client.conversation("closed", shop)).send("Again.")).result()
    await chat.close()
    await client.get("closed").result()
    await outlive_retention(client, "closed")

    async def is_listed():
        rows = [(run.id, run.state, run.failed_turns) async for run in client.list()]
        return rows == [("fine", "idle", 0), ("open", "idle", 1), ("closed", "ended", 1), ("failed", "ended", None)]

    await eventually(is_listed)
    for most in (100, 0):
        monkeypatch.setattr(listing, "MOST_NAMED", most)
        assert await listed(client, failed=True) == ["open", "closed", "failed"]
        assert sorted(await paged(client, 1, failed=True)) == ["closed", "failed", "open"]
        assert await listed(client, turn_ending=FAILURE, labels=ACME) == ["open", "closed"]
        assert await listed(client, turn_ending=FAILURE, state="idle") == ["open"]
        assert await listed(client, turn_ending="max_cost") == []
    assert [await client.get(run.id).summary() async for run in client.list()] == [run async for run in client.list()]

    assert await asyncio.to_thread(lambda: [run.id for run in SyncClient(client).list(failed=True, id_prefix="c")]) == [
        "closed"
    ]

    plain = without_database(client)
    assert await listed(plain, id_prefix="f") == ["fine", "failed"]
    for needs_one in ({"failed": True}, {"turn_ending": FAILURE}):
        with pytest.raises(ConfigError, match=r"needs a database\. Set ENDSTOP_DATABASE_URL"):
            await listed(plain, **needs_one)


@on_postgres
async def test_with_the_database_away_open_runs_are_listed_and_no_listing_passes_for_whole(client, postgres):
    await client.conversation("open", shop).send("Hi.")
    await eventually(lambda: listed(client))
    await asyncio.to_thread(postgres.stop)
    assert [(run.id, run.failed_turns) async for run in client.list(state="running")] == [("open", None)]
    assert (await paged(client, 1, state="running"), [item async for item in client.pending()]) == (["open"], [])
    runs = client.list()
    assert (await anext(runs)).id == "open"
    for rest in (anext(runs), listed(client, failed=True)):
        with pytest.raises(DatabaseError):
            await rest


@pytest.mark.parametrize(
    ("filters", "cause"),
    [
        ({"id_prefix": ""}, "printable characters"),
        ({"id_prefix": "a\0"}, "printable characters"),
        ({"id_prefix": "a" * 1_001}, "1 to 1,000"),
        ({"failed": "yes"}, "True or False"),
        ({"turn_ending": "broken"}, "There is no ending 'broken'"),
    ],
)
def test_a_malformed_search_is_refused(filters, cause):
    with pytest.raises(ConfigError, match=cause):
        Filter(**filters)
