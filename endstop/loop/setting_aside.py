"""Taking out of a model's way what it can't be sent, so that no message can jam or erase a conversation.

    what is at fault                         what becomes of it
    the message that began this turn         The turn fails, and the message is *set aside*: it leaves the transcript.
    another message that has no reply yet    It is set aside, and the turn goes on.
    a result, a file or anything earlier     It stays, and is *withheld* from this one model, which is told so.

Whatever was cut to make room since the model last replied comes back when a message is set aside (`compaction.py`).
A turn's calls and results always stay, and so do its trail and its untrusted mark: what has happened still stands.
"""

from collections.abc import Collection, Sequence

from endstop.loop import compaction, files
from endstop.loop.state import State
from endstop.records.data import digest, replace
from endstop.records.errors import AgentError
from endstop.records.messages import Message, ToolResult, Turn, UserMessage, Withheld, files_for, is_said, withheld_from
from endstop.records.transcript import RECALLED, Transcript, after_last_turn, mark_stale, without_thinking


def blame_task(state: State, error: AgentError) -> State:
    """End the turn because of its own message. A plain run keeps its task, since a retry needs it."""
    return state.with_(replace(state.omissions, is_task_at_fault=True)).end(error)


def is_work_of_this_turn(state: State, at: int) -> bool:
    message = state.transcript.messages[at]
    is_summary = isinstance(message, UserMessage) and message.origin == "summary"
    return at > state.transcript.task_index and not (is_said(message) or is_summary)


def refused_message(state: State, at: int, model: str, error: AgentError) -> State | None:
    messages, words = state.transcript.messages, state.words
    message = messages[at]
    if at == state.transcript.task_index:
        return blame_task(state, error)
    if isinstance(message, Turn) and (plain := Transcript().add(*map(without_thinking, messages))) != state.transcript:
        return replace(state, transcript=plain).warn_once(words.thinking_dropped)
    if not compaction.has_past_or_future(state) or withheld_from(message, model):
        return None
    if at in compaction.unanswered(messages):
        return _remove(state, at, error.message)
    what = words.a_result.format(tool=message.tool) if isinstance(message, ToolResult) else words.an_earlier_message
    state = _report(_edit(state, {at: _withhold(message, Withheld(model=model))}), message)
    return state.warn(words.withheld_from.format(what=what, model=model, cause=error.message))


def refused_sentence(state: State, at: int, start: int, end: int, model: str) -> State:
    summary = state.transcript.messages[at]
    shorter = summary.model_copy(update={"text": summary.text[:start] + summary.text[end:]})
    return _edit(state, {at: shorter}).warn_once(state.words.sentence_dropped.format(model=model))


def refused_files(state: State, ids: Collection[str], model: str, error: AgentError, *, for_room: bool) -> State:
    messages, task, words = state.transcript.messages, state.transcript.task_index, state.words
    if own := [file for file in files_for(messages[task], model) if file.id in ids]:
        message = words.task_file_refused.format(cause=error.message, names=files.names(own))
        return blame_task(files.report(state, own), error.model_copy(update={"message": message}))
    gone = [(at, file) for at, each in enumerate(messages) for file in files_for(each, model) if file.id in ids]
    changed: dict[int, Message] = {}
    for at, file in gone:
        changed[at] = _withhold(changed.get(at, messages[at]), Withheld(model=model, file=file.id, for_room=for_room))
    warning = words.too_many_files if for_room else words.files_withheld
    state = files.report(
        _edit(state, changed), [file for at, file in gone if compaction.is_users(state, messages[at], file)]
    )
    return state.warn(warning.format(model=model, names=files.names([file for _, file in gone]), cause=error.message))


def fit(state: State) -> State:
    """`compaction.fit`, but if the window is overfull because of one large message, that is set aside."""
    fitted = compaction.fit(state)
    if not (fitted.ending and fitted.ending.error and compaction.has_bulk(state)):
        return fitted
    messages, weights = state.transcript.messages, state.transcript.weights(state.rules.bytes_per_token)
    largest = max(sorted(compaction.bulk(messages)), key=weights.__getitem__)
    if largest == state.transcript.task_index:
        return blame_task(fitted, fitted.ending.error)
    if largest not in compaction.unanswered(messages):
        return fitted
    return fit(files.fit(_remove(state, largest, state.words.too_large_for_window.format(model=state.model))))


def needs_check(state: State) -> bool:
    """Whether this turn's message may be read by a model only once a worker has validated it or stored its files."""
    request = state.request
    spec = state.spec if state.spec.settings.model else state.chat.last_spec or state.spec
    is_validated = bool(request.variant and request.variant.checks_input)
    is_new = not (state.has_task or state.chat.retrying)
    return is_new and bool(request.inline_files or (spec.has_input_schema and not is_validated))


def may_need_check(state: State) -> bool:
    """Until a worker has described the agent once, it isn't known whether that has an `input_schema`."""
    is_described = state.spec.settings.model or (state.chat.last_spec and state.chat.last_spec.settings.model)
    return needs_check(state) or not (state.has_task or state.chat.retrying or is_described or state.request.variant)


def drop_unchecked(state: State) -> State:
    """Now that the agent is described, settle the messages whose turns ended before it was."""
    if not (unchecked := state.chat.unchecked):
        return state
    state = state.with_(replace(state.chat, unchecked=()))
    if state.spec.has_input_schema:
        for at in reversed(range(state.transcript.task_index)):
            if digest(state.transcript.messages[at].text) in unchecked:
                state = _remove(state, at, state.words.never_checked)
    return state


def conclude(state: State) -> State:
    """Once a run's ending is decided and nothing is in flight. The result and the last events then say what went."""
    assert state.ending
    if not state.rules.sets_aside:
        return state
    error, is_turn = state.ending.error, state.kind == "conversation"
    is_at_fault = state.omissions.is_task_at_fault or (is_turn and needs_check(state))
    # A summary was paid for, and is kept unless it was made for the sake of a message that is going.
    is_put_back = error and state.cuts.uncut is not None and (is_at_fault or not state.cuts.is_summarised)
    state = compaction.put_back(state) if is_put_back else files.confirm_cuts(state)
    if not (error and is_turn and is_at_fault):
        return state
    assert state.ending
    error = error.model_copy(update={"message": state.words.was_set_aside.format(cause=error.message)})
    ids = (state.run.turn, *([retrying.failed.message_id] if (retrying := state.chat.retrying) else []))
    omissions = replace(state.omissions, is_task_at_fault=True, set_aside=(*state.omissions.set_aside, *ids))
    return replace(state.with_(omissions), ending=replace(state.ending, error=error))


def leave_turn(state: State) -> State:
    """What a conversation keeps of the message whose turn has ended."""
    chat, request, messages = state.chat, state.request, state.transcript.messages
    if not state.has_task and (chat.retrying or state.omissions.is_task_at_fault):
        return state
    if state.omissions.is_task_at_fault:
        if after_last_turn(messages) <= (task := state.transcript.task_index):
            later = (each for each in messages[task + 1 :] if each.text != state.words.asked_before)
            return replace(state, transcript=Transcript().add(*messages[:task], *later))
        return _edit(state, {task: UserMessage(text=state.words.in_place_of_message)})
    if not state.has_task:
        unchecked = (digest(request.input),) if state.rules.sets_aside and may_need_check(state) else ()
        chat = replace(chat, unchecked=(*chat.unchecked, *unchecked)[-state.rules.most_queued :])
        state = state.with_(chat).add(UserMessage(origin="task", text=request.input, files=request.files))
    if state.ending and state.ending.error:
        return remember(state, state.run.turn, state.transcript.messages[state.transcript.task_index].text)
    return state.with_(replace(chat, unanswered=()))


def remember(state: State, id: str, text: str) -> State:
    """A transcript's messages have no ids, so those that may yet be set aside are known by their text."""
    if not state.rules.sets_aside:
        return state
    unanswered = (*state.chat.unanswered, (id, digest(text)))[-state.rules.most_queued :]
    return state.with_(replace(state.chat, unanswered=unanswered))


def _remove(state: State, at: int, cause: str) -> State:
    """Set aside a message that no reply follows. Compaction keeps the newest of those, so it is found from the end."""
    message = state.transcript.messages[at]
    from_end = sum(map(is_said, state.transcript.messages[at:]))
    state = compaction.put_back(state)
    messages = state.transcript.messages
    at = [index for index, each in enumerate(messages) if is_said(each)][-from_end]
    moved = (note.model_copy(update={"position": note.position - 1}) for note in state.notes if note.position > at)
    notes = (
        *(note for note in state.notes if note.position <= at),
        *(each for each in moved if each.level == RECALLED),
    )
    state = replace(state, transcript=Transcript().add(*messages[:at], *messages[at + 1 :]), notes=notes)
    state = state.with_(replace(state.window, overflowed=False, summary_failed=False))
    return _report(state, message).warn(state.words.other_set_aside.format(cause=cause))


def _report(state: State, message: Message) -> State:
    """Name it in the result, if it is one of a conversation's messages. One that answered a question is a result."""
    text = digest(message.content if isinstance(message, ToolResult) else message.text)
    if not (known := next((each for each in state.chat.unanswered if each[1] == text), None)):
        return state
    chat = replace(state.chat, unanswered=tuple(each for each in state.chat.unanswered if each != known))
    return state.with_(chat, replace(state.omissions, set_aside=(*state.omissions.set_aside, known[0])))


def _withhold(message: Message, mark: Withheld) -> Message:
    return message.model_copy(update={"withheld": (*message.withheld, mark)})


def _edit(state: State, changed: dict[int, Message]) -> State:
    """Thinking was signed over the messages as they were."""
    messages: Sequence[Message] = [changed.get(at, each) for at, each in enumerate(state.transcript.messages)]
    return replace(state, transcript=Transcript().add(*mark_stale(messages)))
