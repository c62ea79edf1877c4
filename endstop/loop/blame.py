"""What a run does about a request that no model took, before it gives up: search for the cause, and remove it.

The fallbacks come first, since one that takes the request loses nothing. `trials.py` has the search, and
`setting_aside.py` changes the transcript. Trials are paid for like any call, but aren't counted in `max_llm_calls`.
Nor is the refused call, if something was removed for it: the transcript holds only so much, so that has an end.
"""

from http import HTTPStatus
from typing import assert_never

from endstop.loop import compaction, guards, limits, setting_aside, trials
from endstop.loop.groups import Doubts, Retries, TurnedDown
from endstop.loop.state import State
from endstop.records.data import replace
from endstop.records.errors import AgentError
from endstop.records.events import FellBack, TrialEnded
from endstop.records.outcomes import Failed, Lost, Postponed, Replied, Unstarted, usage_of
from endstop.records.steps import CallModel, Trial
from endstop.records.transcript import RECALLED

# These speak of the caller, whatever it sent.
OF_THE_ACCOUNT = (HTTPStatus.UNAUTHORIZED, HTTPStatus.PAYMENT_REQUIRED)


def may_be_of_request(failed: Failed) -> bool:
    """Whether the provider might have answered another request."""
    return failed.status not in OF_THE_ACCOUNT if failed.kind == "permanent" else failed.may_be_refusal


def note(state: State, error: AgentError, failed: Failed | None = None) -> State:
    """Remember that this model didn't take the request. With nothing `failed`, it declined in a reply."""
    if not state.rules.sets_aside or (failed and not may_be_of_request(failed)):
        return state
    if not (compaction.has_past_or_future(state) or (failed and state.transcript.file_tokens)):
        return state  # A plain run's text is all needed for its one task, so no finding would help.
    turned_down = TurnedDown(
        fallback=state.retries.fallbacks_used,
        error=error,
        way="declined" if not failed else "permanent" if failed.kind == "permanent" else "transient",
        status=failed.status if failed else None,
    )
    return state.with_(replace(state.doubts, turned_down=(*state.doubts.turned_down, turned_down)))


def give_up(state: State, error: AgentError) -> State:
    """End with `error`, unless a search may yet find what a model refused."""
    doubts = state.doubts
    if state.ending or not doubts.turned_down or doubts.trials >= state.rules.most_trials:
        return state.with_(Doubts(trials=doubts.trials)).end(error)
    searching = Doubts(turned_down=doubts.turned_down, giving_up_with=error, trials=doubts.trials)
    return state.with_(searching, Retries(fallbacks_used=state.retries.fallbacks_used))


def as_trial(state: State, step: CallModel) -> CallModel:
    """The search's next request, in place of the model call `step`."""
    trial = trials.progress(_case(state), state.doubts.verdicts)
    assert isinstance(trial, Trial)
    # Thinking is signed over the notes that came before it. Without its note, a memory would change the instructions.
    notes = tuple(each for each in step.notes if each.position <= trial.end or each.level == RECALLED)
    notes = () if trial.is_alone or not trial.end else notes
    changes = {"model": _model(state), "trial": trial, "notes": notes, "must_send": True, "without_strict": True}
    return step.model_copy(update=changes)


def trial_ended(state: State, step: CallModel, outcome: Replied | Failed | Postponed | Lost | Unstarted) -> State:
    usage = usage_of(outcome)
    was_taken = _verdict(state, outcome)
    state = guards.charge(state, usage).log(TrialEnded(model=step.model, was_taken=was_taken, usage=usage))
    if state.ending:
        return state
    doubts = replace(state.doubts, trials=state.doubts.trials + 1)
    if was_taken is not None:
        state = state.with_(replace(doubts, verdicts=(*doubts.verdicts, was_taken), unclear=0))
        found = trials.progress(_case(state), state.doubts.verdicts)
        if not isinstance(found, Trial):
            return (found and _act_on(state, found)) or _try_earlier_model(state)
    elif doubts.unclear + 1 < state.rules.most_unclear_trials:
        asked = outcome.retry_after if isinstance(outcome, Failed) else None
        delay = min(asked or state.rules.first_backoff * 2**doubts.unclear, state.rules.longest_backoff)
        state = state.with_(
            replace(doubts, unclear=doubts.unclear + 1), replace(state.retries, retry_at=state.now + delay)
        )
    else:
        return _without_finding(state.with_(doubts))
    return state if doubts.trials < state.rules.most_trials else _without_finding(state)


def _verdict(state: State, outcome: Replied | Failed | Postponed | Lost | Unstarted) -> bool | None:
    """Whether the provider took a trial. None if its answer says nothing of what it was sent."""
    doubts, cause = state.doubts, state.doubts.turned_down[-1]
    if isinstance(outcome, Replied):
        return not (cause.way == "declined" and outcome.reply.stop == "refused")
    if not isinstance(outcome, Failed):
        return None
    if outcome.kind in ("permanent", "overflow"):
        return False if outcome.status not in OF_THE_ACCOUNT else None
    if cause.way != "transient":
        return None
    if not doubts.verdicts:  # Even an empty request fails, so this is the outage that it seemed to be.
        return False
    is_as_before = outcome.may_be_refusal and outcome.status == cause.status
    return False if is_as_before and doubts.unclear + 1 == state.rules.most_unclear_trials else None


def _act_on(state: State, found: trials.Finding) -> State | None:
    """The run as it goes on or ends for this finding. None if nothing can be done about it."""
    cause, model = state.doubts.turned_down[-1], _model(state)
    mended: State | None
    match found:
        case trials.BadMessage(at):
            # To ask again with other results would be to work around the model's refusal.
            is_of_this_turn = cause.way == "declined" and setting_aside.is_work_of_this_turn(state, at)
            at = state.transcript.task_index if is_of_this_turn else at
            mended = setting_aside.refused_message(state, at, model, cause.error)
        case trials.BadSentence(at, start, end):
            mended = setting_aside.refused_sentence(state, at, start, end, model)
        case trials.BadFiles(ids, for_room):
            mended = setting_aside.refused_files(state, ids, model, cause.error, for_room=for_room)
        case trials.TooLarge():
            mended = state.with_(replace(state.window, overflowed=True))
        case trials.Passed():
            mended = state if guards.will_be_read(state) or limits.lacking(state, limits.used(state)) else None
        case _:
            assert_never(found)
    if not mended:
        return None
    mended = mended.with_(Doubts(trials=state.doubts.trials))
    if mended.ending:
        return mended
    if cause.way != "declined" and not isinstance(found, trials.Passed):
        mended = guards.count_model_calls(mended, -1)
    if model == state.model:
        return mended
    going_back = mended.with_(Retries(fallbacks_used=cause.fallback), replace(mended.window, measured=None))
    return going_back.log(FellBack(model=model))


def _without_finding(state: State) -> State:
    """A model declines for what it reads, so with no better knowledge that is taken to be the message."""
    if (cause := state.doubts.turned_down[-1]).way == "declined":
        return setting_aside.blame_task(state.with_(Doubts()), cause.error)
    return _try_earlier_model(state)


def _try_earlier_model(state: State) -> State:
    doubts = state.doubts
    assert doubts.giving_up_with
    return give_up(state.with_(replace(doubts, turned_down=doubts.turned_down[:-1])), doubts.giving_up_with)


def _model(state: State) -> str:
    settings = state.spec.settings
    return (settings.model, *settings.fallbacks)[state.doubts.turned_down[-1].fallback]


def _case(state: State) -> trials.Case:
    way, padding = state.doubts.turned_down[-1].way, int(state.transcript.size * state.rules.padding_share)
    return trials.Case(state.transcript.messages, _model(state), padding, way == "transient", way == "declined")
