"""Beginning a run or a turn so that its first request repeats as much as it can of the last one before it.

A provider's cache holds only while requests begin alike. Within a turn they do, since messages and notes are only
added. Two things would spoil that between turns. What memory recalls differs for each task, so after earlier turns it
is a note before the task, and no part of the instructions. And signed thinking has to go once what it followed has
changed, so each reply records what that was, and only those whose prefix is gone lose theirs.
"""

from endstop.loop import strictness
from endstop.loop.state import State
from endstop.records.data import digest, replace
from endstop.records.messages import Message, Turn
from endstop.records.transcript import RECALLED, Note, Transcript, mark_stale


def with_prefix(state: State, turn: Turn) -> Turn:
    """A reply that follows a note records nothing, since no later turn has that note."""
    if not (state.rules.keeps_prefixes and turn.native) or state.notes:
        return turn
    native = turn.native.model_copy(update={"follows": _digest(state, state.spec.system)})
    return turn.model_copy(update={"native": native})


def begin_turn(state: State) -> State:
    """Once the task is in the transcript."""
    if not state.rules.keeps_prefixes or not any(isinstance(each, Turn) for each in state.transcript.messages):
        return state
    spec, messages, system = state.spec, state.transcript.messages, state.spec.system
    if spec.recalled and (task := state.transcript.task_index):
        # The spec has the text, so the steps don't carry it.
        state, system = replace(state, notes=(Note(level=RECALLED, text="", position=task),)), spec.without_recalled
    now = _digest(state, system)
    if not any(_has_lost_prefix(each, now) for each in messages):
        return state
    kept = (mark_stale([each])[0] if _has_lost_prefix(each, now) else each for each in messages)
    return replace(state, transcript=Transcript().add(*kept))


def _has_lost_prefix(message: Message, now: str) -> bool:
    native = message.native if isinstance(message, Turn) else None
    return native is not None and not native.stale and native.follows != now


def _digest(state: State, system: str) -> str:
    """Of all that a request has before its messages."""
    spec, settings = state.spec, state.spec.settings
    is_strict = settings.strict and not strictness.is_off(state)
    tools = (spec.tools, spec.terminals, settings.web_search)
    return digest((system, tools, settings.protocol, settings.model_settings, is_strict))
