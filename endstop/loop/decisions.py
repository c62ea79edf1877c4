"""How an item is settled: by a person's decision, or by its time running out.

A sub-agent's item is open in several runs at once: in the one that asked, and in each run above it. A decision may be
sent to any of them, and they take their signals in no common order. So only the topmost run settles an item, and the
runs below it *defer*:

    1. A run that defers passes a decision up as a *proposal*, and holds it until it hears back.
    2. The topmost run takes the first decision that it can. It sends that down as the *verdict*, or else a *refusal*.
    3. The run that asked has the timer, and only proposes that the item has expired.

A run takes in the signals that waited for a worker before it looks at the clock, and its proposals go up in order. So
a decision that was sent in time, to any of these runs, reaches the top before the expiry does.

Runs of versions 1 and 2 neither defer nor take proposals. To or from such a run, a decision goes down as it came.
"""

from typing import Any

from pydantic_core import to_json

from endstop.loop import answers, approvals, asks, calls, children, funding, raising
from endstop.loop.groups import OpenItem
from endstop.loop.slots import ChildRunning, Open
from endstop.loop.state import State
from endstop.records import signals as say
from endstop.records.data import replace
from endstop.records.events import Decided, SignalRefused
from endstop.records.ids import inner_id, names_one_asking
from endstop.records.outcomes import Invalid, Lost, Unstarted, Valid
from endstop.records.steps import CheckEdit


def receive(state: State, decision: say.Decision, *, from_child: bool = False) -> State:
    item = state.open_item(decision.id)
    is_late = bool(item and decision.sent_at and _is_due(item, min(decision.sent_at, state.now)))
    if item and is_late and not (item.child or asks.defers(state)):
        state, item = _expire(state, item), None
    if not item:
        return _refuse(state, decision, _why_not_open(state, decision.id))
    if fault := _fault(state, item, decision, is_late):
        return _refuse(state, decision, fault, item.child if from_child else None)
    if asks.defers(state):
        held = replace(item, proposal=decision.event, from_child=from_child)
        return asks.propose(asks.put(state, held), decision.event)
    if isinstance(decision, say.Approval) and _needs_check(item, decision):
        return asks.put(state, replace(item, edit=decision, from_child=from_child))
    return _carry_out(state, item, decision)


def expire(state: State) -> State:
    for item in state.people.asks:
        if not item.child and _is_due(item, state.now) and not item.is_overdue:
            state = _time_is_up(state, item)
    return state


def alarms(state: State) -> list[float | None]:
    return [item.expires_at for item in state.people.asks if not (item.edit or item.child or item.is_overdue)]


def edit_checked(state: State, step: CheckEdit, outcome: Valid | Invalid | Lost | Unstarted) -> State:
    """An edit that doesn't validate is refused, and its item stays open for another decision."""
    item = state.open_item(step.id)
    if not item or not (edit := item.edit):
        return state
    if isinstance(outcome, Valid):
        return _carry_out(state, item, edit, outcome.value)
    reason = state.words.edit_invalid.format(reason=outcome.errors if isinstance(outcome, Invalid) else outcome.reason)
    state = _refuse(state, edit, reason, item.child if item.from_child else None)
    item = replace(item, edit=None)
    if state.rules.decisions_stand:  # With no worker up, its sender has long stopped waiting for this.
        item = replace(item, pending=item.pending.model_copy(update={"refusal": state.brief(reason)}))
    if asks.defers(state):
        return _ask_anew(state, item, edit.event, reason)
    return _expire(state, item) if item.is_overdue else asks.put(state, item)


def from_parent(state: State, relay: say.Relay) -> State:
    """Take in a verdict or a refusal. If the item was withdrawn meanwhile, `approvals.py` has the parent find out."""
    if not (item := state.open_item(relay.id)):
        return state
    if refusal := relay.refusal:
        state = asks.put(state, replace(item, proposal=None))
        return _log_refusal(state, refusal, relay.id, item.child if item.from_child else None)
    assert relay.verdict
    verdict = relay.verdict.model_copy(update={"id": relay.id})
    if verdict.decision == "expired":
        return _expire(state, item)
    decision = say.decision_of(verdict)
    if isinstance(decision, say.Approval) and _needs_check(item, decision) and not item.child:
        return asks.put(state, replace(item, edit=decision))  # Only here is it known just what will be validated.
    return _carry_out(state, item, decision)


def from_child(state: State, slot: ChildRunning, relay: say.Relay) -> State:
    """Take in what a sub-agent says of one of its items."""
    known = next((item for item in state.people.asks if (item.relayed_as or item.pending.id) == relay.id), None)
    if relay.unused is not None:
        return approvals.told_unused(state, relay.id, relay.unused)
    if proposal := relay.proposal:
        if not known:  # It has been settled, and the verdict is on its way down.
            return state
        if proposal.decision == "expired":
            return _time_is_up(state, known)
        return receive(state, say.decision_of(proposal.model_copy(update={"id": relay.id})), from_child=True)
    if known:
        state = asks.close(state, known, Decided(id=known.pending.id, decision="withdrawn"))
    if not (pending := relay.pending):
        return state
    item = OpenItem(pending=pending, key=relay.key, child=children.run_id(state, slot.call), child_defers=relay.defers)
    if relay.defers and pending.expires_at:
        item = replace(item, expires_at=pending.expires_at.timestamp())
    if state.rules.names_askings and not names_one_asking(relay.id):
        id = asks.new_id(state, relay.id, pending.tool, pending.arguments)
        item = replace(item, pending=pending.model_copy(update={"id": id}), relayed_as=relay.id)
    return asks.add(state, item)


def _needs_check(item: OpenItem, approval: say.Approval) -> bool:
    """Whether a worker must validate an edit. New limits take no user's code, so `_fault` has checked those."""
    return approval.arguments is not None and item.pending.kind != "budget"


def _is_due(item: OpenItem, now: float) -> bool:
    return item.expires_at is not None and item.expires_at <= now and not item.edit


def _why_not_open(state: State, id: str) -> str:
    if how := dict(state.people.settled).get(id):
        return state.words.already_settled.format(id=id, how=how)
    awaited = ", ".join(item.pending.id for item in state.people.asks) or state.words.nothing
    return state.words.not_pending.format(id=id, awaited=awaited)


def _fault(state: State, item: OpenItem, decision: say.Decision, is_late: bool) -> str | None:
    words, id = state.words, decision.id
    if item.edit:
        return words.edit_waits.format(id=id)
    if item.proposal:
        return words.decision_waits.format(id=id, how=asks.how_settled(state, item.proposal))
    if is_late:  # It stays open, since a decision that was in time may be waiting in another of its runs.
        return words.already_settled.format(id=id, how="expired")
    if isinstance(decision, say.Approval) and item.pending.kind == "question":
        return words.is_question.format(id=id)
    if isinstance(decision, say.Answer) and item.pending.kind != "question":
        return words.is_no_question.format(id=id)
    if isinstance(decision, say.Approval) and item.pending.kind == "budget" and decision.arguments is not None:
        fault = raising.fault(words, item.pending, decision.arguments)
        return fault and words.edit_invalid.format(reason=fault)
    return None


def _time_is_up(state: State, item: OpenItem) -> State:
    """An edit that was made in time is still checked, and the item expires only if that is refused."""
    if not (asks.defers(state) or item.edit):
        return _expire(state, item)
    state = asks.put(state, replace(item, is_overdue=True))
    return asks.propose(state, Decided(id=item.pending.id, decision="expired")) if asks.defers(state) else state


def _expire(state: State, item: OpenItem) -> State:
    state = asks.close(state, item, event := Decided(id=item.pending.id, decision="expired"))
    if item.child:
        return asks.send(state, item.child, say.Relay(id=inner_id(event.id), verdict=event))
    if item.pending.kind == "budget":
        return funding.decided(state, item, event)
    return calls.finish(state, calls.slot_of(state, item.pending.call_id).call, "denied", state.words.expired)


def _carry_out(state: State, item: OpenItem, decision: say.Decision, checked_edit: Any = None) -> State:
    event = decision.event
    state = approvals.note(asks.close(state, item, event), item, event)
    if item.child:
        id = inner_id(item.relayed_as or event.id)
        passed_on = say.Relay(id=id, verdict=event) if item.child_defers else decision.model_copy(update={"id": id})
        return asks.send(state, item.child, passed_on)
    if item.pending.kind == "budget":
        return funding.decided(state, item, event)
    if item.pending.kind == "confirmation":
        if event.decision == "denied":
            return answers.reject(state, event.text or state.words.not_confirmed)
        return answers.accept(state) if event.arguments is None else answers.amend(state, checked_edit)
    slot = calls.slot_of(state, item.pending.call_id)
    if event.decision == "answered":
        return calls.finish(state, slot.call, "ok", event.text)
    if event.decision == "denied":
        return calls.finish(state, slot.call, "denied", state.words.denied.format(reason=event.text).strip())
    # What runs is what the approver saw or wrote, which a policy may have made differ from the model's own.
    assert isinstance(slot, Open)
    is_respelt = state.rules.edits_keep_unset and isinstance(checked_edit, dict)
    arguments = checked_edit if is_respelt else item.to_run(event.arguments)
    call = slot.call.model_copy(update={"arguments": to_json(arguments).decode()})
    is_edit = event.arguments is not None
    edited = is_edit or (slot.edited and bool(item.seal))  # An edit may be shown once more, as it will run.
    return calls.put(state, replace(slot, call=call, approved=True, edited=edited, seal="" if is_edit else item.seal))


def _ask_anew(state: State, item: OpenItem, verdict: Decided, reason: str) -> State:
    """The runs above have settled this item with an edit that isn't valid here, so it can't simply stay open."""
    closed = replace(item, proposal=None) if item.proposal == verdict else item
    state = approvals.tell_parent(state, verdict.id, reason)
    state = asks.close(state, closed, Decided(id=verdict.id, decision="withdrawn"))
    pending = item.pending
    pending = pending.model_copy(update={"id": asks.new_id(state, pending.call_id, pending.tool, pending.arguments)})
    return asks.add(state, replace(item, pending=pending, proposal=None, is_overdue=False))


def _refuse(state: State, decision: say.Decision, reason: str, proposer: str | None = None) -> State:
    refusal = SignalRefused(signal=decision.name, reason=state.brief(reason), token=decision.token)
    return _log_refusal(state, refusal, decision.id, proposer)


def _log_refusal(state: State, refusal: SignalRefused, id: str, proposer: str | None) -> State:
    """If a sub-agent proposed the decision, its sender looks for the refusal in that run's journal."""
    state = state.log(refusal)
    return asks.send(state, proposer, say.Relay(id=inner_id(id), refusal=refusal)) if proposer else state
