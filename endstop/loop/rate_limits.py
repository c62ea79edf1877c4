"""For how long a run waits its turn under a rate limit. `activities/pacing/` has the queue itself.

While an endpoint serves other calls, a refusal counts in no budget of calls or failures. What bounds the wait is its
length: the time in workers' queues and between tries. A pause, or a time with no worker, is no part of that.
"""

from endstop.loop import outages
from endstop.loop.state import State
from endstop.records.budget import seconds
from endstop.records.data import replace
from endstop.records.steps import Patience


def bound(state: State, model: str) -> float:
    """A run waits long only for a model that it can't do without."""
    rules, most = state.rules, state.budget.max_outage
    longest = seconds(most) if most else rules.longest_queueing
    if model != state.model:
        return min(longest, rules.queueing_for_summary)
    return longest if outages.has_no_other(state, model) else min(longest, rules.queueing_before_fallback)


def time_left(state: State, model: str) -> float:
    return bound(state, model) - state.retries.queued_for


def patience(state: State, model: str) -> Patience | None:
    """What a worker is told with each call."""
    if not state.rules.queues_for_rate_limits:
        return None
    retries, stay = state.retries, min(time_left(state, model), state.rules.longest_stay)
    for_quota = state.rules.longest_stay
    # The budget of time is checked between steps, so the call has to come back when that is gone.
    if state.budget.max_duration and (left := seconds(state.budget.max_duration) - state.clock.worked) > 0:
        stay, for_quota = min(stay, left), min(for_quota, left)
    return Patience(
        since=state.now if retries.queued_since is None else retries.queued_since,
        for_limit=max(stay, 0),
        for_probe=max(outages.time_left(state), 0) if outages.has_no_other(state, model) else 0,
        has_waited=retries.queued_since is not None,
        backoff=retries.backoff,
        backoff_cause=retries.backoff_cause,
        for_quota=for_quota,
        for_database=max(outages.for_database(state) - retries.database_away_for, 0),
    )


def note_wait(state: State, since: float, waited: float) -> State:
    """The endpoint serves calls, so an outage that came before is over. Its time counts as part of this wait."""
    queued_for = state.retries.queued_for + max(waited, outages.elapsed(state))
    return state.with_(replace(state.retries, queued_since=since, queued_for=queued_for, outage_since=None))
