"""Rows that wait give up their places. The model is scripted."""

import asyncio
import json
import threading
from contextlib import asynccontextmanager

import pytest

from endstop import AgentConfig, ConfigError, WaitFor, tool
from endstop.batch import places, run_batch
from endstop.evals import Case, evaluate
from endstop.models import ModelError
from endstop.testing import ScriptedModel, call
from endstop.tools import ask_user, sleep


@tool(approval=True)
def pay() -> str:
    return "paid"


@tool
def order() -> WaitFor:
    return WaitFor("parcel")


CALLS = {
    "pay": call("pay"),
    "ask": call("ask_user", question="Which?"),
    "order": call("order"),
    "sleep": call("sleep", seconds=3_600),
}


class Desk:
    """An agent whose task says what to do. `held` ones stay in a model call while `gate` is clear."""

    def __init__(self):
        self.model, self.gate, self.held = ScriptedModel(self.reply), threading.Event(), []
        clerk = AgentConfig(name="clerk", model=self.model.name, tools=[pay, ask_user, order, sleep])
        self.agent = clerk.with_(name="desk", tools=[*clerk.tools, clerk.as_tool(description="Does it.")])

    async def reply(self, request):
        task, is_first = request.messages[0].text, len(request.messages) == 1
        verb, _, rest = task.partition(" ")
        if verb == "hold" or (rest == "then hold" and not is_first):
            self.held.append(task)
            while not self.gate.is_set():
                await asyncio.sleep(0.02)
            return CALLS.get(rest, "Done.") if is_first else "Done."
        if verb == "broke":
            return ModelError("permanent", "No credit.", status=402)
        if verb == "fail":
            return ModelError("permanent", "Bad.", status=400) if not self.gate.is_set() else self.retried(request)
        return (call("clerk", task=rest) if verb == "pass" else CALLS.get(verb, "Done.")) if is_first else "Done."

    def retried(self, request):
        return "Done." if request.messages[-1].role == "tool" else call("pay")

    @property
    def begun(self):
        return {request.messages[0].text for request in self.model.requests}


class Watched:
    def __init__(self):
        self.receipts = []

    async def until(self, holds):
        async with asyncio.timeout(60):
            while not (self.receipts and holds(self.receipts[-1])):
                assert not self.task.done(), self.task.result()
                await asyncio.sleep(0.02)
        return self.receipts[-1]


@pytest.fixture
def desk():
    yield (desk := Desk())
    desk.gate.set()


@pytest.fixture
def out(tmp_path):
    return tmp_path / "results.jsonl"


@pytest.fixture
def batch(client, desk, out, monkeypatch):
    monkeypatch.setattr(places, "FIRST_GAP", 0.1)
    monkeypatch.setattr(places, "LONGEST_GAP", 0.2)

    @asynccontextmanager
    async def batch(items, **options):
        watched, options = Watched(), {"concurrency": 1, "out": out, "own_worker": True} | options
        watched.task = asyncio.create_task(
            run_batch(client, desk.agent, items, on_progress=watched.receipts.append, **options)
        )
        try:
            yield watched
        finally:
            watched.task.cancel()
            await asyncio.wait([watched.task])

    return batch


async def approve(client, id):
    await client.get(id).approve((await client.get(id).pending())[0].id)


async def test_the_rest_go_on_past_every_kind_of_wait_and_again_after_an_interruption(client, batch, out):
    items = [*CALLS, *(f"pass {verb}" for verb in CALLS), "plain 1"]
    states = ["needs_approval", "needs_input", "waiting", "waiting"] * 2
    async with batch(items, concurrency=2) as first:
        receipt = await first.until(lambda receipt: receipt.unfinished == len(receipt.waiting) == 8)
    assert sorted(receipt.waiting.values()) == sorted(states)

    async with batch([*items, "plain 2"], concurrency=2) as second:
        again = await second.until(lambda receipt: receipt.unfinished == len(receipt.waiting) == 8)
        assert again.waiting == receipt.waiting
        for id, state in receipt.waiting.items():
            await (approve(client, id) if state == "needs_approval" else client.get(id).cancel())
        final = await second.task
    assert (final.endings, final.waiting) == ({"success": 4, "cancelled": 6}, {})
    assert len(out.read_text().splitlines()) == 10


@pytest.mark.parametrize("paused", ["", "/call_1"], ids=["the run", "only its sub-agent"])
async def test_a_paused_row_gives_up_its_place(client, batch, desk, paused):
    async with batch(["pass hold pay", "plain"]) as watched:
        name = (await watched.until(lambda _: desk.held)).batch
        async with asyncio.timeout(60):
            while not (ids := [run.id async for run in client.list(agent="desk") if run.id.startswith(name)]):
                await asyncio.sleep(0.1)
        await client.get(ids[0] + paused).pause()
        desk.gate.set()
        receipt = await watched.until(lambda receipt: receipt.unfinished == 1)
    assert receipt.waiting == {ids[0]: "paused"}


async def test_rows_that_wake_take_the_places_and_only_so_many_wait(client, batch, desk, monkeypatch):
    monkeypatch.setattr(places, "MOST_WAITING", 2)
    async with batch(["pay then hold", "pass pay then hold", "plain"]) as watched:
        first, second = (await watched.until(lambda receipt: len(receipt.waiting) == 2)).waiting
        await approve(client, first)
        await watched.until(lambda receipt: first not in receipt.waiting and desk.held)
        await approve(client, second)
        await watched.until(lambda receipt: not receipt.waiting and len(desk.held) == 2)
        assert "plain" not in desk.begun
        desk.gate.set()
        assert (await watched.task).endings == {"success": 3}


async def test_a_batch_that_must_stop_does_not_wait_for_a_person_and_keeps_that_run(batch, desk):
    items = ["pay", "broke 1", "broke 2", "broke 3", "plain"]
    for _ in range(2):
        async with batch(items) as watched:
            with pytest.raises(ConfigError, match="stopped with 5 items to go"):
                await watched.task
    assert [request.messages[0].text for request in desk.model.requests].count("pay") == 1


async def test_a_retry_that_waits_holds_up_no_other_row(client, batch, desk, out):
    async with batch(["fail"]) as first:
        await first.task
    desk.gate.set()
    async with batch(["fail", "plain"], retry_failed=True) as second:
        [id] = (await second.until(lambda receipt: receipt.waiting and "success" in receipt.endings)).waiting
        await approve(client, id)
        await second.task
    assert [json.loads(line)["ending"] for line in out.read_text().splitlines()] == ["success"] * 2


async def test_an_eval_goes_on_past_a_case_that_waits(client, desk):
    receipts = asyncio.Queue()
    cases = [Case(id=task, input=task) for task in ("pay", "plain")]
    report = asyncio.create_task(
        evaluate(client, desk.agent, cases, concurrency=1, on_progress=lambda _, receipt: receipts.put_nowait(receipt))
    )
    async with asyncio.timeout(30):
        while (receipt := await receipts.get()).unfinished == 2:
            pass
    await approve(client, *receipt.waiting)
    assert (await report).variants[0].pass_rate == 1
