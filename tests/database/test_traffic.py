"""Evals on the traffic that the archive keeps. Only the model is scripted."""

import pytest
from temporalio.converter import DataConverter

from endstop import Client, CodecError, Worker
from endstop.evals import cases_from_runs, evaluate
from examples.encryption import AesGcmCodec
from tests.database.shop import shop
from tests.evals.test_traffic import picked
from tests.support.databases import archived, outlive_retention
from tests.support.provider import say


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
