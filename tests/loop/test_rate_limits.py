"""How long a run waits its turn under a rate limit, and what follows."""

import pytest

from endstop import Budget
from endstop.loop import core
from endstop.records import outcomes as got
from endstop.records import signals
from endstop.records import steps as do
from endstop.records.data import replace
from endstop.records.messages import Turn, UserMessage
from tests.loop.test_guards import LATER, Script

REFUSED = got.Failed(kind="transient", message="429", later=True, limited=True)


def refused(step):
    return REFUSED


def held(step):
    return got.Postponed(reason="Held.", down=False, limited=True, waited=step.patience.for_limit)


def crowded_out(step):
    return got.Postponed(reason="Crowded.", down=False, limited=True)


def wait_out(run, outcome_of, model="m"):
    """The tries of `model`, until the run ends or goes on without it."""
    tries = []
    while isinstance(step := run.step, do.Wait) or getattr(step, "model", None) == model:
        if isinstance(step, do.Wait):
            run.learn(core.Tick(), after=step.until - run.now)
        else:
            tries.append(step)
            run.answer(outcome := outcome_of(step), after=outcome.waited)
    return tries


@pytest.mark.parametrize(("outcome_of", "most_tries"), [(refused, 200), (held, 13), (crowded_out, 45)])
def test_a_call_waits_an_hour_for_free_in_one_place_and_with_a_short_history(outcome_of, most_tries):
    run = Script(Budget(max_llm_calls=1, max_llm_retries=1))
    tries = wait_out(run, outcome_of)
    result = run.step.result
    assert (result.ending, result.usage.llm_calls, 3_600 <= run.now < 3_750) == ("max_llm_retries", 0, True)
    assert result.error.message.startswith("The call waited 3600 s for its turn under the rate limit of m.")
    assert len({each.patience.since for each in tries}) == 1
    assert len(tries) <= most_tries


@pytest.mark.parametrize(
    ("budget", "ending", "seconds"),
    [
        (Budget(max_outage=20), "max_llm_retries", 20),
        (Budget(max_outage=36_000), "max_llm_retries", 36_000),
        (Budget(max_duration=45), "max_duration", 45),
    ],
)
def test_the_callers_own_limits_on_time_hold(budget, ending, seconds):
    wait_out(run := Script(budget), held)
    assert (run.step.result.ending, run.now) == (ending, pytest.approx(seconds, abs=0.1))


@pytest.mark.parametrize("refusal", [REFUSED, LATER], ids=["rate limit", "outage"])
@pytest.mark.parametrize(("budget", "ending"), [("max_outage", "max_llm_retries"), ("max_duration", "max_duration")])
def test_they_hold_though_the_provider_names_a_longer_wait(refusal, budget, ending):
    wait_out(run := Script(Budget(**{budget: 8})), lambda _: refusal.model_copy(update={"retry_after": 120}))
    assert (run.step.result.ending, run.now) == (ending, pytest.approx(8, abs=0.1))


def test_max_outage_is_for_an_outage_and_a_queue_together():
    run = Script(Budget(max_outage=100))
    wait_out(run, lambda step: REFUSED if 30 < run.now < 60 else LATER)
    assert run.now == pytest.approx(100, abs=0.1)


def test_a_wait_that_the_provider_names_is_obeyed():
    run = Script(Budget())
    run.answer(REFUSED.model_copy(update={"retry_after": 41}))
    assert 41 <= run.step.until < 52


@pytest.mark.parametrize(
    ("outcome_of", "seconds"), [(held, 10), (lambda step: REFUSED.model_copy(update={"retry_after": 41}), 0)]
)
def test_a_fallback_takes_over_after_a_short_wait(outcome_of, seconds):
    wait_out(run := Script(Budget(), fallbacks=("other",)), outcome_of)
    assert (run.step.model, run.now, run.state.spent.llm_calls) == ("other", seconds, 0)
    assert (run.step.patience.for_limit, run.step.patience.has_waited) == (300, False)


def test_a_pause_is_no_part_of_the_wait():
    run = Script(Budget())
    run.answer(REFUSED)
    run.learn(signals.Pause())
    run.learn(signals.Resume(), after=86_400)
    wait_out(run, held)
    assert run.now == pytest.approx(86_400 + 3_600, abs=1)


def test_a_summary_waits_for_its_own_model_and_is_then_done_without():
    run = Script(Budget(), summary_model="small")
    exchanges = [Turn(text="x" * 1_000), UserMessage(origin="runner", text="Go on.")] * 7
    run.state = replace(run.state.add(*exchanges), spec=run.state.spec.model_copy(update={"windows": {"m": 2_300}}))
    assert isinstance(run.step, do.Summarise)
    wait_out(run, held, model="small")
    assert (type(run.step), run.now, run.state.spent.llm_calls) == (do.CallModel, 300, 0)
