"""The item by which a person is asked to raise a budget: what it shows, what it proposes, and which edits it takes."""

import math
from collections import Counter
from typing import Any

from endstop.exceptions import ConfigError
from endstop.loop import asks, limits, trail
from endstop.loop.slots import ChildRunning
from endstop.loop.state import State
from endstop.loop.versions import Words
from endstop.records.budget import LIMITS, Amounts, Budget, Limit, amount_of
from endstop.records.ids import BUDGET_HOLD
from endstop.records.result import Pending, Spending, WorkSoFar


def item(state: State, ran_out: Amounts) -> Pending:
    shown = Spending(
        ran_out={limit: round(amount, state.rules.amount_decimals) for limit, amount in ran_out.items()},
        budget=limits.own(state),
        worked=round(state.clock.worked, 3),
        **dict(work_so_far(state)),
    )
    arguments: dict[str, Any] = {limit: _as_much_again(state, limit, amount) for limit, amount in ran_out.items()}
    return Pending(
        id=asks.new_id(state, BUDGET_HOLD, "", arguments),
        kind="budget",
        agent=state.run.agent,
        tool="",
        arguments=arguments,
        reason=state.brief(_in_words(state.words, shown)),
        spending=shown,
    )


def work_so_far(state: State) -> WorkSoFar:
    """A sub-agent that is still running counts only if it is held, since only then has it said what it did."""
    ended = (call for call in trail.calls_so_far(state)[state.funds.calls_before :] if call.status != "running")
    usage, done, held = state.spent.usage, Counter(call.tool for call in ended), 0
    waiting = Counter(state.brief(slot.call.name) for slot in state.slots if state.funds.holds_batch)
    for slot in state.slots:
        if isinstance(slot, ChildRunning) and slot.need:
            below = slot.need.work
            usage, held = usage + below.usage, held + 1 + below.held_sub_agents
            done.update(below.done)
            waiting.update(below.waiting)
    most = state.rules.most_tools_shown
    return WorkSoFar(
        usage=usage, done=dict(done.most_common(most)), waiting=dict(waiting.most_common(most)), held_sub_agents=held
    )


def ran_out(pending: Pending) -> Amounts:
    return pending.spending.ran_out if pending.spending else {}


def read(arguments: dict[str, Any]) -> dict[str, Any]:
    """The limits as a budget holds them. Raises a `ConfigError` for one that no budget takes."""
    budget = Budget(**arguments)
    return {name: getattr(budget, name) for name in arguments}


def fault(words: Words, pending: Pending, edit: dict[str, Any]) -> str | None:
    """Why this edit can't be taken, if so. The item says all that it takes to know, so no worker is needed."""
    if unknown := edit.keys() - set(LIMITS):
        return words.no_such_limit.format(name=min(unknown), names=", ".join(LIMITS))
    try:
        given = read(edit)
    except (ConfigError, OverflowError) as error:
        return str(error)
    for limit in LIMITS:
        now = amount_of(pending.spending and pending.spending.budget, limit)
        if limit in given and (given[limit] is None or now is None):
            return words.limit_stays_on_or_off.format(name=limit)
        if limit in ran_out(pending) and given.get(limit, 0) <= ran_out(pending)[limit]:
            return words.limit_too_small.format(name=limit, used=_figure(ran_out(pending)[limit]))
        if limit in given and given[limit] < now:
            return words.limit_lowered.format(name=limit, limit=_figure(now or 0))
    return None


def _as_much_again(state: State, limit: Limit, used: float) -> float:
    """The limit that the run began with is added, and more than once only if it has already overshot that."""
    now = amount_of(limits.own(state), limit)
    first = amount_of(state.funds.first_budget or state.spec.settings.budget, limit)
    assert now and first
    raised = now + first * (math.floor(round((used - now) / first, state.rules.amount_decimals)) + 1)
    return raised if isinstance(raised, int) else float(f"{raised:.12g}")  # Or 0.1 and 0.2 would not make 0.3.


def _in_words(words: Words, shown: Spending) -> str:
    def listed(counts: dict[str, int]) -> str:
        return ", ".join(words.so_many_calls.format(tool=tool, count=count) for tool, count in counts.items())

    usage = shown.usage
    named = (f"{limit}={_figure(amount_of(shown.budget, limit) or 0)}" for limit in shown.ran_out)
    cost = "" if usage.cost_usd is None else words.and_cost.format(cost=usage.cost_usd)
    sentences = [
        words.budget_reached.format(limits=", ".join(named)),
        words.spent_so_far.format(calls=usage.llm_calls, tokens=usage.total_tokens, cost=cost, worked=shown.worked),
        words.done_so_far.format(calls=listed(shown.done)) if shown.done else "",
        words.calls_wait.format(calls=listed(shown.waiting)) if shown.waiting else "",
        words.sub_agents_held.format(count=shown.held_sub_agents) if shown.held_sub_agents else "",
    ]
    return " ".join(filter(None, sentences))


def _figure(amount: float) -> str:
    return f"{amount:.6f}".rstrip("0").removesuffix(".")
