"""A model call that is lost is charged by an estimate, until its worker says better."""

import pytest

from endstop import AgentTerminatedError, Budget, Price, Usage
from endstop.loop import closing, core
from endstop.models.prices import list_price
from endstop.records import outcomes as got
from endstop.records.data import replace
from endstop.records.messages import Call, ToolResult, Turn
from endstop.records.models import Reply
from endstop.records.usage import SoFar
from tests.loop.test_guards import Script

FIRST = Usage(input_tokens=10_000, output_tokens=10, cache_write_tokens=9_000, cost_usd=1)
REAL = Usage(input_tokens=10_200, output_tokens=300, cost_usd=0.5)
LOST = got.Lost(reason="lost", step_id="step-1")


def after_a_round(**budget):
    run = Script(Budget(**budget), prices={"m": Price(input=10, output=50, cache_read=1)})
    run.answer(got.Replied(reply=Reply(turn=Turn(calls=(Call(name="work"),)), usage=FIRST)))
    run.answer(got.Returned(result=ToolResult(call_id="call_1", tool="work", status="ok", content="")))
    return run


def test_with_no_heartbeat_the_estimate_goes_by_the_last_request_and_its_cache():
    run = after_a_round()
    run.answer(LOST)
    [guess] = [event.usage for event in run.state.journal.events if event.type == "model_failed"]
    assert 10_000 < guess.input_tokens < 10_500
    assert (guess.cache_read_tokens, guess.estimated_calls, run.state.journal.warnings) == (10_000, 1, ())
    assert guess.cost_usd == pytest.approx((10_000 + (guess.input_tokens - 10_000) * 10) / 1e6)
    assert run.state.spent.usage == FIRST + guess + Usage(llm_calls=2, tool_calls=1)


def test_the_last_heartbeats_estimate_counts_toward_a_cap():
    run, heard = after_a_round(max_cost_usd=2), Usage(output_tokens=900, cost_usd=1.5, estimated_calls=1)
    run.answer(LOST.model_copy(update={"so_far": SoFar(sent=(1,), usage=heard)}))
    result = run.step.result
    assert (result.ending, result.usage.cost_usd, result.usage.estimated_calls) == ("max_cost", 2.5, 1)
    assert "estimated" in result.warnings[0]


@pytest.mark.parametrize(
    ("late", "used"), [(got.Replied(reply=Reply(turn=Turn(), usage=REAL)), REAL), (got.HandedBack(), Usage())]
)
def test_a_late_outcome_replaces_the_estimate_once(late, used):
    run = after_a_round()
    run.answer(LOST)
    for _ in range(2):
        run.learn(core.Late("step-1", late))
    right = FIRST + used + Usage(llm_calls=2, tool_calls=1)
    assert dict(run.state.spent.usage) == pytest.approx(dict(right))


@pytest.mark.parametrize(("version", "estimated"), [(2, 0), (3, 1)])
def test_a_call_that_is_lost_or_in_flight_at_a_termination_is_estimated_only_by_todays_loop(version, estimated):
    run = after_a_round()
    run.state = replace(run.state, version=version)
    run.answer(LOST.model_copy(update={"so_far": SoFar(sent=(1,), usage=Usage(input_tokens=5, estimated_calls=1))}))
    run.learn(core.Tick(), after=60)
    run.learn(core.Started(run.step))
    usage = closing.result(closing.cut_short(run.state, AgentTerminatedError(message="Ended."))).usage
    assert (usage.estimated_calls, usage.input_tokens > 20_000) == (2 * estimated, bool(estimated))


def test_the_catalogues_price_is_that_of_a_short_request():
    assert list_price("claude-sonnet-4-5") == Price(input=3, output=15, cache_read=0.3)
    assert list_price("compat/local") is None
