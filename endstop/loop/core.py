"""The loop: `next_step` says what to do, and `apply` takes in what happened.

A driver calls `next_step` until it says `Finish`. It applies `Started` for each step that it starts, and `Ended`
when that step has its outcome. Several steps may be in flight, each in its own lane. Signals and the clock are facts
too. After each fact `_settle` draws the conclusions that need no outside help, so `next_step` only reads the state.

    opening ──► model call ──► turn ──► answer ──► closing ──► Finish
                  ▲    │         │         │
                  │    ▼         ▼         ▼
                  │  failure   calls    rejected, or overtaken by steering
                  └────┴─────────┴─────────┘

The same facts always give the same state, by the rules of the version that the run began on (`versions/`). So a
replay of its history rebuilds a run exactly, on any later release. A conversation changes version only when a
turn begins.

Every run ends. Each cycle above passes through a model call, and those are counted. A call that was never sent, or
that was refused under `max_outage` or by a rate limit, is not, and has a bound of its own. So do the trials by
which a run finds out what a provider refuses (`blame.py`). A sleep or a wait for a delivery has its own time limit.
Only waits for a person, also for more budget (`funding.py`), for a worker and under a quota (`quota_waits.py`) have
none, unless the agent sets one. In a conversation all this holds for each turn (`conversation.py`).

`State.end` decides the ending, and the first decision stands. These are all the ways there:

    success                   answers.conclude   An answer is valid and accepted, and no steering waits.
    success                   undo.listed        An undo has nothing left to do.
    rejected                  answers.reject     `accept` or a person sent back too many answers.
    refused                   turns.take         The model or its provider's filter refused.
    schema_validation_failed  turns.take         The parse budget ran out on an invalid answer,
    ambiguous_tool_turn       turns.take         on an answer beside other calls,
    schema_not_called         turns.take         on a turn with no answer,
    output_truncated          turns.take         or on a turn that was cut off.
    max_llm_retries           failures.take      The last model failed too often or for too long,
    llm_permanent_error       failures.take      or in a way that no retry mends.
    context_overflow          compaction.fit     What must be kept doesn't fit the window.
    max_tokens                guards.spent       A budget is gone, between two rounds.
    max_cost                  guards.spent
    max_duration              guards.spent
    max_llm_calls             guards.spent
    quota_spent               quota_waits.take   The money of a quota is gone, and the run isn't to wait for more.
    deadline                  guards.overdue     At any moment. It interrupts the steps in flight,
    cancelled                 control.receive    and so does this,
    cancelled                 conversation       also for a turn that is interrupted, or a message that is withdrawn.
    stuck                     repeats.check      The model went on repeating itself after its warnings.
    tool_crashed              calls.open_batch   It called a tool again whose worker was lost time after time.
    invalid_config            opening.begin      The input is no good.
    invalid_config            opening.ended      The worker refuses the agent, the input or the run to follow.
    invalid_config            failures.take      The last model has no key or no route.
    invalid_config            turns.ended        A deploy removed what reads the answer.
    internal_error            opening.ended      No worker could set the run up,
    internal_error            failures.take      or begin a model call.
    internal_error            quota_waits.take   The database that keeps its quota stayed away.
    internal_error            undo.listed        An undo can't read the run that it is for.
    internal_error            closing.cut_short  The workflow caught a fault of Endstop's own.
    terminated                closing.cut_short  Temporal ended the workflow, and a reader closes the run.
"""

from dataclasses import dataclass
from typing import assert_never

from endstop.loop import (
    admission,
    answers,
    asks,
    calls,
    closing,
    compaction,
    control,
    conversation,
    decisions,
    files,
    findings,
    funding,
    guards,
    handoffs,
    hooks,
    late,
    later_messages,
    lock,
    opening,
    pausing,
    quota_waits,
    setting_aside,
    turns,
    undo,
    waits,
)
from endstop.loop.state import State
from endstop.records import steps as do
from endstop.records.data import replace
from endstop.records.outcomes import Outcome
from endstop.records.signals import Pause, Received, Resume, Signal


@dataclass(frozen=True)
class Started:
    step: do.Work | do.Interrupt


@dataclass(frozen=True)
class Ended:
    step: do.Work
    outcome: Outcome


@dataclass(frozen=True)
class Late:
    """An outcome of a step that is no longer in flight."""

    step_id: str
    outcome: Outcome


@dataclass(frozen=True)
class Tick:
    """Only time has passed."""


@dataclass(frozen=True)
class Upgraded:
    """The turn that has just begun, and every later one, goes by this version of the loop."""

    version: int


Fact = Started | Ended | Late | Tick | Upgraded | Received | Signal


def next_step(state: State, *, crowded: bool = False) -> do.Step:
    """A driver that is `crowded` needs a moment with nothing in flight, so no call starts beside another."""
    if state.ending:
        return _closing_step(state) or do.Finish(result=closing.result(state))
    if state.stage == "idle":
        if record := hooks.next_step(state, is_due=False):
            return record
        is_over = state.chat.is_closed and not state.lanes
        return (
            do.Finish(result=conversation.last_result(state))
            if is_over
            else do.Wait(until=conversation.closes_at(state))
        )
    if state.stage == "undoing":
        return undo.next_step(state) or do.Wait()
    # A sub-agent must hear of a pause before it hears of an approval that came after it.
    if news := pausing.next_step(state):
        return news
    if step := asks.next_step(state) or calls.next_step(state, 1 if crowded else state.rules.most_calls_at_once):
        return step
    if record := hooks.next_step(state, is_due=state.between_rounds or bool(state.people.asks)):
        return record
    if not state.lanes and (main := opening.next_step(state) or answers.next_step(state) or _model_call(state)):
        return main
    alarms = [
        guards.deadline_at(state),
        state.retries.retry_at,
        *decisions.alarms(state),
        *waits.alarms(state),
    ]
    return do.Wait(until=min((at for at in alarms if at is not None), default=None))


def apply(state: State, fact: Fact, now: float) -> State:
    """The state after `fact`. Its journal holds the events that this fact led to."""
    state = guards.tick(state, now)
    match fact:
        case Started(do.Interrupt()):
            state = closing.interrupted(state)
        case Started(step):
            assert not isinstance(step, do.Interrupt)
            state = _started(replace(state, lanes=(*state.lanes, step.lane)), step)
        case Ended(step, outcome) if step.lane in state.lanes and _is_of_this_turn(state, step):
            lanes = tuple(lane for lane in state.lanes if lane != step.lane)
            state = _ended(replace(state, lanes=lanes), step, outcome)
        case Ended() | Tick():
            pass
        case Upgraded(version):
            state = replace(state, version=version)
        case Late(step_id, outcome):
            return _settle(late.take(state, step_id, outcome))
        case _:
            signal = admission.read_signal(state.rules, fact) if isinstance(fact, Received) else fact
            # Signals that waited for a worker come together, and no time-out may fall between them.
            return _settle(conversation.receive(state, signal))
    return _settle(conversation.close_if_forgotten(control.expire(state)))


def _closing_step(state: State) -> do.Step | None:
    return (closing.next_step(state, state.ending) or hooks.next_step(state, is_due=True)) if state.ending else None


def _is_of_this_turn(state: State, step: do.Work) -> bool:
    """A step that an earlier turn of a conversation gave up on may end in a lane that is in use again.

    The hooks are never given up on, and their record may be of an earlier turn.
    """
    return isinstance(step, do.RunHooks) or (getattr(step, "run", None) or state.run).turn == state.run.turn


def _model_call(state: State) -> do.Work | None:
    if not state.between_rounds or state.people.paused or state.retries.retry_at or state.funds.is_held:
        return None
    summary = None if state.doubts.giving_up_with else compaction.summary_step(state)
    return summary or turns.model_step(state)


def _started(state: State, step: do.Work) -> State:
    match step:
        case do.CallModel() | do.Summarise():
            return turns.started(state, step)
        case do.Rule() | do.CallTool() | do.RunChild():
            return calls.started(state, step)
        case do.UndoCall():
            return undo.started(state, step)
        case do.RunHooks():
            return hooks.started(state, step)
        case do.Send(signal=Pause() | Resume()):
            return pausing.started(state, step)
        case _:
            return state


def _ended(state: State, step: do.Work, outcome: Outcome) -> State:
    match step:
        case do.Prepare() | do.ReadInput() | do.Inherit():
            return opening.ended(state, step.checked(outcome))
        case do.CallModel() | do.Summarise():
            return turns.ended(state, step, step.checked(outcome))
        case do.Rule():
            return calls.rule_ended(state, step, step.checked(outcome))
        case do.CallTool():
            return calls.tool_ended(state, step, step.checked(outcome))
        case do.Verify():
            return calls.verified(state, step, step.checked(outcome))
        case do.RunChild():
            return calls.child_ended(state, step, step.checked(outcome))
        case do.Collect():
            return calls.collected(state, step, step.checked(outcome))
        case do.ListUndo():
            return undo.listed(state, step.checked(outcome))
        case do.UndoCall():
            return undo.ended(state, step, step.checked(outcome))
        case do.RunUndo():
            return undo.other_ended(state, step.checked(outcome))
        case do.CheckEdit():
            return decisions.edit_checked(state, step, step.checked(outcome))
        case do.Send(signal=Pause() | Resume()):  # It never was in the outbox.
            return state
        case do.Send():
            return state.with_(replace(state.people, outbox=state.people.outbox[1:]))
        case do.Review():
            return answers.reviewed(state, step.checked(outcome))
        case do.Grade() | do.Remember() | do.Measure():
            return closing.ended(state, step, step.checked(outcome))
        case do.RunHooks():
            return hooks.ended(state, step, step.checked(outcome))
        case _:
            assert_never(step)


def _settle(state: State) -> State:
    state = _settle_run(state)
    while state.kind == "conversation":
        is_over = state.ending is not None and not _closing_step(state)
        if not (advanced := conversation.advance(state, turn_is_over=is_over)):
            break
        state = _settle_run(advanced)
    return pausing.take_up(state)


def _settle_run(state: State) -> State:
    """Draw each conclusion once, in an order in which none can make work for one before it.

    The hooks aren't called from here: `next_step` sends their record later, when the run may have another agent.
    So whatever changes the agent must first cut that record, as `handoffs.switch` does.
    """
    # The deadline is first, so that nothing below accepts an answer or begins a round after it.
    if overdue := guards.overdue(state):
        state = closing.halt(state, overdue)
    for conclude in (
        # Calls that were held go on if they now can. Then the hold is decided before a sub-agent is skipped for it.
        calls.reopen_batch,
        funding.settle,
        # These two give calls their results, and so come before the look at whether all calls have one.
        calls.skip_unfunded_children,
        waits.conclude,
        calls.close_batch,
        # It follows the results, since it may go with one, and comes before the answer, which it may overtake.
        later_messages.post,
        # The round may just have closed, and the next model call takes budget. So does reading a message that came.
        funding.settle,
        answers.conclude,
        # These three tell other runs how the calls stand, which is only known once those above have moved them on.
        waits.tell_parent,
        quota_waits.tell_parent,
        lock.pass_on,
    ):
        state = state if state.ending else conclude(state)
    # The rest prepare the next model call. Each is skipped once one before it has ended the run or handed it off.
    # They also wait while trials are made, which must all be of the one transcript that was refused, and
    # while the run is held for more budget.
    for prepare in (
        setting_aside.drop_unchecked,
        # News joins the transcript even if the budget is gone, since a retry or a follow-up reads it there. A late
        # result is about an earlier round, so it stands before the steering.
        late.tell,
        control.deliver,
        # A run that may make no more model calls ends with the agent that spent the budget.
        guards.check_budget,
        # The next agent has its own window and its own tools, so the fitting waits until it has been described.
        handoffs.switch,
        # Dropping old files may free enough room to spare a summary.
        files.fit,
        setting_aside.fit,
        # A note holds a position in the transcript, which compaction would move.
        guards.add_budget_note,
    ):
        is_due = state.between_rounds and not (state.ending or state.doubts.giving_up_with or state.funds.is_held)
        if is_due and prepare in (late.tell, control.deliver, guards.add_budget_note):
            is_due = not findings.is_mid_reply(state)  # These add messages, which would break that reply off.
        state = prepare(state) if is_due else state
    # Any of the above may have decided the ending.
    return closing.settle(state, state.ending) if state.ending else state
