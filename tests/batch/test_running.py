import asyncio
import json
import threading

import pytest

import endstop.batch
from endstop import AgentConfig, ConfigError, tool
from endstop.batch import Item, read_items, run_batch
from endstop.models import ModelError
from endstop.testing import ScriptedModel, call


@pytest.fixture
def out(tmp_path):
    return tmp_path / "results.jsonl"


def rows(out):
    return [json.loads(line) for line in out.read_text().splitlines()]


def asked(model):
    return sorted(request.messages[0].text for request in model.requests)


def shout(request):
    text = request.messages[0].text
    return ModelError("permanent", "Bad request.", status=400) if text == "bad" else text.upper()


def test_the_public_names():
    assert endstop.batch.__all__ == ["Item", "Receipt", "Score", "StoppedByQuotaError", "read_items", "run_batch"]


async def test_each_item_gets_a_row_and_the_receipt_counts_them(client, serve, out):
    await serve(AgentConfig(name="loud", model=ScriptedModel(shout).name))
    seen = []
    receipt = await run_batch(client, "loud", ["a", "bad", "a"], out=out, on_progress=seen.append)

    assert sorted((row["id"], row["ending"], row["parsed"]) for row in rows(out)) == [
        ("1", "success", "A"),
        ("2", "llm_permanent_error", None),
        ("3", "success", "A"),
    ]
    assert (receipt.endings, receipt.usage.llm_calls) == ({"success": 2, "llm_permanent_error": 1}, 3)
    assert [each.unfinished for each in seen] == [3, 2, 1, 0]
    assert sorted(item.input for item in read_items(out)) == ["a", "a", "bad"]


async def test_a_row_holds_the_typed_answer_and_a_run_gets_its_items_context(client, out):
    model = ScriptedModel(lambda request: call("submit_output", **request.context))
    agent = AgentConfig(name="typed", model=model.name, output_schema=Item)
    answer = {"id": "x", "input": "y", "context": {}}
    await run_batch(client, agent, [Item(id="a", input="Go.", context=answer)], out=out, own_worker=True)
    assert rows(out)[0]["parsed"] == answer


async def test_an_interrupted_batch_stays_within_its_concurrency_and_repeats_nothing(client, serve, out):
    release = threading.Event()

    async def answer(request):
        while request.messages[0].text >= "c" and not release.is_set():
            await asyncio.sleep(0.02)
        return "Done."

    await serve(AgentConfig(name="slow", model=(model := ScriptedModel(answer)).name))
    first = asyncio.create_task(run_batch(client, "slow", list("abcdef"), out=out, concurrency=2))
    while len(model.requests) < 4:
        await asyncio.sleep(0.02)
    with pytest.raises(ConfigError, match="Another batch is writing"):
        await run_batch(client, "slow", list("abcdef"), out=out)
    first.cancel()
    await asyncio.wait([first])
    assert asked(model) == list("abcd") and len(rows(out)) == 2

    release.set()
    receipt = await run_batch(client, "slow", list("abcdef"), out=out, concurrency=2)
    assert asked(model) == sorted(row["input"] for row in rows(out)) == list("abcdef")
    assert receipt.endings == {"success": 6}


async def test_only_the_same_input_of_the_same_batch_is_given_an_earlier_result(client, serve, out):
    await serve(AgentConfig(name="loud", model=(model := ScriptedModel(shout)).name))
    await run_batch(client, "loud", ["a", "b", "c"], out=out, concurrency=1)
    out.write_text(out.read_text().splitlines(keepends=True)[0])

    await run_batch(client, "loud", ["a", "b", "edited"], out=out)
    assert sorted(row["parsed"] for row in rows(out)) == ["A", "B", "EDITED"]
    await run_batch(client, "loud", ["a"], out=out.with_name("second.jsonl"))
    assert asked(model) == ["a", "a", "b", "c", "edited"]


async def test_a_changed_agent_may_not_add_to_the_file(client, out):
    agent = AgentConfig(name="loud", model=ScriptedModel(shout).name)
    await run_batch(client, agent, ["a"], out=out, own_worker=True)
    with pytest.raises(ConfigError, match="belongs to another batch"):
        await run_batch(client, agent.with_(instructions="Whisper."), ["a", "b"], out=out, own_worker=True)


async def test_an_agent_that_cannot_run_stops_the_batch_until_it_is_mended(client, serve, out):
    no_key = ModelError("permanent", "The key is wrong.", status=401)
    await serve(AgentConfig(name="loud", model=(model := ScriptedModel(no_key, no_key, no_key, shout)).name))
    with pytest.raises(ConfigError, match="no agent named 'lod'"):
        await run_batch(client, "lod", list("abc"), out=out, concurrency=2)
    with pytest.raises(ConfigError, match="The key is wrong"):
        await run_batch(client, "loud", list("abc"), out=out, concurrency=2)
    assert asked(model) == ["a", "b", "c"] and rows(out) == []

    assert (await run_batch(client, "loud", list("abc"), out=out)).endings == {"success": 3}


async def test_one_run_that_cannot_begin_is_made_again(client, serve, out):
    await serve(AgentConfig(name="loud", model=ScriptedModel(ModelError("config", "No key."), shout).name))
    receipt = await run_batch(client, "loud", list("abc"), out=out, concurrency=1)
    assert receipt.endings == {"success": 3}


@pytest.mark.parametrize(
    ("items", "options", "message"),
    [
        (["a", " "], {}, "item 2: The input is empty"),
        ([Item(id="2", input="a"), "b"], {}, "item 2: The id '2' is also that of item 1"),
        ([Item(id=1, input="a")], {}, "item 1: An id must be text"),
        ([7], {}, "item 1: The input must be a string, a File"),
        ("inputs.csv", {}, "pass read_items"),
        (["a"], {"concurrency": 0}, "concurrency must be"),
        (["a"], {"own_worker": True}, "needs an AgentConfig"),
    ],
)
async def test_bad_arguments_are_refused_before_anything_is_written(client, out, items, options, message):
    with pytest.raises(ConfigError, match=message):
        await run_batch(client, "loud", items, out=out, **options)
    assert not out.exists()


@pytest.mark.parametrize(
    "fault",
    [
        ModelError("permanent", "Your credit balance is too low.", status=400),
        ModelError("permanent", "A daily quota is spent.", status=429),
        ModelError("config", "Set the key."),
        ModelError("permanent", "HTTP 400: API key expired. Please renew the API key.", status=400),
    ],
    ids=["credit", "quota", "key", "revoked"],
)
async def test_a_batch_stops_when_its_provider_does_and_then_resumes(client, serve, out, fault):
    credit = [4]

    def spend(request):
        credit[0] -= 1
        return fault if credit[0] < 0 else shout(request)

    await serve(AgentConfig(name="loud", model=(model := ScriptedModel(spend)).name))
    items = [f"item {number}" for number in range(16)]
    for _ in range(2):
        with pytest.raises(ConfigError, match="stopped with 12 items to go"):
            await run_batch(client, "loud", items, out=out, concurrency=4)
    assert (len(rows(out)), len(model.requests) <= 4 + 2 * 6) == (4, True)

    credit[0] = 12
    receipt = await run_batch(client, "loud", items, out=out, concurrency=4)
    assert (receipt.endings, credit) == ({"success": 16}, [0])
    assert await run_batch(client, "loud", items, out=out) == receipt


async def test_a_resumed_row_goes_on_from_what_its_tools_did(client, serve, out):
    paid = []

    @tool
    def pay() -> str:
        paid.append(1)
        return "paid"

    model = ScriptedModel(call("pay"), ModelError("permanent", "No credit.", status=402), "Done.")
    await serve(AgentConfig(name="payer", model=model.name, tools=[pay]))
    with pytest.raises(ConfigError, match="No credit"):
        await run_batch(client, "payer", ["Pay."], out=out)
    receipt = await run_batch(client, "payer", ["Pay."], out=out)
    assert (receipt.endings, receipt.usage.llm_calls, paid) == ({"success": 1}, 3, [1])
    assert [message.text for message in model.requests[-1].messages][:3] == ["Pay.", "", "paid"]


async def test_a_row_that_keeps_failing_while_others_work_is_final(client, serve, out):
    def picky(request):
        return ModelError("permanent", "Flagged.", status=403) if request.messages[0].text == "bad" else "Fine."

    await serve(AgentConfig(name="picky", model=ScriptedModel(picky).name))
    receipt = await run_batch(client, "picky", ["a", "bad", "b", "c"], out=out, concurrency=1)
    assert receipt.endings == {"success": 3, "llm_permanent_error": 1}
