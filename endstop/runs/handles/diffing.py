"""`diff`: where two runs part, and what each then did."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal

from endstop.exceptions import ConfigError, RunNotFoundError
from endstop.models.normalise import argument_object
from endstop.records import events as on
from endstop.records.data import Data, added
from endstop.records.messages import Status
from endstop.records.usage import Usage
from endstop.runs.handles.conversation import TurnHandle
from endstop.runs.handles.handle import RunHandle, past_of
from endstop.runs.reading.past import Past, steering_in
from endstop.tools.values import as_data


class RoundCall(Data):
    """A call of one round, with its result. `status` is None while it has none.

    One that `is_rehearsed` wasn't really made, as in `ToolEnded`. That alone is no difference between two runs.
    """

    tool: str
    arguments: dict[str, Any]
    status: Status | None = None
    result: str = ""
    is_rehearsed: bool = added(False)


class Round(Data):
    """A reply of the model, with its calls. It is the model call `step` of the run `run_id`.

    In a conversation, `message_id` is that of the message that began its turn.
    """

    run_id: str
    message_id: str = added("")
    step: int
    text: str
    calls: tuple[RoundCall, ...]
    usage: Usage


class DiffSide(Data):
    """One run or turn of a diff. A fork's or a retry's `rounds` begin with those that it has from the earlier run.

    `usage` is the run's own, and `inherited_usage` that of those earlier rounds. `ending` is None until it has ended.
    `message_id` is empty unless it is a conversation's turn. `steering` has the text of each message that steered it.
    """

    run_id: str
    message_id: str = added("")
    agent: str = ""
    model: str = ""
    instructions: str = ""
    input: str = ""
    steering: tuple[str, ...] = added(())
    rounds: tuple[Round, ...] = ()
    ending: str | None = None
    answer: Any = None
    scores: dict[str, float] = {}  # noqa: RUF012
    usage: Usage = Usage()
    inherited_usage: Usage = Usage()
    duration_ms: int | None = None


class Diff(Data):
    """Two runs side by side. They part in the round `parts_at`, counted from 1, or nowhere if that is None.

    `parts_in` says what first differs there. Words that come beside calls don't count. `setup` names what differs
    of the agent, the model, the instructions, the input and the steering.
    """

    parts_at: int | None
    parts_in: Literal["calls", "results", "text", "length"] | None
    setup: tuple[str, ...]
    left: DiffSide
    right: DiffSide


async def diff(left: RunHandle[Any], right: RunHandle[Any]) -> Diff:
    """Return where two runs or turns part, with their calls, answers, scores and usage so far. It needs no worker.

    Raises:
        ConfigError: An argument isn't a run's handle.
        RunNotFoundError: No run has one of the ids, or it has been deleted or has expired.
        ServerError: The Temporal server can't be reached, or it refused the request.
    """
    if not (isinstance(left, RunHandle) and isinstance(right, RunHandle)):
        raise ConfigError(
            "diff takes two run handles, as from client.get(id) or chat.turn(id). A SyncClient has a diff of its own."
        )
    one, other = await _side(left), await _side(right)
    parts = ("agent", "model", "instructions", "input", "steering")
    setup = tuple(name for name in parts if getattr(one, name) != getattr(other, name))
    at, what = _parting(one.rounds, other.rounds)
    return Diff(parts_at=at, parts_in=what, setup=setup, left=one, right=other)


def _parting(left: Sequence[Round], right: Sequence[Round]) -> tuple[int | None, Any]:
    for number, (one, other) in enumerate(zip(left, right, strict=False), 1):
        if [(call.tool, call.arguments) for call in one.calls] != [(call.tool, call.arguments) for call in other.calls]:
            return number, "calls"
        if [(call.status, call.result) for call in one.calls] != [(call.status, call.result) for call in other.calls]:
            return number, "results"
        if not one.calls and one.text.strip() != other.text.strip():
            return number, "text"
    return (None, None) if len(left) == len(right) else (min(len(left), len(right)) + 1, "length")


async def _side(run: RunHandle[Any]) -> DiffSide:
    status = await run.status()
    events = [event async for event in run.events(follow=False)]
    began, kept, own = await _rounds(past_of(run), run.id, events)
    fields: dict[str, Any] = {
        name: getattr(began, name) for name in ("agent", "model", "instructions", "input") if began
    }
    if status.state == "ended":
        result = await run.result()
        fields |= {"answer": as_data(result.parsed), "scores": result.scores, "duration_ms": result.duration_ms}
    return DiffSide(
        run_id=run.id,
        message_id=run.message_id if isinstance(run, TurnHandle) else "",
        rounds=(*kept, *own),
        steering=tuple(text for _, text in await _steering(past_of(run), events)),
        ending=status.ending,
        usage=status.usage,
        inherited_usage=sum((each.usage for each in kept), Usage()),
        **fields,
    )


async def _rounds(
    past: Past, id: str, events: Sequence[on.Event]
) -> tuple[on.RunStarted | None, list[Round], list[Round]]:
    """Return how it began, the rounds that it kept of what it retries or was forked from, and its own."""
    began = next((event for event in events if isinstance(event, on.RunStarted)), None)
    kept: list[Round] = []
    if began and (earlier := began.fork_of or began.retry_of):
        with suppress(RunNotFoundError):
            theirs = [event async for event in past.events(earlier, began.of_cursor)]
            first, kept, rounds = await _rounds(past, earlier, theirs)
            kept += [each for each in rounds if not began.fork_step or each.step < began.fork_step]
            began = began.model_copy(update={"input": first.input}) if first else began  # Its own is an excerpt.
    ended = {event.result.call_id: event for event in events if isinstance(event, on.ToolEnded)}
    own, message_id = [], ""
    for event in events:
        if isinstance(event, on.TurnStarted):
            message_id = event.id
        elif isinstance(event, on.ModelReplied) and event.kind != "summary":
            results = [ended.get(call.id) for call in event.turn.calls]
            calls = tuple(
                RoundCall(tool=call.name, arguments=argument_object(call), **_shown(end))
                for call, end in zip(event.turn.calls, results, strict=True)
            )
            usage = sum((end.usage for end in results if end and end.usage), event.usage + Usage(llm_calls=1))
            text = event.turn.text
            own.append(Round(run_id=id, message_id=message_id, step=event.step, text=text, calls=calls, usage=usage))
    return began, kept, own


async def _steering(past: Past, events: Sequence[on.Event]) -> list[tuple[int, str]]:
    """Each message with the model call that it came in or after, which is 0 for one that a fork or a retry kept."""
    began = next((event for event in events if isinstance(event, on.RunStarted)), None)
    kept: list[tuple[int, str]] = []
    if began and (earlier := began.fork_of or began.retry_of):
        with suppress(RunNotFoundError):
            theirs = await _steering(past, [event async for event in past.events(earlier, began.of_cursor)])
            kept = [(0, text) for step, text in theirs if not began.fork_step or step < began.fork_step]
    return [*kept, *((each.step, each.text) for each in steering_in(events))]


def _shown(end: on.ToolEnded | None) -> dict[str, Any]:
    return {"status": end.result.status, "result": end.result.content, "is_rehearsed": end.is_rehearsed} if end else {}
