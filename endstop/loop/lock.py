"""Passing the lock on rulings between a run and its sub-agents. `rulings.py` says what it is for."""

from endstop.loop import asks, calls, children, rulings
from endstop.loop.slots import ChildRunning, Open
from endstop.loop.state import State
from endstop.records.data import replace
from endstop.records.signals import Relay


def receive(state: State, relay: Relay) -> State:
    if relay.lock == "held":
        return state.with_(replace(state.conduct, lock="held"))
    asking = next((slot for slot in state.slots if slot.call.id == relay.id), None)
    if isinstance(asking, ChildRunning) and asking.lock == "absent":
        return calls.put(state, replace(asking, lock="requested"))
    return state


def pass_on(state: State) -> State:
    """Ask the parent for the lock if anything here waits for it, or lend it to the first sub-agent that does."""
    waiting = [
        slot
        for slot in state.slots
        if (isinstance(slot, Open) and slot.needs_lock and not slot.ruling)
        or (isinstance(slot, ChildRunning) and slot.lock == "requested")
    ]
    if not waiting:
        return state
    if state.conduct.lock == "absent" and (parent := state.request.parent):
        state = state.with_(replace(state.conduct, lock="requested"))
        return asks.send(state, parent.run_id, Relay(id=parent.call_id, lock="requested"))
    child = next((slot for slot in waiting if isinstance(slot, ChildRunning)), None)
    is_in_use = any(isinstance(slot, Open) and slot.uses_lock and slot.call.id in state.lanes for slot in state.slots)
    if not child or is_in_use or not rulings.has_lock(state):
        return state
    state = calls.put(state, replace(child, lock="held"))
    return asks.send(state, children.run_id(state, child.call), Relay(id="", lock="held"))
