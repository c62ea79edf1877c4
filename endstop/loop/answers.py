"""From a valid answer to success: `accept` may send it back, and steering may overtake it."""

from typing import Any, assert_never

from endstop.loop import asks, calls, guards
from endstop.loop.groups import Candidate
from endstop.loop.state import State
from endstop.records.data import replace
from endstop.records.errors import AgentRejectedError
from endstop.records.events import AnswerRejected
from endstop.records.findings import Citation, unplaced
from endstop.records.ids import text_answer_id
from endstop.records.messages import Call, Status
from endstop.records.outcomes import Invalid, Lost, NeedsPerson, Unstarted, Valid
from endstop.records.steps import Review


def hold(state: State, value: Any, call: Call | None, citations: tuple[Citation, ...] = ()) -> State:
    accepted = not state.spec.has_accept
    return replace(state, candidate=Candidate(value=value, call=call, accepted=accepted, citations=citations))


def next_step(state: State) -> Review | None:
    if not state.candidate or state.people.asks or state.people.paused or state.funds.is_held:
        return None
    return Review(run=state.run, terminal=state.candidate.terminal, value=state.candidate.value)


def reviewed(state: State, outcome: Valid | Invalid | NeedsPerson | Lost | Unstarted) -> State:
    if state.ending or not (candidate := state.candidate):
        return state
    match outcome:
        case Valid():
            return accept(state)
        case Invalid():
            return reject(state, outcome.errors)
        case NeedsPerson() if state.request.rehearses:
            return accept(state.warn(state.words.nobody_confirms))
        case NeedsPerson():
            # A conversation counts its calls anew in each turn, and a late decision must not fit a later answer.
            number = state.journal.cursor if state.kind == "conversation" else state.spent.llm_calls
            id = candidate.call.id if candidate.call else text_answer_id(number)
            return asks.open(state, id, candidate.terminal or "answer", outcome)
        case Lost() | Unstarted():
            return reject(state, state.words.not_checked.format(reason=outcome.reason))
        case _:
            assert_never(outcome)


def accept(state: State) -> State:
    assert state.candidate
    return replace(state, candidate=replace(state.candidate, accepted=True))


def amend(state: State, value: Any) -> State:
    """Accept what a person put in the answer's place."""
    assert state.candidate
    was = state.candidate
    citations = was.citations if value == was.value else unplaced(was.citations)
    return replace(state, candidate=replace(was, value=value, accepted=True, citations=citations))


def reject(state: State, reason: str) -> State:
    reason, rejections = state.brief(reason), state.spent.rejections + 1
    state = state.log(AnswerRejected(reason=reason)).with_(replace(state.spent, rejections=rejections))
    advice = state.words.not_accepted.format(reason=reason)
    was_text = state.candidate and not state.candidate.call
    state = release(state, "denied", advice)
    if rejections > state.budget.max_rejections:
        message = state.words.rejected.format(count=rejections, reason=reason)
        return state.end(AgentRejectedError(message=message, reason=reason))
    return state.tell(advice) if was_text else state


def conclude(state: State) -> State:
    if not (candidate := state.candidate) or "main" in state.lanes or state.funds.is_held:
        return state
    if state.people.inbox and guards.will_be_read(state):
        return release(asks.withdraw(state), "not_run", state.words.overtaken)
    if not candidate.accepted:
        return state
    return replace(release(state, "ok", state.words.accepted), candidate=candidate).end(None)


def release(state: State, status: Status, text: str) -> State:
    """Let go of the candidate, and answer the call that gave it."""
    answered = [state.candidate.call] if state.candidate and state.candidate.call else []
    return replace(calls.decline(state, answered, status, text), candidate=None)
