"""A fork of a turn is given the messages that joined that turn after the fork's step, each when the original got it.

Without them it would answer another request than the original did, and no comparison of the two would be fair.
"""

from endstop.loop import control
from endstop.loop.state import State
from endstop.records.data import replace
from endstop.records.messages import LaterMessage, ToolResult
from endstop.records.signals import Steer
from endstop.records.transcript import after_last_turn


def post(state: State) -> State:
    for later in state.people.later_messages:
        if _is_due(state, later):
            rest = tuple(each for each in state.people.later_messages if each is not later)
            steer = Steer(text=later.message.text, files=later.message.files)
            state = control.steer(state.with_(replace(state.people, later_messages=rest)), steer, later.message_id)
    return state


def _is_due(state: State, later: LaterMessage) -> bool:
    if not later.answer:  # A fork that needs fewer calls must still read it before it answers.
        return state.spent.llm_calls >= later.calls or state.candidate is not None
    # A reply makes sense only if the fork has asked the same question, and so got the same answer.
    messages = state.transcript.messages
    results = (each for each in messages[after_last_turn(messages) :] if isinstance(each, ToolResult))
    is_unread = state.spent.llm_calls > 0 and state.between_rounds
    return is_unread and any(each.content.startswith(later.answer) for each in results)
