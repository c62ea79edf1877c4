"""Evals on the traffic that the archive keeps. Only the model is scripted."""

from functools import partial
from urllib.parse import quote

import httpx2 as httpx
import pytest
from temporalio.converter import DataConverter

from endstop import Client, CodecError, Worker
from endstop.api import Principal, create_app
from endstop.database import ledger
from endstop.evals import Case, cases_from_runs, evaluate
from examples.encryption import AesGcmCodec
from tests.database.marks import on_sqlite
from tests.database.shop import shop
from tests.evals.test_traffic import picked
from tests.support.databases import archived, eventually, outlive_retention, rows, without_database
from tests.support.provider import call, say


def echo(request):
    return say(" ".join([request.model, *request.user_texts]))


async def test_archived_and_encrypted_runs_and_turns_are_picked_and_rehearsed(client, provider, no_sweeps):
    provider.respond = echo
    sealed = await Client.connect(data_converter=DataConverter(payload_codec=AesGcmCodec(b"k" * 32)))
    async with Worker(sealed, [shop]):
        closed, still_open = (sealed.conversation(id, shop, labels={"tenant": id}) for id in ("closed", "open"))
        for id in "ab":
            await (await closed.send(id, id=id)).result()
        await closed.close()
        await (await sealed.start(shop, "c", id="run", labels={"tenant": "open"})).result()
        await (await still_open.send("d", id="d")).result()
        await sealed.get("closed").result()
        await outlive_retention(sealed, "closed", "run")
        cases = await picked(sealed, 4, agent="shop")
    assert [case.id for case in cases] == ["open#d", "run", "closed#b", "closed#a"]
    assert await cases_from_runs(sealed, labels={"tenant": "open"}) == cases[:2]
    ended_at = (await sealed.get("run").summary()).ended_at
    assert await cases_from_runs(sealed, since=ended_at) == cases[:2]
    assert await cases_from_runs(sealed, until=ended_at, limit=1) == cases[2:3]
    assert await cases_from_runs(sealed, agent="billing") == []
    with pytest.raises(CodecError):
        await cases_from_runs(client)

    [variant] = (await evaluate(sealed, shop.with_(model="compat/new"), cases)).variants
    assert [trial.answer for trial in variant.trials] == ["new d", "new c", "new a b", "new a"]
    assert [trial.comparison.answer for trial in variant.trials] == ["local d", "local c", "local a b", "local a"]
    await archived(sealed, *(trial.run_id for trial in variant.trials))
    assert await cases_from_runs(sealed) == cases
    with pytest.raises(CodecError):
        await client.get(variant.trials[0].run_id).result()


@on_sqlite
async def test_an_eval_pays_for_its_rehearsals_and_a_tenant_for_its_forks(client, serve, provider, no_sweeps):
    provider.respond = lambda request: (
        call("helper", task="Go.") if "helper" in request.tools and not request.results else say("Done.")
    )
    await serve(shop)
    await (await client.start(shop, "Go.", id="run", labels={"tenant": "acme"})).result()
    [variant] = (await evaluate(client, shop, [Case(id="case", run="run")])).variants
    rehearsal = variant.trials[0].run_id

    caller = Principal("acme", may=["read", "start", "control", "inspect"], labels={"tenant": "acme"})
    transport = httpx.ASGITransport(create_app(client, auth=lambda _: caller))
    async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as http:
        path = f"/v1/runs/{quote(rehearsal, safe='')}"
        assert (await http.post(f"{path}/steer", json={"text": "Mine."})).status_code == 403
        free = {"agent": "shop", "input": "Go.", "billed_as": {}}
        assert (await http.post("/v1/runs", json=free)).status_code in (400, 422)
    await (fork := await client.get(rehearsal).fork(step=1)).result()
    await archived(client, "run", rehearsal, fork.id)

    async def are_billed_apart(asked):
        async def totals(**filters):
            return {row.group: (row.runs, row.usage.llm_calls) for row in await asked.usage(by="tenant", **filters)}

        return await totals() == {"acme": (2, 6), None: (1, 3)} and await totals(labels=caller.labels) == {
            "acme": (2, 6)
        }

    for asked in (client, without_database(client)):
        await eventually(partial(are_billed_apart, asked))
    await client.expire(older_than=0)
    await client.delete(labels={"tenant": "acme"})
    assert {row.run_id for row in await rows(client, ledger.calls)} == {None}
