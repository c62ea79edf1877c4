"""Which of a run's limits are gone, and who could raise each. `funding.py` does the asking.

A run has its own limits, and a sub-agent also has a share of its parent's. Only the run's own `on_max="ask"` lets a
person raise the first, and only the parent can raise the second. A limit that neither can raise is *final*, and ends
the run as it would with no asking at all.
"""

from collections.abc import Collection
from typing import TypeVar

from endstop.loop.slots import ChildEnded, ChildRunning
from endstop.loop.state import State
from endstop.records.budget import SHARED_LIMITS, Amounts, Budget, Limit, amount_of
from endstop.records.data import replace
from endstop.records.ids import outer_call_id
from endstop.records.spec import Lineage

N = TypeVar("N", int, float)


def own(state: State) -> Budget:
    return state.funds.own_budget or state.spec.settings.budget


def within(budget: Budget, share: Lineage | None) -> Budget:
    if not share:
        return budget
    return replace(
        budget,
        max_tokens=_least(budget.max_tokens, share.max_tokens),
        max_cost_usd=_least(budget.max_cost_usd, share.max_cost_usd),
        max_duration=_least(amount_of(budget, "max_duration"), share.max_duration),
    )


def asks_people(state: State) -> bool:
    """A parent that is too old to settle its sub-agents' items doesn't know this kind either."""
    parent = state.request.parent
    return state.rules.asks_for_budget and own(state).on_max == "ask" and (not parent or parent.settles_items)


def asks_parent(state: State) -> bool:
    return bool(state.rules.asks_for_budget and (parent := state.request.parent) and parent.gives_more)


def may_get_more(state: State) -> bool:
    return asks_people(state) or asks_parent(state)


def used(state: State, more_tool_calls: int = 0) -> Amounts:
    """What each limit must be above for the run to go on. Tokens and cost include what its sub-agents were promised."""
    spent = state.spent
    shares = [slot.share for slot in state.slots if isinstance(slot, ChildRunning | ChildEnded)]
    return {
        "max_llm_calls": spent.llm_calls,
        # The last of the calls may use up the limit.
        "max_tool_calls": spent.tool_calls + more_tool_calls - 1,
        "max_tokens": spent.usage.total_tokens + sum(share.max_tokens or 0 for share in shares),
        "max_cost_usd": (spent.usage.cost_usd or 0) + sum(share.max_cost_usd or 0 for share in shares),
        "max_duration": state.clock.worked,
    }


def of_sub_agents(state: State) -> Amounts:
    """The part of `used` that bears on sub-agents. A sum of shares may miss the whole by a rounding error."""
    amounts: Amounts = {limit: amount for limit, amount in used(state).items() if limit in SHARED_LIMITS}
    return amounts | {"max_cost_usd": amounts["max_cost_usd"] + state.rules.least_share}


def gone(limits: Budget | Lineage | None, amounts: Amounts) -> Amounts:
    return {limit: amount for limit, amount in amounts.items() if (most := amount_of(limits, limit)) and amount >= most}


def lacking(state: State, amounts: Amounts) -> tuple[Limit, ...]:
    """The limits for which the run is to be held. There are none if one that is final will end it anyway."""
    if not may_get_more(state):
        return ()
    funds, of_own, of_share = state.funds, gone(own(state), amounts), gone(state.request.parent, amounts)
    final = _final(of_own, asks_people(state), funds.denied) | _final(of_share, asks_parent(state), funds.withheld)
    if final - {"max_tool_calls"}:
        return ()
    return tuple(limit for limit in of_own | of_share if limit not in final)


def may_raise_calls(state: State) -> bool:
    return asks_people(state) and "max_llm_calls" not in state.funds.denied


def to_hurry_by(state: State) -> tuple[int | None, float | None]:
    """The model calls and the time by which the model is told to hurry.

    A limit that may be raised is left out. Otherwise the model would rush to an end that a person can put off.
    """
    mine = None if asks_people(state) else own(state)
    share = None if asks_parent(state) else state.request.parent
    calls = mine.max_llm_calls if mine else None
    return calls, _least(amount_of(mine, "max_duration"), amount_of(share, "max_duration"))


def is_still(state: State) -> bool:
    """Whether no call is at work, so that nothing more will be spent or given back for now."""
    asked = {outer_call_id(item.pending.id) for item in state.people.asks}
    return not any(
        isinstance(slot, ChildEnded)
        or (
            slot.call.id in state.lanes
            and not (isinstance(slot, ChildRunning) and (slot.only_waits or slot.call.id in asked))
        )
        for slot in state.slots
    )


def only_awaits_more(state: State) -> bool:
    return state.funds.is_held and is_still(state)


def _final(limits: Amounts, may_ask: bool, refused: Collection[Limit]) -> set[Limit]:
    return {limit for limit in limits if not may_ask or limit in refused}


def _least(*limits: N | None) -> N | None:
    return min((limit for limit in limits if limit is not None), default=None)
