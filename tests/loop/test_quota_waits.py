"""What a run does when a quota holds its model call back."""

from datetime import UTC, datetime

import pytest

from endstop import AgentQuotaSpentError, Budget
from endstop.loop import core
from endstop.records import outcomes as got
from endstop.records import signals
from endstop.records import steps as do
from endstop.records.data import replace
from endstop.records.messages import Turn, UserMessage
from endstop.workflows.view import RunView
from tests.loop.test_guards import Script
from tests.loop.test_rate_limits import wait_out

MONTH = 30 * 86_400
ERROR = AgentQuotaSpentError(message="Spent.", quota="q", limit=1, used=1, resets_at=datetime.fromtimestamp(MONTH, UTC))
CHANGED = signals.Received(signals.QuotaChanged.name)


def held(cause, waited=0, **facts):
    return got.Postponed(reason="Held.", down=False, waited=waited, quota=got.QuotaHold(cause=cause, **facts))


ENDS, WAITS = held("spent", error=ERROR), held("spent", error=ERROR, waits=True)


def test_a_month_without_money_is_free_takes_few_tries_and_is_no_working_time():
    run = Script(Budget(max_llm_calls=1, max_llm_retries=1, max_duration=10, max_outage=10), fallbacks=("other",))
    tries = wait_out(run, lambda _: WAITS if run.now < MONTH else ENDS)
    assert (run.step.result.error, run.step.result.usage.llm_calls, run.state.clock.worked) == (ERROR, 0, 0)
    assert len(tries) <= 122 and MONTH <= run.now <= MONTH + 10


@pytest.mark.parametrize("is_early", [False, True], ids=["during the wait", "before the outcome"])
def test_news_of_more_money_ends_the_wait(is_early):
    run = Script(Budget())
    run.learn(core.Started(step := run.step))
    for fact in [CHANGED, core.Ended(step, WAITS)][:: 1 if is_early else -1]:
        run.learn(fact, after=1)
    assert isinstance(run.step, do.CallModel)
    run.answer(WAITS)
    status = RunView(run.state).status()
    assert (status.state, status.waiting_for) == ("waiting", "m: The call wasn't sent. Held.")


def test_a_deadline_and_a_cancel_end_the_wait():
    wait_out(run := Script(Budget(deadline=100)), lambda _: WAITS)
    assert (run.state.ending.error.category, run.now) == ("deadline", 100)
    (run := Script(Budget())).answer(WAITS)
    run.learn(signals.Cancel())
    assert run.state.ending.error.category == "cancelled"


def test_a_call_with_no_room_keeps_its_place_and_its_model_until_the_working_time_is_gone():
    run = Script(Budget(max_duration=7_200, max_outage=5), fallbacks=("other",))
    tries = wait_out(run, lambda step: held("no_room", step.patience.for_quota))
    assert (run.step.result.ending, len({each.patience.since for each in tries})) == ("max_duration", 1)
    assert len(tries) <= 25


@pytest.mark.parametrize(("budget", "seconds"), [(Budget(), 90), (Budget(max_outage=1_000), 1_000)])
def test_the_wait_for_the_database_is_bounded(budget, seconds):
    run = Script(budget, fallbacks=("other",))
    wait_out(run, lambda step: held("database", min(step.patience.for_quota, step.patience.for_database)))
    assert (run.step.result.ending, run.now) == ("internal_error", pytest.approx(seconds, abs=1))


def test_a_summary_is_not_done_without_and_nothing_is_trimmed():
    run = Script(Budget())
    exchanges = [Turn(text="x" * 1_000), UserMessage(origin="runner", text="Go on.")] * 7
    run.state = replace(run.state.add(*exchanges), spec=run.state.spec.model_copy(update={"windows": {"m": 2_300}}))
    transcript = run.state.transcript
    assert isinstance(run.step, do.Summarise)
    run.answer(ENDS)
    assert (run.step.result.error, run.state.transcript) == (ERROR, transcript)
