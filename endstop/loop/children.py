"""Sub-agents: what each takes from its parent's budget and authority."""

from endstop.loop import cut_short, limits, rulings, untrusted
from endstop.loop.slots import ChildEnded, ChildRunning, Finished, HandedOver, Slot
from endstop.loop.state import State
from endstop.records.budget import seconds
from endstop.records.ids import sub_agent_id
from endstop.records.inheriting import sub_agent_request
from endstop.records.messages import Call
from endstop.records.spec import Lineage
from endstop.records.steps import RunChild


def run_id(state: State, call: Call) -> str:
    return sub_agent_id(state.run.id, call.id)


def step(state: State, slot: HandedOver) -> RunChild:
    delegated = slot.delegated
    request = sub_agent_request(
        state.request,
        agent=delegated.agent,
        context=state.run.context,
        traceparent=state.run.traceparent_of(slot.call.id),
        untrusted=untrusted.sources(state),
        parent=_share(state, slot.call, delegated.key),
        **cut_short.start_of_sub_agent(state, delegated),
    )
    return RunChild(call=slot.call, run_id=run_id(state, slot.call), request=request)


def slots(state: State) -> list[Slot]:
    """The batch's calls to sub-agents, in any phase."""
    names = {name for tool in state.spec.tools if tool.delegates for name in (tool.name, *tool.aliases)}
    return [slot for slot in state.slots if slot.call.name in names]


def _share(state: State, call: Call, key: str) -> Lineage:
    """What is neither spent nor promised is split among the batch's sub-agents that have yet to start."""
    budget, usage = state.budget, state.spent.usage
    open_slots = [slot for slot in slots(state) if not isinstance(slot, Finished)]
    promised = [slot.share for slot in open_slots if isinstance(slot, ChildRunning | ChildEnded)]
    waiting = max(1, len(open_slots) - len(promised))
    tokens = cost = duration = None
    if budget.max_tokens:
        left = budget.max_tokens - usage.total_tokens - sum(share.max_tokens or 0 for share in promised)
        tokens = max(1, left // waiting)
    if budget.max_cost_usd:
        spent = (usage.cost_usd or 0) + sum(share.max_cost_usd or 0 for share in promised)
        cost = max(state.rules.least_share, (budget.max_cost_usd - spent) / waiting)
    if budget.max_duration:
        duration = max(state.rules.least_share, seconds(budget.max_duration) - state.clock.worked)
    return Lineage(
        run_id=state.run.id,
        call_id=call.id,
        key=key,
        ancestors=(*state.run.ancestors, state.run.key),
        max_tokens=tokens,
        max_cost_usd=cost,
        max_duration=duration,
        after_untrusted=state.spec.settings.after_untrusted if state.rules.gates_untrusted else "allow",
        settles_items=state.rules.decisions_stand,
        gives_more=limits.may_get_more(state),
        lacks_lock=state.rules.rules_in_order and not (rulings.has_lock(state) and rulings.is_alone(state)),
    )
