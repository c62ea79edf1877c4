"""The loop: `next_step` says what to do, and `apply` takes in what happened.

A driver calls `next_step` until it says `Finish`. It applies `Started` for each step that it starts, and
`Ended` when that step reports; several may be in flight. Signals and the clock are facts too. After each fact
`_settle` draws the conclusions that need no outside help, so `next_step` only has to read the state.

Every run ends because every cycle here passes through a model call, and those are counted.
"""

from dataclasses import dataclass
from typing import assert_never

from endstop.loop import answers, asks, calls, closing, compaction, control, guards, opening, turns
from endstop.loop.state import State
from endstop.records import steps as do
from endstop.records.data import replace
from endstop.records.outcomes import Done, Lost, Outcome, Unstarted
from endstop.records.signals import Signal


@dataclass(frozen=True)
class Started:
    step: do.Work | do.Interrupt


@dataclass(frozen=True)
class Ended:
    step: do.Work
    outcome: Outcome


@dataclass(frozen=True)
class Tick:
    """Only time has passed."""


Fact = Started | Ended | Tick | Signal


def next_step(state: State, *, crowded: bool = False) -> do.Step:
    """A driver that is `crowded` needs a moment with nothing in flight, so no call starts beside another."""
    if state.ending:
        return closing.next_step(state, state.ending) or _report(state) or closing.finish(state)
    if step := asks.next_step(state) or calls.next_step(state, 1 if crowded else calls.MOST_AT_ONCE):
        return step
    if (state.between_steps or state.asks) and (report := _report(state)):
        return report
    if not state.lanes and (main := opening.next_step(state) or answers.next_step(state) or _call(state)):
        return main
    alarms = [
        guards.deadline_at(state),
        state.retry_at,
        *(ask.expires_at for ask in state.asks if not ask.edit),
    ]
    return do.Wait(until=min((at for at in alarms if at is not None), default=None))


def apply(state: State, fact: Fact, now: float) -> State:
    state = guards.tick(state, now)
    match fact:
        case Started(do.Interrupt()):
            state = closing.interrupted(state)
        case Started(step):
            assert not isinstance(step, do.Interrupt)
            state = _started(replace(state, lanes=(*state.lanes, step.lane)), step)
        case Ended(step, outcome) if step.lane in state.lanes:
            lanes = tuple(lane for lane in state.lanes if lane != step.lane)
            state = _ended(replace(state, lanes=lanes), step, outcome)
        case Ended() | Tick():
            pass
        case _:
            # Signals that waited for a worker come together, and no time-out may fall between them.
            return _settle(control.receive(state, fact))
    return _settle(control.expire(state))


def _call(state: State) -> do.Work | None:
    if not state.between_steps or state.paused or state.retry_at:
        return None
    return compaction.summary_step(state) or turns.model_step(state)


def _report(state: State) -> do.Report | None:
    if not (state.spec.has_hooks and state.report_due) or "report" in state.lanes or "main" in state.lanes:
        return None
    return do.Report(run=state.run, step=state.llm_calls, after=state.reported, through=state.cursor)


def _started(state: State, step: do.Work) -> State:
    match step:
        case do.CallModel() | do.Summarise():
            return turns.started(state, step)
        case do.CallTool() | do.RunChild():
            return calls.started(state, step)
        case do.Report():
            return replace(state, reported=step.through, report_due=False)
        case _:
            return state


def _ended(state: State, step: do.Work, outcome: Outcome) -> State:
    match step:
        case do.Prepare() | do.Inherit():
            return opening.ended(state, outcome)
        case do.CallModel() | do.Summarise():
            return turns.ended(state, step, outcome)
        case do.CallTool() | do.Verify() | do.RunChild() | do.Collect():
            return calls.ended(state, step, outcome)
        case do.CheckEdit():
            return control.edit_checked(state, step, outcome)
        case do.Send():
            return replace(state, outbox=state.outbox[1:])
        case do.Review():
            return answers.reviewed(state, outcome)
        case do.Grade() | do.Remember() | do.Measure():
            return closing.ended(state, step, outcome)
        case do.Report():
            assert isinstance(outcome, Done | Lost | Unstarted)
            warnings = outcome.warnings if isinstance(outcome, Done) else [f"A hook was cut off: {outcome.reason}"]
            # A hook's failure waits for the next record, or a failing hook would be called for ever.
            return replace(state.warn(*warnings), report_due=state.report_due)
        case _:
            assert_never(step)


def _settle(state: State) -> State:
    if overdue := guards.overdue(state):
        state = closing.halt(state, overdue)
    for conclude in (calls.skip_unfunded_children, calls.close_batch, answers.conclude):
        state = state if state.ending else conclude(state)
    for prepare in (control.deliver, guards.check_budget, compaction.fit, guards.add_budget_note):
        state = prepare(state) if state.between_steps and not state.ending else state
    return closing.settle(state, state.ending) if state.ending else state
