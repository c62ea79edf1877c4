"""What each signal does to a run."""

from typing import Any, assert_never

from pydantic_core import to_json

from endstop.loop import answers, asks, calls, children, closing
from endstop.loop.state import OpenItem, State
from endstop.records import signals as say
from endstop.records.data import REASON_LIMIT, TEXT_LIMIT, clip, replace, size
from endstop.records.errors import AgentCancelledError
from endstop.records.events import Decided, Paused, Resumed, SignalRefused, Steered
from endstop.records.messages import UserMessage
from endstop.records.outcomes import Invalid, Lost, Outcome, Unstarted, Valid
from endstop.records.steps import CheckEdit, Send

UNCHECKED = "A worker has yet to check them, and if they aren't valid it is open again."


def receive(state: State, signal: say.Signal) -> State:
    match signal:
        case say.Steer():
            return _steer(state, signal)
        case say.Pause():
            return state if state.paused or state.ending else replace(state.log(Paused()), paused=True)
        case say.Resume():
            return replace(state.log(Resumed()), paused=False) if state.paused else state
        case say.Cancel():
            message = clip(f"The run was cancelled. {signal.reason}".strip(), REASON_LIMIT)
            return closing.halt(state, AgentCancelledError(message=message))
        case say.Approval() | say.Denial() | say.Answer():
            return _decide(state, signal)
        case say.Relay():
            return _relayed(state, signal)
        case say.Malformed():
            return state.log(SignalRefused(signal=signal.signal, reason=signal.reason, token=signal.token))
        case _:
            assert_never(signal)


def deliver(state: State) -> State:
    """Steering joins the transcript between steps, and so never parts a call from its result."""
    if not state.inbox:
        return state
    return replace(state.add(*(UserMessage(origin="steering", text=text) for text in state.inbox)), inbox=())


def expire(state: State) -> State:
    for ask in state.asks:
        state = _expire(state, ask, state.now)
    return state


def _expire(state: State, ask: OpenItem, now: float) -> State:
    if ask.expires_at is None or now < ask.expires_at or ask.edit:
        return state
    state = asks.close(state, ask, Decided(id=ask.pending.id, decision="expired"))
    return calls.finish(state, calls.slot_of(state, ask.pending.id).call, "denied", "Nobody decided in time.")


def edit_checked(state: State, step: CheckEdit, outcome: Outcome) -> State:
    """An edit that doesn't validate is refused, and its item stays open for another decision."""
    ask = state.ask(step.id)
    if not ask or not ask.edit:
        return state
    if isinstance(outcome, Valid):
        return _carry_out(state, ask, ask.edit, outcome.value)
    assert isinstance(outcome, Invalid | Lost | Unstarted)
    reason = outcome.errors if isinstance(outcome, Invalid) else outcome.reason
    reopened = asks.put(state, replace(ask, edit=None))
    return _refuse(reopened, ask.edit, f"The arguments, which replace all the old ones, were not taken: {reason}")


def _steer(state: State, signal: say.Steer) -> State:
    if not signal.text.strip():
        return _refuse(state, signal, "The message is empty.")
    if size((*state.unread, signal.text)) > TEXT_LIMIT:
        return _refuse(state, signal, f"At most {TEXT_LIMIT:,} bytes of steering can wait for the model.")
    state = replace(state, inbox=(*state.inbox, signal.text), unread=(*state.unread, signal.text))
    return state.log(Steered(text=signal.text, token=signal.token))


def _decide(state: State, decision: say.Decision) -> State:
    if decision.sent_at and (open_ask := state.ask(decision.id)):
        state = _expire(state, open_ask, min(decision.sent_at, state.now))
    if not (ask := state.ask(decision.id)):
        if how := dict(state.settled).get(decision.id):
            return _refuse(state, decision, f"{decision.id} was already {how}.")
        awaited = ", ".join(ask.pending.id for ask in state.asks) or "nothing"
        return _refuse(state, decision, f"{decision.id} is not pending. The run awaits: {awaited}.")
    if ask.edit:
        return _refuse(state, decision, f"{decision.id} was already approved with other arguments. {UNCHECKED}")
    if isinstance(decision, say.Approval) and ask.pending.kind == "question":
        return _refuse(state, decision, f"{decision.id} is a question: answer or deny it.")
    if isinstance(decision, say.Answer) and ask.pending.kind != "question":
        return _refuse(state, decision, f"{decision.id} is not a question: approve or deny it.")
    if isinstance(decision, say.Approval) and decision.arguments is not None:
        return asks.put(state, replace(ask, edit=decision))
    return _carry_out(state, ask, decision)


def _carry_out(state: State, ask: OpenItem, decision: say.Decision, edited_answer: Any = None) -> State:
    event = _event(decision)
    state = asks.close(state, ask, event)
    if ask.child:
        passed_on = decision.model_copy(update={"id": decision.id.partition(".")[2]})
        return replace(state, outbox=(*state.outbox, Send(run_id=ask.child, signal=passed_on)))
    if ask.pending.kind == "confirmation":
        if event.decision == "denied":
            return answers.reject(state, event.text or "A person did not accept this answer.")
        return answers.accept(state) if event.arguments is None else answers.amend(state, edited_answer)
    slot = calls.slot_of(state, decision.id)
    if event.decision == "answered":
        return calls.finish(state, slot.call, "ok", event.text)
    if event.decision == "denied":
        return calls.finish(state, slot.call, "denied", f"A person denied this call. {event.text}".strip())
    # What runs is what the approver saw or wrote, which a policy may have made differ from the model's own.
    arguments = ask.pending.arguments if event.arguments is None else event.arguments
    call = slot.call.model_copy(update={"arguments": to_json(arguments).decode()})
    return calls.put(state, replace(slot, call=call, approved=True, edited=event.arguments is not None))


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
    call_id = relay.id.partition(".")[0]
    slot = next((slot for slot in state.slots if slot.call.id == call_id and slot.share), None)
    if not slot or slot.child_ended or slot.result or relay.id == call_id:
        return state
    if known := state.ask(relay.id):
        state = asks.close(state, known, Decided(id=relay.id, decision="withdrawn"))
    if not relay.pending:
        return state
    return asks.add(state, OpenItem(pending=relay.pending, key=relay.key, child=children.run_id(state, slot.call)))


def _refuse(state: State, signal: say.Sendable, reason: str) -> State:
    return state.log(SignalRefused(signal=signal.name, reason=clip(reason, REASON_LIMIT), token=signal.token))
