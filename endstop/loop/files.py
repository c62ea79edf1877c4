"""Letting files go from the transcript. They are dear and can't be summarised, so they go before any text does.

They go here only for the window. A provider's limits on files are kept for each request, by the worker that sends it.
"""

from collections.abc import Collection, Sequence

from endstop.loop import compaction
from endstop.loop.groups import Cuts
from endstop.loop.state import State
from endstop.records.data import replace
from endstop.records.events import Compacted
from endstop.records.files import FileRef, label
from endstop.records.messages import Turn, UserMessage, files_of, without_files

# A file, and the index of its message.
Placed = tuple[int, FileRef]


def fit(state: State) -> State:
    """Old files go until there is ample room. One that the model has yet to see goes only if nothing else helps."""
    if not state.transcript.file_tokens:
        return state
    if not state.rules.sets_aside:
        return _fit_as_released(state)
    rules, load = state.rules, compaction.load(state)
    limit, target = compaction.capacity(state, rules.summarise_past), compaction.capacity(state, rules.trim_to)
    if load <= limit:
        return state
    held, seen, unseen = _placed(state)
    room = target - state.fixed_size
    if compaction.has_bulk(state):  # One large message takes no more room from the earlier ones than it needs.
        limit = target = compaction.capacity(state, 1) - (1 if state.window.overflowed else 0)
    # No older file need go for one that wouldn't fit even then.
    gone = [each for each in unseen if _weight(state, [each]) > room]
    if load - _weight(state, gone) > limit:
        for each in seen:
            gone += [each] if load - _weight(state, gone) > target else []
        for each in unseen:
            gone += [each] if each not in gone and _weight(state, held) - _weight(state, gone) > room else []
    return _let_go(state, gone, state.words.no_room_for_file) if gone else state


def names(files: Sequence[FileRef]) -> str:
    return ", ".join(dict.fromkeys(file.name for file in files))


def report(state: State, files: Sequence[FileRef]) -> State:
    """Have the result name these files of the user's."""
    named = tuple(dict.fromkeys((*state.omissions.dropped_files, *(file.name for file in files))))
    return state.with_(replace(state.omissions, dropped_files=named[: state.rules.most_dropped_files]))


def report_unsent(state: State, ids: Collection[str]) -> State:
    if not (ids and state.rules.sets_aside):
        return state
    placed = [(message, file) for message in state.transcript.messages for file in files_of(message) if file.id in ids]
    return report(state, [file for message, file in placed if compaction.is_users(state, message, file)])


def confirm_cuts(state: State) -> State:
    """What was cut from the transcript is now gone for good, so the user is told which files went with it."""
    if not state.cuts.cut_length:
        return state
    leaving = state.cuts.leaving
    state = report(state.with_(Cuts()), [file for file, is_users in leaving if is_users])
    return state.warn(state.words.files_let_go.format(names=names([file for file, _ in leaving]))) if leaving else state


def _fit_as_released(state: State) -> State:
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
    """For versions 1 and 2, which go by the error's words. The new files go first, and the task's never."""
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
