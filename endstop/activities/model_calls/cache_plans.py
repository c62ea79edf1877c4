"""Which beginnings of a request will be read again, and so are worth what a provider charges to cache them."""

from collections.abc import Sequence
from itertools import groupby

from endstop.models.adapter import CachePlan
from endstop.records.messages import Message, Turn, files_of
from endstop.records.spec import Spec
from endstop.records.steps import CallModel
from endstop.records.transcript import after_last_turn, task_index

NOTHING = CachePlan(shares_instructions=False, replies_back=())
ONLY_INSTRUCTIONS = CachePlan(replies_back=())
# A provider looks for an earlier write among the 20 blocks before a marker. Our count of blocks is rough.
WITHIN_SIGHT = 15


def for_turn(step: CallModel, spec: Spec, messages: Sequence[Message], *, changes_schema: bool) -> CachePlan:
    """`messages` are the transcript's, without notes. With `changes_schema`, no other request is held to this one's."""
    shared_length = len(spec.before_recalled) if spec.recalled and not step.recalls_in_note else None
    if changes_schema or (step.trial and step.trial.is_alone):
        return CachePlan(shared_length=shared_length, replies_back=())
    task, replied = task_index(messages), after_last_turn(messages)
    # A run that follows another is likely to be followed too. What was recalled changes with each turn, though.
    has_next_turn = (bool(step.run.turn) or task > 0) and shared_length is None and not step.trial
    has_tools = bool(spec.tools or spec.settings.web_search or spec.settings.model_settings.extra.get("tools"))
    has_next_round = has_tools and not (step.wrap_up or step.trial)
    is_extended = has_next_round or (has_next_turn and not step.notes)

    replies_back = {0} if is_extended else set()
    if has_next_turn and step.notes:  # The next turn has none of this one's notes.
        replies_back |= _last_request_before(step.notes[0].position, messages)
    if step.first_dropped_note and replied <= task:
        replies_back |= _last_request_before(step.first_dropped_note, messages)
    elif (has_tools or has_next_turn) and (not is_extended or _blocks(messages[max(replied - 1, 0) :]) > WITHIN_SIGHT):
        replies_back |= _last_request_before(len(messages), messages)
    return CachePlan(shared_length=shared_length, replies_back=tuple(sorted(replies_back)))


def _last_request_before(position: int, messages: Sequence[Message]) -> set[int]:
    """How many replies back that request ended, if there was one."""
    if not (end := after_last_turn(messages[:position])):
        return set()
    return {sum(kind is Turn for kind, _ in groupby(messages[end - 1 :], type))}


def _blocks(messages: Sequence[Message]) -> int:
    turns = [each for each in messages if isinstance(each, Turn)]
    in_turns = sum(len(turn.calls) + len(turn.native.items if turn.native else ()) for turn in turns)
    return in_turns + sum(1 + 2 * len(files_of(message)) for message in messages)
