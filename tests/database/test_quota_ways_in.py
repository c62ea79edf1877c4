"""Quotas from the sync client, the CLI and HTTP, and batches and evals under them. The provider is scripted."""

import asyncio
import json
import re
import tempfile
from dataclasses import replace

import pytest

from endstop import AgentConfig, ModelGrader, Quota, SyncClient, tool
from endstop.activities.temporal import recorder
from endstop.api import Principal
from endstop.batch import StoppedByQuotaError, funds, places, run_batch
from endstop.evals import Case, evaluate
from endstop.evals.judging import UNGRADED
from endstop.loop.versions import latest
from endstop.quotas import gatekeeper
from endstop.runs.archiving import archiver
from tests.api.harness import api, by_table, path_of  # noqa: F401
from tests.cli.conftest import plain_environment  # noqa: F401
from tests.database.marks import on_sqlite
from tests.database.priced import MODEL, PRICES, billing, clerk
from tests.support.databases import eventually
from tests.support.provider import call, http_error, say

ACME = {"tenant": "acme"}
MONTHLY = Quota("monthly", per="tenant", usd=1.5, period="month")
EVALS = Quota("evals", labels={"endstop.eval": "true"}, usd=1.5, period="day")
CLERK = "tests.database.priced:clerk"


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(archiver, "LOOK_EVERY", 0.3)
    monkeypatch.setattr(recorder, "GATHER_FOR", 0.05)
    monkeypatch.setattr(gatekeeper, "GATHER_FOR", 0.01)
    monkeypatch.setattr(places, "FIRST_GAP", 0.1)
    monkeypatch.setattr(places, "LONGEST_GAP", 0.2)


def costly(step):
    """It costs $1.50. That is within what it reserves, so the next call waits for it to be counted."""
    return step.with_(input_tokens=5, output_tokens=100_000)


def rows_in(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


async def is_spent(client):
    async def look():
        return any(use.is_spent for status in await client.quotas() for use in status.used)

    await eventually(look)


@on_sqlite
async def test_only_the_operator_changes_a_quota_and_a_tenant_sees_only_its_own(client, cli, api):  # noqa: F811
    made = await cli("quota", "set", "monthly", "--per", "tenant", "--usd", "500", "--period", "month")
    assert made.out == "monthly is $500.00 a month in UTC, for each tenant.\n"
    changed = await cli("quota", "change", "monthly", "--usd", "1.5", "--json")
    assert Quota(**changed.json) == MONTHLY and "It was $500.00" in changed.err
    blocking = SyncClient(client)
    await asyncio.to_thread(blocking.set_quota, Quota("all", max_concurrent_calls=9))
    for args, why in [
        (("set", "x", "--usd", "5"), "needs a period"),
        (("set", "x", "--usd", "nan", "--period", "day"), "a number from 0"),
        (("change", "all", "--usd", "5"), "no cap on money"),
        (("change", "monthly"), "Say what to change"),
        (("change", "x", "--usd", "5"), "no quota 'x'"),
        (("delete", "x"), "no quota 'x'"),
    ]:
        refused = await cli("quota", *args)
        assert (refused.status, refused.out) == (2, "") and why in refused.err

    principals = {
        "acme": Principal("ann", may=["read", "inspect", "control", "delete"], labels=ACME),
        "one-customer": Principal("cy", may=["read", "inspect"], labels=ACME | {"customer": "cy"}),
        "one-agent": Principal("al", may=["read", "inspect"], labels=ACME, agents=["clerk"]),
    }
    served = api(auth=by_table(principals))
    operator, acme = served.caller(), served.caller("acme")
    globex = {"name": "globex", "labels": {"tenant": "globex"}, "usd": 0, "period": "day", "replaces": "monthly"}
    await operator.ok("POST", "/v1/quotas", globex)
    for wrong in ({"period": None}, {"usd": -1}, {"per_": "x"}, {"replaces": "x"}, {"timezone": "../x"}):
        assert (await operator.post("/v1/quotas", json=globex | wrong)).status_code == 422

    async def seen(caller, **query):
        found = (await caller.ok("GET", "/v1/quotas", params=query))["quotas"]
        return {each["quota"]["name"]: [use["value"] for use in each["used"]] for each in found}

    assert await seen(operator) == {"all": [None], "globex": [None], "monthly": []}
    assert await seen(operator, label="tenant=globex") == {"all": [None], "globex": [None]}
    assert await seen(acme) == {"monthly": ["acme"]}
    assert await seen(served.caller("one-customer")) == await seen(served.caller("one-agent")) == {}
    refused = [acme.get("/v1/quotas?label=tenant=globex"), acme.post("/v1/quotas", json=globex)]
    refused += [acme.delete("/v1/quotas/monthly"), operator.delete("/v1/quotas/x")]
    assert [(await each).status_code for each in refused] == [403, 403, 403, 404]
    assert re.search(r"globex +tenant=globex +\$0.00 of \$0.00 a day .* spent, in pl", (await cli("quota", "list")).out)

    assert await operator.ok("DELETE", "/v1/quotas/globex") == {"deleted": "globex"}
    assert await asyncio.to_thread(blocking.delete_quota, "all")
    assert [each.quota for each in await asyncio.to_thread(blocking.quotas)] == [MONTHLY]
    assert (await cli("quota", "delete", "monthly", "--json")).json == {"deleted": "monthly"}
    assert (await cli("quota", "list", "--json")).out == ""


@on_sqlite
async def test_a_label_that_a_customer_chose_lifts_no_quota_from_all_that_comes_of_its_run(
    client,
    serve,
    provider,
    api,  # noqa: F811
):
    await serve(billing, clerk)
    large = {"plan": "large"}
    staff = Principal("ann", may=["read", "inspect", "start", "control"], labels=ACME)
    served = api(auth=by_table({"ann": staff}))
    ann, operator = served.caller("ann"), served.caller()
    provider.script(call("clerk", task="Look."))
    provider.respond = lambda request: say("Done.")
    first = await ann.start("billing", labels=large)
    assert (await ann.result(first))["parsed"] == "Done."
    await client.set_quota(replace(MONTHLY, usd=0))
    await client.set_quota(Quota("large", labels=large, usd=50, period="month", replaces="monthly"))

    message = {"agent": "clerk", "input": "Go.", "labels": large}
    sent = await ann.ok("POST", "/v1/conversations/chat/messages", message)
    assert (await ann.result(sent["run_id"], message=sent["id"]))["error"]["category"] == "quota_spent"
    fork = (await ann.ok("POST", path_of(first, "/fork"), {}))["id"]
    await ann.result(fork)
    later = [fork, (await ann.ok("POST", path_of(fork, "/retry"), {}))["id"], await ann.start("clerk", labels=large)]
    later += [await ann.start("billing", after=first), await operator.start("clerk", after=f"{first}/call_1")]
    assert [(await ann.result(id))["error"]["category"] for id in later] == ["quota_spent"] * 5
    assert len(provider.requests) == 3
    assert [each.used[0].usd for each in await client.quotas(labels=large)] == [0]
    assert (await ann.result(await operator.start("billing", after=first, labels=large)))["parsed"] == "Done."


@on_sqlite
async def test_a_batch_whose_money_is_spent_goes_on_where_its_sub_agent_was(client, provider, tmp_path):
    paid, out = [], tmp_path / "results.jsonl"

    @tool
    def pay() -> str:
        paid.append("once")
        return "Receipt 17."

    payer = AgentConfig(name="payer", model=MODEL, prices=PRICES, tools=[pay])
    lead = AgentConfig(name="lead", model=MODEL, prices=PRICES, tools=[payer.as_tool()])

    async def batch(**options):
        return await run_batch(
            client, lead, list("abc"), out=out, concurrency=1, own_worker=True, labels=ACME, **options
        )

    await client.set_quota(MONTHLY)
    provider.script(http_error(400), call("payer", task="Pay."), costly(call("pay")))
    for _ in range(2):
        with pytest.raises(StoppedByQuotaError, match=r"2 to go. The quota 'monthly' of \$1.5 is spent until"):
            await batch()
        await is_spent(client)
    [failed] = rows_in(out)
    assert (failed["id"], len(provider.requests)) == ("1", 3)

    # The retry of a failed row is stopped too, and that row stands.
    await client.set_quota(replace(MONTHLY, usd=3))
    provider.script(costly(call("payer", task="Other.")))
    with pytest.raises(StoppedByQuotaError, match="3 to go"):
        await batch(retry_failed=True)
    assert rows_in(out) == [failed]

    await client.set_quota(replace(MONTHLY, usd=50))
    provider.script(say("A."), call("payer", task="Pay."), say("Paid."), say("B."), say("C."))
    receipt = await batch(retry_failed=True)
    rows = [(row["parsed"], row["run_id"].partition("/")[2]) for row in rows_in(out)]
    assert (rows, paid) == ([("A.", "retry-2"), ("B.", "retry"), ("C.", "")], ["once"])
    assert "ran out of money" in provider.requests[-4].user_texts[-1]
    assert "Receipt 17." in json.dumps(provider.requests[-3].body)
    assert receipt.usage.cost_usd == pytest.approx(3, abs=0.1)


@on_sqlite
async def test_rows_that_wait_for_money_keep_their_places(client, provider, tmp_path):
    await client.set_quota(replace(MONTHLY, usd=0, when_spent="wait"))
    provider.respond = lambda request: say("Done.")
    receipts, options = [], {"out": tmp_path / "out.jsonl", "concurrency": 2, "own_worker": True, "labels": ACME}
    batch = asyncio.create_task(run_batch(client, clerk, list("abcde"), on_progress=receipts.append, **options))

    async def both_wait():
        return receipts and len(receipts[-1].lacking_money) >= 2

    await eventually(both_wait)
    assert "'monthly' is spent" in next(iter(receipts[-1].lacking_money.values()))
    await client.set_quota(MONTHLY)
    assert (await batch).endings == {"success": 5}
    assert max(len(each.lacking_money) for each in receipts) == 2
    first_two = set(next(each for each in receipts if len(each.lacking_money) == 2).lacking_money)
    started = {row["run_id"]: await client.get(row["run_id"]).summary() for row in rows_in(options["out"])}
    first_end = min(each.ended_at for each in started.values())
    assert {id for id, each in started.items() if each.started_at < first_end} == first_two


@on_sqlite
async def test_a_stopped_eval_resumes_its_rehearsal_at_its_own_cost(client, run, provider, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    provider.script(call("note"), say("Done."), costly(call("note")), say("Done."))
    await (original := await run(clerk, labels=ACME)).result()
    (tmp_path / "cases.jsonl").write_text(json.dumps({"run": original.id}))
    await client.set_quota(EVALS)
    stopped = await cli("eval", CLERK, "cases.jsonl")
    assert (stopped.status, stopped.out) == (2, "") and "endstop quota change evals --usd" in stopped.err
    assert "The eval was stopped" in stopped.err and "batch" not in stopped.err
    await cli("quota", "change", "evals", "--usd", "3")
    resumed = await cli("eval", CLERK, "cases.jsonl", "--json", "--out", re.search(r"--out: (\S+)", stopped.err)[1])
    [trial] = resumed.json["variants"][0]["trials"]
    assert (resumed.status, trial["comparison"]["verdict"], len(provider.requests)) == (0, "same", 4)

    async def are_billed():
        return {row.group: row.usage.llm_calls for row in await client.usage(by="tenant")} == {"acme": 2, None: 2}

    await eventually(are_billed)

    # An answer that there was no money to grade is no failure.
    graded = replace(clerk, grader=ModelGrader(model=MODEL, criteria={"kind": "It is kind."}))
    provider.script(http_error(400), costly(say("Last.")))
    report = await evaluate(client, graded, [Case(id=id, input="Go.") for id in "ab"], concurrency=1)
    assert (report.skipped, list(report.variants[0].cases)) == ({"b": UNGRADED}, ["a"])


def test_a_batch_knows_the_words_of_a_run_whose_quota_could_not_be_read():
    assert latest().words.no_database.startswith(funds.DATABASE_AWAY)
