"""A conversation in memory. `Runs` drives it, as it does a run, and the handles here only post to it and read it."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any, Generic, TypeVar

from endstop.activities.job import Resources
from endstop.agent.config import AgentConfig
from endstop.exceptions import ControlError
from endstop.records import signals
from endstop.records.events import Decided, Delivered, Event, SignalRefused, TurnEnded
from endstop.records.messages import Message
from endstop.records.result import AgentResult, Pending, RunStatus
from endstop.records.spec import RunInput
from endstop.runs.handles.conversation import WhenBusy
from endstop.runs.handles.signalling import checked_signal
from endstop.runs.reading import answer_types
from endstop.runs.starting import new_run
from endstop.runs.starting.launcher import prepare
from endstop.testing.in_memory import Runs, resources_for
from endstop.tools.values import as_given
from endstop.workflows.view import MessageView, RunView

T = TypeVar("T", covariant=True)


@asynccontextmanager
async def conversation_in_memory(
    agent: AgentConfig[T],
    *,
    context: Mapping[str, Any] | None = None,
    allowed_tools: Sequence[str] | None = None,
) -> AsyncIterator["InMemoryConversation[T]"]:
    """Open a conversation with `agent` that needs no server, for a test. Use it with `async with`.

    Leaving the block closes the conversation, and cancels the turns that haven't ended.

    Raises:
        ConfigError: The agent is malformed, or hands off to a name that it doesn't reach.
    """
    async with resources_for(agent) as resources:
        driver = _Driver(resources, agent.name)
        try:
            await driver.until(driver.has_begun)
            yield InMemoryConversation(driver, agent, context, allowed_tools)
        finally:
            await driver.abort()


class InMemoryConversation(Generic[T]):
    """What `conversation_in_memory` gives. Each method does and raises what that of `Conversation` does."""

    def __init__(
        self,
        driver: "_Driver",
        agent: AgentConfig[T],
        context: Mapping[str, Any] | None,
        allowed_tools: Sequence[str] | None,
    ) -> None:
        self.id = driver.id
        self._driver, self._agent, self._context, self._allowed_tools = driver, agent, context, allowed_tools

    async def send(self, input: object, *, id: str | None = None, when_busy: WhenBusy = "queue") -> "InMemoryTurn[T]":
        """Send a message, and return its turn once the conversation has accepted it."""
        options = {"id": self.id, "context": self._context, "allowed_tools": self._allowed_tools}
        new = await prepare(self._agent, input, options, is_traced=False)
        _, message = new_run.as_conversation(new, id, when_busy, has_context=self._context is not None)
        await new.content.store(self._driver.resources.artifacts, self.id)
        await self._driver.send(message)
        view = self._driver.view.message(message.id)
        if view.stage == "refused":
            raise ControlError(view.reason)
        if view.stage == "unknown":
            raise ControlError(f"{self.id!r} has been closed. Begin another conversation.")
        return InMemoryTurn(self._driver, message.id, answer_types.shapes_of(self._agent))

    async def transcript(self) -> list[Message]:
        """Return the conversation as the model now has it, without waiting messages."""
        return list(self._driver.view.state.transcript.messages)

    async def status(self) -> RunStatus:
        """Return where the running turn stands. Between turns the state is `idle`, and `usage` is that of them all."""
        return self._driver.view.status()

    async def close(self) -> None:
        """Take no more messages. Those that were accepted are still answered."""
        await self._driver.send(signals.Close())


class InMemoryTurn(Generic[T]):
    """The turn that answers one message. Each method does and raises what that of `TurnHandle` does.

    While a test awaits `result()` or the next of `events()`, the clock skips backoff, sleeps and time-outs.
    """

    def __init__(self, driver: "_Driver", message_id: str, shapes: answer_types.Shapes) -> None:
        self.message_id = message_id
        self._driver, self._shapes = driver, shapes

    async def result(self) -> AgentResult[T]:
        """Wait for the turn to end, and return its result. An open item with no time-out holds it until decided."""
        await self._driver.until(lambda: self._view.stage == "ended")
        ended = self._driver.view.journal[self._view.through - 1]
        assert isinstance(ended, TurnEnded)
        return answer_types.typed(ended.result, self._shapes)

    async def events(self, after: int = 0) -> AsyncIterator[Event]:
        """Iterate over this turn's part of the journal, from cursor `after` to `turn_ended`. It has no live text."""
        await self._driver.until(lambda: self._view.stage != "queued")
        journal, cursor = self._driver.view.journal, max(after, self._view.after)

        def is_over() -> bool:
            return self._view.stage == "ended" and cursor >= self._view.through

        while True:
            await self._driver.until(lambda: cursor < len(journal) or is_over())  # noqa: B023
            if is_over():
                return
            yield journal[cursor]
            cursor += 1

    async def pending(self) -> list[Pending]:
        """Return what this turn and its sub-agents await from a person."""
        items: list[Pending] = []
        more = self._view.stage == "running"
        while more:
            page = self._driver.view.pending(len(items))
            items += [item.model_copy(deep=True) for item in page.items]  # A test may edit the arguments.
            more = page.more
        return items

    async def approve(self, id: str, arguments: Mapping[str, Any] | None = None, *, by: str = "") -> bool:
        """Let a call run, with `arguments` in place of its own if they are given. Returns True once it is accepted."""
        await self._driver.decide(signals.Approval, by, id=id, arguments=as_given(arguments))
        return True

    async def deny(self, id: str, reason: str = "", *, by: str = "") -> None:
        """Refuse a call, a question or an answer. The model is told the reason."""
        await self._driver.decide(signals.Denial, by, id=id, reason=reason)

    async def answer(self, id: str, text: str, *, by: str = "") -> None:
        """Answer a question that the model asked with `ask_user`."""
        await self._driver.decide(signals.Answer, by, id=id, text=text)

    async def deliver(self, key: str, payload: Any = None) -> None:
        """Give the call that waits for `key` its result. One that comes early is kept."""
        await self._driver.submit(checked_signal(signals.Delivery, key=key, payload=payload))

    async def cancel(self) -> None:
        """End this turn alone as `cancelled`, or withdraw its message if that is still waiting."""
        await self._driver.send(signals.Cancel(turn=self.message_id))

    @property
    def _view(self) -> MessageView:
        return self._driver.view.message(self.message_id)


class _Driver(Runs):
    """Runs the conversation in a task beside the test, which plays the part of its people and webhooks.

    The clock skips ahead only while the test is blocked in `until`. At any other time the test may be about to
    deliver or decide something, and a time-out must not overtake that.
    """

    def __init__(self, resources: Resources, agent: str) -> None:
        super().__init__(resources)
        self.id = f"{agent}-in-memory"
        self._news = asyncio.Event()
        self._task = asyncio.create_task(self.run(self.id, RunInput(agent=agent, input="", conversation=True)))
        self._task.add_done_callback(lambda _: self.on_wait())

    @property
    def view(self) -> RunView:
        return self._views[self.id]

    def has_begun(self) -> bool:
        return self.id in self._views

    def decision(self, pending: Pending) -> None:
        return None

    def on_wait(self) -> None:
        self._news.set()
        self._news.clear()

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            if self._task.done():
                self._task.result()  # If it failed, that is the better error.
                raise ControlError(f"{self.id!r} has been closed, and has ended.")
            self.skip_idle_time()
            await self._news.wait()

    async def send(self, signal: signals.Signal) -> None:
        """Returns once the loop has taken the signal in, or has ended."""
        self.post(self.id, signal)
        await self.until(lambda: self._mail[self.id].empty() or self._has_ended())

    async def submit(self, signal: signals.Sendable) -> None:
        """Send a signal, and raise `ControlError` if the journal says that it was refused."""
        journal, start = self.view.journal, len(self.view.journal)

        def verdicts() -> list[Event]:
            events = (event for event in journal[start:] if isinstance(event, Decided | Delivered | SignalRefused))
            return [event for event in events if event.token == signal.token]

        self.post(self.id, signal)
        await self.until(lambda: bool(verdicts()))
        if isinstance(verdict := verdicts()[0], SignalRefused):
            raise ControlError(verdict.reason)

    async def decide(self, kind: type[signals.Decision], by: str, **fields: Any) -> None:
        await self.submit(checked_signal(kind, by=by or "test", **fields))

    async def abort(self) -> None:
        try:
            await self.send(signals.Abort())
            await self.until(self._has_ended)
        finally:
            self._task.cancel()

    def _has_ended(self) -> bool:
        return self._task.done() and not self._task.exception()
