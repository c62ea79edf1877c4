"""Holding a run whose budget is gone, until it gets more or is refused. `limits.py` says which limits can be raised.

A run is held just where its budget would have changed its course: before a round's calls are counted, before a
sub-agent starts, and before a model call. So it goes on as if the budget had been that large from the start, and after
a refusal as if it had never asked.

    1. A sub-agent whose share is gone tells its parent of its `Need`, and gives back whatever it hasn't spent.
    2. The parent gives it a `Grant` from what is neither spent nor promised, as soon as there is any.
    3. If there is none, the parent waits until no call is at work, since a sibling may yet leave some.
    4. Only then does it ask in its turn: its own parent, or a person. So they get one item for all the sub-agents.
"""

from typing import Any

from endstop.loop import asks, calls, children, limits, raising
from endstop.loop.groups import OpenItem
from endstop.loop.slots import ChildEnded, ChildRunning, Finished, HandedOver
from endstop.loop.state import State
from endstop.records.budget import LONGEST_DURATION, Amounts, Limit, amount_of
from endstop.records.data import replace
from endstop.records.events import Decided
from endstop.records.labels import EVAL_LABEL
from endstop.records.signals import Grant, Need, Relay


def settle(state: State) -> State:
    """Pass on what there is to pass on, and then hold the run or let it go."""
    if not limits.may_get_more(state):
        return state
    if state.funds.need:
        return _tell_parent(state)
    state = _give_what_is_left(state)
    amounts = _wanted(state)
    lacking = limits.lacking(state, amounts)
    state = state.with_(replace(state.funds, is_held=bool(lacking)))
    if item := _own_item(state):
        if set(lacking) & raising.ran_out(item.pending).keys():
            return state
        state = asks.close(state, item, Decided(id=item.pending.id, decision="withdrawn"))
    if not limits.is_still(state):
        return state
    if not lacking:
        return _refuse_sub_agents(state)
    if limits.gone(state.request.parent, amounts):
        return _tell_parent(state)
    ran_out = {limit: amounts[limit] for limit in lacking}
    if state.request.rehearses or EVAL_LABEL in state.request.labels:
        state = _deny(state.warn_once(state.words.nobody_raises), lacking)
        return settle(calls.reopen_batch(state))
    return asks.open_item(state, raising.item(state, ran_out), limits.own(state).approval_timeout)


def decided(state: State, item: OpenItem, event: Decided) -> State:
    """The run's own item has been settled. An edit has been checked by then."""
    if event.decision != "approved":
        return _deny(state, tuple(raising.ran_out(item.pending)))
    return _with_limits(state, **raising.read(item.pending.arguments if event.arguments is None else event.arguments))


def from_child(state: State, slot: ChildRunning, need: Need) -> State:
    """A need that crossed a grant on its way is out of date."""
    if need.grants != slot.grants:
        return state
    kept = {"max_tokens": need.tokens, "max_cost_usd": need.cost_usd}
    share = slot.share.model_copy(update={name: kept[name] for name in kept if getattr(slot.share, name) is not None})
    return calls.put(state, replace(slot, need=need, share=share))


def from_parent(state: State, grant: Grant) -> State:
    funds, share = state.funds, state.request.parent
    if not (funds.need and share):
        return state
    new: dict[Limit, Any] = {"max_tokens": grant.max_tokens, "max_cost_usd": grant.max_cost_usd}
    if grant.more_time is not None:
        new["max_duration"] = min(max(state.clock.worked + grant.more_time, state.rules.least_share), LONGEST_DURATION)
    for limit in grant.refused:  # Its error names the share that it had, and not the amount by which it overshot.
        new[limit] = min(new[limit], getattr(share, limit))
    request = state.request.model_copy(update={"parent": share.model_copy(update=dict(new.items()))})
    withheld = tuple(dict.fromkeys((*funds.withheld, *grant.refused)))
    funds = replace(funds, need=None, grants=funds.grants + 1, withheld=withheld)
    return _with_limits(replace(state, request=request).with_(funds))


def _with_limits(state: State, **raised: Any) -> State:
    """The spec stays as it is. A conversation's next turn has it again, and thinking is signed over it."""
    own = replace(limits.own(state), **raised)
    return state.with_(replace(state.funds, own_budget=own, budget_now=limits.within(own, state.request.parent)))


def _deny(state: State, refused: tuple[Limit, ...]) -> State:
    return state.with_(replace(state.funds, denied=(*state.funds.denied, *refused)))


def _own_item(state: State) -> OpenItem | None:
    return next((item for item in state.people.asks if item.pending.kind == "budget" and not item.child), None)


def _held_sub_agents(state: State) -> list[ChildRunning]:
    return [slot for slot in state.slots if isinstance(slot, ChildRunning) and slot.need]


def _wanted(state: State) -> Amounts:
    """The amounts that bear on what the run is to do next. It is empty if that takes no budget."""
    if state.funds.holds_batch:
        return limits.used(state, len(state.slots))
    if _held_sub_agents(state) or any(isinstance(slot, HandedOver) for slot in state.slots):
        return limits.of_sub_agents(state)
    is_overtaken = state.candidate and state.people.inbox and "main" not in state.lanes
    return limits.used(state) if (state.between_rounds or is_overtaken) and not state.doubts.giving_up_with else {}


def _tell_parent(state: State) -> State:
    parent, amounts = state.request.parent, limits.used(state)
    assert parent
    need = Need(
        grants=state.funds.grants,
        tokens=int(amounts["max_tokens"]),
        cost_usd=amounts["max_cost_usd"],
        work=raising.work_so_far(state),
    )
    if need == state.funds.need:
        return state
    state = state.with_(replace(state.funds, need=need, is_held=True))
    return asks.send(state, parent.run_id, Relay(id=parent.call_id, need=need))


def _give_what_is_left(state: State) -> State:
    for slot in _held_sub_agents(state):
        if not limits.gone(state.budget, limits.of_sub_agents(state)):
            state = _grant(state, slot, refused=())
    return state


def _refuse_sub_agents(state: State) -> State:
    """Any that is still held lacks a limit that is final, and ends as it would have."""
    refused = tuple(limits.gone(state.budget, limits.of_sub_agents(state)))
    for slot in _held_sub_agents(state):
        state = _grant(state, slot, refused)
    return state


def _grant(state: State, slot: ChildRunning, refused: tuple[Limit, ...]) -> State:
    """What is left is split among the sub-agents that are held and those that have yet to start."""
    unstarted = [each for each in children.slots(state) if not isinstance(each, ChildRunning | ChildEnded | Finished)]
    ways, amounts = len(_held_sub_agents(state)) + len(unstarted), limits.used(state)

    def left(limit: Limit) -> float:
        return 0 if limit in refused else (amount_of(state.budget, limit) or 0) - amounts[limit]

    share, tokens, cost = slot.share, None, None
    if share.max_tokens is not None:
        more = 0 if "max_tokens" in refused else max(1, int(left("max_tokens")) // ways)
        tokens = max(1, share.max_tokens + more)
    if share.max_cost_usd is not None:
        # Any less would be taken for a rounding error, and asked for again.
        more_cost = 0 if "max_cost_usd" in refused else max(2 * state.rules.least_share, left("max_cost_usd") / ways)
        cost = max(state.rules.least_share, share.max_cost_usd + more_cost)
    more_time = None if share.max_duration is None else left("max_duration")
    grant = Grant(max_tokens=tokens, max_cost_usd=cost, more_time=more_time, refused=refused)
    share = share.model_copy(update={"max_tokens": tokens, "max_cost_usd": cost})
    state = calls.put(state, replace(slot, need=None, grants=slot.grants + 1, share=share))
    return asks.send(state, children.run_id(state, slot.call), Relay(id="", grant=grant))
