"""What follows a model call that gave no turn: a retry, a smaller context, the next model, or the end."""

from typing import assert_never
from zlib import crc32

from endstop.loop import guards
from endstop.loop.state import State
from endstop.records import errors as why
from endstop.records.data import replace
from endstop.records.events import FellBack, ModelFailed
from endstop.records.outcomes import Failed, Lost, Unstarted
from endstop.records.steps import CallModel, Summarise
from endstop.records.usage import Usage

FIRST_BACKOFF = 0.5
LONGEST_BACKOFF = 30.0
LONGEST_RETRY_AFTER = 60.0
MOST_UNSTARTED = 20


def take(state: State, step: CallModel | Summarise, outcome: Failed | Lost | Unstarted) -> State:
    if isinstance(outcome, Unstarted):
        return _unstarted(state, step, outcome)
    if outcome.text.strip() and isinstance(step, CallModel):
        state = replace(state, output=outcome.text)
    state = replace(guards.charge(state, outcome.usage), unstarted=0)
    if isinstance(outcome, Lost):
        lost = ModelFailed(model=step.model, kind="lost", message=outcome.reason, usage=outcome.usage)
        return _retry(state, lost, 0)

    state = replace(state, failures=state.failures + 1)
    event = ModelFailed(model=step.model, kind=outcome.kind, message=outcome.message, usage=outcome.usage)
    if outcome.kind in ("transient", "cancelled") and state.failures < state.budget.max_llm_retries:
        return _retry(state, event, _backoff(state, state.failures, outcome.retry_after))
    state = _refund(state.log(event)) if outcome.kind == "config" else state.log(event)
    if isinstance(step, Summarise):
        return replace(state, summary_failed=True, failures=0).warn(f"No summary was made: {outcome.message}")

    match outcome.kind:
        case "overflow":
            return replace(state, overflowed=True, failures=0)
        case "config":
            return _fall_back(state, why.AgentInvalidConfigError(message=outcome.message))
        case "permanent":
            message = f"The provider of {step.model} rejected the request: {outcome.message}"
            error = why.AgentLLMPermanentError(message=message, model=step.model, status=outcome.status)
            return _fall_back(state, error)
        case "transient" | "cancelled":
            exhausted = why.AgentMaxLLMRetriesError(
                message=f"{step.model} failed {state.failures} times in a row. Raise max_llm_retries, or add "
                f"fallbacks. The last failure: {outcome.message}",
                model=step.model,
                failures=state.failures,
                last_error=outcome.message,
            )
            return _fall_back(state, exhausted)
        case _:
            assert_never(outcome.kind)


def _unstarted(state: State, step: CallModel | Summarise, outcome: Unstarted) -> State:
    """No request was sent, so no budget is spent. A bound of its own keeps this from going on for ever."""
    event = ModelFailed(model=step.model, kind="cancelled" if state.ending else "lost", message=outcome.reason)
    state = replace(state, unstarted=state.unstarted + 1)
    if state.unstarted < MOST_UNSTARTED:
        return _refund(_retry(state, event, _backoff(state, state.unstarted, None)))
    error = why.AgentInternalError(message=f"No worker could begin a model call: {outcome.reason}")
    return _refund(state.log(event)).end(error)


def _retry(state: State, event: ModelFailed, delay: float) -> State:
    if state.ending:
        return state.log(event)
    return replace(
        state.log(event.model_copy(update={"retry_in": delay})), retry_at=state.now + delay if delay else None
    )


def _refund(state: State) -> State:
    return replace(state, llm_calls=state.llm_calls - 1, usage=state.usage + Usage(llm_calls=-1))


def _fall_back(state: State, error: why.AgentError) -> State:
    if state.ending or state.fallbacks_used == len(state.spec.settings.fallbacks) or not state.calls_left:
        return state.end(error)
    state = replace(state, fallbacks_used=state.fallbacks_used + 1, failures=0, measured=None)
    return state.log(FellBack(model=state.model))


def _backoff(state: State, attempt: int, retry_after: float | None) -> float:
    # The jitter comes from the run's identity: it differs between runs, and every replay agrees on it.
    jitter = crc32(f"{state.run.uid} {state.cursor}".encode()) / 2**32
    if retry_after is not None:
        return round(min(max(retry_after, 0.01) * (1 + jitter / 4), LONGEST_RETRY_AFTER), 3)
    return round(min(FIRST_BACKOFF * 2.0 ** min(attempt, 16), LONGEST_BACKOFF) * (1 + jitter) / 2, 3)
