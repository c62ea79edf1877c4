"""What a run does when a quota holds a model call back. `endstop/quotas/` has the quotas themselves.

    why            what the run does                                                        working time
    no room        It sends the call again, which keeps its place, for as long as it takes. yes
    no database    The same, for as long as it would wait for a provider. Then it ends.     yes
    spent          It ends, or it waits for the next period or for a `QuotaChanged`.        no

None of these is counted as a call or a failure, or says anything of the model or the request. So none leads to a
fallback or a trial, and a summary isn't done without. A sub-agent has the labels of the runs above it, so a quota that
ends it refuses their next calls too.
"""

from endstop.loop import asks, failures, guards, outages, rulings
from endstop.loop.groups import Doubts
from endstop.loop.slots import ChildRunning, is_idle
from endstop.loop.state import State
from endstop.records.data import replace
from endstop.records.errors import AgentError, AgentInternalError
from endstop.records.events import ModelFailed
from endstop.records.outcomes import Postponed
from endstop.records.signals import Relay
from endstop.records.steps import CallModel, Summarise


def take(state: State, step: CallModel | Summarise, outcome: Postponed) -> State:
    hold, rules, before = outcome.quota, state.rules, state.retries
    assert hold and step.patience
    if not (isinstance(step, CallModel) and step.trial):
        state = guards.count_model_calls(state, -1)
    event = ModelFailed(model=step.model, kind="transient", message=state.words.not_sent.format(reason=outcome.reason))
    away_for = before.database_away_for + outcome.waited if hold.cause == "database" else 0
    retries = replace(before, queued_since=step.patience.since, database_away_for=away_for, is_woken=False)
    # Nothing was heard of the provider meanwhile, so an outage of that begins anew.
    state = state.with_(replace(retries, outage_since=None, backoff=0, backoff_cause=""))
    if state.ending:
        return state.log(event)
    if hold.error and not hold.waits:
        return _end(state, event, hold.error)
    if hold.cause == "database" and away_for >= outages.for_database(state):
        return _end(state, event, AgentInternalError(message=state.words.no_database.format(waited=away_for)))
    if not hold.error:
        pause = rules.shortest_retry_after
        if (
            outcome.waited < (step.patience.for_quota or 0) and hold.cause == "no_room"
        ):  # Its worker had no room for it.
            pause = max((state.now - step.patience.since) * rules.look_share, rules.crowded_pause)
        return failures.retry(state, event, round(min(pause, rules.longest_crowded_pause) * failures.stretch(state), 3))
    # All the runs of a fleet may be waiting for the same midnight.
    until_reset = max(hold.error.resets_at.timestamp() - state.now, 0) + rules.quota_spread * failures.jitter(state)
    delay = 0 if before.is_woken else round(min(max(until_reset, rules.first_backoff), rules.longest_quota_wait), 3)
    state, at = state.log(event.model_copy(update={"retry_in": delay})), state.now + delay if delay else None
    awaited = state.words.waiting_for.format(model=step.model, cause=event.message)
    return state.with_(replace(state.retries, retry_at=at, lacks_money_until=at, waiting_for=awaited))


def wake(state: State) -> State:
    """The signal may overtake the outcome of the call that is about to be told to wait."""
    if state.lacks_money:
        return state.with_(replace(state.retries, retry_at=None))
    return state.with_(replace(state.retries, is_woken=True)) if "main" in state.lanes else state


def awaited(state: State) -> str:
    """What the run waits for, if it does nothing else and it or a sub-agent lacks money."""
    if state.ending:
        return ""
    if state.lacks_money:
        return state.retries.waiting_for or ""
    below = [slot.quota_wait for slot in state.slots if isinstance(slot, ChildRunning) and slot.quota_wait]
    return below[0] if below and is_idle(state.slots, rulings.held_back(state)) else ""


def tell_parent(state: State) -> State:
    """So that the parent can show the wait, and stop its clock. One that doesn't settle items is too old for that."""
    parent = state.request.parent
    if not (parent and parent.settles_items) or (news := awaited(state)) == state.mail.told_of_quota:
        return state
    state = state.with_(replace(state.mail, told_of_quota=news))
    return asks.send(state, parent.run_id, Relay(id=parent.call_id, quota_wait=news))


def _end(state: State, event: ModelFailed, error: AgentError) -> State:
    """A search for what a provider refused is dropped, and sets nothing aside."""
    return (
        state.log(event.model_copy(update={"kind": "permanent"})).with_(Doubts(trials=state.doubts.trials)).end(error)
    )
