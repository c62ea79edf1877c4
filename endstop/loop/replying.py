"""A conversation's message that comes while the model has a question open. People answer questions by replying."""

from endstop.loop import decisions
from endstop.loop.groups import OpenItem
from endstop.loop.state import State
from endstop.records import signals as say
from endstop.records.data import clip


def open_question(state: State) -> OpenItem | None:
    """The oldest, which may be a sub-agent's."""
    if not state.rules.replies_answer_questions or state.ending:
        return None
    return next((item for item in state.people.asks if item.pending.kind == "question"), None)


def as_answer(state: State, message: say.ChatMessage) -> str:
    """The text that the question's call gets as its result."""
    return clip(message.input, state.rules.largest_result)


def answer(state: State, question: OpenItem, message: say.ChatMessage) -> State:
    return decisions.receive(state, say.Answer(id=question.pending.id, text=as_answer(state, message)))


def make_way(state: State, question: OpenItem) -> State:
    """The reply needs a turn of its own, in which it is checked. That turn can't begin while the question is open."""
    return decisions.receive(state, say.Denial(id=question.pending.id, reason=state.words.replied_otherwise))
