"""Calls that stay open with nothing running: until a time, or until something is delivered under their key."""

from pydantic_core import to_json

from endstop.loop import asks, calls, children, rulings
from endstop.loop.groups import Arrival
from endstop.loop.slots import ChildRunning, Waiting, is_idle
from endstop.loop.state import State
from endstop.records.data import clip, replace, size
from endstop.records.events import Delivered, SignalRefused, Warned
from endstop.records.ids import nested_id
from endstop.records.result import OpenWait
from endstop.records.signals import Delivery, Relay


def open_waits(state: State) -> tuple[OpenWait, ...]:
    """This run's, and those of its sub-agents."""
    found: list[OpenWait] = []
    for slot in state.slots:
        if isinstance(slot, Waiting):
            found.append(slot.shown)
        elif isinstance(slot, ChildRunning):
            found += [wait.model_copy(update={"call_id": nested_id(slot.call.id, wait.call_id)}) for wait in slot.waits]
    return tuple(found)


def alarms(state: State) -> list[float]:
    return [slot.until for slot in state.slots if isinstance(slot, Waiting)]


def receive(state: State, delivery: Delivery) -> State:
    """A key names one event, so its first delivery stands, and answers every wait for it."""
    rules, arrivals, key = state.rules, state.mail.arrivals, delivery.key
    if any(each.key == key for each in arrivals):
        return state.log(Delivered(key=key, token=delivery.token, is_repeat=True))
    text = delivery.payload if isinstance(delivery.payload, str) else to_json(delivery.payload).decode()
    is_awaited = any(wait.key == key for wait in open_waits(state))
    is_full = not is_awaited and sum(not each.is_taken for each in arrivals) >= rules.most_deliveries
    if size(text) > rules.largest_result:
        reason = state.words.long_delivery.format(limit=rules.largest_result)
    elif is_full and not _least_needed(state):
        reason = state.words.too_many_deliveries.format(limit=rules.most_deliveries)
    else:
        if is_full and (old := _least_needed(state)):
            arrivals = tuple(each for each in arrivals if each is not old)
            state = state.log(Warned(message=state.words.delivery_dropped.format(key=old.key)))
        arrival = Arrival(key=key, text=text, cursor=state.journal.cursor)
        state = state.with_(replace(state.mail, arrivals=(*arrivals, arrival)))
        return state.log(Delivered(key=key, token=delivery.token))
    return state.log(SignalRefused(signal=delivery.name, reason=reason, token=delivery.token))


def conclude(state: State) -> State:
    """Give each wait what has come for it. A message for the model wakes a sleep."""
    for slot in state.slots:
        if isinstance(slot, Waiting) and slot.key is None and state.people.inbox:
            state = calls.finish(state, slot.call, "ok", state.words.woken.format(left=slot.until - state.now))
        elif isinstance(slot, Waiting) and (arrival := _arrival(state, slot.key)):
            state = calls.finish(_take(state, arrival), slot.call, "ok", clip(arrival.text, calls.result_limit(state)))
        elif isinstance(slot, ChildRunning) and slot.waits:
            state = _pass_on(state, slot)
    return state


def expire(state: State) -> State:
    for slot in state.slots:
        if isinstance(slot, Waiting) and slot.until <= state.now and not state.ending:
            if slot.key is None:
                state = calls.finish(state, slot.call, "ok", state.words.slept)
            else:
                state = calls.finish(state, slot.call, "timed_out", state.words.not_delivered.format(key=slot.key))
                lapsed = (*state.mail.lapsed, slot.key)[-state.rules.most_deliveries :]
                state = state.with_(replace(state.mail, lapsed=lapsed))
    return state


def tell_parent(state: State) -> State:
    """So that the parent can show these waits, stop its clock, and pass deliveries on."""
    if not (parent := state.request.parent) or state.ending:
        return state
    waits = open_waits(state)[: state.rules.most_deliveries]
    if (news := (waits, bool(waits) and is_idle(state.slots, rulings.held_back(state)))) == state.mail.told:
        return state
    state = state.with_(replace(state.mail, told=news))
    return asks.send(state, parent.run_id, Relay(id=parent.call_id, waits=waits, is_idle=news[1]))


def _least_needed(state: State) -> Arrival | None:
    """The oldest delivery that came after its wait had timed out, or else before this turn. Any other is just early."""
    kept = [each for each in state.mail.arrivals if not each.is_taken and state.rules.drops_old_deliveries]
    late = [each for each in kept if each.key in state.mail.lapsed]
    is_idle, is_turn = state.stage == "idle", state.kind == "conversation"
    earlier = [each for each in kept if is_idle or (is_turn and each.cursor < state.chat.began_after)]
    return next(iter(late + earlier), None)


def _pass_on(state: State, slot: ChildRunning) -> State:
    left = []
    for wait in slot.waits:
        if arrival := _arrival(state, wait.key):
            delivery = Delivery(key=arrival.key, payload=arrival.text)
            state = asks.send(_take(state, arrival), children.run_id(state, slot.call), delivery)
        else:
            left.append(wait)
    return calls.put(state, replace(slot, waits=tuple(left), is_idle=slot.is_idle and bool(left)))


def _arrival(state: State, key: str | None) -> Arrival | None:
    return next((each for each in state.mail.arrivals if each.key == key), None)


def _take(state: State, arrival: Arrival) -> State:
    """The latest that were taken are kept, to know a repeat by."""
    others = [each for each in state.mail.arrivals if each.key != arrival.key]
    taken = [*(each for each in others if each.is_taken), replace(arrival, is_taken=True)]
    kept = (*taken[-state.rules.most_deliveries :], *(each for each in others if not each.is_taken))
    return state.with_(replace(state.mail, arrivals=kept))
