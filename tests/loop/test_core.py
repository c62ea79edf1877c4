import json
from collections import Counter
from dataclasses import replace
from itertools import pairwise
from random import Random

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from endstop.loop.versions import VERSIONS, latest
from endstop.records.ids import call_of_item
from tests.loop.hook_checks import check_hooks
from tests.loop.world import World, check_conversation, specs
from tests.support.quick import examples

RUNS = 900
reached = Counter()


@settings(
    max_examples=examples(RUNS),
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.generate],
)
@given(specs(), st.integers(0, 2**32), st.sampled_from([0, 0.03, 0.1, 0.3]))
def any_run_keeps_the_promise(batch, spec, seed, chaos):
    # Hypothesis uses a seed again with other specs, and runs that share one would end alike.
    world = World(spec, Random(f"{batch} {seed} {chaos} {spec.model_dump_json()}"), chaos)
    result = world.run()
    events, budget = world.journal, spec.settings.budget

    def of(type):
        return [event for event in events if event.type == type]

    assert (result.parsed is None) != (result.error is None)
    assert [event.ending for event in of("run_ended")] == [result.ending]
    assert [event.cursor for event in events] == list(range(1, len(events) + 1))
    if result.ending == "internal_error":
        assert "set up" in result.error.message or "under a quota" in result.error.message

    assert world.requests <= result.usage.llm_calls <= budget.max_llm_calls
    assert len(world.handled) <= result.usage.tool_calls <= budget.max_tool_calls
    bad = [e for e in of("model_replied") if e.kind in ("invalid_answer", "ambiguous", "no_answer", "truncated")]
    assert len(bad) <= budget.max_parse_retries + 1
    assert len(of("answer_rejected")) <= budget.max_rejections + 1
    for started in of("model_started") + of("tool_started"):
        assert not budget.deadline or started.time.timestamp() < 1_000 + budget.deadline + 1e-3
    tokens = late_calls = 0
    for event in events:
        late_calls += event.type == "model_replied" and tokens >= (budget.max_tokens or float("inf"))
        if event.type in ("model_replied", "tool_ended") and event.usage:
            tokens += event.usage.total_tokens
    assert late_calls <= (budget.on_max == "wrap_up")
    assert tokens < result.usage.total_tokens if result.usage.estimated_calls else tokens == result.usage.total_tokens

    asked = [call.id for event in of("model_replied") for call in event.turn.calls]
    assert sorted(event.result.call_id for event in of("tool_ended")) == sorted(asked)
    check_conversation(world.view.state.transcript.messages)
    assert len(of("handed_off")) <= budget.max_handoffs
    assert world.view.state.budget == budget or not world.view.state.model
    delivered = {}
    waits = {event.wait.call_id: event.wait for event in of("wait_started")}
    for event in events:
        if event.type == "delivered":
            assert event.is_repeat == (event.key in delivered)
            delivered.setdefault(event.key, f"delivery {event.cursor - 1}")
        if event.type == "tool_ended" and (wait := waits.get(event.result.call_id)):
            reached[f"{'wait' if wait.key else 'sleep'} {event.result.status}"] += 1
            if wait.key and event.result.status == "ok":
                assert event.result.content == delivered[wait.key]
            if event.result.status == "timed_out":
                assert event.time >= wait.until and wait.key not in delivered
    reached["handed_off"] += len(of("handed_off"))
    paid = [call.id for call in world.handled if call.name == "pay"]
    assert len(paid) == len(set(paid))
    allowed = {
        call_of_item(event.id): event.arguments or events[int(event.token) - 1].pending.arguments
        for event in of("decided")
        if event.decision == "approved"
    }
    for call in world.handled:
        assert call.name != "pay" or json.loads(call.arguments) == allowed[call.id], "Its approver saw other arguments."
    assert {event.text for event in of("steered")} <= world.read | set(result.undelivered)
    unknown = [event.result.call_id for event in of("tool_ended") if event.result.status == "outcome_unknown"]
    late = [event.result.call_id for event in of("late_result")]
    assert len(late) == len(set(late)) and set(late) <= set(unknown)
    assert len(of("asked")) == len(of("decided"))
    check_hooks(world)
    check_rate_limits(world, result)
    check_quotas(world, result)
    if result.ending == "invalid_config":
        assert "away The run waited" in result.error.message

    reached.update([result.ending, *(event.method for event in of("compacted")), *(event.type for event in events)])


def check_rate_limits(world, result):
    """A rate limit's refusals are free, and a call keeps its place until its wait is over."""
    bound = world.spec.settings.budget.max_outage or latest().longest_queueing
    waits = Counter()
    for step, waited in world.queued:
        waits[step.model, step.patience.since] += waited
    assert max(waits.values(), default=0) <= bound + 1e-6
    held = sum(event.type == "model_failed" and event.message.endswith("limited") for event in world.journal)
    started = sum(event.type == "model_started" for event in world.journal)
    assert world.view.state.spent.llm_calls <= started - held, "A call that the rate limit held back was counted."
    if result.ending == "max_llm_retries" and result.error.last_error.endswith("limited"):
        assert result.duration_ms >= 1000 * bound - 1
        reached["queued too long"] += 1


def check_quotas(world, result):
    """A call that a quota held back is free, and is no reason for a fallback."""
    events = world.journal
    started = sum(event.type == "model_started" for event in events)
    assert world.view.state.spent.llm_calls <= started - world.held_by_quota or result.ending in (
        "cancelled",
        "deadline",
    )
    for event, following in pairwise(events):
        if event.type == "model_failed" and event.message.endswith("quota"):
            assert following.type not in ("fell_back", "trial_ended") or event.retry_in is not None
    assert not (result.ending == "quota_spent" and result.set_aside)


def test_any_run_ends_typed_within_its_budgets_with_every_call_answered_once():
    expected = {
        *("success", "schema_validation_failed", "ambiguous_tool_turn", "schema_not_called", "refused"),
        *("output_truncated", "max_llm_retries", "llm_permanent_error", "context_overflow", "max_llm_calls"),
        *("max_tokens", "max_cost", "max_duration", "deadline", "cancelled", "rejected", "summary", "trim"),
        *("approval_unused", "late_result", "files", "handed_off", "sleep ok", "sleep cancelled"),
        *("wait ok", "wait timed_out", "wait cancelled", "queued too long", "invalid_config"),
        "quota_spent",
    }
    any_run_keeps_the_promise(0)
    if examples(RUNS) < RUNS:  # The few runs of `make quick` don't reach every ending.
        return
    # Hypothesis draws on the constants of whatever is imported, so one batch may miss the rarest endings.
    for batch in range(1, 12):
        if not expected - reached.keys():
            break
        any_run_keeps_the_promise(batch)
    # Otherwise the property could hold only because the world is too tame.
    assert not expected - reached.keys()


@pytest.mark.slow
def test_the_property_notices_hooks_that_miss_the_round_of_a_handoff(monkeypatch):
    monkeypatch.setitem(VERSIONS, latest().number, replace(latest(), hooks_get_own_events=False))
    with pytest.raises(AssertionError, match=r"run_started|tool_started|tool_ended|model_|handed_off"):
        any_run_keeps_the_promise(0)


@pytest.mark.slow
def test_the_property_fails_if_an_item_has_the_id_of_its_call(monkeypatch):
    monkeypatch.setitem(VERSIONS, latest().number, replace(latest(), names_askings=False))
    with pytest.raises(AssertionError, match="Its approver saw other arguments"):
        any_run_keeps_the_promise(0)
