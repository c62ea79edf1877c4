"""The list of what a run awaits from people. A sub-agent keeps its parent's list in step with its own."""

from endstop.loop.state import OpenItem, State
from endstop.records.data import replace
from endstop.records.events import Asked, Decided, SignalRefused
from endstop.records.outcomes import NeedsPerson
from endstop.records.result import Pending
from endstop.records.signals import Relay
from endstop.records.steps import CheckEdit, Send

# How many settled items are remembered, to tell a late decision from an unknown one.
MOST_SETTLED = 100


def next_step(state: State) -> Send | CheckEdit | None:
    if state.outbox and "send" not in state.lanes:
        return state.outbox[0]
    for ask in state.asks:
        if ask.edit and ask.edit.arguments is not None and "edit" not in state.lanes:
            return CheckEdit(
                id=ask.pending.id,
                key=ask.key,
                tool=ask.pending.tool,
                arguments=ask.edit.arguments,
                terminal=ask.pending.kind == "confirmation",
            )
    return None


def open(state: State, id: str, tool: str, need: NeedsPerson, timeout: float | None = None) -> State:
    pending = Pending(
        id=id, kind=need.kind, agent=state.run.agent, tool=tool, arguments=need.arguments, reason=need.reason
    )
    expires_at = state.now + timeout if timeout else None
    return add(state, OpenItem(pending=pending, key=state.run.key, expires_at=expires_at))


def add(state: State, ask: OpenItem) -> State:
    state = replace(state, asks=(*state.asks, ask)).log(Asked(pending=ask.pending))
    return _relay(state, ask, still_open=True)


def put(state: State, ask: OpenItem) -> State:
    return replace(state, asks=tuple(ask if old.pending.id == ask.pending.id else old for old in state.asks))


def close(state: State, ask: OpenItem, event: Decided) -> State:
    how = f"{event.decision} by {event.by}" if event.by else event.decision
    if ask.edit and event.decision == "withdrawn":
        reason = f"{event.id} was withdrawn while the arguments were being checked."
        state = state.log(SignalRefused(signal=ask.edit.name, reason=reason, token=ask.edit.token))
    state = replace(
        state.log(event),
        asks=tuple(other for other in state.asks if other.pending.id != event.id),
        settled=(*state.settled, (event.id, how[:200]))[-MOST_SETTLED:],
    )
    return _relay(state, ask, still_open=False)


def withdraw(state: State, *, child: str | None = None) -> State:
    """Close, undecided, what one sub-agent awaits, or else everything."""
    for ask in state.asks:
        if child in (None, ask.child):
            state = close(state, ask, Decided(id=ask.pending.id, decision="withdrawn"))
    return state


def _relay(state: State, ask: OpenItem, *, still_open: bool) -> State:
    if not (parent := state.request.parent):
        return state
    id = f"{parent.call_id}.{ask.pending.id}"
    pending = ask.pending.model_copy(update={"id": id}) if still_open else None
    send = Send(run_id=parent.run_id, signal=Relay(id=id, pending=pending, key=ask.key))
    return replace(state, outbox=(*state.outbox, send))
