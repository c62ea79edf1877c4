"""An approval that was accepted either lets its call run, or is reported as unused.

A policy may still deny the call, and the run may end before it starts. So a run keeps each approval until it knows
which, also one that it passed down. A sub-agent tells its parent of an unused one at once. A run that is ending sends
nothing, so its result also names the ones that it used, and the parent reports the rest.
"""

from endstop.loop import asks
from endstop.loop.groups import OpenItem
from endstop.loop.state import State
from endstop.records.data import replace
from endstop.records.events import ApprovalUnused, Decided
from endstop.records.ids import call_of_item, inner_id, nested_id, outer_call_id
from endstop.records.messages import NEVER_RAN, ToolResult
from endstop.records.signals import Relay
from endstop.records.trail import Trail


def note(state: State, item: OpenItem, event: Decided) -> State:
    if event.decision != "approved" or not state.rules.decisions_stand:
        return state
    approval = event.model_copy(update={"arguments": None})
    state = state.with_(replace(state.people, approvals=(*state.people.approvals, approval)))
    is_used_at_once = item.pending.kind in ("confirmation", "budget") and not item.child
    return _used(state, approval) if is_used_at_once else state


def call_ended(state: State, result: ToolResult) -> State:
    """Approvals of a sub-agent's calls are left here only if it couldn't say what it did, so those may have run."""
    for approval in _under(state, result.call_id):
        never_ran = call_of_item(approval.id) == result.call_id and result.status in NEVER_RAN
        state = _unused(state, approval, result.content) if never_ran else _used(state, approval)
    return state


def asked_again(state: State, call_id: str) -> State:
    for approval in _under(state, call_id):
        state = _unused(state, approval, state.words.asked_again)
    return state


def child_ended(state: State, call_id: str, handed: Trail | None) -> State:
    if not handed or handed.used_approvals is None:
        return state
    for approval in _under(state, call_id):
        if call_of_item(approval.id) != call_id and inner_id(approval.id) not in handed.used_approvals:
            state = _unused(state, approval, state.words.ended_first)
    return state


def told_unused(state: State, id: str, reason: str) -> State:
    approval = next((each for each in state.people.approvals if each.id == id), None)
    return _unused(state, approval, reason) if approval else state


def tell_parent(state: State, id: str, reason: str) -> State:
    if not (asks.defers(state) and (parent := state.request.parent)):
        return state
    return asks.send(state, parent.run_id, Relay(id=nested_id(parent.call_id, id), unused=state.brief(reason)))


def _under(state: State, call_id: str) -> list[Decided]:
    return [approval for approval in state.people.approvals if outer_call_id(approval.id) == call_id]


def _used(state: State, approval: Decided) -> State:
    people = _forget(state, approval).people
    used = (*people.used_approvals, approval.id) if asks.defers(state) else ()
    return state.with_(replace(people, used_approvals=used))


def _unused(state: State, approval: Decided, reason: str) -> State:
    event = ApprovalUnused(id=approval.id, by=approval.by, token=approval.token, reason=state.brief(reason))
    return tell_parent(_forget(state, approval).log(event), approval.id, reason)


def _forget(state: State, approval: Decided) -> State:
    others = tuple(each for each in state.people.approvals if each.id != approval.id)
    return state.with_(replace(state.people, approvals=others))
