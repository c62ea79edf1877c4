import asyncio

import pytest
from pydantic import BaseModel, Field, SecretStr

from endstop import AgentConfig, Ask, Budget, ControlError, ModelGrader
from endstop.memory import SQLiteFeedback, SQLiteMemory
from endstop.models.adapter import ModelError
from endstop.testing import ScriptedModel, call, run_in_memory
from tests.support.runs import seen


class Total(BaseModel):
    cents: int


def totals(*cents, **options):
    model = ScriptedModel(*(call("submit_output", cents=each) for each in cents))
    return AgentConfig(name="sums", model=model.name, output_schema=Total, **options), model


async def test_accept_sends_answers_back_on_a_budget_of_its_own():
    async def accept(total, context):
        return {1: "Too low.", 3: True}[total.cents]

    agent, model = totals(1, 2, 3, accept=accept, budget=Budget(max_parse_retries=0))
    assert (await run_in_memory(agent, "Go.")).parsed == Total(cents=3)
    low, broken = (message.text for message in model.requests[2].messages if message.role == "tool")
    assert low == "[denied] Your answer was not accepted: Too low."
    assert "The `accept` function failed. KeyError" in broken


async def test_accept_can_ask_a_person_who_may_deny_or_amend(run):
    agent, model = totals(1, 2, accept=lambda total, context: Ask("Sure?"))
    handle = await run(agent)
    first = (await seen(handle, "asked")).pending
    assert (first.kind, first.tool, first.arguments) == ("confirmation", "submit_output", {"cents": 1})
    await handle.deny(first.id, "Count again.")
    second = (await seen(handle, "asked", 2)).pending
    with pytest.raises(ControlError, match="cents"):
        await handle.approve(second.id, {"cents": "x"})
    await handle.approve(second.id, {"cents": "5"})
    assert (await handle.result()).parsed == Total(cents=5)
    assert "Count again." in model.requests[1].messages[-1].text


@pytest.mark.parametrize(
    ("grader", "scores"),
    [
        (lambda total, context: {"size": total.cents}, {"size": 3}),
        (lambda total, context: 0.5, {"score": 0.5}),
        (lambda total, context: float("nan"), {}),
        (lambda total, context: 1 / 0, {}),
    ],
)
async def test_a_grader_fills_scores_and_its_failure_loses_no_result(grader, scores):
    result = await run_in_memory(totals(3, grader=grader)[0], "Go.")
    assert (result.parsed, result.scores, len(result.warnings)) == (Total(cents=3), scores, int(not scores))


@pytest.mark.parametrize(
    ("reply", "calls", "scores"),
    [
        ('Here:\n```json\n{"right": 0.75}\n```', 2, {"right": 0.75}),
        ('{"right": 7}', 2, {}),
        ("Fine work.", 2, {}),
        (ModelError("transient", "down"), 2, {}),
        ('{"right": 1}', 1, {}),
    ],
)
async def test_a_model_grader_is_charged_to_the_budget(run, reply, calls, scores):
    judge = ScriptedModel(reply)
    grader = ModelGrader(judge.name, {"right": "The sum is right."})
    result = await (await run(totals(3, grader=grader, budget=Budget(max_llm_calls=calls))[0])).result()
    assert (result.parsed, result.scores, len(result.warnings)) == (Total(cents=3), scores, int(not scores))
    assert result.usage.llm_calls == 1 + len(judge.requests) == calls


async def test_memory_and_feedback_reach_the_next_run_of_the_same_tenant_only(serve, client, tmp_path):
    stores = {
        "memory": SQLiteMemory(tmp_path / "memory.db", scope="tenant"),
        "feedback": SQLiteFeedback(tmp_path / "feedback.db", scope="tenant"),
    }
    agent, model = totals(4711, 2, 3, 4, grader=lambda total, context: 1, **stores)
    await serve(agent)
    contexts = [{"tenant": "a"}, {"tenant": "b"}, {"tenant": "a"}, {}]
    ends = [await (await client.start(agent, "Sum the invoices.", context=each)).result() for each in contexts]
    assert [request.system.count("4711") for request in model.requests] == [0, 0, 2, 0]
    assert [(result.ending, len(result.warnings)) for result in ends] == [("success", 0)] * 3 + [("success", 4)]


class Awkward(BaseModel):
    key: SecretStr
    inner: int = Field(validation_alias="in", serialization_alias="out")


@pytest.mark.parametrize(
    ("schema", "arguments", "parsed"),
    [
        (list[int], {"value": ["1", 2]}, [1, 2]),
        (Total | int, {"value": {"cents": 1}}, Total(cents=1)),
        (dict[str, int], {"value": {"a": 1}}, {"a": 1}),
        (Awkward, {"key": "k", "in": 1}, Awkward(**{"key": "k", "in": 1})),
    ],
)
async def test_the_caller_gets_the_value_that_was_validated(schema, arguments, parsed):
    model = ScriptedModel(call("submit_output", **arguments))
    result = await run_in_memory(AgentConfig(name="a", model=model.name, output_schema=schema), "Go.")
    assert result.parsed == parsed


async def test_the_deadline_interrupts_a_grader_and_the_answer_stands():
    async def grader(total, context):
        await asyncio.Future()

    result = await run_in_memory(totals(3, grader=grader, budget=Budget(deadline=2))[0], "Go.")
    assert (result.parsed, result.scores) == (Total(cents=3), {})
    assert "interrupted" in result.warnings[0]
