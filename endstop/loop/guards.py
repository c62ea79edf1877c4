"""The budgets that are checked between steps, the pressure before them, and the watch for repeats."""

import json

from endstop.loop.state import State
from endstop.records import errors as why
from endstop.records.budget import seconds
from endstop.records.data import digest, replace
from endstop.records.messages import Call
from endstop.records.transcript import Note
from endstop.records.usage import Usage

REPEAT_WINDOW = 10
LEAST_DISTINCT = 4
MOST_REPEAT_WARNINGS = 2

# From the mildest to the most urgent.
PRESSURE = {
    "time_50": "Half of your time is gone. Keep to what the task needs.",
    "calls_70": "Most of your turns are gone. Consolidate what you have found.",
    "time_80": "Most of your time is gone. Consolidate what you have found.",
    "calls_90": "You are almost out of turns. Finish now, with the best answer you have.",
    "time_90": "You are almost out of time. Finish now, with the best answer you have.",
    "wrap_up": "This is your last turn, and no tool will run. Answer now, with what you have.",
}


def tick(state: State, now: float) -> State:
    """Move the clock on, and begin a transition with no events."""
    now = max(now, state.now)
    worked = state.worked + (0 if _waits_for_person(state) else now - state.now)
    retry_at = state.retry_at if state.retry_at and state.retry_at > now else None
    return replace(state, now=now, worked=worked, retry_at=retry_at, events=())


def charge(state: State, usage: Usage) -> State:
    first_unpriced = usage.unpriced_calls and not state.usage.unpriced_calls
    state = replace(state, usage=state.usage + usage)
    if first_unpriced and state.budget.max_cost_usd:
        return state.warn("max_cost_usd is unenforced for a model whose price is unknown. Give it in `prices`.")
    return state


def deadline_at(state: State) -> float | None:
    return state.started_at + seconds(state.budget.deadline) if state.budget.deadline else None


def overdue(state: State) -> why.AgentDeadlineError | None:
    if (at := deadline_at(state)) is None or state.now < at:
        return None
    limit = seconds(state.budget.deadline)
    return why.AgentDeadlineError(message=f"The deadline of {limit:g} s passed. Raise `deadline`.", limit=limit)


def spent(state: State) -> why.AgentError | None:
    """The budget that is gone, if one is. Calls come last: they name the end only if nothing else does."""
    budget, tokens, cost = state.budget, state.usage.total_tokens, state.usage.cost_usd or 0
    if budget.max_tokens and tokens >= budget.max_tokens:
        message = f"The run used {tokens:,} tokens of {budget.max_tokens:,}. Raise max_tokens."
        return why.AgentMaxTokensError(message=message, limit=budget.max_tokens, used=tokens)
    if budget.max_cost_usd and cost >= budget.max_cost_usd:
        message = f"The run cost ${cost:.4f} of ${budget.max_cost_usd:.4f}. Raise max_cost_usd."
        return why.AgentMaxCostError(message=message, limit=budget.max_cost_usd, used=cost)
    if budget.max_duration and state.worked >= (limit := seconds(budget.max_duration)):
        message = f"The run worked for {state.worked:.1f} s of {limit:g} s. Raise max_duration."
        return why.AgentMaxDurationError(message=message, limit=limit, used=state.worked)
    if state.calls_left <= 0:
        message = f"{state.llm_calls} model calls gave no answer. Raise max_llm_calls, or narrow the task."
        return why.AgentMaxLLMCallsError(message=message, limit=budget.max_llm_calls)
    return None


def will_be_read(state: State) -> bool:
    """Whether the budget allows another model call."""
    may_wrap_up = state.budget.on_max == "wrap_up" and not state.wrapped_up and state.calls_left > 0
    return may_wrap_up or not spent(state)


def must_wrap_up(state: State) -> bool:
    return state.budget.on_max == "wrap_up" and (state.calls_left == 1 or spent(state) is not None)


def check_budget(state: State) -> State:
    return state if will_be_read(state) else state.end(spent(state))


def add_budget_note(state: State) -> State:
    """Add the most urgent note that is due, unless one as urgent has been sent."""
    calls = (state.llm_calls + 1) / state.budget.max_llm_calls
    time = state.worked / seconds(state.budget.max_duration) if state.budget.max_duration else 0
    due = (time >= 0.5, calls >= 0.7, time >= 0.8, calls >= 0.9, time >= 0.9, must_wrap_up(state))
    sent = {note.level for note in state.notes}
    for level, is_due in reversed(list(zip(PRESSURE, due, strict=True))):
        if level in sent:
            break
        if is_due:
            note = Note(level=level, text=PRESSURE[level], position=len(state.transcript))
            return replace(state, notes=(*state.notes, note))
    return state


def count_call(state: State, call: Call) -> State:
    tool = state.spec.tool(call.name)
    watched = state.spec.settings.detect_repeats and not (tool and tool.polling)
    return replace(
        state,
        tool_calls=state.tool_calls + 1,
        usage=state.usage + Usage(tool_calls=1),
        recent_calls=(*state.recent_calls, *[(call.name, _canonical(call))] * watched)[-REPEAT_WINDOW:],
    )


def check_repeats(state: State) -> State:
    if len(state.recent_calls) < REPEAT_WINDOW or len(set(state.recent_calls)) >= LEAST_DISTINCT:
        return state
    tools = tuple(dict.fromkeys(name for name, _ in state.recent_calls))
    if state.repeat_warnings == MOST_REPEAT_WARNINGS:
        message = f"The model kept repeating calls to {', '.join(tools)}. If that is meant, set polling=True."
        return state.end(why.AgentStuckError(message=message, tools=tools))
    state = state.tell("You are repeating the same calls. Change course, or answer with what you have.")
    state = replace(state, recent_calls=(), repeat_warnings=state.repeat_warnings + 1)
    return state.warn(f"The model was told to stop repeating calls to {', '.join(tools)}.")


def _canonical(call: Call) -> str:
    try:
        return digest(json.dumps(json.loads(call.arguments or "{}"), sort_keys=True))
    except (ValueError, RecursionError):
        return digest(call.arguments)


def _waits_for_person(state: State) -> bool:
    if state.paused or not state.asks:
        return state.paused
    # A sub-agent's item is named after the call that started it.
    held = {ask.pending.id.partition(".")[0] for ask in state.asks}
    return all(slot.result or slot.call.id in held for slot in state.slots)
