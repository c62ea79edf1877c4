"""What each signal does to a run."""

from typing import assert_never

from endstop.loop import calls, closing, decisions, funding, lock, pausing, quota_waits, waits
from endstop.loop.slots import ChildRunning
from endstop.loop.state import State
from endstop.records import signals as say
from endstop.records.data import digest, replace, size
from endstop.records.errors import AgentCancelledError
from endstop.records.events import SignalRefused, Steered
from endstop.records.ids import outer_call_id


def receive(state: State, signal: say.Signal) -> State:
    match signal:
        case say.Steer():
            return steer(state, signal)
        case say.Pause():
            return pausing.pause(state)
        case say.Resume():
            return pausing.resume(state)
        case say.Cancel():
            message = state.brief(state.words.cancelled.format(reason=signal.reason).strip())
            return closing.halt(state, AgentCancelledError(message=message))
        case say.Approval() | say.Denial() | say.Answer():
            return decisions.receive(state, signal)
        case say.Delivery():
            return waits.receive(state, signal)
        case say.ChatMessage() | say.Close() | say.CloseIfIdle() | say.Undone():
            return refuse(state, signal, state.words.no_conversation)
        case say.Relay() if signal.lock:
            return lock.receive(state, signal)
        case say.Relay() if signal.grant:
            return funding.from_parent(state, signal.grant)
        case say.Relay() if signal.verdict or signal.refusal:
            return decisions.from_parent(state, signal)
        case say.Relay():
            return _relayed(state, signal)
        case say.QuotaChanged():
            return quota_waits.wake(state)
        case say.Malformed():
            return state.log(SignalRefused(signal=signal.signal, reason=signal.reason, token=signal.token))
        case _:
            assert_never(signal)


def deliver(state: State) -> State:
    """Steering joins the transcript between rounds, and so never parts a call from its result."""
    if not state.people.inbox:
        return state
    return state.add(*state.people.inbox_messages).with_(replace(state.people, inbox=(), inbox_files=()))


def unsteer(state: State, text: str) -> State:
    """Take back a message that is still in the inbox."""
    people = state.people
    at = people.inbox.index(text)
    inbox = people.inbox[:at] + people.inbox[at + 1 :]
    files = tuple((index - (index > at), file) for index, file in people.inbox_files if index != at)
    unread = people.unread[: len(people.unread) - len(people.inbox)] + inbox
    return state.with_(replace(people, inbox=inbox, inbox_files=files, unread=unread))


def expire(state: State) -> State:
    return waits.expire(decisions.expire(state))


def steering_fault(state: State, signal: say.Steer) -> str | None:
    people, words, most = state.people, state.words, state.rules.most_unread
    if not signal.text.strip():
        return words.empty_message
    if signal.files and not state.rules.takes_files:
        return words.no_files
    if most and len(people.unread) >= most:
        return words.too_many_messages.format(limit=most)
    if size((*people.unread, signal.text, *people.inbox_files, *signal.files)) > (limit := state.rules.largest_text):
        return words.too_much_steering.format(limit=limit)
    return None


def steer(state: State, signal: say.Steer, message_id: str = "") -> State:
    if fault := steering_fault(state, signal):
        return refuse(state, signal, fault)
    people, text = state.people, signal.text
    files = (*people.inbox_files, *((len(people.inbox), file) for file in signal.files))
    state = state.with_(replace(people, inbox=(*people.inbox, text), unread=(*people.unread, text), inbox_files=files))
    if signal.id:
        known = (*people.steer_ids, (digest(signal.id), digest(text)))[-state.rules.most_steer_ids :]
        state = state.with_(replace(state.people, steer_ids=known))
    return state.log(Steered(text=text, token=signal.token, files=signal.files, id=signal.id, message_id=message_id))


def steered_as(state: State, id: str | None) -> str | None:
    """The digest of the text that was accepted under this id, if one was."""
    return dict(state.people.steer_ids).get(digest(id)) if id else None


def steered_again(state: State, signal: say.Steer) -> State:
    if steered_as(state, signal.id) != digest(signal.text):
        return refuse(state, signal, state.words.steer_id_taken.format(id=signal.id))
    reason = state.words.steered_already.format(id=signal.id)
    return state.log(SignalRefused(signal=signal.name, reason=reason, token=signal.token, is_repeat=True))


def _relayed(state: State, relay: say.Relay) -> State:
    call_id = outer_call_id(relay.id)
    slot = next((slot for slot in state.slots if slot.call.id == call_id), None)
    if isinstance(slot, ChildRunning) and relay.need:
        return funding.from_child(state, slot, relay.need)
    if isinstance(slot, ChildRunning) and relay.waits is not None:
        return calls.put(state, replace(slot, waits=relay.waits, is_idle=relay.is_idle))
    if isinstance(slot, ChildRunning) and relay.quota_wait is not None:
        return calls.put(state, replace(slot, quota_wait=relay.quota_wait))
    if not isinstance(slot, ChildRunning) or relay.id == call_id:
        return state
    return decisions.from_child(state, slot, relay)


def refuse(state: State, signal: say.Sendable, reason: str) -> State:
    return state.log(SignalRefused(signal=signal.name, reason=state.brief(reason), token=signal.token))
