"""Counting what a run spends, the budgets that end it, and the notes that tell the model to hurry."""

from endstop.loop import limits, rulings
from endstop.loop.groups import Clock
from endstop.loop.slots import is_idle
from endstop.loop.state import State
from endstop.records import errors as why
from endstop.records.budget import seconds
from endstop.records.data import replace
from endstop.records.ids import outer_call_id
from endstop.records.transcript import Note
from endstop.records.usage import Usage


def tick(state: State, now: float) -> State:
    """Move the clock on, and begin a transition with no events."""
    clock, retry_at = state.clock, state.retries.retry_at
    now = max(now, clock.now)
    worked = clock.worked + (0 if _is_waiting(state) else now - clock.now)
    if retry_at is not None and retry_at <= now:
        state = state.with_(replace(state.retries, retry_at=None))
    last_worked = worked - clock.worked if now > clock.now else clock.last_worked
    moved = Clock(started_at=clock.started_at, now=now, worked=worked, last_worked=last_worked)
    return state.with_(moved, replace(state.journal, events=()))


def count_model_calls(state: State, more: int) -> State:
    so_far = state.spent
    return state.with_(replace(so_far, llm_calls=so_far.llm_calls + more, usage=so_far.usage + Usage(llm_calls=more)))


def count_tool_call(state: State) -> State:
    so_far = state.spent
    return state.with_(replace(so_far, tool_calls=so_far.tool_calls + 1, usage=so_far.usage + Usage(tool_calls=1)))


def charge(state: State, usage: Usage) -> State:
    first_unpriced = usage.unpriced_calls and not state.spent.usage.unpriced_calls
    state = state.with_(replace(state.spent, usage=state.spent.usage + usage))
    return state.warn(state.words.unpriced) if first_unpriced and state.budget.max_cost_usd else state


def deadline_at(state: State) -> float | None:
    has_deadline = state.budget.deadline and state.stage != "idle"
    return state.clock.started_at + seconds(state.budget.deadline) if has_deadline else None


def overdue(state: State) -> why.AgentDeadlineError | None:
    if (at := deadline_at(state)) is None or state.now < at:
        return None
    limit = seconds(state.budget.deadline)
    return why.AgentDeadlineError(message=state.words.deadline.format(limit=limit), limit=limit)


def spent(state: State) -> why.AgentError | None:
    """The budget that is gone, if one is. If `max_llm_calls` and another both are, it is the other."""
    budget, words, worked = state.budget, state.words, state.clock.worked
    tokens, cost = state.spent.usage.total_tokens, state.spent.usage.cost_usd or 0
    if budget.max_tokens and tokens >= budget.max_tokens:
        message = words.max_tokens.format(used=tokens, limit=budget.max_tokens)
        return why.AgentMaxTokensError(message=message, limit=budget.max_tokens, used=tokens)
    if budget.max_cost_usd and cost >= budget.max_cost_usd:
        message = words.max_cost.format(used=cost, limit=budget.max_cost_usd)
        return why.AgentMaxCostError(message=message, limit=budget.max_cost_usd, used=cost)
    if budget.max_duration and worked >= (limit := seconds(budget.max_duration)):
        message = words.max_duration.format(used=worked, limit=limit)
        return why.AgentMaxDurationError(message=message, limit=limit, used=worked)
    if state.calls_left <= 0:
        message = words.max_calls.format(used=state.spent.llm_calls)
        return why.AgentMaxLLMCallsError(message=message, limit=budget.max_llm_calls)
    return None


def will_be_read(state: State) -> bool:
    """Whether the budget allows another model call."""
    may_wrap_up = state.budget.on_max == "wrap_up" and not state.spent.wrapped_up and state.calls_left > 0
    return may_wrap_up or not spent(state)


def must_wrap_up(state: State) -> bool:
    return state.budget.on_max == "wrap_up" and (state.calls_left == 1 or spent(state) is not None)


def check_budget(state: State) -> State:
    return state if will_be_read(state) else state.end(spent(state))


def add_budget_note(state: State) -> State:
    """Add the most urgent note that is due, unless one as urgent has been sent."""
    rules, words, (max_calls, max_duration) = state.rules, state.words, limits.to_hurry_by(state)
    calls = (state.spent.llm_calls + 1) / max_calls if max_calls else 0
    time = state.clock.worked / max_duration if max_duration else 0
    (most_calls, last_calls), (half_time, most_time, last_time) = rules.call_notes, rules.time_notes
    sent = {note.level for note in state.notes}
    for level, text, is_due in (
        ("wrap_up", words.wrap_up, must_wrap_up(state)),
        ("time_90", words.last_of_time, time >= last_time),
        ("calls_90", words.last_of_calls, calls >= last_calls),
        ("time_80", words.most_of_time, time >= most_time),
        ("calls_70", words.most_of_calls, calls >= most_calls),
        ("time_50", words.half_of_time, time >= half_time),
    ):
        if level in sent:
            break
        if is_due:
            return replace(state, notes=(*state.notes, Note(level=level, text=text, position=len(state.transcript))))
    return state


def _is_waiting(state: State) -> bool:
    # A sub-agent's item is named after the call that started it.
    asked = {outer_call_id(item.pending.id) for item in state.people.asks}
    is_held = state.people.paused or state.lacks_money or limits.only_awaits_more(state)
    return is_held or is_idle(state.slots, asked | rulings.held_back(state))
