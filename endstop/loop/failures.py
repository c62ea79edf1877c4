"""What follows a model call that gave no turn: a retry, a smaller context, the next model, or the end."""

from typing import assert_never
from zlib import crc32

from endstop.loop import compaction, guards
from endstop.loop.state import State
from endstop.records import errors as why
from endstop.records.data import replace
from endstop.records.events import FellBack, ModelFailed
from endstop.records.outcomes import Failed, Lost, Unstarted
from endstop.records.steps import CallModel, Summarise


def forget(state: State) -> State:
    """Begin the counts of failures in a row again."""
    return state.with_(replace(state.retries, failures=0, unstarted=0))


def take(state: State, step: CallModel | Summarise, outcome: Failed | Lost | Unstarted) -> State:
    if isinstance(outcome, Unstarted):
        return _unstarted(state, step, outcome)
    if outcome.text.strip() and isinstance(step, CallModel):
        state = replace(state, output=outcome.text)
    state = guards.charge(state, outcome.usage).with_(replace(state.retries, unstarted=0))
    if isinstance(outcome, Lost):
        lost = ModelFailed(model=step.model, kind="lost", message=outcome.reason, usage=outcome.usage)
        return _retry(state, lost, 0)

    failures, words = state.retries.failures + 1, state.words
    state = state.with_(replace(state.retries, failures=failures))
    event = ModelFailed(model=step.model, kind=outcome.kind, message=outcome.message, usage=outcome.usage)
    if outcome.kind in ("transient", "cancelled") and failures < state.budget.max_llm_retries:
        return _retry(state, event, _backoff(state, failures, outcome.retry_after))
    state = _refund(state.log(event)) if outcome.kind == "config" else state.log(event)
    if isinstance(step, Summarise):
        return compaction.do_without_summary(forget(state), outcome.message)

    match outcome.kind:
        case "overflow":
            return forget(state).with_(replace(state.window, overflowed=True))
        case "config":
            return _fall_back(state, why.AgentInvalidConfigError(message=outcome.message))
        case "permanent":
            message = words.permanent.format(model=step.model, cause=outcome.message)
            error = why.AgentLLMPermanentError(message=message, model=step.model, status=outcome.status)
            return _fall_back(state, error)
        case "transient" | "cancelled":
            exhausted = why.AgentMaxLLMRetriesError(
                message=words.max_retries.format(model=step.model, count=failures, cause=outcome.message),
                model=step.model,
                failures=failures,
                last_error=outcome.message,
            )
            return _fall_back(state, exhausted)
        case _:
            assert_never(outcome.kind)


def _unstarted(state: State, step: CallModel | Summarise, outcome: Unstarted) -> State:
    """No request was sent, so no budget is spent. A bound of its own keeps this from going on for ever."""
    event = ModelFailed(model=step.model, kind="cancelled" if state.ending else "lost", message=outcome.reason)
    unstarted = state.retries.unstarted + 1
    state = state.with_(replace(state.retries, unstarted=unstarted))
    if unstarted < state.rules.most_unstarted:
        return _refund(_retry(state, event, _backoff(state, unstarted, None)))
    error = why.AgentInternalError(message=state.words.never_began.format(reason=outcome.reason))
    return _refund(state.log(event)).end(error)


def _retry(state: State, event: ModelFailed, delay: float) -> State:
    if state.ending:
        return state.log(event)
    state = state.log(event.model_copy(update={"retry_in": delay}))
    return state.with_(replace(state.retries, retry_at=state.now + delay if delay else None))


def _refund(state: State) -> State:
    return guards.count_model_calls(state, -1)


def _fall_back(state: State, error: why.AgentError) -> State:
    used = state.retries.fallbacks_used
    if state.ending or used == len(state.spec.settings.fallbacks) or not state.calls_left:
        return state.end(error)
    state = forget(state.with_(replace(state.retries, fallbacks_used=used + 1), replace(state.window, measured=None)))
    return state.log(FellBack(model=state.model))


def _backoff(state: State, attempt: int, retry_after: float | None) -> float:
    rules = state.rules
    # The jitter comes from the run's identity: it differs between runs, and every replay agrees on it.
    jitter = crc32(f"{state.run.uid} {state.journal.cursor}".encode()) / 2**32
    if retry_after is not None:
        asked = max(retry_after, rules.shortest_retry_after)
        return round(min(asked * (1 + jitter / rules.parts_for_jitter), rules.longest_retry_after), 3)
    return round(min(rules.first_backoff * 2.0 ** min(attempt, 16), rules.longest_backoff) * (1 + jitter) / 2, 3)
