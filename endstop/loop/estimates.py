"""What a model call is taken to have used when its worker never said.

A worker estimates a call that it cuts short itself, and its heartbeats carry an estimate of a call that is under way.
Only if it was lost before the first of those does the run guess, by the last request that the provider counted and by
the prices in its spec. If the worker was only silent, its late outcome replaces either.
"""

from endstop.loop import compaction, guards
from endstop.loop.groups import Estimate
from endstop.loop.state import State
from endstop.records.data import replace, size
from endstop.records.ledger import Billed
from endstop.records.models import own_cost
from endstop.records.outcomes import Lost
from endstop.records.steps import Grade, Summarise
from endstop.records.usage import Usage, without


def model_of(state: State, step: Billed) -> str:
    return state.spec.grader_model if isinstance(step, Grade) else step.model


def of_lost(state: State, step: Billed, lost: Lost) -> Usage:
    if lost.sent is not None:  # The worker gave this outcome itself.
        return lost.usage
    return lost.so_far.usage if lost.so_far else guess(state, step, lost.usage, lost.text)


def guess(state: State, step: Billed, counted: Usage, text: str) -> Usage:
    """Fill in what the provider had not `counted` of a call that wrote `text`."""
    read = counted if counted.input_tokens else _input_of(state, step)
    written = max(counted.output_tokens, int(len(text) / state.rules.bytes_per_token))
    return _priced(state, model_of(state, step), read.model_copy(update={"output_tokens": written}))


def started(state: State, model: str) -> State:
    return state.with_(replace(state.losses, calling=model)) if state.rules.estimates_lost_calls else state


def ended(state: State) -> State:
    return state.with_(replace(state.losses, calling="")) if state.losses.calling else state


def abandon(state: State) -> State:
    """The run ends without the outcome of the call that is in flight, if one is."""
    if not (model := state.losses.calling):
        return state
    return guards.charge(ended(state), _priced(state, model, _whole_request(state)))


def note_cache(state: State, usage: Usage) -> State:
    is_cached = state.rules.estimates_lost_calls and bool(usage.cache_read_tokens or usage.cache_write_tokens)
    return state if is_cached == state.window.is_cached else state.with_(replace(state.window, is_cached=is_cached))


def remember(state: State, lost: Lost) -> State:
    """The run is about to be charged `lost.usage`, which a late outcome would replace."""
    if not lost.step_id:
        return state
    known = (*state.losses.estimates, Estimate(step_id=lost.step_id, turn=state.run.turn, usage=lost.usage))
    return state.with_(replace(state.losses, estimates=known[-state.rules.most_given_up :]))


def correct(state: State, estimate: Estimate, usage: Usage) -> State:
    """The result of a turn that has ended stands, so then only the conversation's total changes."""
    others = tuple(each for each in state.losses.estimates if each.step_id != estimate.step_id)
    state = state.with_(replace(state.losses, estimates=others))
    if estimate.turn != state.run.turn:
        return state.with_(replace(state.chat, total_usage=without(state.chat.total_usage, estimate.usage) + usage))
    return guards.charge(state.with_(replace(state.spent, usage=without(state.spent.usage, estimate.usage))), usage)


def _input_of(state: State, step: Billed) -> Usage:
    if isinstance(step, Grade):
        return Usage(input_tokens=int(size((step.task, step.value)) / state.rules.bytes_per_token))
    weights = state.transcript.weights(state.rules.bytes_per_token)
    if isinstance(step, Summarise):
        return Usage(input_tokens=_tokens(state, min(sum(weights[: step.cut]), step.input_bytes)))
    if trial := step.trial:
        part = weights[trial.end - 1 if trial.is_alone else 0 : trial.end]
        return Usage(input_tokens=_tokens(state, state.spec.size + sum(part) + trial.padding))
    return _whole_request(state)


def _whole_request(state: State) -> Usage:
    """A provider that cached the last request reads that much of this one from its cache."""
    weight, (last_weight, last_tokens) = compaction.load(state), state.window.measured or (0, 0)
    if weight < last_weight:  # The transcript has been cut since.
        return Usage(input_tokens=_tokens(state, weight))
    tokens = last_tokens + _tokens(state, weight - last_weight)
    return Usage(input_tokens=tokens, cache_read_tokens=last_tokens if state.window.is_cached else 0)


def _tokens(state: State, weight: int) -> int:
    least, most = state.rules.bytes_per_token_range
    last_weight, last_tokens = state.window.measured or (state.rules.bytes_per_token, 1)
    return round(weight / min(max(last_weight / last_tokens, least), most))


def _priced(state: State, model: str, usage: Usage) -> Usage:
    price = state.spec.settings.prices.get(model) or state.spec.list_prices.get(model)
    cost = own_cost(usage, price) if price else None
    return usage.model_copy(update={"cost_usd": cost, "unpriced_calls": int(cost is None), "estimated_calls": 1})
