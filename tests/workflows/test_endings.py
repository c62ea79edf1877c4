"""Each way in which a run ends: on a real server, through the real SDKs, by every route to a model."""

import asyncio
import json
import os
from dataclasses import dataclass
from unittest import mock

import pytest
from pydantic import BaseModel

from endstop import AgentConfig, AgentRunError, Budget, Client, Price, tool
from tests.support.provider import (
    MODELS,
    Provider,
    broken,
    call,
    calls,
    hang,
    http_error,
    overflow,
    refusal,
    say,
    stream_error,
    truncated,
    unfinished,
)
from tests.support.runs import journal, statuses
from tests.support.workers import WorkerProcess

ROUTES = {api: {"model": model} for api, model in MODELS.items()} | {
    "json": {"model": MODELS["chat"], "protocol": "json"},
    "dispatch": {"model": "dispatch/gpu"},
}


class Total(BaseModel):
    cents: int


@tool
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


GOOD, BAD, WORK = call("submit_output", cents=3), call("submit_output", cents="many"), call("add", a=1, b=2)
BUSY = http_error(503, html=True, retry_after=0)


@pytest.fixture(scope="module")
def gpu(endstop_server, tmp_path_factory):
    """A model worker in a process of its own, which has no agent's code, and the provider behind it."""
    with Provider() as provider, asyncio.Runner() as loop:
        with mock.patch.dict(os.environ, provider.env | {"TEMPORAL_ADDRESS": endstop_server.address}):
            options = {"dispatch": ["gpu", MODELS["chat"]], "heartbeat_interval": 0.2}
            worker = WorkerProcess(None, tmp_path_factory.mktemp("gpu"), options)
        loop.run(worker.start())
        yield provider
        loop.run(worker.kill())


@dataclass
class Route:
    provider: Provider
    options: dict
    start: object

    async def begin(self, *steps, **options):
        self.provider.script(*(as_json(step) if "protocol" in self.options else step for step in steps))
        defaults = {"tools": [add], "output_schema": Total}
        self.run = await self.start(AgentConfig(name="sums", **self.options | defaults | options))

    async def __call__(self, *steps, **options):
        """Run on exactly these steps: it must use them all, and make no other request."""
        await self.begin(*steps, **options)
        result = await self.run.result()
        assert len(self.provider.requests) == len(steps) == result.usage.llm_calls
        assert not self.provider.rejections
        assert (result.parsed is None) != (result.error is None)
        return result


def as_json(step):
    if not step.calls:
        return step
    if [name for name, _ in step.calls] == ["submit_output"]:
        return step.with_(calls=(), text=f'{{"type": "final_answer", "output": {step.calls[0][1]}}}')
    each = [{"id": str(n), "name": name, "args": json.loads(args)} for n, (name, args) in enumerate(step.calls)]
    return step.with_(calls=(), text=json.dumps({"type": "tool_call", "calls": each}))


@pytest.fixture(params=ROUTES)
def route(request, provider, run):
    if request.param == "dispatch":
        provider = request.getfixturevalue("gpu")
        for record in (provider.requests, provider.steps, provider.rejections, provider.disconnects):
            record.clear()
    return Route(provider, ROUTES[request.param], run)


def last_words(provider):
    return provider.requests[-1].entries[-1].text


async def test_a_valid_terminal_call_is_success(route):
    result = await route(WORK.with_(thinking="hm"), GOOD)
    assert (result.unwrap(), result.terminal, result.usage.tool_calls) == (Total(cents=3), "submit_output", 1)
    assert last_words(route.provider).endswith("3")
    assert result.usage.input_tokens == sum(request.size // 4 for request in route.provider.requests)


async def test_with_no_terminal_text_is_the_answer(route):
    text = '{"type": "final_answer", "output": "Three."}' if "protocol" in route.options else "Three."
    result = await route(say(""), say(text), output_schema=None)
    assert (result.parsed, result.terminal) == ("Three.", None)


async def test_every_kind_of_bad_turn_goes_back_and_draws_on_one_counter(route):
    both = calls(("add", {"a": 1, "b": 2}), ("submit_output", {"cents": 3}))
    result = await route(BAD, say("Done."), both, truncated(WORK), GOOD, budget=Budget(max_parse_retries=4))
    assert result.parsed == Total(cents=3)
    kinds = [event.kind for event in await journal(route.run, "model_replied")]
    assert kinds == ["invalid_answer", "no_answer", "ambiguous", "truncated", "answer"]
    assert "cents: Input should be a valid integer" in route.provider.requests[1].entries[-1].text
    assert result.usage.tool_calls == 0


async def test_schema_validation_failed(route):
    result = await route(calls(("submit_output", '{"cents": ')), WORK, say("Done."), BAD)
    assert result.error.category == "schema_validation_failed"
    assert "cents" in result.error.errors
    with pytest.raises(AgentRunError, match="schema_validation_failed"):
        result.unwrap()


async def test_ambiguous_tool_turn(route):
    both = calls(("add", {"a": 1, "b": 2}), ("submit_output", {"cents": 3}))
    result = await route(both, both, both)
    assert (result.error.category, result.error.tools) == ("ambiguous_tool_turn", ("add", "submit_output"))
    assert await statuses(route.run) == ["not_run"] * 6


async def test_schema_not_called(route):
    result = await route(say("It is three."), say(""), say("Three!"))
    assert (result.error.category, result.output) == ("schema_not_called", "Three!")


async def test_output_truncated_runs_nothing_though_the_call_looks_whole(route):
    result = await route(truncated(WORK), truncated(GOOD), truncated(say("Let me")))
    assert result.error.category == "output_truncated"
    assert not await journal(route.run, "tool_started")


async def test_refused_after_one_call(route):
    assert (await route(refusal())).error.category == "refused"


async def test_max_llm_retries_counts_failures_in_a_row(route):
    result = await route(BUSY, stream_error("So"), WORK, broken("So"), unfinished(GOOD), BUSY)
    assert (result.error.category, result.error.failures) == ("max_llm_retries", 3)
    failures = await journal(route.run, "model_failed")
    assert [event.retry_in is not None for event in failures] == [True, True, True, True, False]


async def test_a_call_past_model_timeout_is_a_transient_failure(route):
    await route.begin(hang("So"), model_timeout=2, budget=Budget(max_llm_retries=1))
    result = await route.run.result()
    assert (result.error.category, result.usage.llm_calls) == ("max_llm_retries", 1)
    assert "2 s" in result.error.last_error


@pytest.mark.parametrize("status", [401, 429])
async def test_llm_permanent_error_is_not_retried(route, status):
    spent = "enforced_spend_limit_reached" if "claude" in route.options["model"] else "insufficient_quota"
    result = await route(http_error(status, code=spent if status == 429 else None))
    assert (result.error.category, result.error.status) == ("llm_permanent_error", status)


async def test_context_overflow_when_nothing_can_be_cut(route):
    assert (await route(overflow())).error.category == "context_overflow"


async def test_max_llm_calls_counts_failed_calls_and_leaves_the_last_tools_unrun(route):
    result = await route(WORK, BUSY, WORK, budget=Budget(max_llm_calls=3))
    assert (result.error.category, result.error.limit) == ("max_llm_calls", 3)
    assert await statuses(route.run) == ["ok", "not_run"]


async def test_another_budget_that_runs_out_on_the_last_call_names_the_end(route):
    result = await route(BAD, budget=Budget(max_llm_calls=1, max_parse_retries=0))
    assert result.error.category == "schema_validation_failed"


async def test_max_tool_calls_ends_no_run(route):
    three = calls(("add", {"a": "x"}), ("add", {"a": 1, "b": 2}), ("add", {"a": 2, "b": 2}))
    result = await route(three, GOOD, budget=Budget(max_tool_calls=2))
    assert await statuses(route.run) == ["invalid_arguments", "ok", "not_run", "ok"]
    assert "final answer" in last_words(route.provider)
    assert (result.ending, result.usage.tool_calls) == ("success", 2)


async def test_max_tokens(route):
    step = WORK.with_(input_tokens=500, output_tokens=100)
    result = await route(step, step, budget=Budget(max_tokens=1000))
    assert (result.error.category, result.error.used) == ("max_tokens", 1200)


async def test_max_cost(route):
    prices = {route.options["model"]: Price(input=1, output=10)}
    step = WORK.with_(input_tokens=1000, output_tokens=100)
    result = await route(step, step, prices=prices, budget=Budget(max_cost_usd=0.003))
    assert (result.error.category, result.usage.cost_usd) == ("max_cost", pytest.approx(0.004))


async def test_max_duration(route):
    @tool
    async def add(a: int, b: int) -> None:
        await asyncio.sleep(1)

    await route.begin(WORK, tools=[add], budget=Budget(max_duration=1))
    result = await route.run.result()
    assert result.error.category == "max_duration"
    assert len(route.provider.requests) == result.usage.llm_calls <= 1


async def test_deadline_interrupts_a_model_call(route):
    await route.begin(hang("So far"), budget=Budget(deadline=1))
    result = await route.run.result()
    assert result.error.category == "deadline"
    await route.provider.until(disconnects=len(route.provider.requests))


async def test_cancelled_keeps_the_partial_text(route):
    await route.begin(hang("So far"))
    async for event in route.run.events():
        if event.type == "text_delta":
            await route.run.cancel()
    result = await route.run.result()
    assert (result.error.category, result.output, result.usage.llm_calls) == ("cancelled", "So far", 1)
    await route.provider.until(requests=1, disconnects=1)


async def test_terminated_keeps_usage_and_a_valid_transcript(route, client: Client):
    await route.begin(WORK, hang())
    await route.provider.until(requests=2)
    await client.temporal.get_workflow_handle(route.run.id).terminate()
    result = await route.run.result()
    assert (result.error.category, result.usage.llm_calls) == ("terminated", 2)
    assert (await route.run.status()).ending == "terminated"
    assert (await journal(route.run))[-1].ending == "terminated"
    await route.provider.until(disconnects=1)


async def test_stuck_after_two_warnings(route):
    ten = calls(*[("add", {"a": 1, "b": 2}), ("add", {"b": 2, "a": 1})] * 5)
    result = await route(ten, ten, ten, budget=Budget(max_tool_calls=99))
    assert (result.error.category, result.error.tools) == ("stuck", ("add",))
    assert last_words(route.provider).endswith("Change course, or answer with what you have.")


async def test_rejected(route):
    result = await route(GOOD, GOOD, accept=lambda total, context: "Too low.", budget=Budget(max_rejections=1))
    assert (result.error.category, result.error.reason) == ("rejected", "Too low.")
    assert "Too low." in last_words(route.provider)


async def test_a_missing_key_is_invalid_config(provider, run, monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    result = await (await run(AgentConfig(name="sums", model=MODELS["messages"]))).result()
    assert (result.error.category, result.usage.llm_calls, provider.requests) == ("invalid_config", 0, [])
    assert "ANTHROPIC_API_KEY" in result.error.message


async def test_a_bug_in_the_workflow_is_internal_error(provider, run, monkeypatch):
    monkeypatch.setattr("endstop.loop.repeats.check", lambda state: 1 / 0)
    provider.script(WORK)
    result = await (await run(AgentConfig(name="sums", model=MODELS["chat"], tools=[add]))).result()
    assert (result.error.category, result.usage.llm_calls, len(provider.requests)) == ("internal_error", 1, 1)
    assert "ZeroDivisionError" in result.error.message


async def test_a_dispatched_call_that_nobody_claims_is_a_transient_failure(run):
    agent = AgentConfig(name="sums", model="dispatch/nobody", model_timeout=0.2, budget=Budget(max_llm_retries=2))
    result = await (await run(agent)).result()
    assert (result.error.category, result.usage.llm_calls) == ("max_llm_retries", 2)
    assert "endstop-model:nobody" in result.error.message


async def test_fallbacks_take_over_across_providers_within_the_same_budgets(provider, run):
    provider.script(WORK.with_(thinking="mine"), http_error(402), WORK.with_(thinking="ours"), BUSY, BUSY, GOOD)
    first, *others = MODELS.values()
    budget = Budget(max_llm_retries=2)
    agent = AgentConfig(name="sums", model=first, fallbacks=others, tools=[add], output_schema=Total, budget=budget)
    result = await (handle := await run(agent)).result()
    assert [request.api for request in provider.requests] == ["messages"] * 2 + ["responses"] * 3 + ["chat"]
    assert (result.parsed, result.usage.llm_calls) == (Total(cents=3), 6)
    assert provider.requests[-1].results == ["3", "3"]
    assert "mine" not in json.dumps([request.body for request in provider.requests[2:]])
    assert [event.model for event in await journal(handle, "fell_back")] == others
