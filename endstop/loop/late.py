"""Outcomes that come after the run has taken their worker for lost. They are recorded, and the model is told."""

from endstop.loop import crashes, estimates, guards, hooks, untrusted
from endstop.loop.state import State
from endstop.records.data import replace
from endstop.records.events import LateResult
from endstop.records.outcomes import Failed, Lost, Outcome, Replied, Returned, usage_of


def expect(state: State, lost: Lost) -> State:
    """Only a step that is listed here can be late, so an outcome that comes twice counts once."""
    if not lost.step_id:
        return state
    given_up = (*state.losses.given_up, lost.step_id)[-state.rules.most_given_up :]
    audiences = tuple(each for each in state.losses.audiences if each[0] in given_up)
    if state.rules.hooks_get_own_events:
        audiences += ((lost.step_id, hooks.audience(state)),)
    return state.with_(replace(state.losses, given_up=given_up, audiences=audiences))


def take(state: State, step_id: str, outcome: Outcome) -> State:
    losses = state.losses
    if step_id not in losses.given_up or (state.ending and "announce" not in state.ending.duties):
        return state
    state = state.with_(replace(losses, given_up=tuple(id for id in losses.given_up if id != step_id)))
    if step_id not in (audiences := dict(losses.audiences)):  # An older version gave it up.
        return _record(state, step_id, outcome)
    # The run may have been handed off since, or the conversation may be idle and never have another turn.
    return hooks.on_behalf_of(state, audiences[step_id], lambda before: _record(before, step_id, outcome))


def _record(state: State, step_id: str, outcome: Outcome) -> State:
    losses, words = state.losses, state.words
    if isinstance(outcome, Returned) and (result := outcome.result).status != "outcome_unknown":
        state = state.log(LateResult(result=result, rewritten=outcome.rewritten, value=outcome.value)).warn(
            words.late_warning.format(id=result.call_id, tool=result.tool)
        )
        state = untrusted.note(crashes.clear(state, result.tool), outcome.untrusted)
        text = words.late_result.format(id=result.call_id, tool=result.tool, result=result.text)
        return state.with_(replace(losses, untold=(*losses.untold, text)))
    usage = usage_of(outcome)
    if estimate := next((each for each in losses.estimates if each.step_id == step_id), None):
        state = estimates.correct(state, estimate, usage)
        return state.warn(words.late_usage) if usage.total_tokens else state
    if isinstance(outcome, Replied | Failed | Lost):
        return guards.charge(state, usage).warn(words.late_usage) if usage.total_tokens else state
    return state


def tell(state: State) -> State:
    for text in state.losses.untold:
        state = state.tell(text).with_(replace(state.losses, untold=()))
    return state
