"""What a conversation does about a turn that is over: it retries one that failed, and hears what was undone of one.

A retry is one more turn, which waits in the queue like any message. So it never runs beside another turn, its calls
count toward the same caps, and later turns go on from its answer. If the failed turn is still the last thing in the
transcript, the retry goes on from there. Otherwise the model is given the message again.
"""

from endstop.loop import findings, untrusted
from endstop.loop.groups import Retrying
from endstop.loop.state import State
from endstop.records import signals as say
from endstop.records.data import replace
from endstop.records.messages import UserMessage, without_last_replies
from endstop.records.spec import Resumption, RunInput
from endstop.records.transcript import Transcript


def needs_newer_version(state: State, fact: object) -> bool:
    """Whether this is one of our signals, for a conversation that is between turns on a version that lacks them."""
    is_ours = isinstance(fact, say.Received) and fact.name in (say.RetryTurn.name, say.Undone.name)
    return is_ours and state.stage == "idle" and not state.rules.retries_turns


def note_undone(state: State, news: say.Undone) -> State:
    names = (*state.chat.undone_by_hand, news.effect)[-state.rules.most_undone_named :]
    return untrusted.note(state, news.untrusted).with_(replace(state.chat, undone_by_hand=names))


def before_turn(state: State, message: say.ChatMessage) -> State:
    """News of an undo goes in ahead of the turn, so that it stays whatever becomes of the turn's message."""
    if names := state.chat.undone_by_hand:
        state = state.tell(state.words.undone_by_hand.format(names=", ".join(names)))
        state = state.with_(replace(state.chat, undone_by_hand=()))
    if not isinstance(message, say.RetryTurn):
        return state
    failed = message.failed
    retrying = Retrying(
        failed=failed, has_later_turns=state.chat.began_after != failed.after, request_before=state.request
    )
    resumes = Resumption(run_id=state.run.id, path=state.team.path, after=failed.after, message_id=failed.message_id)
    own = {"resumes": resumes, "changes": message.changes, "second_try": message.second_try}
    request = state.request.model_copy(update=own)
    return replace(state, request=request).with_(replace(state.chat, retrying=retrying))


def after_turn(state: State) -> State:
    return replace(state, request=lasting_request(state)).with_(replace(state.chat, retrying=None))


def lasting_request(state: State) -> RunInput:
    """What the next message falls back on. A retry has the rights of an old message, which must not outlive it."""
    return state.chat.retrying.request_before if state.chat.retrying else state.request


def give_task(state: State, retrying: Retrying, task: UserMessage) -> State:
    """Make the transcript ready for a retry's first model call."""
    failed, messages = retrying.failed, state.transcript.messages
    if failed.is_in_transcript and not retrying.has_later_turns:
        kept = list(messages) if failed.was_answered else without_last_replies(messages)
        state = replace(state, transcript=Transcript().add(*kept)) if len(kept) < len(messages) else state
        state = state.add(*(each for each in failed.steering if each not in kept))
        state, notes = findings.take_up(state, failed.gathered), [failed.calls_of_sub_agents]
    else:
        # A turn that ended before it was set up may have left its message at the very end.
        state = state.add(*(() if messages[-1:] == (task,) else (task,)), *failed.steering)
        again = state.words.answered_before if failed.was_answered else state.words.asked_before
        notes = [again if retrying.has_later_turns else "", failed.all_calls]
    for note in filter(None, [*notes, failed.more_calls]):
        state = state.tell(note)
    return untrusted.note(state, failed.untrusted)
