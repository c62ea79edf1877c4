"""Letting files go from the transcript. They are dear and can't be summarised, so they go before any text does."""

from collections.abc import Collection, Sequence

from endstop.loop import compaction
from endstop.loop.state import State
from endstop.records.events import Compacted
from endstop.records.files import FileRef, label
from endstop.records.messages import Turn, UserMessage, files_of, without_files

# A file, and the index of its message.
Placed = tuple[int, FileRef]


def fit(state: State) -> State:
    """Old files go until there is ample room. One that the model has yet to see goes only if nothing else helps."""
    if not state.transcript.file_tokens:
        return state
    rules = state.rules
    held, seen, unseen = _placed(state)
    if _is_within(state, held, 1) and compaction.load(state) <= compaction.capacity(state, rules.summarise_past):
        return state
    gone: list[Placed] = []
    excess = compaction.load(state) - compaction.capacity(state, rules.trim_to)
    for each in seen:
        if excess > 0 or not _is_within(state, held, rules.files_kept):
            held.remove(each)
            gone.append(each)
            excess -= _weight(state, [each])
    room = compaction.capacity(state, rules.trim_to) - state.spec.size
    for each in reversed(unseen):
        if _weight(state, held) > room:
            held.remove(each)
            gone.append(each)
    return _let_go(state, gone, state.words.no_room_for_file) if gone else state


def drop_refused(state: State, cause: str) -> State | None:
    """The provider refused some file. The new ones are suspected first. None if only the task's own are left."""
    _, seen, unseen = _placed(state)
    if not (gone := unseen or seen):
        return None
    return _let_go(state, gone, state.words.file_refused).warn_once(state.words.files_refused.format(cause=cause))


def _placed(state: State) -> tuple[list[Placed], list[Placed], list[Placed]]:
    """All the files. Then, but for the task's own, those that the model has seen and those that it hasn't."""
    messages = list(enumerate(state.transcript.messages))
    task = max(at for at, message in messages if isinstance(message, UserMessage) and message.origin == "task")
    last_turn = max((at for at, message in messages if isinstance(message, Turn)), default=-1)
    held = [(at, file) for at, message in messages for file in files_of(message)]
    others = [(at, file) for at, file in held if at != task]
    return held, [each for each in others if each[0] < last_turn], [each for each in others if each[0] > last_turn]


def _is_within(state: State, held: Collection[Placed], share: float) -> bool:
    rules = state.rules
    return (
        len(held) <= rules.most_files * share
        and sum(file.pages for _, file in held) <= rules.most_file_pages * share
        and sum(file.size for _, file in held) <= rules.most_file_bytes * share
    )


def _weight(state: State, held: Collection[Placed]) -> int:
    return int(sum(file.tokens for _, file in held) * state.rules.bytes_per_token)


def _let_go(state: State, gone: Sequence[Placed], note: str) -> State:
    messages = list(state.transcript.messages)
    for at, file in gone:
        messages[at] = without_files(messages[at], [file], note.format(label=label(file.name)))
    after = compaction.rewrite(state, messages)
    return after.log(Compacted(method="files", bytes_before=compaction.load(state), bytes_after=compaction.load(after)))
