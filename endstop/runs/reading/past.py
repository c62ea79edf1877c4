"""`Past`: all that a retry, a fork, an undo, a diff or an export knows of the run or the turn that it comes from.

It answers in plain data, so its callers never see a history or the loop's state. Here the answers come from replays.
A turn is named by its conversation's id and the cursor that its events come `after`. For a whole run that is 0.
"""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from itertools import count
from typing import Any

from endstop.exceptions import ConfigError, ControlError, RunNotFoundError
from endstop.loop import closing
from endstop.records import budget, ids
from endstop.records import events as on
from endstop.records.data import Data
from endstop.records.messages import UserMessage
from endstop.records.result import AgentResult
from endstop.records.spec import RunInput, UndoTarget
from endstop.records.steps import RunRef
from endstop.runs.reading import first_release
from endstop.runs.reading.executions import Execution
from endstop.runs.reading.reader import Reader
from endstop.workflows.marks import Moment, Standing
from endstop.workflows.view import MessageView, RunView


class Place(Data):
    """A run's place in line, which those that come from it take too."""

    task_queue: str
    priority: int | None = None
    fairness_key: str | None = None
    fairness_weight: float | None = None


class TurnFacts(Data):
    """What only a turn has. `request` is as its message gave it, with the whole input.

    `retry_id` is the id of the message that retries it, which has been sent if it `is_retried`. A conversation that
    `is_behind` is in the middle of a turn on a version of the loop that knows no retry.
    """

    message_id: str
    request: RunInput
    is_last: bool
    retry_id: str
    is_retried: bool
    is_behind: bool


class Outline(Data):
    """A run or a turn as it last stood. `result` is None until it has ended.

    It `is_over` once nothing more can happen in the whole run or conversation. `steering` is what a retry must make
    sure that its model reads. `last_message` is empty unless this is a conversation, or a turn of one.
    """

    run: RunRef
    after: int = 0
    request: RunInput
    path: tuple[str, ...]
    has_task: bool
    steps: int
    result: AgentResult[Any] | None
    is_over: bool
    steering: tuple[UserMessage, ...]
    place: Place
    undoes_on_error: bool = False
    is_conversation: bool = False
    last_message: str = ""
    turn: TurnFacts | None = None

    @property
    def target(self) -> UndoTarget:
        return UndoTarget(run_id=self.run.id, after=self.after)

    @property
    def name(self) -> str:
        """For the start of a sentence."""
        return f"The turn of message {self.turn.message_id!r}" if self.turn else f"Run {self.run.id!r}"


class Past:
    """Each method raises `RunNotFoundError` for what never was, or is no longer kept."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        # For effects and undos, which are read from whole journals.
        self.journal = reader.journal

    async def turn_of(self, run_id: str, message_id: str) -> int:
        """Return the cursor that names a message's turn, or raise a `ControlError` if it has had none."""
        at = await self._reader.describe(run_id)
        view = await self._reader.message(at, message_id)
        if view.stage in ("unknown", "refused"):
            raise RunNotFoundError(f"Conversation {run_id!r} has no message {message_id!r}. {view.reason}".strip())
        if view.stage == "queued":
            raise ControlError(f"Message {message_id!r} is still waiting for its turn.")
        if was_withdrawn(view):
            raise ControlError(f"Message {message_id!r} was withdrawn before its turn. Send it again, with a new id.")
        return view.after

    async def outline(self, run_id: str, after: int = 0) -> Outline:
        at, view = await self._latest(run_id)
        state, chat = await first_release.state_with_variant(self._reader, at, view), view.state.chat
        whole = Outline(
            **Standing.of(state)._asdict(),
            result=None if at.is_open else closing.result(state),
            is_over=not at.is_open or (chat.is_closed and state.stage == "idle"),
            steering=tuple(state.people.inbox_messages),
            place=_place(at),
            undoes_on_error=state.spec.settings.on_error == "undo",
            is_conversation=bool(state.request.conversation or chat.answered or chat.in_turn),
            last_message=chat.in_turn[0] if chat.in_turn else chat.answered[-1][0] if chat.answered else "",
        )
        return await self._outline_of_turn(whole, view, after) if after else whole

    async def moment(self, outline: Outline, step: int) -> Moment:
        """Return what this model call was made on, or raise a `ConfigError` if there was no such call."""
        latest = (await self._latest(outline.run.id))[1]
        # A call that was refused and not counted was still made on something.
        is_marked = latest.marks and (outline.after, budget.count(step, "A fork's step")) in latest.marks.calls
        if step > outline.steps and not is_marked:
            raise ConfigError(f"{outline.name} has made {outline.steps} model calls, so it has no step {step}.")
        async with aclosing(self._views(latest, outline.after)) as views:
            async for view in views:
                if view.marks and (outline.after, step) in view.marks.calls:
                    return view.marks.moment(outline.after, step, view.state)
        raise RunNotFoundError(f"{outline.name} had a step {step}, but that is no longer kept.")

    async def end(self, run_id: str) -> Moment:
        """Return what a run or a conversation that is over has left."""
        view = (await self._latest(run_id))[1]
        return Moment(view.state.transcript.messages, view.state.team.path, view.whole_trail())

    async def events(self, run_id: str, after: int = 0) -> AsyncGenerator[on.Event, None]:
        """Yield the events so far of a run, or of one turn."""
        message_id = None
        async for event in self.journal(run_id, after):
            if after and message_id is None:
                if not (isinstance(event, on.TurnStarted) and event.cursor == after + 1):
                    raise _expired(run_id)
                message_id = event.id
            yield event
            if isinstance(event, on.TurnEnded) and message_id in event.ids:
                return

    async def await_undos(self, target: UndoTarget) -> bool:
        """Return whether it has had an undo. If one is under way, this waits for its end."""
        attempts = 0
        with suppress(RunNotFoundError):
            while True:
                await self._reader.result(ids.undo_id(target.run_id, target.after, attempts + 1))
                attempts += 1
        return attempts > 0

    async def _latest(self, run_id: str) -> tuple[Execution, RunView]:
        at = await self._reader.describe(run_id)
        return at, await self._reader.replay(at, include_pending_signals=True)

    async def _views(self, latest: RunView, after: int) -> AsyncGenerator[RunView, None]:
        """The executions that are still kept: a turn's from its first one on, and a run's from its last one back."""
        if not after:
            yield latest
        earlier = [each.execution for each in latest.generations if each.through > after]
        for execution in earlier if after else reversed(earlier):
            try:
                at = await self._reader.describe(latest.state.run.id, execution)
            except RunNotFoundError:
                return
            yield await self._reader.replay(at)
        if after:
            yield latest

    async def _outline_of_turn(self, whole: Outline, latest: RunView, after: int) -> Outline:
        request, standing, ended, events = None, None, None, list[on.Event]()
        async with aclosing(self._views(latest, after)) as views:
            async for view in views:
                assert view.marks
                request, standing = view.marks.requests.get(after, request), view.marks.turns.get(after, standing)
                for event in (each for each in view.journal if each.cursor > after and not ended):
                    events.append(event)
                    if isinstance(event, on.TurnEnded) and standing and standing.run.turn in event.ids:
                        ended = event
                if ended:
                    break
        if not (request and standing):
            raise _expired(whole.run.id)
        state = latest.state
        # A message that came too late to steer this turn, or was withdrawn, is no part of it.
        joined = ("", *(ended.ids if ended else state.chat.in_turn))
        steering = [
            UserMessage(origin="steering", text=each.text, files=each.files)
            for each in steering_in(events)
            if each.message_id in joined
        ]
        if request.resumes:
            with suppress(RunNotFoundError):
                steering[:0] = (await self._outline_of_turn(whole, latest, request.resumes.after)).steering
        retry_ids = (ids.turn_retry_id(after, number) for number in count(1))
        retry_id = next(id for id in retry_ids if not was_withdrawn(latest.message(id)))
        turn = TurnFacts(
            message_id=standing.run.turn,
            request=request,
            is_last=state.chat.began_after == after,
            retry_id=retry_id,
            is_retried=latest.message(retry_id).stage in ("queued", "running", "ended"),
            is_behind=not (state.rules.retries_turns or state.stage == "idle" or whole.is_over),
        )
        # With no event of its own, it ends only if its conversation is terminated.
        own = {"after": after, "result": ended.result if ended else whole.result, "steering": tuple(steering)}
        return whole.model_copy(update=standing._asdict() | own | {"turn": turn})


def was_withdrawn(message: MessageView) -> bool:
    """Its only event is then the one that ends it."""
    return message.through == message.after + 1


def steering_in(events: Sequence[on.Event]) -> list[on.Steered]:
    """The steering messages among the events of a run or a turn, without those that came too late to join a turn."""
    steered: list[on.Steered] = []
    turn, first = "", 0
    for event in events:
        if isinstance(event, on.Steered):
            steered.append(event)
        elif isinstance(event, on.Decided) and steered and _is_answer(steered[-1], event):
            steered.pop()
        elif isinstance(event, on.TurnStarted):
            turn, first = event.id, len(steered)
        elif isinstance(event, on.TurnEnded) and turn in event.ids:
            steered[first:] = [each for each in steered[first:] if each.message_id in ("", *event.ids)]
    return steered


def _is_answer(message: on.Steered, decided: on.Decided) -> bool:
    """A message that only answers a question reaches the model as that call's result."""
    return decided.cursor == message.cursor + 1 and decided.text == message.text and not message.files


def _place(at: Execution) -> Place:
    had = at.description.raw_info.priority
    return Place(
        task_queue=at.description.task_queue,
        priority=had.priority_key or None,
        fairness_key=had.fairness_key or None,
        fairness_weight=had.fairness_weight or None,
    )


def _expired(run_id: str) -> RunNotFoundError:
    return RunNotFoundError(f"That turn of conversation {run_id!r} is no longer kept.")
