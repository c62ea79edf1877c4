"""What follows a model call that gave no turn: a retry, a smaller context, the next model, or the end."""

from typing import assert_never
from zlib import crc32

from endstop.loop import blame, compaction, files, guards, late, limits, outages, rate_limits, strictness
from endstop.loop.groups import Retries
from endstop.loop.state import State
from endstop.records import errors as why
from endstop.records.budget import seconds
from endstop.records.data import replace
from endstop.records.events import FellBack, ModelFailed
from endstop.records.messages import Turn
from endstop.records.outcomes import Failed, Lost, Postponed, Unstarted
from endstop.records.steps import CallModel, Patience, Summarise, WaitCause
from endstop.records.transcript import Transcript, without_thinking


def forget(state: State) -> State:
    """Begin the counts of failures in a row again."""
    return state.with_(Retries(fallbacks_used=state.retries.fallbacks_used))


def take(state: State, step: CallModel | Summarise, outcome: Failed | Postponed | Lost | Unstarted) -> State:
    state = state.with_(replace(state.retries, backoff=0, backoff_cause="", database_away_for=0))
    if isinstance(outcome, Unstarted):
        return _unstarted(state, step, outcome)
    # Only a version that queues for rate limits gives its steps a patience.
    if isinstance(outcome, Failed | Postponed) and outcome.limited and step.patience:
        return _limited(_refund(state), step, step.patience, outcome)
    if isinstance(outcome, Postponed):
        return _postponed(state, step, outcome)
    if outcome.text.strip() and isinstance(step, CallModel):
        state = replace(state, output=outcome.text)
    if state.ending and isinstance(step, CallModel) and state.rules.keeps_stopped_rounds:
        state = _keep_stopped_reply(state, outcome)
    state = guards.charge(state, outcome.usage).with_(replace(state.retries, unstarted=0))
    return _lost(state, step, outcome) if isinstance(outcome, Lost) else _failed(state, step, outcome)


def _keep_stopped_reply(state: State, outcome: Failed | Lost) -> State:
    """The user may refer to what they have read of it. They were never shown a draft."""
    shown = ["" if state.spec.writes_drafts else outcome.text, outcome.answer if isinstance(outcome, Failed) else ""]
    if not (text := "\n".join(part for part in shown if part.strip())):
        return state
    return files.confirm_cuts(state).add(Turn(text=state.words.stopped_reply.format(text=text)))


def _failed(state: State, step: CallModel | Summarise, outcome: Failed) -> State:
    event = ModelFailed(
        model=step.model,
        kind=outcome.kind,
        message=outcome.message,
        usage=outcome.usage,
        provider_calls=outcome.provider_calls,
        was_replying=outcome.was_replying,
    )
    if outcome.revision:
        return retry(state, event, 0)
    if outcome.bad_thinking and state.rules.drops_bad_thinking:
        transcript = Transcript().add(*map(without_thinking, state.transcript.messages))
        if transcript != state.transcript:
            return retry(replace(state, transcript=transcript).warn_once(state.words.thinking_dropped), event, 0)
    goes_by_wording = outcome.bad_files and not state.rules.sets_aside
    if goes_by_wording and isinstance(step, CallModel) and (dropped := files.drop_refused(state, outcome.message)):
        return _refund(retry(dropped, event, 0))
    if waits := outcome.later and outages.is_waited_out(state, step):
        state = outages.begin(state)
        if state.budget.max_outage:
            return _refused(state, event, outcome)

    failures, words = state.retries.failures + 1, state.words
    state = state.with_(replace(state.retries, failures=failures))
    if outcome.kind in ("transient", "cancelled") and failures < state.budget.max_llm_retries:
        delay = _backoff(state, failures, outcome.retry_after)
        if waits:
            # A provider that named a time, or that had begun to answer, may well be back soon.
            hopeful = outcome.retry_after is not None or bool(outcome.text or outcome.usage.total_tokens)
            delay = max(delay, round(outages.until_next_try(state, stretch(state), only_the_last=hopeful), 3))
        return retry(state, event, delay, "outage")
    if isinstance(step, CallModel) and blame.may_be_of_request(outcome) and strictness.can_try_without(state):
        is_refusal = outcome.kind == "permanent"
        state = strictness.try_without(forget(state) if is_refusal else state, was_refused=is_refusal)
        return _refund(retry(state, event, 0))
    state = _refund(state.log(event)) if outcome.kind == "config" else state.log(event)
    if isinstance(step, Summarise):
        return compaction.do_without_summary(forget(state), outcome.message)

    match outcome.kind:
        case "overflow":
            # Otherwise a small budget would be gone before the cause is, and so in each later turn too.
            state = _refund(state) if compaction.has_past_or_future(state) else state
            return forget(state).with_(replace(state.window, overflowed=True))
        case "config":
            return _fall_back(state, why.AgentInvalidConfigError(message=outcome.message))
        case "permanent":
            message = words.permanent.format(model=step.model, cause=outcome.message)
            error = why.AgentLLMPermanentError(message=message, model=step.model, status=outcome.status)
            return _fall_back(blame.note(state, error, outcome), error)
        case "transient" | "cancelled":
            exhausted = why.AgentMaxLLMRetriesError(
                message=words.max_retries.format(model=step.model, count=failures, cause=outcome.message),
                model=step.model,
                failures=failures,
                last_error=outcome.message,
            )
            return _fall_back(blame.note(state, exhausted, outcome), exhausted)
        case _:
            assert_never(outcome.kind)


def _refused(state: State, event: ModelFailed, outcome: Failed) -> State:
    """Under `max_outage`, time is counted in place of failures. A call that used no token is free."""
    if outages.time_left(state) > 0:
        asked = 0 if outcome.retry_after is None else _backoff(state, 1, outcome.retry_after)
        if state.rules.ends_waits_on_time:
            asked = min(asked, outages.time_left(state))
        state = retry(state, event, max(asked, round(outages.until_next_look(state, stretch(state)), 3)), "outage")
    else:
        message = state.words.max_outage.format(model=event.model, limit=outages.patience(state), cause=event.message)
        failures = state.retries.failures + 1
        error = why.AgentMaxLLMRetriesError(
            message=message, model=event.model, failures=failures, last_error=event.message
        )
        state = blame.give_up(blame.note(state.log(event), error, outcome), error)
    return state if outcome.usage.total_tokens or state.doubts.giving_up_with else _refund(state)


def _limited(state: State, step: CallModel | Summarise, patience: Patience, outcome: Failed | Postponed) -> State:
    """A rate limit refused the call or held it back, while it serves others. That is free, and time is counted."""
    state, rules = rate_limits.note_wait(state, patience.since, outcome.waited), state.rules
    refusals, delay = state.retries.refusals, rules.shortest_retry_after
    if isinstance(outcome, Failed):
        # The worker does the pacing. This backoff is slow to grow, and only keeps refusals from filling the history.
        delay = max(_backoff(state, refusals // 2, None), _backoff(state, 0, outcome.retry_after or 0))
        refusals, cause = refusals + 1, outcome.message
    else:
        cause = state.words.not_sent.format(reason=outcome.reason)
        if outcome.waited < patience.for_limit:  # Its worker had no room for it.
            pause = max(state.retries.queued_for * rules.look_share, rules.crowded_pause)
            delay = round(min(pause, rules.longest_crowded_pause) * stretch(state), 3)
    event = ModelFailed(model=step.model, kind="transient", message=cause)
    # A run that has another way takes it at once, if the next try would come too late.
    least = 0 if outages.has_no_other(state, step.model) else delay
    left = rate_limits.time_left(state, step.model)
    if state.ending or left > least:
        delay = min(delay, max(left, rules.shortest_retry_after))
        waiting = replace(state.retries, refusals=refusals, queued_for=state.retries.queued_for + delay)
        return retry(state.with_(waiting), event, delay, "rate_limit")
    state = state.log(event)
    if step.model != state.model:
        return compaction.do_without_summary(forget(state), cause)
    message = state.words.rate_limited.format(model=step.model, limit=rate_limits.bound(state, step.model), cause=cause)
    failures = state.retries.failures + 1
    error = why.AgentMaxLLMRetriesError(message=message, model=step.model, failures=failures, last_error=cause)
    return _fall_back(state, error)


def _postponed(state: State, step: CallModel | Summarise, outcome: Postponed) -> State:
    event = ModelFailed(model=step.model, kind="transient", message=state.words.not_sent.format(reason=outcome.reason))
    if not outcome.down or state.ending:
        return _refund(retry(state, event, round(state.rules.crowded_pause * stretch(state), 3)))
    if outages.is_waited_out(state, step):
        state = outages.begin(state)
        return _refund(retry(state, event, round(outages.until_next_look(state, stretch(state)), 3), "outage"))
    state = _refund(state.log(event))
    if isinstance(step, Summarise):
        return compaction.do_without_summary(state, outcome.reason)
    return _next_model(state)


def _lost(state: State, step: CallModel | Summarise, outcome: Lost) -> State:
    event = ModelFailed(model=step.model, kind="lost", message=outcome.reason, usage=outcome.usage)
    if state.rules.backs_off_when_lost and not outcome.drained:
        state = late.expect(state, outcome).with_(replace(state.retries, lost=state.retries.lost + 1))
        return retry(state, event, _backoff(state, state.retries.lost - 1, None))
    return retry(state, event, 0)


def _unstarted(state: State, step: CallModel | Summarise, outcome: Unstarted) -> State:
    """No request was sent, so no budget is spent. A bound of its own keeps this from going on for ever."""
    event = ModelFailed(model=step.model, kind="cancelled" if state.ending else "lost", message=outcome.reason)
    unstarted = state.retries.unstarted + 1
    state = state.with_(replace(state.retries, unstarted=unstarted))
    if unstarted < state.rules.most_unstarted:
        return _refund(retry(state, event, _backoff(state, unstarted, None)))
    error = why.AgentInternalError(message=state.words.never_began.format(reason=outcome.reason))
    return _refund(state.log(event)).end(error)


def retry(state: State, event: ModelFailed, delay: float, cause: WaitCause = "") -> State:
    if state.ending:
        return state.log(event)
    if state.rules.ends_waits_on_time and state.budget.max_duration:
        left = seconds(state.budget.max_duration) - state.clock.worked
        # Past it, only a last call to wrap up can follow, and that waits like any other.
        delay = min(delay, left + state.rules.shortest_retry_after) if left > 0 else delay
    state = state.log(event.model_copy(update={"retry_in": delay}))
    awaited = state.words.waiting_for.format(model=event.model, cause=event.message)
    retries = replace(state.retries, backoff=delay, backoff_cause=cause)
    return state.with_(replace(retries, retry_at=state.now + delay if delay else None, waiting_for=awaited))


def _refund(state: State) -> State:
    return guards.count_model_calls(state, -1)


def _fall_back(state: State, error: why.AgentError) -> State:
    used = state.retries.fallbacks_used
    may_call = state.calls_left or limits.may_raise_calls(state)
    if state.ending or used == len(state.spec.settings.fallbacks) or not may_call:
        return blame.give_up(state, error)
    return _next_model(state)


def _next_model(state: State) -> State:
    used = state.retries.fallbacks_used
    state = forget(state.with_(replace(state.retries, fallbacks_used=used + 1), replace(state.window, measured=None)))
    return state.log(FellBack(model=state.model))


def _backoff(state: State, attempt: int, retry_after: float | None) -> float:
    rules = state.rules
    if retry_after is not None:
        return round(min(max(retry_after, rules.shortest_retry_after) * stretch(state), rules.longest_retry_after), 3)
    doubled = min(rules.first_backoff * 2.0 ** min(attempt, 16), rules.longest_backoff)
    return round(doubled * (1 + jitter(state)) / 2, 3)


def stretch(state: State) -> float:
    return 1 + jitter(state) / state.rules.parts_for_jitter


def jitter(state: State) -> float:
    """From 0 to 1, by the run's identity: it differs between runs, and every replay agrees on it."""
    return crc32(f"{state.run.uid} {state.journal.cursor}".encode()) / 2**32
