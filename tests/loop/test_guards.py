from dataclasses import replace
from itertools import pairwise

import pytest

from endstop import Budget, Usage
from endstop.loop import core, opening
from endstop.loop.versions import latest
from endstop.records import outcomes as got
from endstop.records import signals
from endstop.records import steps as do
from endstop.records.messages import Call, ToolResult, Turn
from endstop.records.models import Reply
from endstop.records.spec import RunInput, Settings, Spec, ToolSpec


class Script:
    """The loop, stepped by hand."""

    def __init__(self, budget, polling=False, **settings):
        self.now = 0
        self.state = opening.begin(latest(), RunInput(agent="a", input="Go."), "id", "uid", 0)
        tool = ToolSpec(name="work", description="", parameters={}, polling=polling)
        self.answer(
            got.Prepared(spec=Spec(key="a", settings=Settings(model="m", budget=budget, **settings), tools=(tool,)))
        )

    @property
    def step(self):
        return core.next_step(self.state)

    def learn(self, fact, after=0):
        self.now += after
        self.state = core.apply(self.state, fact, self.now)

    def answer(self, outcome, after=0):
        self.learn(core.Started(step := self.step))
        self.learn(core.Ended(step, outcome), after)

    def call(self, arguments="{}", after=0):
        self.answer(got.Replied(reply=Reply(turn=Turn(calls=(Call(name="work", arguments=arguments),)))), after)

    def work(self, arguments="{}", after=0):
        self.call(arguments, after)
        self.answer(got.Returned(result=ToolResult(call_id=self.step.call.id, tool="work", status="ok", content="")))


def test_time_paused_or_waiting_for_a_person_is_not_working_time():
    run = Script(Budget(max_duration=100))
    run.call(after=10)
    run.answer(got.NeedsPerson(kind="approval", arguments={}))
    run.learn(signals.Denial(id=run.state.people.asks[0].pending.id), after=86_400)
    run.learn(core.Tick(), after=5)
    run.learn(signals.Pause(), after=3_600)  # It may have waited all that time for a worker.
    run.learn(signals.Resume(), after=86_400)
    assert (run.state.clock.worked, type(run.step)) == (15, do.CallModel)


def test_the_deadline_counts_that_time_too():
    run = Script(Budget(deadline=100))
    run.learn(signals.Pause())
    assert run.step == do.Wait(until=100)
    run.learn(core.Tick(), after=100)
    assert run.state.ending.error.category == "deadline"


def test_pressure_rises_with_the_time_used():
    run, levels = Script(Budget(max_duration=100)), []
    for seconds in (49, 1, 29, 1, 10):
        run.work(after=seconds)
        levels.append([note.level for note in run.step.notes][-1:])
    assert levels == [[], ["time_50"], ["time_50"], ["time_80"], ["time_90"]]


@pytest.mark.parametrize(
    ("distinct", "options", "warnings"),
    [(3, {}, 2), (4, {}, 0), (1, {"polling": True}, 0), (1, {"detect_repeats": False}, 0)],
)
def test_under_four_distinct_calls_in_ten_is_a_repeat(distinct, options, warnings):
    run = Script(Budget(max_tool_calls=99), **options)
    for n in range(29):
        run.work(f'{{"n": {n % distinct}}}')
    assert sum("Change course" in message.text for message in run.state.transcript.messages) == warnings


@pytest.mark.parametrize(
    ("retry_after", "least", "most"), [(None, 0.5, 1), (8, 8, 10), (120, 120, 150), (3_600, 300, 300)]
)
def test_backoff_honours_retry_after_up_to_a_cap(retry_after, least, most):
    delays = set()
    for uid in "abcde":
        run = Script(Budget())
        run.state = replace(run.state, run=run.state.run.model_copy(update={"uid": uid}))
        run.answer(got.Failed(kind="transient", message="busy", retry_after=retry_after))
        delays.add(run.step.until)
    assert least <= min(delays) <= max(delays) <= most
    assert len(delays) == (1 if least == most else 5)


def test_a_transcript_that_cant_be_fetched_spends_no_budget_yet_not_for_ever():
    run = Script(Budget(max_llm_calls=1, max_llm_retries=1))
    for _ in range(20):
        assert isinstance(run.step, do.CallModel)
        run.answer(got.Unstarted(reason="no answer"))
        run.learn(core.Tick(), after=60)
    assert (run.step.result.ending, run.step.result.usage.llm_calls) == ("internal_error", 0)


def test_a_lost_call_counts_as_a_call_and_not_as_a_failure():
    run = Script(Budget(max_llm_calls=3, max_llm_retries=1))
    for _ in range(3):
        run.answer(got.Lost(reason="lost"))
        run.learn(core.Tick(), after=60)
    assert run.step.result.ending == "max_llm_calls"


def test_a_lost_call_is_tried_again_with_backoff_and_a_drained_one_at_once():
    run, delays = Script(Budget()), []
    for _ in range(3):
        run.answer(got.Lost(reason="lost"))
        delays.append(run.step.until - run.now)
        run.learn(core.Tick(), after=60)
    assert 0.25 <= delays[0] <= 0.5 <= delays[1] <= 1 <= delays[2] <= 2
    run.answer(got.Lost(reason="shut down", drained=True))
    assert isinstance(run.step, do.CallModel)


def through_an_outage(run, outcome):
    """The times of the calls that were sent, until the run ends."""
    times = []
    while not isinstance(step := run.step, do.Finish):
        if isinstance(step, do.Wait):
            run.learn(core.Tick(), after=step.until - run.now)
        elif isinstance(outcome, got.Postponed) and not step.must_send:
            run.answer(outcome)
        else:
            times.append(run.now)
            run.answer(LATER if isinstance(outcome, got.Postponed) else outcome)
    return times


LATER = got.Failed(kind="transient", message="busy", later=True)


@pytest.mark.parametrize("retry_after", [None, 0, 41])
@pytest.mark.parametrize("tries", [3, 4, 10])
def test_the_tries_span_90_seconds_and_are_counted(tries, retry_after):
    run = Script(Budget(max_llm_retries=tries))
    times = through_an_outage(run, LATER.model_copy(update={"retry_after": retry_after}))
    assert (len(times), run.step.result.usage.llm_calls, run.step.result.ending) == (tries, tries, "max_llm_retries")
    assert times[-1] >= 90
    assert min(after - before for before, after in pairwise(times)) >= (retry_after or 0)


def test_a_run_with_a_fallback_left_doesnt_wait():
    times = through_an_outage(Script(Budget(max_outage=600), fallbacks=("other",)), LATER)
    assert times[3] < 4 and times[-1] >= 600


def test_max_outage_counts_time_and_not_calls():
    run = Script(Budget(max_llm_calls=2, max_outage=3_600))
    times = through_an_outage(run, LATER)
    assert (times[-1], run.step.result.usage.llm_calls) == (pytest.approx(3_600, abs=0.1), 0)
    assert "unavailable for 3600 s. Raise max_outage" in run.step.result.error.message


@pytest.mark.parametrize(("budget", "waited", "tries"), [(Budget(), 90, 3), (Budget(max_outage=600), 600, 1)])
def test_a_run_that_never_gets_to_probe_waits_for_a_bounded_time(budget, waited, tries):
    run = Script(budget)
    times = through_an_outage(run, got.Postponed(reason="down", down=True))
    assert (times[0], len(times)) == (pytest.approx(waited, abs=0.1), tries)


def test_the_tokens_of_a_late_reply_are_counted_once():
    run = Script(Budget())
    run.answer(got.Lost(reason="lost", step_id="step-1"))
    for _ in range(2):
        run.learn(core.Late("step-1", got.Replied(reply=Reply(turn=Turn(), usage=Usage(output_tokens=7)))))
    assert run.state.spent.usage.output_tokens == 7
