"""What each signal does to a run."""

from typing import Any, assert_never

from pydantic_core import to_json

from endstop.loop import answers, asks, calls, children, closing, lock, pausing, waits
from endstop.loop.groups import OpenItem
from endstop.loop.slots import ChildRunning, Open
from endstop.loop.state import State
from endstop.records import signals as say
from endstop.records.data import replace, size
from endstop.records.errors import AgentCancelledError
from endstop.records.events import Decided, SignalRefused, Steered
from endstop.records.ids import inner_id, names_one_asking, outer_call_id
from endstop.records.outcomes import Invalid, Lost, Unstarted, Valid
from endstop.records.steps import CheckEdit


def receive(state: State, signal: say.Signal) -> State:
    match signal:
        case say.Steer():
            return _steer(state, signal)
        case say.Pause():
            return pausing.pause(state)
        case say.Resume():
            return pausing.resume(state)
        case say.Cancel():
            message = state.brief(state.words.cancelled.format(reason=signal.reason).strip())
            return closing.halt(state, AgentCancelledError(message=message))
        case say.Approval() | say.Denial() | say.Answer():
            return _decide(state, signal)
        case say.Delivery():
            return waits.receive(state, signal)
        case say.ChatMessage() | say.Close() | say.CloseIfIdle():
            return refuse(state, signal, state.words.no_conversation)
        case say.Relay() if signal.lock:
            return lock.receive(state, signal)
        case say.Relay():
            return _relayed(state, signal)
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
    for item in state.people.asks:
        state = _expire(state, item, state.now)
    return waits.expire(state)


def _expire(state: State, item: OpenItem, now: float) -> State:
    if item.expires_at is None or now < item.expires_at or item.edit:
        return state
    state = asks.close(state, item, Decided(id=item.pending.id, decision="expired"))
    return calls.finish(state, calls.slot_of(state, item.pending.call_id).call, "denied", state.words.expired)


def edit_checked(state: State, step: CheckEdit, outcome: Valid | Invalid | Lost | Unstarted) -> State:
    """An edit that doesn't validate is refused, and its item stays open for another decision."""
    item = state.open_item(step.id)
    if not item or not item.edit:
        return state
    if isinstance(outcome, Valid):
        return _carry_out(state, item, item.edit, outcome.value)
    reason = outcome.errors if isinstance(outcome, Invalid) else outcome.reason
    reopened = asks.put(state, replace(item, edit=None))
    return refuse(reopened, item.edit, state.words.edit_invalid.format(reason=reason))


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


def _steer(state: State, signal: say.Steer) -> State:
    if fault := steering_fault(state, signal):
        return refuse(state, signal, fault)
    people, text = state.people, signal.text
    files = (*people.inbox_files, *((len(people.inbox), file) for file in signal.files))
    state = state.with_(replace(people, inbox=(*people.inbox, text), unread=(*people.unread, text), inbox_files=files))
    return state.log(Steered(text=text, token=signal.token, files=signal.files))


def _decide(state: State, decision: say.Decision) -> State:
    words = state.words
    if decision.sent_at and (waiting := state.open_item(decision.id)):
        state = _expire(state, waiting, min(decision.sent_at, state.now))
    if not (item := state.open_item(decision.id)):
        if how := dict(state.people.settled).get(decision.id):
            return refuse(state, decision, words.already_settled.format(id=decision.id, how=how))
        awaited = ", ".join(item.pending.id for item in state.people.asks) or words.nothing
        return refuse(state, decision, words.not_pending.format(id=decision.id, awaited=awaited))
    if item.edit:
        return refuse(state, decision, words.edit_waits.format(id=decision.id))
    if isinstance(decision, say.Approval) and item.pending.kind == "question":
        return refuse(state, decision, words.is_question.format(id=decision.id))
    if isinstance(decision, say.Answer) and item.pending.kind != "question":
        return refuse(state, decision, words.is_no_question.format(id=decision.id))
    if isinstance(decision, say.Approval) and decision.arguments is not None:
        return asks.put(state, replace(item, edit=decision))
    return _carry_out(state, item, decision)


def _carry_out(state: State, item: OpenItem, decision: say.Decision, edited_answer: Any = None) -> State:
    event = _event(decision)
    state = asks.close(state, item, event)
    if item.child:
        passed_on = decision.model_copy(update={"id": inner_id(item.relayed_as or decision.id)})
        return asks.send(state, item.child, passed_on)
    if item.pending.kind == "confirmation":
        if event.decision == "denied":
            return answers.reject(state, event.text or state.words.not_confirmed)
        return answers.accept(state) if event.arguments is None else answers.amend(state, edited_answer)
    slot = calls.slot_of(state, item.pending.call_id)
    if event.decision == "answered":
        return calls.finish(state, slot.call, "ok", event.text)
    if event.decision == "denied":
        return calls.finish(state, slot.call, "denied", state.words.denied.format(reason=event.text).strip())
    # What runs is what the approver saw or wrote, which a policy may have made differ from the model's own.
    assert isinstance(slot, Open)
    call = slot.call.model_copy(update={"arguments": to_json(item.to_run(event.arguments)).decode()})
    is_edit = event.arguments is not None
    edited = is_edit or (slot.edited and bool(item.seal))  # An edit may be shown once more, as it will run.
    return calls.put(state, replace(slot, call=call, approved=True, edited=edited, seal="" if is_edit else item.seal))


def _event(decision: say.Decision) -> Decided:
    id, by, token = decision.id, decision.by, decision.token
    match decision:
        case say.Approval():
            return Decided(id=id, by=by, token=token, decision="approved", arguments=decision.arguments)
        case say.Denial():
            return Decided(id=id, by=by, token=token, decision="denied", text=decision.reason)
        case say.Answer():
            return Decided(id=id, by=by, token=token, decision="answered", text=decision.text)


def _relayed(state: State, relay: say.Relay) -> State:
    call_id = outer_call_id(relay.id)
    slot = next((slot for slot in state.slots if slot.call.id == call_id), None)
    if isinstance(slot, ChildRunning) and relay.waits is not None:
        return calls.put(state, replace(slot, waits=relay.waits, is_idle=relay.is_idle))
    if not isinstance(slot, ChildRunning) or relay.id == call_id:
        return state
    if known := next((item for item in state.people.asks if (item.relayed_as or item.pending.id) == relay.id), None):
        state = asks.close(state, known, Decided(id=known.pending.id, decision="withdrawn"))
    if not (pending := relay.pending):
        return state
    item = OpenItem(pending=pending, key=relay.key, child=children.run_id(state, slot.call))
    if state.rules.names_askings and not names_one_asking(relay.id):
        id = asks.new_id(state, relay.id, pending.tool, pending.arguments)
        item = replace(item, pending=pending.model_copy(update={"id": id}), relayed_as=relay.id)
    return asks.add(state, item)


def refuse(state: State, signal: say.Sendable, reason: str) -> State:
    return state.log(SignalRefused(signal=signal.name, reason=state.brief(reason), token=signal.token))
