"""The list of what a run awaits from people. A sub-agent keeps its parent's list in step with its own."""

from typing import Any

from endstop.loop.groups import OpenItem
from endstop.loop.state import State
from endstop.records.budget import Duration, seconds
from endstop.records.data import replace
from endstop.records.events import Asked, Decided, SignalRefused
from endstop.records.ids import item_id, nested_id
from endstop.records.outcomes import NeedsPerson
from endstop.records.result import Pending
from endstop.records.signals import Decision, Delivery, Relay, decision_of
from endstop.records.steps import CheckEdit, Send


def next_step(state: State) -> Send | CheckEdit | None:
    if state.people.outbox and "send" not in state.lanes:
        return state.people.outbox[0]
    for item in state.people.asks:
        if item.edit and item.edit.arguments is not None and "edit" not in state.lanes:
            return CheckEdit(
                id=item.pending.id,
                key=item.key,
                tool=item.pending.tool,
                arguments=item.to_run(item.edit.arguments),
                terminal=item.pending.kind == "confirmation",
                run=state.run if state.rules.checks_edits_in_context else None,
                stored=item.run_with if state.rules.edits_keep_unset and item.pending.kind == "approval" else None,
            )
    return None


def new_id(state: State, call_id: str, tool: str, arguments: dict[str, Any]) -> str:
    """The uid tells apart runs that reuse an id, and the cursor two askings in one run.

    A reset in Temporal repeats both, and may then lead to another call. So what is asked goes into the id too.
    """
    if not state.rules.names_askings:
        return call_id
    return item_id(call_id, (state.run.uid, state.journal.cursor, tool, arguments))


def open(state: State, call_id: str, tool: str, need: NeedsPerson, timeout: float | None = None) -> State:
    pending = Pending(
        id=new_id(state, call_id, tool, need.arguments),
        kind=need.kind,
        agent=state.run.agent,
        tool=tool,
        arguments=need.arguments,
        reason=need.reason,
        untrusted=need.untrusted,
    )
    return open_item(state, pending, timeout, run_with=need.run_with, seal=need.seal)


def open_item(state: State, pending: Pending, timeout: Duration | None, **fields: Any) -> State:
    expires_at = state.now + seconds(timeout) if timeout else None
    return add(state, OpenItem(pending=pending, key=state.run.key, expires_at=expires_at, **fields))


def add(state: State, item: OpenItem) -> State:
    item = replace(item, asked_at=state.now)
    if state.rules.decisions_stand:
        item = replace(item, pending=item.shown)
    state = state.with_(replace(state.people, asks=(*state.people.asks, item))).log(Asked(pending=item.pending))
    return _relay(state, item, still_open=True)


def put(state: State, item: OpenItem) -> State:
    items = tuple(item if old.pending.id == item.pending.id else old for old in state.people.asks)
    return state.with_(replace(state.people, asks=items))


def close(state: State, item: OpenItem, event: Decided) -> State:
    rules, words = state.rules, state.words
    how = how_settled(state, event)
    if item.edit and event.decision == "withdrawn":
        reason = words.edit_withdrawn.format(id=event.id)
        state = state.log(SignalRefused(signal=item.edit.name, reason=reason, token=item.edit.token))
    elif item.proposal and item.proposal != event and not item.from_child:
        loser, reason = decision_of(item.proposal), state.brief(words.already_settled.format(id=event.id, how=how))
        state = state.log(SignalRefused(signal=loser.name, reason=reason, token=loser.token))
    people = replace(
        state.people,
        asks=tuple(other for other in state.people.asks if other.pending.id != event.id),
        settled=(*state.people.settled, (event.id, how[: rules.largest_name]))[-rules.most_settled :],
    )
    state = state.log(event).with_(people)
    parent_knows = defers(state) and event.decision != "withdrawn"
    return state if parent_knows else _relay(state, item, still_open=False)


def how_settled(state: State, event: Decided) -> str:
    return state.words.settled_by.format(decision=event.decision, by=event.by) if event.by else event.decision


def defers(state: State) -> bool:
    """Whether this run leaves it to the runs above it to settle its items: see `decisions.py`."""
    parent = state.request.parent
    return bool(parent and parent.settles_items and state.rules.decisions_stand)


def propose(state: State, event: Decided) -> State:
    parent = state.request.parent
    assert parent
    return send(state, parent.run_id, Relay(id=nested_id(parent.call_id, event.id), proposal=event))


def send(state: State, run_id: str, signal: Decision | Relay | Delivery) -> State:
    return state.with_(replace(state.people, outbox=(*state.people.outbox, Send(run_id=run_id, signal=signal))))


def withdraw(state: State, *, child: str | None = None) -> State:
    """Close, undecided, what one sub-agent awaits, or else everything."""
    for item in state.people.asks:
        if child in (None, item.child):
            state = close(state, item, Decided(id=item.pending.id, decision="withdrawn"))
    return state


def _relay(state: State, item: OpenItem, *, still_open: bool) -> State:
    if not (parent := state.request.parent):
        return state
    id = nested_id(parent.call_id, item.pending.id)
    pending = item.pending.model_copy(update={"id": id}) if still_open else None
    return send(state, parent.run_id, Relay(id=id, pending=pending, key=item.key, defers=defers(state)))
