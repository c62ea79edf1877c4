"""The order in which a round's calls are ruled on and run.

A policy may rule by the calls that were let through before, as for a cap on refunds. That holds only if no two rulings
overlap. So under a policy each call has a `Rule` step before its `CallTool`, and those steps go one at a time, in the
order of the round. The calls still run side by side. A call that is alone in its round needs only one step.

Sub-agents that run side by side share their parent's policy, so a run and all below it share one *lock*. The root
begins with it. A run may rule by earlier calls only while it has the lock and hasn't lent it:

    1. A step that is sent without the lock says so. If no policy looks at the earlier calls, that makes no difference.
    2. If one does, its ruling is thrown away (`OutOfOrder`), and the call waits for the lock.
    3. A sub-agent asks its parent, which asks its own if need be. It keeps the lock until it ends, and by then its
       calls are in its parent's trail.

Whoever has the lock needs nothing from those who wait for it, so no wait is circular.
"""

from collections.abc import Iterator

from endstop.loop import untrusted
from endstop.loop.slots import ChildEnded, ChildRunning, Finished, Open, Slot
from endstop.loop.state import State


def may_start(state: State) -> Iterator[Slot]:
    """The unfinished calls with no step in flight that wait neither for a person nor for another call."""
    serial, taken = state.spec.serial_tools if state.rules.rules_in_order else frozenset(), set[str]()
    is_ordered = _is_ordered(state)
    is_blocked = is_ordered and _is_ruling(state)
    for slot in state.slots:
        if isinstance(slot, Finished):
            continue
        # Nothing runs in a rehearsal, so there it costs nothing to put whole calls in order.
        own_line = state.spec.name_of(slot.call.name) if slot.call.name in serial else None
        line = "" if is_ordered and state.request.rehearses else own_line
        if line is not None:
            if line in taken:
                continue
            taken.add(line)
        if slot.call.id in state.lanes or state.is_asked_about(slot.call.id):
            continue
        if isinstance(slot, Open) and not slot.ruling:
            is_blocked = is_blocked or (slot.needs_lock and not has_lock(state))
            if is_blocked:
                continue
        yield slot


def held_back(state: State) -> set[str]:
    """The ids of the calls that wait for an earlier call of their tool, or for the lock."""
    if not (state.spec.serial_tools or _is_ordered(state)):
        return set()
    unstarted = {slot.call.id for slot in state.slots if isinstance(slot, Open) and slot.call.id not in state.lanes}
    asked = {id for id in unstarted if state.is_asked_about(id)}
    return unstarted - asked - {slot.call.id for slot in may_start(state)}


def needs_own_step(state: State, slot: Open) -> bool:
    """Whether the call is ruled on by a step that can't run it."""
    if state.request.rehearses:
        return False
    return untrusted.needs_person(state, slot) or (not slot.ruling and _is_ordered(state) and not is_alone(state))


def is_in_order(state: State) -> bool:
    """Whether a ruling that begins now sees every call that was let through, and is seen by every later one."""
    if not state.rules.rules_in_order:
        return True
    return has_lock(state) and not _is_ruling(state) and (_is_ordered(state) or is_alone(state))


def has_lock(state: State) -> bool:
    is_lent = any(isinstance(slot, ChildRunning | ChildEnded) and slot.lock == "held" for slot in state.slots)
    return state.conduct.lock == "held" and not is_lent


def is_alone(state: State) -> bool:
    return sum(not isinstance(slot, Finished) for slot in state.slots) == 1


def _is_ordered(state: State) -> bool:
    """A deploy may bring in a policy that the run's description lacks. The first `OutOfOrder` shows that."""
    if not state.rules.rules_in_order:
        return False
    return state.spec.is_under_policy or any(isinstance(slot, Open) and slot.needs_lock for slot in state.slots)


def _is_ruling(state: State) -> bool:
    return any(isinstance(slot, Open) and not slot.ruling and slot.call.id in state.lanes for slot in state.slots)
