"""Totals that people act on: those under a list of runs, and a tenant's invoice. The provider is scripted."""

from datetime import UTC, datetime

import pytest

from endstop import Client, Usage
from endstop.api import Principal
from endstop.client import reader_of
from endstop.database import ledger
from endstop.runs.archiving import archiver, backlog
from endstop.runs.billing import gaps, of_listing
from endstop.runs.finding import in_temporal
from tests.api.harness import api, by_table  # noqa: F401
from tests.database.marks import on_sqlite
from tests.database.priced import clerk, desk
from tests.support.databases import archived, eventually, rows, without_database
from tests.support.provider import call, http_error, say
from tests.support.runs import seen

ACME = {"tenant": "acme"}


async def test_the_totals_of_a_listing_are_the_sum_of_its_rows_under_each_filter(
    client,
    serve,
    provider,
    no_sweeps,
    api,  # noqa: F811
    monkeypatch,
):
    await serve(desk, clerk)
    provider.script(call("transfer_to_billing"), call("clerk", task="Go."), say("Looked."), say("Done."))
    await (await client.start(desk, "Go.", id="order-1", labels=ACME)).result()
    provider.script(http_error(404))
    await (await client.start(clerk, "Go.", id="order-2")).result()
    provider.script(say("Hello."), http_error(404))
    chat = client.conversation("chat", clerk, labels=ACME)
    for _ in range(2):
        ending = (await (await chat.send("Go.")).result()).ending
    await archived(client, "order-1", "order-1/call_2", "order-2")
    http = api().caller()

    async def listed(**query):
        return (await http.ok("GET", "/v1/runs", params=query))["runs"]

    async def is_settled():
        found = await listed(failed=True)
        return [(run["id"], run["state"]) for run in found] == [("chat", "idle"), ("order-2", "ended")]

    await eventually(is_settled)
    began = (await client.get("order-2").summary()).started_at
    cases = [
        ({}, 3),
        ({"agent": "desk"}, 1),  # Its row has the calls of two other agents.
        ({"agent": "billing"}, 0),
        ({"label": "tenant=acme"}, 2),
        ({"id_prefix": "order-"}, 2),
        ({"failed": True}, 2),
        ({"turn_ending": ending}, 1),
        ({"ending": "success"}, 1),
        ({"state": "idle"}, 1),
        ({"since": began.isoformat()}, 2),
        ({"top_level": False}, 4),
        ({"top_level": False, "agent": "clerk"}, 3),
    ]
    # The database adds up none of the ended runs, then the first, and then both.
    for through in (datetime(2020, 1, 1, tzinfo=UTC), began, datetime.now(UTC)):
        monkeypatch.setattr(gaps, "progress", lambda _, through=through: (through, False))
        monkeypatch.setattr(in_temporal, "LAG", in_temporal.LAG * 0)
        for filters, count in cases:
            runs = await listed(**(query := {"top_level": True} | filters))
            totals = await http.ok("GET", "/v1/totals", params=query | {"by": "day"})
            ids = {run["id"] for run in runs}
            shown = sum((Usage(**run["usage"]) for run in runs if run["parent_id"] not in ids), Usage())
            added = sum((Usage(**row["usage"]) for row in totals["rows"]), Usage())
            assert (len(runs), sum(row["runs"] for row in totals["rows"]), totals["more"]) == (count, count, False)
            assert dict(added) == pytest.approx(dict(shown)), filters
            assert {row["group"] for row in totals["rows"]} == {run["started_at"][:10] for run in runs}

    monkeypatch.setattr(of_listing, "MOST_READ", 1)
    assert (await http.ok("GET", "/v1/totals"))["more"]


async def test_a_run_counts_once_whether_or_not_its_end_has_reached_the_database(
    client, serve, provider, no_sweeps, monkeypatch
):
    """Its worker may be killed in between, and no other may come."""
    monkeypatch.setattr(archiver.Archiver, "hear", lambda *_: None)
    await serve(clerk)
    provider.script(call("note"), say("Done."))
    await (await client.start(clerk, "Go.", id="order")).result()

    async def totals():
        found = await client.usage(by="agent")
        return [(row.group, row.runs, row.endings, row.usage.llm_calls, row.usage.tool_calls) for row in found]

    async def has_ended():
        listed = [run.state async for run in without_database(client).list()]
        return listed == ["ended"] and len(await rows(client, ledger.calls)) == 2

    await eventually(has_ended)
    assert (await totals(), await rows(client, ledger.tallies)) == ([("clerk", 1, {"success": 1}, 2, 1)], [])
    reader = reader_of(client)
    await backlog.take_in(reader, reader.database, await reader.describe("order"))
    assert await totals() == [("clerk", 1, {"success": 1}, 2, 1)]


@on_sqlite
@pytest.mark.parametrize("name", ["tenant", "org"])
async def test_a_tenant_that_a_confined_caller_chose_is_on_no_invoice(
    client,
    serve,
    provider,
    no_sweeps,
    api,  # noqa: F811
    name,
):
    await serve(clerk)
    client, acme = Client(client.temporal, task_queue=client.task_queue, fair_by=name), {name: "acme"}
    people = {"ann": Principal("ann", labels={"user": "ann"}), "own": Principal("own", labels=acme)}
    served = api(client=client, auth=by_table(people | {"app": Principal("app", agents=["clerk"])}))
    provider.script(say("One."), say("Two."), call("refund"))
    ended = []
    for token in ("own", "ann"):
        ended.append(await (http := served.caller(token)).start("clerk", labels=acme | {"feature": "chat"}))
        await http.result(ended[-1])
    await seen(client.get(await served.caller("app").start("clerk", labels=acme)), "asked")
    await archived(client, *ended)
    plain = without_database(client)
    plain.fair_by = name

    async def invoice(asked, **filters):
        return [(row.group, row.runs, row.usage.llm_calls) for row in await asked.usage(**filters)]

    async def is_all_there():
        return await invoice(client) == await invoice(plain) == [(None, 3, 3)]

    await eventually(is_all_there)
    for asked in (client, plain):
        assert await invoice(asked, by=name) == [("acme", 1, 1), (None, 2, 2)]
        assert await invoice(asked, labels=acme) == [(None, 1, 1)]
        assert await invoice(asked, by="feature") == [("chat", 2, 2), (None, 1, 1)]
    assert (await client.get(ended[1]).summary()).labels[name] == "acme"
    await client.delete(ended[1])
    assert await invoice(client, by=name) == [("acme", 1, 1), (None, 1, 2)]
