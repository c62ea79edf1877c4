"""From a decided ending to the result: stop what is in flight, answer every call, and do the last duties."""

from typing import Any

from endstop.loop import answers, asks, calls, estimates, guards, handoffs, opening, setting_aside, undo, untrusted
from endstop.loop.groups import Ending
from endstop.loop.state import State
from endstop.records import steps as do
from endstop.records.data import replace
from endstop.records.errors import AgentError, ending_of
from endstop.records.events import RunEnded
from endstop.records.outcomes import Done, Lost, Unstarted
from endstop.records.result import AgentResult
from endstop.records.transcript import Transcript
from endstop.records.usage import Usage


def halt(state: State, error: AgentError) -> State:
    """End now, interrupting what is in flight. An answer that was already accepted stands, ungraded."""
    state = state.end(error)
    assert state.ending
    if state.ending.interrupt or "announce" not in state.ending.duties:
        return state
    duties = tuple(duty for duty in state.ending.duties if duty in ("announce", "undo", "measure"))
    return replace(state, ending=replace(state.ending, interrupt=True, duties=duties))


def interrupted(state: State) -> State:
    assert state.ending
    return replace(state, ending=replace(state.ending, give_up_at=state.now + state.rules.grace))


def cut_short(state: State, error: AgentError) -> State:
    """The state of a run that got no chance to close, with a result for every call."""
    state = state.with_(replace(state.journal, events=()))
    if state.kind == "conversation":  # No turn follows.
        state = replace(state, request=state.request.model_copy(update={"conversation": False}))
    elif state.ending and "announce" not in state.ending.duties:
        return state
    if state.ending and not state.ending.error:
        state = replace(state, candidate=None)
    ending = Ending(error=error, duties=("announce",), give_up_at=state.now)
    return settle(replace(state, ending=ending), ending)


def next_step(state: State, ending: Ending) -> do.Step | None:
    if ending.interrupt and ending.give_up_at is None:
        return do.Interrupt(lanes=state.lanes)
    if step := _unfinished(state):
        return step
    if state.lanes:
        limit = ending.give_up_at or guards.deadline_at(state)
        return do.Wait(until=limit if "announce" in ending.duties else None)
    answer, task = state.candidate, state.request.input
    match ending.duties:
        case ("grade", *_) if answer:
            return do.Grade(run=state.run, terminal=answer.terminal, value=answer.value, task=task)
        case ("remember", *_) if answer:
            return do.Remember(
                run=state.run,
                terminal=answer.terminal,
                value=answer.value,
                task=task,
                scores=state.scores,
                untrusted=untrusted.sources(state),
            )
        case ("undo", *_):
            return undo.of_this_run(state)
        case ("measure", *_):
            return do.Measure(
                run=state.run,
                caller=state.request.traceparent,
                model=state.model,
                started_at=state.clock.started_at,
                result=result(state).model_copy(
                    update={"parsed": None, "output": "", "undelivered": (), "citations": ()}
                ),
            )
        case _:
            return None


def ended(state: State, step: do.Grade | do.Remember | do.Measure, outcome: Done | Lost | Unstarted) -> State:
    assert state.ending
    duty = step.duty
    if not isinstance(outcome, Done):
        usage = Usage()
        if isinstance(step, do.Grade) and state.spec.grader == "model" and isinstance(outcome, Lost):
            usage = Usage(llm_calls=1)
            if state.rules.estimates_lost_calls:
                usage += estimates.of_lost(state, step, outcome)
        warning = state.words.duty_cut_off.format(duty=duty, reason=outcome.reason)
        outcome = Done(warnings=(warning,), usage=usage)
    ending = replace(state.ending, duties=tuple(other for other in state.ending.duties if other != duty))
    state = state.warn(*outcome.warnings).with_(replace(state.spent, usage=state.spent.usage + outcome.usage))
    return replace(state, ending=ending, scores=state.scores | outcome.scores)


def settle(state: State, ending: Ending) -> State:
    if "announce" not in ending.duties:
        return state
    state = asks.withdraw(state)
    given_up = ending.give_up_at is not None and ending.give_up_at <= state.now
    if not given_up and (state.lanes or _unfinished(state)):
        return state
    # A step that is given up on may still end, so its lane is never used again. That of the hooks is.
    lanes = tuple(lane for lane in state.lanes if lane == "report")
    state = replace(estimates.abandon(calls.abandon(state)), lanes=lanes)
    state = state.with_(replace(state.people, outbox=(), paused=False))
    # Part of an inherited transcript may end between a call and its result.
    is_chat = state.kind == "conversation" or state.chat.in_turn or state.chat.answered
    if state.stage != "ready" and not (state.has_task or is_chat):
        state = replace(state, stage="failed", transcript=Transcript())
    if ending.error:
        state = answers.release(state, "not_run", state.words.ended_first)
    state = setting_aside.conclude(handoffs.call_off(state))
    assert state.ending
    ending, duties = state.ending, ending.duties
    if duties[0] == "grade" and state.spec.grader == "model" and guards.spent(state):
        state, duties = state.warn(state.words.grader_skipped), duties[1:]
    if duties[0] == "announce":
        event = RunEnded(ending=ending_of(ending.error), error=ending.error, usage=state.spent.usage)
        state, duties = state.log(event), duties[1:]
    return replace(state, ending=replace(ending, duties=duties))


def _unfinished(state: State) -> do.Work | None:
    """What even a cancel doesn't skip: a sub-agent's usage, the transcript that a follow-up needs, an undo's news."""
    inheriting = state.stage == "inherit" and "main" not in state.lanes
    return opening.next_step(state) if inheriting else calls.collect_step(state) or undo.news_step(state)


def result(state: State) -> AgentResult[Any]:
    error = state.ending.error if state.ending else None
    answer = None if error else state.candidate
    return AgentResult(
        run_id=state.run.id,
        parsed=answer.value if answer else None,
        error=error,
        output=state.output,
        terminal=answer.terminal if answer else None,
        usage=state.spent.usage,
        scores=state.scores,
        duration_ms=round((state.now - state.clock.started_at) * 1000),
        trace_id=state.run.traceparent.split("-")[1] if state.run.traceparent else None,
        undelivered=state.people.unread,
        warnings=state.journal.warnings,
        undone=state.undoing.undone,
        set_aside=state.omissions.set_aside,
        dropped_files=state.omissions.dropped_files,
        cut_short=state.omissions.cut_short,
        citations=answer.citations if answer else (),
    )
