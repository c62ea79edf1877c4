"""The watch for a model that keeps making the same calls."""

import json

from endstop.loop.groups import Repeats
from endstop.loop.state import State
from endstop.records.data import digest, replace
from endstop.records.errors import AgentStuckError
from endstop.records.messages import Call


def note(state: State, call: Call) -> State:
    tool = state.spec.tool(call.name)
    if not state.spec.settings.detect_repeats or (tool and tool.polling):
        return state
    recent = (*state.repeats.recent_calls, (state.spec.name_of(call.name), _fingerprint(call)))
    return state.with_(replace(state.repeats, recent_calls=recent[-state.rules.repeat_window :]))


def check(state: State) -> State:
    rules, words = state.rules, state.words
    recent, warnings = state.repeats.recent_calls, state.repeats.repeat_warnings
    if len(recent) < rules.repeat_window or len(set(recent)) >= rules.least_distinct:
        return state
    tools = tuple(dict.fromkeys(name for name, _ in recent))
    if warnings == rules.most_repeat_warnings:
        return state.end(AgentStuckError(message=words.stuck.format(tools=", ".join(tools)), tools=tools))
    state = state.tell(words.repeating).with_(Repeats(repeat_warnings=warnings + 1))
    return state.warn(words.told_to_stop.format(tools=", ".join(tools)))


def _fingerprint(call: Call) -> str:
    """The same for arguments that differ only in spacing and order."""
    try:
        return digest(json.dumps(json.loads(call.arguments or "{}"), sort_keys=True))
    except (ValueError, RecursionError):
        return digest(call.arguments)
