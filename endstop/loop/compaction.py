"""Keeping a request inside the model's window: by a summary where that pays, else by trimming.

A message's *weight* is what it takes of the window: its bytes of JSON, and so many more for each token of its files.
The transcript is only ever cut between exchanges: a turn with its results. The task and the steering after it are
pinned, and stay word for word.

Two rules keep one message from erasing the turns before it. A cut is final only once the model has replied to what was
left, and until then it can be put back. And earlier turns may be summarised for the sake of a large message, but aren't
trimmed for it: the run ends instead, and `setting_aside.py` takes the message out.
"""

from collections.abc import Sequence

from endstop.loop import findings, found_tools, guards, limits, outages, rate_limits
from endstop.loop.groups import Cuts
from endstop.loop.state import State
from endstop.loop.versions import Version
from endstop.records.data import clip, replace
from endstop.records.errors import AgentContextOverflowError
from endstop.records.events import Compacted
from endstop.records.files import FileRef
from endstop.records.messages import Message, ToolResult, Turn, UserMessage, files_of, found_in, is_said
from endstop.records.models import Reply
from endstop.records.steps import Summarise
from endstop.records.transcript import Note, Transcript, after_last_turn, mark_stale, without_raw_results


def load(state: State) -> int:
    """The weight of the next request."""
    return state.fixed_size + state.transcript.weight(state.rules.bytes_per_token)


def capacity(state: State, share: float) -> int:
    """The weight that fills this share of the window, going by the last request that the provider counted."""
    rules = state.rules
    limit = (load(state) if state.window.overflowed else rules.largest_transcript) * share
    if not (window := state.spec.windows.get(state.model)):
        return int(limit)
    weight, tokens = state.window.measured or (0, 0)
    least, most = rules.bytes_per_token_range
    ratio = min(max(weight / tokens, least), most) if tokens else rules.bytes_per_token
    return int(min(limit, weight + (window * share - tokens) * ratio))


def calibrate(state: State, tokens: int) -> State:
    if not tokens:
        return state
    return state.with_(replace(state.window, measured=(load(state), tokens)))


def has_past_or_future(state: State) -> bool:
    """Whether the transcript is more than this run's: it has earlier turns, or is or was a conversation's."""
    is_a_turn = state.kind == "conversation" or bool(state.request.resumes and state.request.resumes.is_of_conversation)
    return state.rules.sets_aside and (is_a_turn or state.transcript.task_index > 0)


def unanswered(messages: Sequence[Message]) -> list[int]:
    """The indices of what people have said since the model's last reply."""
    return [at for at in range(after_last_turn(messages), len(messages)) if is_said(messages[at])]


def bulk(messages: Sequence[Message]) -> set[int]:
    """The messages that no summary makes smaller."""
    return _pinned(messages).union(unanswered(messages))


def has_bulk(state: State) -> bool:
    """Whether it is their size that crowds the window, and not that of the instructions or the earlier turns."""
    if not has_past_or_future(state):
        return False
    rules, weights = state.rules, state.transcript.weights(state.rules.bytes_per_token)
    # After the provider's own overflow, the window isn't known, and the instructions alone may be too large for it.
    room = capacity(state, 1) - (0 if state.window.overflowed else state.fixed_size)
    weight = sum(weights[at] for at in bulk(state.transcript.messages))
    return room > rules.smallest_part and weight > room * rules.bulk_share


def summary_step(state: State) -> Summarise | None:
    rules, messages = state.rules, state.transcript.messages
    full = capacity(state, rules.summarise_past)
    is_last_call = state.calls_left < 2 and not limits.may_raise_calls(state)
    if load(state) <= full or state.window.summary_failed or is_last_call or guards.spent(state):
        return None
    weights, pinned = state.transcript.weights(rules.bytes_per_token), _pinned(messages)
    room = full - state.fixed_size - sum(weights[index] for index in pinned)
    if has_bulk(state):  # The earlier turns may have all the room that it leaves, if that is worth a summary.
        room = capacity(state, 1) - state.fixed_size - sum(weights[index] for index in bulk(messages))
        if load(state) <= capacity(state, rules.trim_past) or room < rules.useful_summary * capacity(state, 1):
            return None
    cut = _cut(messages, weights, room // rules.parts_for_recent)
    freed = sum(weight for index, weight in enumerate(weights[:cut]) if index not in pinned)
    limit = min(room // rules.parts_for_summary, freed // 2, rules.largest_result)
    holds_a_turn = any(isinstance(message, Turn) for message in messages[:cut])
    holds_a_turn |= rules.sets_aside and min(cut, state.transcript.task_index) > 0
    if not holds_a_turn or limit < rules.smallest_part or freed - limit < rules.useful_summary * capacity(state, 1):
        return None
    model = state.spec.settings.summary_model or state.model
    window = state.spec.windows.get(model) if model != state.model else None
    return Summarise(
        run=state.run,
        number=state.spent.llm_calls + 1,
        model=model,
        position=state.transcript.end,
        cut=cut,
        input_bytes=window * rules.cautious_bytes_per_token if window else capacity(state, rules.trim_to),
        output_bytes=limit,
        must_send=outages.must_send(state),
        patience=rate_limits.patience(state, model),
    )


def summarised(state: State, step: Summarise, reply: Reply) -> State:
    if reply.stop == "refused" or not reply.turn.text.strip():
        return do_without_summary(state, state.words.empty_summary)
    text = clip(state.words.summary.format(text=reply.turn.text), step.output_bytes)
    messages = _without_start(state.transcript.messages, step.cut, UserMessage(origin="summary", text=text))
    after = rewrite(state, messages)
    after = after.with_(replace(after.cuts, is_summarised=True)) if state.rules.sets_aside else after
    return after.log(Compacted(method="summary", bytes_before=load(state), bytes_after=load(after)))


def do_without_summary(state: State, reason: str) -> State:
    return state.with_(replace(state.window, summary_failed=True)).warn(state.words.no_summary.format(reason=reason))


def fit(state: State) -> State:
    """Trim if the request is too large and no summary is on its way, or end if even that is not enough."""
    state = _with_fewer_tools(state)
    rules, fixed = state.rules, state.fixed_size
    if load(state) <= capacity(state, rules.trim_past) or summary_step(state):
        return state
    whole = capacity(state, 1) - (1 if state.window.overflowed else 0)
    target, is_crowded = capacity(state, rules.trim_to), has_bulk(state)
    # A summary that failed is no fault of the message. Then as little is trimmed as will do.
    target = capacity(state, rules.trim_past) if is_crowded else target
    spared = state.transcript.task_index if is_crowded and not state.window.summary_failed else 0
    earlier, rest = state.transcript.messages[:spared], state.transcript
    if spared:
        fixed += sum(rest.weights(rules.bytes_per_token)[:spared])
        rest = Transcript().add(*rest.messages[spared:])
    after = rewrite(state, [*earlier, *_trim(rules, rest, target - fixed, whole - fixed)])
    if load(after) <= min(whole, load(state) - rules.smallest_part):
        return after.log(Compacted(method="trim", bytes_before=load(state), bytes_after=load(after)))
    if load(state) <= whole:
        return state
    message = (state.words.overflow_beside_earlier_turns if spared else state.words.overflow).format(model=state.model)
    return state.end(AgentContextOverflowError(message=message, model=state.model))


def _with_fewer_tools(state: State) -> State:
    """Found tools outlast every summary, so in a long conversation they could come to fill the window."""
    if not state.spec.deferred or load(state) <= capacity(state, state.rules.summarise_past):
        return state
    if (messages := found_tools.within(state, capacity(state, state.rules.found_share))) is None:
        return state
    after = rewrite(state, messages)
    return after.log(Compacted(method="trim", bytes_before=load(state), bytes_after=load(after)))


def _trim(rules: Version, transcript: Transcript, target: int, most: int) -> list[Message]:
    """Drop old exchanges, then shorten the last one's results. Drop that too only if it won't fit at all."""
    messages, weights = transcript.messages, transcript.weights(rules.bytes_per_token)
    dropped, smallest = rules.words.dropped, rules.smallest_part
    marker = UserMessage(origin="runner", text=dropped)
    room = target - sum(weights[index] for index in _pinned(messages)) - smallest
    for message, weight in zip(messages, weights, strict=True):
        if isinstance(message, UserMessage) and message.origin == "summary" and weight < room // 2:
            text = f"{message.text.removesuffix(dropped).rstrip()}\n{dropped}"
            marker, room = UserMessage(origin="summary", text=text), room - weight
    cut = _cut(messages, weights, room)
    kept = _without_start(messages, cut, marker)
    results = [weights[index] for index in range(cut, len(messages)) if isinstance(messages[index], ToolResult)]
    if results and (excess := sum(weights[cut:]) - room) > 0:
        limit = max(smallest, (sum(results) - excess) // len(results) - smallest)
        kept = [_shorten(message, limit) if isinstance(message, ToolResult) else message for message in kept]
    if Transcript().add(*kept).weight(rules.bytes_per_token) <= most:
        return kept
    kept = [without_raw_results(message) for message in kept]
    if Transcript().add(*kept).weight(rules.bytes_per_token) <= most:
        return kept
    return _without_start(messages, len(messages), UserMessage(origin="runner", text=dropped))


def _shorten(result: ToolResult, limit: int) -> ToolResult:
    return result.model_copy(update={"content": clip(result.content, limit)})


def _cut(messages: Sequence[Message], weights: Sequence[int], room: int) -> int:
    """Where the newest exchanges that fit in `room` begin. The last one is kept whatever its weight."""
    cut, kept = None, 0
    for index in reversed(range(len(messages))):
        kept += weights[index]
        if isinstance(messages[index], Turn):
            if cut is not None and kept > room:
                break
            cut = index
    return len(messages) if cut is None else cut


def _pinned(messages: Sequence[Message]) -> set[int]:
    said = [(index, message.origin) for index, message in enumerate(messages) if isinstance(message, UserMessage)]
    task = max(index for index, origin in said if origin == "task")
    return {task, *(index for index, origin in said if origin == "steering" and index > task)}


def _without_start(messages: Sequence[Message], cut: int, stand_in: UserMessage) -> list[Message]:
    kept = [messages[index] for index in sorted(_pinned(messages)) if index < cut]
    if len(kept) < cut:
        kept.append(stand_in.model_copy(update={"found": found_in(messages[:cut])}))
    return [*kept, *messages[cut:]]


def rewrite(state: State, messages: Sequence[Message]) -> State:
    """The prefix changes here, so nothing that was signed over it or placed in it holds any more."""
    transcript = Transcript().add(*mark_stale(messages))
    note = Note(level="compacted", text=state.words.carry_on, position=len(transcript))
    cuts = _with_cut(state, transcript) if state.rules.sets_aside else state.cuts
    state = replace(state, transcript=transcript, notes=())
    state = state if findings.is_mid_reply(state) else replace(state, notes=(note,))
    return state.with_(cuts, replace(state.window, overflowed=False, summary_failed=False))


def put_back(state: State) -> State:
    """The transcript as it would be if nothing had been cut from it since the model last replied."""
    if state.cuts.uncut is None:
        return state
    state = replace(state, transcript=Transcript().add(*mark_stale(_uncut(state))), notes=())
    return state.with_(Cuts()).warn_once(state.words.cuts_put_back)


def is_users(state: State, message: Message, file: FileRef) -> bool:
    """A tool's files are inside, and so are those that an operator steered with."""
    is_task = isinstance(message, UserMessage) and message.origin == "task"
    return is_task or (is_said(message) and file.id in state.chat.steered_files)


def _uncut(state: State) -> tuple[Message, ...]:
    cuts, messages = state.cuts, state.transcript.messages
    return messages if cuts.uncut is None else (*cuts.uncut, *messages[cuts.cut_length :])


def _with_cut(state: State, after: Transcript) -> Cuts:
    kept, before = {file.id for message in after.messages for file in files_of(message)}, state.transcript.messages
    gone = [(file, is_users(state, each, file)) for each in before for file in files_of(each) if file.id not in kept]
    uncut = _uncut(state) if state.cuts.uncut is not None or has_past_or_future(state) else None
    return replace(state.cuts, uncut=uncut, cut_length=len(after), leaving=(*state.cuts.leaving, *gone))
