"""Waiting for a provider that says "later": for how long, and whether that counts against the run."""

from endstop.loop.state import State
from endstop.records.budget import seconds
from endstop.records.data import replace
from endstop.records.steps import CallModel, Summarise


def is_waited_out(state: State, step: CallModel | Summarise) -> bool:
    """A run waits only for a model that it can't do without."""
    return state.rules.waits_out_outages and has_no_other(state, step.model)


def has_no_other(state: State, model: str) -> bool:
    return state.retries.fallbacks_used == len(state.spec.settings.fallbacks) and model == state.model


def begin(state: State) -> State:
    since = state.retries.outage_since
    return state.with_(replace(state.retries, outage_since=state.now if since is None else since))


def time_left(state: State) -> float:
    """Until the run stops waiting, and sends its calls whatever is known of the endpoint."""
    # `max_outage` is for all the waiting of one call, also under a rate limit.
    return patience(state) - elapsed(state) - (state.retries.queued_for if state.budget.max_outage else 0)


def patience(state: State) -> float:
    if state.budget.max_outage:
        return seconds(state.budget.max_outage)
    # Fewer tries than the default three span less.
    return state.spec.tuning.retry_span * min(1, (state.budget.max_llm_retries - 1) / 2)


def for_database(state: State) -> float:
    """For how long a call under a quota waits for the database."""
    return seconds(state.budget.max_outage) if state.budget.max_outage else state.spec.tuning.retry_span


def must_send(state: State) -> bool:
    return state.rules.waits_out_outages and state.retries.outage_since is not None and time_left(state) <= 0


def until_next_look(state: State, stretch: float) -> float:
    """For a try that costs nothing."""
    return max(min(gap_between_looks(state) * stretch, time_left(state)), state.rules.shortest_retry_after)


def gap_between_looks(state: State) -> float:
    """The longer the outage has lasted, the less often the run looks."""
    shortest, longest = state.rules.look_range
    return min(max(elapsed(state) * state.rules.look_share, shortest), longest)


def until_next_try(state: State, stretch: float, *, only_the_last: bool) -> float:
    """For a try that counts. The early ones come soon, and the last one when the run's patience is over."""
    share = state.retries.failures / (state.budget.max_llm_retries - 1)
    if only_the_last and share < 1:
        return 0
    return (patience(state) * share**3 - elapsed(state)) * stretch


def elapsed(state: State) -> float:
    return 0 if state.retries.outage_since is None else state.now - state.retries.outage_since
