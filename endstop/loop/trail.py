"""Keeping a run's trail: the calls that it has let through, which a policy reads as `call.earlier`.

The trail decides nothing in the loop, so it is kept in every version. A conversation that began on an earlier one
thus has it when it is upgraded.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from pydantic_core import from_json, to_json

from endstop.loop.slots import ChildEnded, ChildRunning, Finished, Open, Slot
from endstop.loop.state import State
from endstop.records.data import clip, replace, size
from endstop.records.ids import sub_agent_id
from endstop.records.messages import NEVER_RAN, Call, ToolResult, Turn
from endstop.records.trail import CallStatus, Trail, TrailCall


def calls_so_far(state: State) -> tuple[TrailCall, ...]:
    """Those of the earlier rounds, and then those of this round, in the order in which the model made them."""
    return (*state.conduct.trail, *(call for slot in state.slots for call in _calls_in(state, slot)))


def of_result(state: State, slot: Slot, result: ToolResult, rewritten: dict[str, Any] | None) -> tuple[TrailCall, ...]:
    """What a call adds to the trail when it ends: itself if it ran, and all that its sub-agent did."""
    if result.status in NEVER_RAN:
        return ()
    own = _entry(state, slot.call, result.status, _rewritten(slot) if rewritten is None else rewritten)
    if isinstance(slot, ChildEnded) and slot.trail and slot.trail.calls is not None:
        return (own, *slot.trail.calls)
    # A sub-agent of an earlier version never handed its calls over, and its history may have expired since.
    if isinstance(slot, ChildRunning | ChildEnded) and state.rules.rules_in_order:
        return (own.model_copy(update={"sub_agent": sub_agent_id(state.run.id, slot.call.id)}),)
    return (own,)


def extend(state: State, calls: Sequence[TrailCall]) -> State:
    """A trail that outgrows its limit is dropped whole, since a policy must never rule by a part of it."""
    conduct = state.conduct
    if not calls or conduct.trail_is_dropped:
        return state
    if (total := conduct.trail_size + size(calls)) > state.rules.largest_trail:
        return drop(state)
    return state.with_(replace(conduct, trail=(*conduct.trail, *calls), trail_size=total))


def drop(state: State) -> State:
    return state.with_(replace(state.conduct, trail=(), trail_size=0, trail_is_dropped=True))


def whole(state: State) -> Trail:
    conduct = state.conduct
    return Trail(calls=None if conduct.trail_is_dropped else calls_so_far(state), untrusted=conduct.all_untrusted)


def for_parent(state: State) -> Trail:
    """What a sub-agent hands over with its result."""
    fits = state.conduct.trail_size <= state.rules.largest_handed_trail
    handed = whole(state) if fits else Trail(calls=None, untrusted=state.conduct.all_untrusted)
    used = state.people.used_approvals if state.rules.decisions_stand else None
    lost_workers = len(state.crashes.lost_in) if state.rules.bounds_crashes else 0
    return handed.model_copy(update={"used_approvals": used, "lost_workers": lost_workers})


def from_transcript(state: State) -> State:
    """For a state that was carried over by a release that kept no trail. What it had compacted is gone."""
    messages = state.transcript.messages
    asked = {call.id: call for turn in messages if isinstance(turn, Turn) for call in turn.calls}
    ran = [each for each in messages if isinstance(each, ToolResult) and each.status not in NEVER_RAN]
    return extend(state, [_entry(state, asked[each.call_id], each.status) for each in ran if each.call_id in asked])


def _calls_in(state: State, slot: Slot) -> Iterable[TrailCall]:
    if isinstance(slot, Finished):
        return slot.trail_calls
    if isinstance(slot, Open) and not slot.ruling:
        return ()
    return [_entry(state, slot.call, "running", _rewritten(slot))]


def _rewritten(slot: Slot) -> dict[str, Any] | None:
    return slot.ruling.rewritten if slot.ruling else None


def _entry(state: State, call: Call, status: CallStatus, rewritten: dict[str, Any] | None = None) -> TrailCall:
    arguments = call.arguments if rewritten is None else to_json(rewritten).decode()
    if len(arguments) > state.rules.largest_trail_arguments:
        with suppress(ValueError):  # The tool's own reading of JSON is more lenient than this one.
            arguments = to_json(_with_short_texts(from_json(arguments), state.rules.largest_trail_text)).decode()
    return TrailCall(tool=call.name, arguments=arguments, status=status, key=state.run.key)


def _with_short_texts(value: Any, limit: int) -> Any:
    """A policy looks at amounts, paths and ids. A whole document would only make each continue-as-new larger."""
    if isinstance(value, dict):
        return {key: _with_short_texts(item, limit) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_short_texts(item, limit) for item in value]
    return clip(value, limit) if isinstance(value, str) else value
