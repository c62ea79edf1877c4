"""`Conversation`: sending messages to one lasting run. `TurnHandle`: the answer to one of them."""

import time
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, suppress
from functools import partial
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from endstop.agent.config import AgentConfig
from endstop.exceptions import ControlError, RunNotFoundError, ServerError
from endstop.records import signals
from endstop.records.budget import Budget
from endstop.records.effects import Effect
from endstop.records.events import Event, TurnEnded
from endstop.records.messages import Message
from endstop.records.result import AgentResult, Pending, RunStatus
from endstop.runs.finding import summaries
from endstop.runs.handles.handle import RunHandle
from endstop.runs.handles.signalling import VERDICT_TIMEOUT, checked_signal, send_signal
from endstop.runs.reading import answer_types, effects, heartbeats
from endstop.runs.reading import follow as following
from endstop.runs.reading.executions import Execution
from endstop.runs.reading.follower import await_change, next_change
from endstop.runs.reading.past import Outline, was_withdrawn
from endstop.runs.reading.patience import PASSING, patiently
from endstop.runs.reading.reader import Reader
from endstop.runs.starting import new_run, retry_fork
from endstop.runs.starting.launcher import Launcher, prepare
from endstop.runs.starting.options import ConversationOptions, checked
from endstop.workflows.view import MessageView

T = TypeVar("T", covariant=True)

WhenBusy = Literal["queue", "steer", "interrupt"]

# For so many seconds, a wait for a turn goes on from the verdict on its message, which saves a query.
VERDICT_IS_FRESH = 60.0


class _Verdict(NamedTuple):
    at: Execution
    view: MessageView
    read_at: float


class TurnHandle(RunHandle[T]):
    """The turn that answers one message of a conversation. It has a run handle's methods, and raises the same.

    `id` is the conversation's, and `message_id` the message's. A message that steers shares the turn that it joins.
    `cancel()` ends this turn alone, or withdraws the message if it is still waiting. `pause()` on a waiting message
    holds its turn when that begins.

    `fork()` gives a run of its own, which sees nothing that came later, and leaves the conversation as it is. `undo()`
    takes back this turn's effects alone, and the model is told before its next turn. Both work while the conversation
    is open. They and `retry()` raise `ControlError` for a message that is still waiting or was withdrawn.
    """

    def __init__(
        self, reader: Reader, id: str, shapes: answer_types.Shapes, launcher: Launcher, message_id: str
    ) -> None:
        super().__init__(reader, id, shapes, launcher)
        self.message_id = message_id
        self._scope = {"turn": message_id}
        self._verdict: _Verdict | None = None

    def __repr__(self) -> str:
        return f"<turn {self.message_id} of {self.id}>"

    async def result(self) -> AgentResult[T]:
        """Wait for the turn to end, and return its result. How it ended is on the result, and is never raised."""
        verdict, self._verdict = self._verdict, None
        at, view = await self._until(("ended",), verdict)
        if view.stage != "ended":  # The conversation was ended from outside.
            return await super().result()
        return answer_types.typed(await self._result_of(at, view), self._shapes)

    async def status(self) -> RunStatus:
        """Return where the turn stands. While its message waits for earlier turns, the state is `waiting`."""
        view = await self._view(at := await self._reader.describe(self.id))
        status = await heartbeats.status(self._reader, at)
        if view.stage == "running" or (view.stage == "queued" and not at.is_open):
            return status
        own = RunStatus(id=self.id, agent=status.agent, state="waiting", cursor=status.cursor)
        if view.stage == "queued":
            return own.model_copy(update={"waiting_for": "the turns before it"})
        result = await self._result_of(at, view)
        ended = {"state": "ended", "ending": result.ending, "usage": result.usage, "cursor": view.through}
        return own.model_copy(update=ended | {"step": result.usage.llm_calls})

    def events(self, after: int = 0, *, follow: bool = True) -> AsyncIterator[Event]:
        """Return an iterator over this turn's part of the journal, from `turn_started` to `turn_ended`."""
        return self._events(after, follow)

    async def pending(self) -> list[Pending]:
        """Return what this turn and its sub-agents await from a person."""
        items = await super().pending()
        return items if (await self._view(await self._reader.describe(self.id))).stage == "running" else []

    async def effects(self) -> list[Effect]:
        """Return what this turn did to the world so far, oldest first."""
        view = await self._view(await self._reader.describe(self.id))
        if view.stage == "queued" or was_withdrawn(view):
            return []
        return await effects.effects(self._reader.journal, self.id, view.after, one_turn=True)

    async def retry(self, *, budget: Budget | None = None, model: str | None = None) -> RunHandle[T]:
        """Go on from where the turn ended in an error, with fresh budgets, and return the retry's handle.

        In an open conversation, that is a `TurnHandle`: the retry is its next turn, and later ones go on from its
        answer. In a closed one it is a run of its own. Two retries of one turn are one.
        A turn that gave an answer can be retried if its result has `cut_short`, as a run can.

        Raises:
            ControlError: The turn hasn't ended, succeeded in full or is being undone. Or its conversation has too many
                messages waiting, or had later turns and has been closed.
            ConfigError: An argument is malformed, or some other run was given the retry's id.
        """
        outline = await self._outline()
        assert outline.turn
        if not outline.turn.is_retried:
            if outline.is_over:
                return await super().retry(budget=budget, model=model)
            message = await retry_fork.retry_in_conversation(self._past, outline, budget, model)
            signal = checked_signal(signals.RetryTurn, **message.model_dump(exclude={"token"}))
            with suppress(ControlError):  # It has ended. The verdict says so, unless another caller's retry got in.
                await send_signal(self._reader, self.id, signal)
            await _await_verdict(self._reader, self.id, message.id)
        return run_or_turn(self, outline.turn.retry_id)

    async def _running_sub_agents(self) -> list[str]:
        found = await super()._running_sub_agents()
        is_own = found and (await self._view(await self._reader.describe(self.id))).stage == "running"
        return found if is_own else []

    async def _outline(self) -> Outline:
        return await self._past.outline(self.id, await self._past.turn_of(self.id, self.message_id))

    async def _events(self, after: int, live: bool) -> AsyncIterator[Event]:
        stages = ("running", "ended") if live else ("queued", "running", "ended")
        _, view = await self._until(stages, self._verdict if live and not after else None)
        if view.stage == "queued" or (view.through and after >= view.through):
            return
        events = following.follow(self._reader, self.id, max(after, view.after), live=live, turn=view.turn)
        async with aclosing(events):
            async for event in events:
                if view.through and event.cursor > view.through:  # Its own are past the namespace's retention.
                    return
                yield event
                if isinstance(event, TurnEnded) and self.message_id in event.ids:
                    return

    async def _until(self, stages: Sequence[str], verdict: _Verdict | None) -> tuple[Execution, MessageView]:
        if verdict and time.monotonic() < verdict.read_at + VERDICT_IS_FRESH:
            with suppress(RunNotFoundError):  # Its history may have gone since, and the archive may have the turn.
                return await self._wait_from(verdict.at, verdict.view, stages)
        at = await patiently(partial(self._reader.describe, self.id), PASSING)
        return await self._wait_from(at, await patiently(partial(self._view, at), PASSING), stages)

    async def _wait_from(
        self, at: Execution, view: MessageView, stages: Sequence[str]
    ) -> tuple[Execution, MessageView]:
        while view.stage not in stages and at.is_open:
            # While no other message waits, a step that is under way is this turn's own, and shows that it goes on.
            at = await next_change(self._reader, at, ignores_steps=view.is_alone)
            view = await patiently(partial(self._view, at), PASSING)
        return at, view

    async def _view(self, at: Execution) -> MessageView:
        view = await self._reader.message(at, self.message_id)
        if view.stage in ("unknown", "refused"):
            raise RunNotFoundError(
                f"Conversation {self.id!r} has no message {self.message_id!r}. {view.reason}".strip()
            )
        return view

    async def _result_of(self, at: Execution, view: MessageView) -> AgentResult[Any]:
        if view.result:
            return view.result
        page, _ = await self._reader.events(self.id, view.through - 1, at)
        if page.events and isinstance(event := page.events[0], TurnEnded) and event.cursor == view.through:
            return event.result
        raise RunNotFoundError(f"Message {self.message_id!r} was answered, but that result is no longer kept.")


class Conversation(Generic[T]):
    """A conversation, by its id. `Client.conversation` makes these. It begins with the first message.

    Any method may raise the errors of `RunHandle`, and all work while no worker is up.
    """

    def __init__(
        self,
        reader: Reader,
        id: str,
        agent: AgentConfig[T] | str,
        shapes: answer_types.Shapes,
        launcher: Launcher,
        options: ConversationOptions,
    ) -> None:
        self.id = id
        self._reader, self._agent, self._shapes, self._launcher = reader, agent, shapes, launcher
        self._close_after = checked(options, ConversationOptions).get("close_after")
        self._options = {name: value for name, value in options.items() if name != "close_after"}
        self._run: RunHandle[T] = RunHandle(reader, id, shapes, launcher)

    def __repr__(self) -> str:
        return f"<conversation {self.id}>"

    async def send(self, input: object, *, id: str | None = None, when_busy: WhenBusy = "queue") -> TurnHandle[T]:
        """Send a message, and return its turn once the conversation has accepted it, or will when a worker is up.

        Args:
            input: As for `Client.start`.
            id: One id is one message, so sending it again only finds its turn. After a `ServerError`, do that.
            when_busy: If earlier messages are unanswered: "queue" waits for a turn of its own, "steer" joins the
                turn of the message before it, and "interrupt" cancels their turns. The model reads all, in order.

        Raises:
            ConfigError: An argument is malformed, or the conversation's id belongs to another agent's run.
            ControlError: The conversation is closed or is a plain run, or too many messages are waiting.
        """
        new = await prepare(self._agent, input, {**self._options, "id": self.id})
        has_context = self._options.get("context") is not None
        conversation, message = new_run.as_conversation(
            new, id, when_busy, has_context=has_context, close_after=self._close_after
        )
        await self._launcher.send(conversation, message)
        turn = self.turn(message.id)
        turn._verdict = await _await_verdict(self._reader, self.id, message.id)  # noqa: SLF001
        return turn

    def turn(self, message_id: str) -> TurnHandle[T]:
        """Return the turn of a message that was sent before. An unknown id raises only when the handle is used."""
        return TurnHandle(self._reader, self.id, self._shapes, self._launcher, message_id)

    async def transcript(self) -> list[Message]:
        """Return the conversation as the model now has it, without waiting messages. A new one is empty."""
        with suppress(RunNotFoundError):
            return await self._run.transcript()
        return []

    async def status(self) -> RunStatus:
        """Return where the running turn stands. Between turns the state is `idle`, and `usage` is that of them all."""
        return await self._run.status()

    async def close(self) -> None:
        """Take no more messages. Those that were accepted are still answered, and then the workflow ends."""
        with suppress(ControlError, RunNotFoundError):
            await send_signal(self._reader, self.id, signals.Close())


def run_or_turn(run: RunHandle[T], message_id: str | None) -> RunHandle[T]:
    """For the ways in that take a run's id, and with it perhaps the id of one of its messages."""
    if message_id is None:
        return run
    return TurnHandle(run._reader, run.id, run._shapes, run._launcher, message_id)  # noqa: SLF001


async def _await_verdict(reader: Reader, run_id: str, id: str) -> _Verdict:
    give_up_at = time.monotonic() + 3 * VERDICT_TIMEOUT
    while time.monotonic() < give_up_at:
        at = await reader.describe(run_id)
        view = await reader.read(at, MessageView, "message", id, include_pending_signals=True)
        if view.stage == "refused":
            raise ControlError(view.reason)
        if view.stage != "unknown":
            return _Verdict(at, view, time.monotonic())
        if not at.is_open and (await summaries.summarise(at.description)).kind != "conversation":
            raise ControlError(f"{run_id!r} is a plain run that has ended. Begin a conversation with another id.")
        if not at.is_open:
            raise ControlError(f"{run_id!r} has been closed or has ended. Begin a conversation with another id.")
        await await_change(reader, at, at_most=1)
    raise ServerError(f"Message {id!r} was sent, but its verdict can't be read. Send it again with that id.")
