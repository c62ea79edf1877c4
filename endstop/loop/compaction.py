"""Keeping a request inside the model's window: by a summary where that pays, else by trimming.

Sizes are bytes of JSON. The transcript is only ever cut between exchanges: a turn with its results. The task
and the steering after it are pinned, and stay word for word.
"""

from collections.abc import Sequence

from endstop.loop import guards
from endstop.loop.state import State
from endstop.records.data import RESULT_LIMIT, clip, replace
from endstop.records.errors import AgentContextOverflowError
from endstop.records.events import Compacted
from endstop.records.messages import Message, ToolResult, Turn, UserMessage
from endstop.records.models import Reply
from endstop.records.steps import Summarise
from endstop.records.transcript import Note, Transcript, mark_stale
from endstop.records.usage import Usage

# Shares of the window
SUMMARISE_PAST = 0.8
TRIM_PAST = 0.9
TRIM_TO = 0.7
USEFUL = 0.1

BYTES_PER_TOKEN = 4.0
# With no known window, this stands in for one: continue-as-new has to carry the transcript.
TRANSCRIPT_LIMIT = 12_000_000
SMALLEST_PART = 200

CARRY_ON = "Earlier steps were condensed to make room. Carry on from here, and don't redo them."
DROPPED = "[Earlier steps were dropped here to make room.]"


def load(state: State) -> int:
    return state.spec.size + state.transcript.size


def capacity(state: State, share: float) -> int:
    """The bytes that fill this share of the window, going by the last request that the provider counted."""
    limit = (load(state) if state.overflowed else TRANSCRIPT_LIMIT) * share
    if not (window := state.spec.windows.get(state.model)):
        return int(limit)
    size, tokens = state.measured or (0, 0)
    ratio = min(max(size / tokens, 1.5), 6) if tokens else BYTES_PER_TOKEN
    return int(min(limit, size + (window * share - tokens) * ratio))


def calibrate(state: State, usage: Usage) -> State:
    return replace(state, measured=(load(state), usage.input_tokens)) if usage.input_tokens else state


def summary_step(state: State) -> Summarise | None:
    full = capacity(state, SUMMARISE_PAST)
    if load(state) <= full or state.summary_failed or state.calls_left < 2 or guards.spent(state):
        return None
    sizes, pinned = state.transcript.sizes, _pinned(state.transcript.messages)
    room = full - state.spec.size - sum(sizes[index] for index in pinned)
    cut = _cut(state.transcript, room // 3)
    freed = sum(size for index, size in enumerate(sizes[:cut]) if index not in pinned)
    limit = min(room // 4, freed // 2, RESULT_LIMIT)
    holds_a_turn = any(isinstance(message, Turn) for message in state.transcript.messages[:cut])
    if not holds_a_turn or limit < SMALLEST_PART or freed - limit < USEFUL * capacity(state, 1):
        return None
    model = state.spec.settings.summary_model or state.model
    # Another model's tokens haven't been counted, so its window is taken at a cautious ratio.
    window = state.spec.windows.get(model) if model != state.model else None
    return Summarise(
        run=state.run,
        number=state.llm_calls + 1,
        model=model,
        position=state.transcript.end,
        cut=cut,
        input_bytes=window * 2 if window else capacity(state, TRIM_TO),
        output_bytes=limit,
    )


def summarised(state: State, step: Summarise, reply: Reply) -> State:
    if reply.stop == "refused" or not reply.turn.text.strip():
        return replace(state, summary_failed=True).warn("No summary was made: the model wrote none.")
    text = clip(f"Summary of the earlier steps:\n{reply.turn.text}", step.output_bytes)
    messages = _without_start(state.transcript.messages, step.cut, UserMessage(origin="summary", text=text))
    after = _rewrite(state, messages)
    return after.log(Compacted(method="summary", bytes_before=load(state), bytes_after=load(after)))


def fit(state: State) -> State:
    """Trim if the request is too large and no summary is on its way, or end if even that is not enough."""
    if load(state) <= capacity(state, TRIM_PAST) or summary_step(state):
        return state
    whole = capacity(state, 1) - (1 if state.overflowed else 0)
    messages = _trim(state.transcript, capacity(state, TRIM_TO) - state.spec.size, whole - state.spec.size)
    after = _rewrite(state, messages)
    if load(after) <= min(whole, load(state) - SMALLEST_PART):
        return after.log(Compacted(method="trim", bytes_before=load(state), bytes_after=load(after)))
    if load(state) <= whole:
        return state
    message = (
        f"The instructions, the tools and the task alone don't fit the window of {state.model}. "
        "Shorten them, or use a model with a larger window."
    )
    return state.end(AgentContextOverflowError(message=message, model=state.model))


def _trim(transcript: Transcript, target: int, most: int) -> list[Message]:
    """Drop old exchanges, then shorten the last one's results. Drop that too only if it won't fit at all."""
    messages, sizes = transcript.messages, transcript.sizes
    marker = UserMessage(origin="runner", text=DROPPED)
    pinned = sum(sizes[index] for index in _pinned(messages)) + SMALLEST_PART
    room = target - pinned
    for message, size in zip(messages, sizes, strict=True):
        if isinstance(message, UserMessage) and message.origin == "summary" and size < room // 2:
            text = f"{message.text.removesuffix(DROPPED).rstrip()}\n{DROPPED}"
            marker, room = UserMessage(origin="summary", text=text), room - size
    cut = _cut(transcript, room)
    kept = _without_start(messages, cut, marker)
    results = [sizes[index] for index in range(cut, len(messages)) if isinstance(messages[index], ToolResult)]
    if results and (excess := sum(sizes[cut:]) - room) > 0:
        limit = max(SMALLEST_PART, (sum(results) - excess) // len(results) - SMALLEST_PART)
        kept = [_shorten(message, limit) if isinstance(message, ToolResult) else message for message in kept]
    if Transcript().add(*kept).size <= most:
        return kept
    return _without_start(messages, len(messages), UserMessage(origin="runner", text=DROPPED))


def _shorten(result: ToolResult, limit: int) -> ToolResult:
    return result.model_copy(update={"content": clip(result.content, limit)})


def _cut(transcript: Transcript, room: int) -> int:
    """Where the newest exchanges that fit in `room` begin. The last one is kept whatever its size."""
    cut, kept = None, 0
    for index in reversed(range(len(transcript))):
        kept += transcript.sizes[index]
        if isinstance(transcript.messages[index], Turn):
            if cut is not None and kept > room:
                break
            cut = index
    return len(transcript) if cut is None else cut


def _pinned(messages: Sequence[Message]) -> set[int]:
    said = [(index, message.origin) for index, message in enumerate(messages) if isinstance(message, UserMessage)]
    task = max(index for index, origin in said if origin == "task")
    return {task, *(index for index, origin in said if origin == "steering" and index > task)}


def _without_start(messages: Sequence[Message], cut: int, stand_in: UserMessage) -> list[Message]:
    kept = [messages[index] for index in sorted(_pinned(messages)) if index < cut]
    return [*kept, *[stand_in] * (len(kept) < cut), *messages[cut:]]


def _rewrite(state: State, messages: Sequence[Message]) -> State:
    """The prefix changes here, so nothing that was signed over it or placed in it holds any more."""
    transcript = Transcript().add(*mark_stale(messages))
    note = Note(level="compacted", text=CARRY_ON, position=len(transcript))
    return replace(state, transcript=transcript, notes=(note,), overflowed=False, summary_failed=False)
