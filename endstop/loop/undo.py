"""Undoing a run's effects. That is a run of its own, with no model, whose id nothing else can take.

What one attempt leaves, a later one can take up: see `runs/reading/undos.py`.
"""

from endstop.loop import untrusted
from endstop.loop.groups import Candidate
from endstop.loop.state import State
from endstop.records.data import replace
from endstop.records.effects import OtherRun, Undoable, quote
from endstop.records.errors import AgentInternalError
from endstop.records.events import UndoEnded, UndoStarted
from endstop.records.ids import undo_id
from endstop.records.inheriting import as_attempt, undo_request
from endstop.records.outcomes import Lost, Misconfigured, Reverted, ToUndo, Undid, Unstarted
from endstop.records.signals import Undone
from endstop.records.spec import UndoTarget
from endstop.records.steps import ListRestOfUndo, ListUndo, RunUndo, Send, UndoCall


def of_this_run(state: State) -> RunUndo:
    """The duty of a run, or of a conversation's turn, that has ended in an error."""
    return _of(state, UndoTarget(run_id=state.run.id, after=state.chat.began_after), state.request.agent)


def news_step(state: State) -> Send | None:
    """A conversation hears of each effect before the next is undone, so that an undo which is cut off has told all."""
    return state.people.outbox[0] if state.kind == "undo" and state.people.outbox and not state.lanes else None


def next_step(state: State) -> ListUndo | UndoCall | RunUndo | Send | None:
    if news := news_step(state):
        return news
    if state.lanes or state.people.paused or not (target := state.request.undo):
        return None
    match state.undoing.to_undo:
        case (Undoable() as effect, *_):
            return UndoCall(run=state.run.model_copy(update={"id": target.run_id, "key": effect.key}), effect=effect)
        case (OtherRun() as other, *_):
            return _of(state, UndoTarget(run_id=other.run_id, after=other.after), other.agent, other.attempt)
        case _ if state.request.undo_attempt > 1 or state.request.retries_failed:
            return ListRestOfUndo(
                run=state.run,
                target=target,
                before=state.undoing.undo_before,
                attempt=state.request.undo_attempt,
                retries_failed=state.request.retries_failed,
            )
        case _:
            return ListUndo(run=state.run, target=target, before=state.undoing.undo_before)


def listed(state: State, outcome: ToUndo | Misconfigured | Lost | Unstarted) -> State:
    if not isinstance(outcome, ToUndo):
        reason = outcome.message if isinstance(outcome, Misconfigured) else outcome.reason
        return state.end(AgentInternalError(message=state.brief(state.words.not_listed.format(reason=reason))))
    spec = state.spec.model_copy(update={"tuning": outcome.tuning})
    run = state.run.model_copy(update={"ancestors": outcome.ancestors})
    state = replace(state, spec=spec, run=run).warn(*outcome.warnings)
    if not outcome.items:
        return replace(state, candidate=Candidate(value=state.words.undo_over, call=None, accepted=True)).end(None)
    return state.with_(replace(state.undoing, to_undo=outcome.items, undo_before=outcome.items[-1].cursor))


def started(state: State, step: UndoCall) -> State:
    return state.log(UndoStarted(call_id=step.effect.call.id, tool=step.effect.call.name))


def ended(state: State, step: UndoCall, outcome: Reverted | Lost | Unstarted) -> State:
    """A tool's `undo` is called once, like the tool itself. Whatever becomes of it, the next one follows."""
    call, words = step.effect.call, state.words
    if isinstance(outcome, Lost):
        outcome = Reverted(state="undo_failed", detail=f"{outcome.reason} {words.undo_may_have_run}", may_have_run=True)
    elif isinstance(outcome, Unstarted):
        outcome = Reverted(state="undo_failed", detail=outcome.reason, may_have_run=False)
    event = UndoEnded(call_id=call.id, tool=call.name, state=outcome.state, detail=outcome.detail)
    if state.rules.finishes_undos:
        event = event.model_copy(update={"may_have_run": outcome.may_have_run})
    state = state.log(event)
    state = state.with_(replace(state.undoing, to_undo=state.undoing.to_undo[1:]))
    name = words.effect.format(tool=call.name, id=call.id, run=step.run.id)
    if outcome.state == "undone":
        return _note(state, Undid(undone=(name,), quoted=(quote(call.name, call.arguments),)))
    return state.warn(words.not_undone.format(effect=name, reason=outcome.detail))


def other_ended(state: State, outcome: Undid | Lost | Unstarted) -> State:
    """Another run's undo is over: this run's own, if that is its duty, or else a part of the one that it is."""
    if isinstance(outcome, Undid):
        state = _note(state.warn(*outcome.warnings), outcome)
    else:
        state = state.warn(state.words.undo_cut_off.format(reason=outcome.reason))
    if state.kind == "undo" or not state.ending:
        return state.with_(replace(state.undoing, to_undo=state.undoing.to_undo[1:]))
    return replace(state, ending=replace(state.ending, duties=tuple(d for d in state.ending.duties if d != "undo")))


def _of(state: State, target: UndoTarget, agent: str, attempt: int = 1) -> RunUndo:
    request = undo_request(state.request, target, agent=agent, task=state.words.undo_task, context=state.run.context)
    attempt = attempt if state.rules.finishes_undos else 1
    request = as_attempt(request, attempt, retry_failed=state.request.retries_failed)
    return RunUndo(run_id=undo_id(target.run_id, target.after, attempt), request=request)


def _note(state: State, undid: Undid) -> State:
    """A result names a call by its id. A model never sees those, so it is told the arguments."""
    most, quoted = state.rules.most_undone_named, undid.quoted or undid.undone
    if (target := state.request.undo) and target.tells_conversation and state.rules.retries_turns:
        news = (Send(run_id=target.run_id, signal=Undone(effect=each, untrusted=undid.untrusted)) for each in quoted)
        state = state.with_(replace(state.people, outbox=(*state.people.outbox, *news)))
    if state.kind == "conversation" and state.rules.quotes_undone_calls:
        state = untrusted.note(state, undid.untrusted).with_(replace(state.undoing, undone_quoted=quoted[:most]))
    return state.with_(replace(state.undoing, undone=(*state.undoing.undone, *undid.undone)[:most]))
