"""`Launcher`: the one place from which a client starts a run's workflow."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any, Protocol

from temporalio import client as temporal
from temporalio.common import Priority, TypedSearchAttributes, WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError

from endstop import telemetry
from endstop.agent.config import AgentConfig
from endstop.artifacts import Artifacts, open_store
from endstop.artifacts.holding import schedule_holder
from endstop.exceptions import ConfigError, RunNotFoundError
from endstop.records import ids
from endstop.records.labels import check_labels
from endstop.records.signals import ChatMessage
from endstop.runs.finding import listing, summaries
from endstop.runs.reading.executions import Execution
from endstop.runs.reading.past import Place
from endstop.runs.reading.patience import patiently
from endstop.runs.reading.reader import Reader, translated
from endstop.runs.starting import new_run, ownership, priority, schedules
from endstop.runs.starting.new_run import NewRun
from endstop.runs.starting.plain_text import PlainTextGuard
from endstop.workflows.display import title
from endstop.workflows.index import Registered, attributes_at_start, memo_at_start
from endstop.workflows.wire import WORKFLOW, pack

# A new conversation is kept from the workers for this long. Its first message ends the wait, so that the worker's
# first task has both.
WAIT_FOR_FIRST_MESSAGE = timedelta(seconds=5)


class ClientSettings(Protocol):
    """What a launcher reads of its `Client`. It reads them at each start, since they are public and may be changed."""

    temporal: temporal.Client
    task_queue: str
    artifacts: str | None
    fair_by: str


async def prepare(
    agent: AgentConfig[Any] | str, input: object, options: Mapping[str, Any], *, is_traced: bool = True
) -> NewRun:
    """`new_run.from_arguments` for async code. If the run `is_traced`, it joins the caller's current trace."""
    await (content := new_run.content_of(agent, input)).check()
    return new_run.from_arguments(agent, content, options, traceparent=telemetry.current() if is_traced else None)


class Launcher:
    """Each client has one, and shares it with the handles that it makes."""

    def __init__(self, client: ClientSettings, reader: Reader) -> None:
        self._client, self._reader = client, reader
        self._registered: Registered | None = None
        self._plain_text = PlainTextGuard()

    async def begin(self, new: NewRun, origin: Place | None = None) -> None:
        """Start the run, unless it has been started before. Raise a `ConfigError` if its id is another's.

        A retry, a fork or an undo takes the place in line of the run that it comes from, and gives that as `origin`.
        """
        new = await self._with_inherited_labels(new)
        await self._plain_text.check(self._client.temporal, self._place_in_line(new, origin)[0])
        # The id is checked first, or a start that is refused would leave its files in the care of another's run.
        # And Temporal would let a new run have the id of one that only the archive still keeps.
        found = await self.find(new) if new.request.files or await self._is_in_archive(new.id) else None
        if found and found.is_archived:
            return
        if new.request.files:
            await self._keep_files(new, new.id)
        await self._start_or_find(new, origin)

    async def send(self, conversation: NewRun, message: ChatMessage) -> None:
        """Send a message, and begin its conversation if this is the first."""
        # The id is taken in a request of its own. If the message began the conversation, then of two tenants who began
        # the same id at the same moment, one would have its message read in the other's conversation.
        found = await self.find(conversation)
        if found and found.is_archived:  # It may know this message, and its verdict on any other is that it has ended.
            return
        task_queue = found.description.task_queue if found else self._client.task_queue
        await self._plain_text.check(self._client.temporal, task_queue)
        if not found:
            await self._start_or_find(conversation, start_delay=WAIT_FOR_FIRST_MESSAGE)
        if message.files:
            await self._keep_files(conversation, conversation.id)
        with suppress(WorkflowAlreadyStartedError):  # It has ended. It may still know this message from an earlier try.
            await self._start(conversation, start_signal=message.name, start_signal_args=[pack(message)])

    async def schedule(self, new: NewRun, timetable: schedules.Timetable) -> None:
        """Have the server start this run at each of the times. A schedule that has the id already is changed."""
        client = self._client.temporal
        await self._plain_text.check(client, self._client.task_queue)

        async def check_owner() -> None:
            if found := await schedules.find(client, new.id):
                ownership.check_own_schedule(found, new, self._client.fair_by)

        if new.request.files:
            await check_owner()
            await self._keep_files(new, schedule_holder(new.id))
        schedule = schedules.build(new, timetable, *self._place_in_line(new, None), await self._attributes(new))
        if not await schedules.create(client, new.id, schedule):
            await check_owner()
            await schedules.update(client, new.id, schedule)

    async def find(self, new: NewRun) -> Execution | None:
        """Return the run that starting this one would find, if any. Raise a `ConfigError` if its id is another's."""
        return await ownership.find_own_run(self._reader, new)

    def artifacts(self) -> Artifacts:
        """The store is opened at each use, since a client that sends no file needs none."""
        client = self._client.temporal
        return Artifacts(open_store(self._client.artifacts), client.data_converter.payload_codec, client.namespace)

    def queue_after(self, task_queue: str) -> str:
        """Return the task queue for work that follows a run on `task_queue`.

        That is the same queue, with two exceptions. A private queue has lost its worker by now, and a client that is on
        a private queue has brought a worker for this very work. In both cases it is the client's own queue.
        """
        own = self._client.task_queue
        return own if ids.is_private_queue(task_queue) or ids.is_private_queue(own) else task_queue

    async def _is_in_archive(self, id: str) -> bool:
        archive = self._reader.archive
        return bool(archive and await archive.describe(id, None, is_needed=False, is_patient=True))

    async def _with_inherited_labels(self, new: NewRun) -> NewRun:
        """A follow-up holds the transcript of the run before it, and so must be counted and deleted with that run."""
        if new.request.kind != "follow_up" or (after := new.request.after) is None:
            return new
        await self._reader.check_codec(earlier := await self._reader.describe(after))
        if earlier.is_open:
            raise ConfigError(f"Run {after!r} hasn't ended. Steer it, or wait for its result and then follow up.")
        listed = await summaries.read(earlier.description)
        inherited, tenant = listed.run.labels, self._client.fair_by
        labels = check_labels(inherited | new.request.labels)
        if tenant in inherited and labels[tenant] != inherited[tenant]:
            raise ConfigError(f"Run {after!r} has another value of the label {tenant!r}, so it can't be followed up.")
        # What a confined caller chose stays its choice, and can't take the place of a label that was fixed.
        fixed = inherited if listed.entry.fixed_labels is None else listed.entry.fixed_labels
        fixed = fixed | (new.request.labels if new.request.fixed_labels is None else new.request.fixed_labels)
        both = {"labels": labels, "fixed_labels": None if fixed == labels else fixed}
        return replace(new, request=new.request.model_copy(update=both))

    async def _keep_files(self, new: NewRun, holder: str) -> None:
        if new.content.files:
            await new.content.store(self.artifacts(), holder)
        else:  # They are in the store already, for the run that this one comes from.
            for file in new.request.files:
                await self.artifacts().holds.take(holder, file.id)

    async def _start_or_find(self, new: NewRun, origin: Place | None = None, **more: Any) -> None:
        try:
            await self._start(new, origin, **more)
        except WorkflowAlreadyStartedError:
            if not await self.find(new):
                raise RunNotFoundError(f"Run {new.id!r} was deleted just now. Start it again.") from None

    async def _start(self, new: NewRun, origin: Place | None = None, **more: Any) -> None:
        task_queue, place = self._place_in_line(new, origin)
        with translated(new.id):
            start = partial(
                self._client.temporal.start_workflow,
                WORKFLOW,
                pack(new.request),
                id=new.id,
                task_queue=task_queue,
                id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
                memo=memo_at_start(new.request),
                priority=place,
                search_attributes=await self._attributes(new),
                static_summary=title(new.request.agent, new.request.input or "a conversation"),
                **more,
            )
            await patiently(start)

    def _place_in_line(self, new: NewRun, origin: Place | None) -> tuple[str, Priority]:
        if origin is None:
            return self._client.task_queue, priority.of(new.priority, new.request.labels, self._client.fair_by)
        inherited = Priority(origin.priority, origin.fairness_key, origin.fairness_weight)
        return self.queue_after(origin.task_queue), inherited

    async def _attributes(self, new: NewRun) -> TypedSearchAttributes | None:
        if self._registered is None:
            self._registered = await listing.registered(self._client.temporal)
        return attributes_at_start(new.request, self._registered)
