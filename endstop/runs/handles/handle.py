"""`RunHandle`: reading and controlling one run."""

import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Generic, TypeVar

from endstop.agent.config import AgentConfig
from endstop.exceptions import ConfigError, ControlError, RunNotFoundError, ServerError
from endstop.files.content import Parts, as_parts, joined
from endstop.files.file import File
from endstop.records import ids, signals
from endstop.records.budget import Budget
from endstop.records.effects import Effect
from endstop.records.events import Event
from endstop.records.messages import Message
from endstop.records.result import AgentResult, Pending, RunStatus
from endstop.records.transcript import Position
from endstop.runs.finding import listing, summaries
from endstop.runs.handles import deciding, steering, undoing
from endstop.runs.handles.partial_answers import partial_answers_in
from endstop.runs.handles.signalling import checked_signal, find_verdict, send_signal
from endstop.runs.reading import answer_types, effects, heartbeats
from endstop.runs.reading import follow as following
from endstop.runs.reading.past import Outline, Past
from endstop.runs.reading.reader import Reader
from endstop.runs.starting import retry_fork
from endstop.runs.starting.launcher import Launcher
from endstop.tools.values import as_given
from endstop.workflows.view import PendingPage, TranscriptPage

T = TypeVar("T", covariant=True)


class RunHandle(Generic[T]):
    """A run, by its id. Every method works while no worker is up: a control then waits for the next one.

    Any method may raise the errors below. Each names those that are its own.

    Raises:
        RunNotFoundError: No run has this id, or it has been deleted or has expired.
        ServerError: The Temporal server can't be reached, or it refused the request.
        CodecError: The run is encrypted, and this client lacks its codec or its key. Only `cancel`, `pause` and
            `resume` need none.
        EndstopError: The run had to be replayed here and can't be, since its worker has a newer Endstop or a plugin
            that this client lacks.
    """

    def __init__(self, reader: Reader, id: str, shapes: answer_types.Shapes, launcher: Launcher) -> None:
        self.id = id
        self._reader, self._shapes, self._launcher = reader, shapes, launcher
        self._past = Past(reader)
        # The fields that say whom a signal is for. A run needs none, and a conversation's turn names its message.
        self._scope: dict[str, Any] = {}

    def __repr__(self) -> str:
        return f"<run {self.id}>"

    async def result(self) -> AgentResult[T]:
        """Wait for the run to end, and return its result. How it ended is on the result, and is never raised.

        The wait outlasts a short outage of the server. Cancelling it leaves the run going.
        """
        return answer_types.typed(await self._reader.result(self.id), self._shapes)

    async def status(self) -> RunStatus:
        """Return where the run stands, with its usage so far. Once that says `ended`, `result()` doesn't wait."""
        at = await self._reader.describe(self.id)
        status = await heartbeats.status(self._reader, at)
        if status.state == "ended" and at.is_open and (await self._reader.describe(self.id)).is_open:
            # Its end is decided, but there is no result until a worker has closed it.
            return status.model_copy(update={"state": "running", "ending": None})
        return status

    async def summary(self) -> summaries.RunSummary:
        """Return the run's row of `Client.list`, which has its labels. It takes no worker and no replay."""
        found = await summaries.read((await self._reader.describe(self.id)).description)
        return await listing.summary(self._reader, found)

    def events(self, after: int = 0, *, follow: bool = True) -> AsyncIterator[Event]:
        """Return an iterator over the journal after cursor `after`. Errors are raised by the iterator.

        With `follow`, it goes on until the run ends, has live text too, and outlasts a short outage of the server.
        """
        return following.follow(self._reader, self.id, after, live=follow)

    def partial_answers(self) -> AsyncIterator[Any]:
        """Return an iterator over the typed answer as JSON data, each time that it has grown, until the run ends.

        It isn't validated, and begins anew if the model has to try again. Only `result()` is the answer.
        """
        return partial_answers_in(self.events(), self._shapes)

    async def transcript(self) -> list[Message]:
        """Return the conversation as the model now has it. What compaction took out of it is in `events()`."""
        at, end, more = await self._reader.describe(self.id), Position(), True
        messages: list[Message] = []
        while more:
            page = await self._reader.read(at, TranscriptPage, "transcript", end.length, end.digest)
            messages[page.start :], end, more = page.messages, page.end, page.more
        return messages

    async def pending(self) -> list[Pending]:
        """Return what this run and its sub-agents await from a person. An ended run awaits nothing."""
        at, page = await self._reader.describe(self.id), PendingPage(items=(), more=True)
        items: list[Pending] = []
        while page.more and at.is_open:
            page = await self._reader.read(at, PendingPage, "pending", len(items), include_pending_signals=True)
            # Readers share a replay, and a caller may edit the arguments in order to approve them.
            items += [item.model_copy(deep=True) for item in page.items]
        return await deciding.as_settled_above(self._reader, self.id, items)

    async def cancel(self) -> None:
        """Stop what is in flight and end the run as `cancelled`. A run that has ended stays as it is.

        Returns once the server has the request. Await `result()` for the end.
        """
        with suppress(ControlError):
            await send_signal(self._reader, self.id, signals.Cancel(**self._scope))

    async def pause(self) -> None:
        """Start no further step, here or in any sub-agent. What is in flight goes on to its end.

        Returns once the server has the request.

        Raises:
            ControlError: The run has ended.
        """
        await self._send_at_every_depth(signals.Pause)

    async def resume(self) -> None:
        """Let a paused run and its sub-agents go on. Returns once the server has the request.

        Raises:
            ControlError: The run has ended.
        """
        await self._send_at_every_depth(signals.Resume)

    async def steer(self, text: Parts, *, id: str | None = None) -> None:
        """Add a message before the next model call. If there is none, it is in the result's `undelivered`.

        It may be a `File`, or a list of text and files.
        Returns once the run has accepted it, or will when a worker is up.

        Args:
            id: One id is one message, so sending it again adds nothing, and returns even if the run has ended since.

        Raises:
            ControlError: The run has ended, or it refused the message: it is too large, or another has its `id`.
            ConfigError: A file is corrupt or of a kind that no model takes.
        """
        parts: Sequence[Any] = as_parts(text)
        if not all(isinstance(part, str | File) for part in parts):
            raise ControlError("text: A message is a string, a File or a list of those.")
        content, identity = joined(parts), {}
        if id is not None:
            checked_signal(signals.Steer, text=content.text, id=id)
            if (unsent := await steering.identity_if_unsent(self._reader, self.id, id, content.text)) is None:
                return
            identity = unsent
        if await content.check():  # A file for an encrypted run must not be stored as it is.
            await self._reader.check_codec(await self._reader.describe(self.id))
        files = await content.store(self._launcher.artifacts(), self.id) if content.files else ()
        await self._submit(signals.Steer, text=content.text, files=files, **identity, **self._scope)

    async def approve(self, id: str, arguments: Mapping[str, Any] | None = None, *, by: str = "") -> bool:
        """Let a call run, with `arguments` in place of its own if they are given.

        For an item of the kind "budget", they are the new limits. With none, the run gets as much again.
        Returns True once the run has accepted it, or will when a worker is up. Returns False if those
        arguments have yet to be validated, because no worker is up. If the call then doesn't run on this approval,
        as when a policy denies it after all, an `approval_unused` event says why.

        Raises:
            ControlError: The run has ended, the item is unknown, settled or a question, or the arguments aren't valid.
        """
        return await self._decide(signals.Approval, by, id=id, arguments=as_given(arguments))

    async def deny(self, id: str, reason: str = "", *, by: str = "") -> None:
        """Refuse a call, a question or an answer. The model is told the reason.

        Returns once the run has accepted it, or will when a worker is up.

        Raises:
            ControlError: The run has ended, or the item is unknown or already settled.
        """
        await self._decide(signals.Denial, by, id=id, reason=reason)

    async def answer(self, id: str, text: str, *, by: str = "") -> None:
        """Answer a question that the model asked with `ask_user`.

        Returns once the run has accepted it, or will when a worker is up.

        Raises:
            ControlError: The run has ended, or the item is unknown, already settled or not a question.
        """
        await self._decide(signals.Answer, by, id=id, text=text)

    async def deliver(self, key: str, payload: Any = None) -> None:
        """Give the call that waits for `key` its result: text, or JSON data. It may be a sub-agent's call.

        One that comes early is kept, and a repeated one changes nothing.
        Returns once the run has accepted it, or will when a worker is up.

        Raises:
            ControlError: The run has ended, the payload is too large, or too many early deliveries are being kept.
        """
        await self._submit(signals.Delivery, key=key, payload=payload)

    async def effects(self) -> list[Effect]:
        """Return what the run has done to the world, oldest first, with its sub-agents and the run that it retries."""
        archive = self._reader.archive
        return await effects.effects(self._reader.journal, self.id, undone=archive.undone_turns if archive else None)

    async def undo(self, *, retry_failed: bool = False) -> list[Effect]:
        """Undo an ended run's effects, newest first. Returns `effects()` once that is over, which takes a worker.

        Calling this again goes on with the effects whose `undo` has never been called, and repeats none.
        Cancelling the wait leaves the undo going.

        Args:
            retry_failed: Also call each `undo` again that failed or was cut off. It may have taken effect the first
                time, so check that before you ask.

        Raises:
            ControlError: The run hasn't ended, is a whole conversation, or has been retried. Or `retry_failed` is
                given while an undo without it is under way.
            ConfigError: Some other run was given the undo's id.
        """
        await self._reader.result(await start_undo(self, retry_failed=retry_failed))
        return await self.effects()

    async def retry(self, *, budget: Budget | None = None, model: str | None = None) -> "RunHandle[T]":
        """Go on from where the run ended in an error, with fresh budgets, and return the new run's handle.

        A run that gave an answer can be retried if its result has `cut_short`. The sub-agents named there go on from
        where they stopped, with the counts of calls in `budget` where those are larger than their own.
        Two retries of one run are one run, so the second call's arguments change nothing.

        Raises:
            ControlError: The run hasn't ended, succeeded in full, or is a sub-agent's or a whole conversation.
            ConfigError: An argument is malformed, or some other run was given the retry's id.
        """
        outline = await self._outline()
        await self._launcher.begin(new := await retry_fork.retry(self._past, outline, budget, model), outline.place)
        return RunHandle(self._reader, new.id, self._shapes, self._launcher)

    async def fork(
        self,
        *,
        step: int = 1,
        model: str | None = None,
        instructions: str | None = None,
        budget: Budget | None = None,
        agent: AgentConfig[Any] | None = None,
        live_tools: bool = False,
        id: str | None = None,
    ) -> "RunHandle[T]":
        """Keep all that came before model call `step`, make that call anew, and return the new run's handle.

        It is a rehearsal: only read-only tools run. Any other call gets this run's result for the same arguments,
        or else `not_run`. Nobody is asked, no hook is called, and no memory is stored.

        Args:
            agent: Another config to go on with, in place of the run's own. After a handoff, the first agent's takes the
                run back only if `with_` has changed what that agent's model is sent.
            live_tools: Make it an ordinary run, whose tools have their effects.
            id: The fork's id. If a fork of this run already has it, that fork's handle is returned.

        Raises:
            ControlError: The run is a sub-agent's or a whole conversation.
            ConfigError: An argument is malformed, the run has no such step, or `id` is taken as for `Client.start`.
        """
        retry_fork.check_top_level(outline := await self._outline(), "forked")
        moment = await self._past.moment(outline, step)
        changes = {"model": model, "instructions": instructions, "budget": budget}
        new = await retry_fork.fork(self._past, outline, step, moment, agent, live_tools, id, **changes)
        await self._launcher.begin(new, outline.place)
        return RunHandle(self._reader, new.id, answer_types.shapes_of(agent) if agent else self._shapes, self._launcher)

    async def _send_at_every_depth(self, kind: type[signals.Pause | signals.Resume]) -> None:
        """A run passes these on by itself, but only once a worker is up, and a sub-agent could get that worker first.

        The run is told last, so that if two callers race, what it passes on is the last that its sub-agents hear.
        """
        for id in await self._running_sub_agents():
            with suppress(ControlError, RunNotFoundError):  # It has just ended.
                await RunHandle(self._reader, id, self._shapes, self._launcher)._send_at_every_depth(kind)  # noqa: SLF001
        await send_signal(self._reader, self.id, kind(**self._scope))

    async def _running_sub_agents(self) -> list[str]:
        children = (await self._reader.describe(self.id)).description.raw_description.pending_children
        return [child.workflow_id for child in children if ids.is_sub_agent_of(child.workflow_id, self.id)]

    async def _outline(self) -> Outline:
        return await self._past.outline(self.id)

    async def _decide(self, kind: type[signals.Decision], by: str, **fields: Any) -> bool:
        fields |= {"by": by or self._reader.client.identity, "sent_at": time.time()}
        checked_signal(kind, **fields)
        place = await deciding.topmost(self._reader, self.id, fields["id"])
        run = self if place.run_id == self.id else RunHandle(self._reader, place.run_id, self._shapes, self._launcher)
        return await run._submit(kind, **fields | {"id": place.item_id})  # noqa: SLF001

    async def _submit(self, kind: type[signals.Sendable], **fields: Any) -> bool:
        """Send a signal, and find the run's verdict on it in the journal. Return False if there is none yet."""
        signal = checked_signal(kind, **fields)
        # The verdict will come after this cursor. That holds with no worker too, since the status then includes the
        # events of the signals that are waiting.
        cursor = (await self.status()).cursor
        await send_signal(self._reader, self.id, signal)
        try:
            return await find_verdict(self._reader, self.id, signal, cursor)
        except ServerError as error:
            raise ServerError(f"This was sent, so don't repeat it, but its verdict can't be read. {error}") from error


def reader_of_run(run: RunHandle[Any]) -> Reader:
    return run._reader  # noqa: SLF001


def past_of(run: RunHandle[Any]) -> Past:
    return run._past  # noqa: SLF001


async def outline_of(run: RunHandle[Any]) -> Outline:
    return await run._outline()  # noqa: SLF001


async def start_undo(run: RunHandle[Any], *, retry_failed: bool = False) -> str:
    """Begin the run's undo as `RunHandle.undo` does, and return the attempt's id without waiting for its end."""
    if not isinstance(retry_failed, bool):
        raise ConfigError(f"retry_failed is True or False, not {retry_failed!r:.80}.")
    request = await retry_fork.undo(past_of(run), outline := await outline_of(run))
    reader, launcher = run._reader, run._launcher  # noqa: SLF001
    return await undoing.begin(reader, launcher, request, outline.place, retry_failed=retry_failed)
