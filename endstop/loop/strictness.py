"""`strict` must never end a run that would work without it.

Providers refuse strict schemas for limits that they don't publish, and in words that we don't know. So before a model
is given up on, the call is made once more without `strict`. If that works, the schemas were the cause, and that model
is sent them plain from then on: for the whole conversation, or until a deploy changes them.
"""

from endstop.loop.state import State
from endstop.records.data import digest, replace
from endstop.records.steps import CallModel


def is_off(state: State) -> bool:
    if not state.spec.settings.strict:
        return False
    return bool(state.retries.without_strict) or (
        bool(state.schemas.unstrict) and _key(state) in state.schemas.unstrict
    )


def can_try_without(state: State) -> bool:
    return state.rules.tries_without_strict and state.spec.settings.strict and not (state.ending or is_off(state))


def try_without(state: State, *, was_refused: bool) -> State:
    """Thinking was signed over the tools as they were sent."""
    retries = replace(state.retries, without_strict="refused" if was_refused else "failed")
    return replace(state, transcript=state.transcript.stale()).with_(retries)


def replied(state: State, step: CallModel) -> State:
    if not (step.without_strict and state.retries.without_strict):
        return state
    unstrict = (*state.schemas.unstrict, _key(state))[-state.rules.most_unstrict :]
    return state.with_(replace(state.schemas, unstrict=unstrict))


def _key(state: State) -> str:
    return digest((state.model, state.spec.schemas_digest))
