"""`Client`: how a service starts runs and finds them again."""

import builtins
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any, Self, TypeVar, Unpack, overload

from temporalio import client as temporal
from temporalio.common import Priority, TypedSearchAttributes, WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError

from endstop import server, telemetry
from endstop.agent.config import AgentConfig
from endstop.artifacts import Artifacts, open_store
from endstop.artifacts.holding import schedule_holder
from endstop.exceptions import ConfigError
from endstop.files.content import Content
from endstop.records import ids
from endstop.records.budget import Duration
from endstop.records.labels import check_labels
from endstop.records.result import RunState
from endstop.records.signals import ChatMessage
from endstop.records.spec import RunInput
from endstop.runs.deleting.deleter import Deleter, Deletion
from endstop.runs.finding import filters, listing, summaries, totals
from endstop.runs.finding.summaries import RunSummary
from endstop.runs.finding.totals import UsageRow
from endstop.runs.handles import cancel_many, inbox
from endstop.runs.handles.conversation import Conversation
from endstop.runs.handles.handle import Home, RunHandle
from endstop.runs.handles.inbox import InboxItem
from endstop.runs.reading.patience import patiently
from endstop.runs.reading.reader import Execution, Reader, translated
from endstop.runs.starting import launch, schedules
from endstop.runs.starting import priority as priorities
from endstop.runs.starting.launch import Input, RunOptions, StartOptions
from endstop.runs.starting.schedules import Overlap, ScheduleHandle, ScheduleSummary
from endstop.workflows.display import title
from endstop.workflows.index import Registered, attributes_at_start, memo_at_start
from endstop.workflows.wire import WORKFLOW, pack

T = TypeVar("T")
In = TypeVar("In")


class Client:
    """Starts runs and finds them again. Wrap your own Temporal client to keep your converter, codec and interceptors.

    `task_queue` is where runs start: by default `ENDSTOP_TASK_QUEUE`, else "endstop". `artifacts` is where files
    are put for the workers: a folder or `s3://bucket/prefix`, by default `ENDSTOP_ARTIFACTS`, as it is for them.
    `fair_by` is the label whose values take turns in a busy queue: by default `ENDSTOP_FAIR_BY`, else "tenant".

    Raises:
        ConfigError: `task_queue` isn't printable text, or `fair_by` isn't a label's name.
    """

    def __init__(
        self,
        client: temporal.Client,
        *,
        task_queue: str | None = None,
        artifacts: str | None = None,
        fair_by: str | None = None,
    ) -> None:
        self.temporal = client
        self.task_queue = task_queue or os.environ.get("ENDSTOP_TASK_QUEUE") or "endstop"
        if not isinstance(self.task_queue, str) or not self.task_queue.isprintable():
            raise ConfigError(f"A task queue's name is printable text, not {self.task_queue!r}.")
        self.artifacts = artifacts
        self.fair_by = priorities.fair_label(fair_by)
        self._reader = Reader(client)
        self._home = Home(self._artifacts, self._start_from)
        self._registered: Registered | None = None

    @classmethod
    async def connect(
        cls,
        target_host: str | None = None,
        *,
        task_queue: str | None = None,
        artifacts: str | None = None,
        fair_by: str | None = None,
        **options: Any,
    ) -> Self:
        """Return a client of the server that `target_host`, `TEMPORAL_*` or a profile names, else of the local one.

        `options` are those of Temporal's own `Client.connect`, such as `namespace` and `data_converter`.

        Raises:
            ConfigError: The settings are unusable, or they give an API key, TLS or a namespace with no address.
            ServerError: The server can't be started or reached, or it lacks the namespace.
        """
        connected = await server.connect(target_host=target_host, **options)
        return cls(connected, task_queue=task_queue, artifacts=artifacts, fair_by=fair_by)

    @overload
    async def start(
        self, agent: AgentConfig[T, In], input: Input[In], **options: Unpack[StartOptions]
    ) -> RunHandle[T]: ...
    @overload
    async def start(
        self, agent: str, input: object, *, output_schema: type[T], **options: Unpack[StartOptions]
    ) -> RunHandle[T]: ...
    @overload
    async def start(self, agent: str, input: object, **options: Unpack[StartOptions]) -> RunHandle[Any]: ...
    async def start(
        self,
        agent: AgentConfig[Any] | str,
        input: object,
        *,
        output_schema: Any = None,
        id: str | None = None,
        context: Mapping[str, Any] | None = None,
        allowed_tools: Sequence[str] | None = None,
        after: str | None = None,
        labels: Mapping[str, str] | None = None,
        priority: int | None = None,
    ) -> RunHandle[Any]:
        """Start a run and return its handle. If a run already has this `id`, even an ended one, return that run's.

        Args:
            agent: A config, whose data travels with the run, or the name of one that the worker has.
            input: Text, a `File`, or a list of both. With an `input_schema`, an object takes the place of the text.
            output_schema: For an agent given by name, the type of `parsed`. Without it, `parsed` is JSON data.
            context: Trusted JSON data for tools and policies. The model can't see or set it, but it is in the history.
            allowed_tools: The only tools that this run and its sub-agents may use.
            after: An ended run whose transcript this one goes on from, with fresh budgets. Its labels are inherited.
            labels: Names and values by which to find and count the run. They are plain text on the server.
            priority: From 1, which goes first in a busy queue, to 5. The default is 3. Sub-agents, retries and forks
                inherit this and the labels.

        Raises:
            ConfigError: An argument is malformed, `id` belongs to a run of another agent or with another value of a
                label, or the run `after` hasn't ended.
            EndstopError: A file can't be put in the artifact store.
            RunNotFoundError: No run has the id `after`.
            ServerError: The Temporal server can't be reached, or it refused the request.
        """
        await (content := launch.content_of(agent, input)).check()
        request = launch.make_request(agent, content, context, allowed_tools, after, telemetry.current(), labels=labels)
        shapes = launch.shapes_of(agent, output_schema)
        return RunHandle(self._reader, await self._launch(request, content, id, priority), shapes, self._home)

    @overload
    def conversation(self, id: str, agent: AgentConfig[T], **options: Unpack[RunOptions]) -> Conversation[T]: ...
    @overload
    def conversation(
        self, id: str, agent: str, *, output_schema: type[T], **options: Unpack[RunOptions]
    ) -> Conversation[T]: ...
    @overload
    def conversation(self, id: str, agent: str, **options: Unpack[RunOptions]) -> Conversation[Any]: ...
    def conversation(
        self,
        id: str,
        agent: AgentConfig[Any] | str,
        *,
        output_schema: Any = None,
        context: Mapping[str, Any] | None = None,
        allowed_tools: Sequence[str] | None = None,
        labels: Mapping[str, str] | None = None,
        priority: int | None = None,
    ) -> Conversation[Any]:
        """Return the conversation with this id, which begins with its first message. The server isn't asked.

        The arguments are those of `start`, and go with each message that is sent through this object. Without a
        `context`, a turn has that of the turn before it, and its `allowed_tools` unless it gives some. The labels
        and the priority are those that came with the first message.

        Raises:
            ConfigError: An argument is malformed, or `output_schema` has no JSON Schema.
        """
        own_labels = check_labels(labels)
        place = priorities.of(priority, own_labels, self.fair_by)

        async def post(request: RunInput, message: ChatMessage) -> None:
            request = request.model_copy(update={"labels": own_labels})
            with suppress(WorkflowAlreadyStartedError):  # It has ended, and may yet know this message.
                await self._start(id, request, place, start_signal=message.name, start_signal_args=[pack(message)])

        shapes = launch.shapes_of(agent, output_schema)
        return Conversation(
            self._reader, ids.check_id(id), agent, shapes, self._home, post, context, allowed_tools, own_labels
        )

    async def schedule(
        self,
        agent: AgentConfig[Any] | str,
        input: object,
        *,
        id: str,
        cron: str | None = None,
        every: Duration | None = None,
        timezone: str = "UTC",
        overlap: Overlap = "skip",
        context: Mapping[str, Any] | None = None,
        allowed_tools: Sequence[str] | None = None,
        labels: Mapping[str, str] | None = None,
        priority: int | None = None,
    ) -> ScheduleHandle:
        """Start a run at each of these times, and return the schedule's handle. With a known `id`, change that one.

        Args:
            agent: A name follows your deploys. A config's data stays as it is now, until you call this again.
            id: Each run's id is this, with its time appended.
            cron: Five fields, from minute to weekday, read in `timezone`. Give either this or `every`.
            overlap: If the last run is still going: "skip" this time, "queue" one run behind it, "allow" both,
                or "cancel" it.

        Raises:
            ConfigError: An argument is malformed, or `id` belongs to another agent's schedule.
            ServerError: The Temporal server can't be reached, or it refused the request.
        """
        times = schedules.timetable(cron, every, timezone)
        await (content := launch.content_of(agent, input)).check()
        request = launch.make_request(agent, content, context, allowed_tools, None, labels=labels)
        place = priorities.of(priority, request.labels, self.fair_by)
        if content.files:
            await content.store(self._artifacts(), schedule_holder(ids.check_id(id)))
        attributes = await self._attributes(request)
        return await schedules.put(
            self.temporal, ids.check_id(id), request, self.task_queue, attributes, times, overlap, place
        )

    def get_schedule(self, id: str) -> ScheduleHandle:
        """Return the handle of a schedule. An unknown id raises only when it is used, and a malformed one here."""
        return ScheduleHandle(self.temporal, ids.check_id(id))

    def schedules(self) -> AsyncIterator[ScheduleSummary]:
        """Yield the schedules that start runs. The list lags by a moment. Iterating may raise `ServerError`."""
        return schedules.every_schedule(self.temporal)

    @overload
    def get(self, id: str, *, output_schema: type[T]) -> RunHandle[T]: ...
    @overload
    def get(self, id: str, agent: AgentConfig[T]) -> RunHandle[T]: ...
    @overload
    def get(self, id: str) -> RunHandle[Any]: ...
    def get(self, id: str, agent: AgentConfig[Any] | None = None, *, output_schema: Any = None) -> RunHandle[Any]:
        """Return the handle of a run. The server isn't asked, so an unknown id raises only when the handle is used.

        The result's `parsed` is JSON data unless the agent or its `output_schema` is given.

        Raises:
            ConfigError: `id` isn't printable text, or `output_schema` has no JSON Schema.
        """
        return RunHandle(self._reader, ids.check_existing_id(id), launch.shapes_of(agent, output_schema), self._home)

    async def list(
        self,
        *,
        agent: str | None = None,
        state: RunState | None = None,
        ending: str | None = None,
        labels: Mapping[str, str] | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> AsyncIterator[RunSummary]:
        """Yield the runs that Temporal still keeps: open ones, then the latest to end. It lags behind by a moment.

        A run must have all of `labels`, and have started at or after `since`, and before `until`.
        Iterating raises `ConfigError` for a malformed filter, and `ServerError` if the server fails.
        """
        async for run in listing.runs(
            self.temporal, filters.Filter(filters.only(agent), state, ending, labels, since, until)
        ):
            yield run

    async def pending(
        self, *, agent: str | None = None, labels: Mapping[str, str] | None = None
    ) -> AsyncIterator[InboxItem]:
        """Yield all that awaits a person, each item once. Decide it at `client.get(item.run_id)`.

        An item stays here until a worker has taken in its decision. Iterating raises what `list` does.
        """
        async for item in inbox.items(self, filters.Filter(filters.only(agent), labels=labels)):
            yield item

    async def usage(
        self,
        *,
        by: str | None = None,
        agent: str | None = None,
        labels: Mapping[str, str] | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> builtins.list[UsageRow]:
        """Return what the runs that `list` would give have spent, a row for each group. It raises what `list` does.

        Args:
            by: A label's name, or "agent", "ending", or the "day" or "hour" of the start in UTC. None gives one row.
        """
        wanted = filters.Filter(filters.only(agent), labels=labels, since=since, until=until)
        return await totals.usage(self.temporal, wanted, by)

    async def cancel(self, *, labels: Mapping[str, str]) -> builtins.list[str]:
        """Cancel every run that has all these labels, and return their ids.

        A conversation loses its turn and its waiting messages, and stays open.

        Raises:
            ConfigError: `labels` is empty or malformed.
            ServerError: The Temporal server can't be reached, or it refused the request.
        """
        return await cancel_many.cancel(self._reader, labels)

    async def delete(
        self, run_id: str | None = None, *, labels: Mapping[str, str] | None = None, force: bool = False
    ) -> Deletion:
        """Delete a run or a conversation, or all that have these labels, and return what went and what remains.

        Sub-agents, undos, files and memory go too. If it fails halfway, call it again.

        Args:
            force: Terminate what is in flight. Without it, such a run is refused, or by label is skipped.

        Raises:
            CodecError: The run is encrypted, and this client lacks its codec.
            ConfigError: Neither or both of `run_id` and `labels` are given, or one is empty or malformed.
            ControlError: The run, its retry or its fork is in flight, or it is a sub-agent's or an undo.
            EndstopError: The artifact store failed.
            RunNotFoundError: No run has this id.
            ServerError: The Temporal server can't be reached, or it refused the request.
        """
        if (run_id is None) == (labels is None):
            raise ConfigError("Give delete either a run's id or labels.")
        deleter = Deleter(self._reader, self._artifacts().holds, self._queue_after, force)
        return await (deleter.by_labels(labels or {}) if run_id is None else deleter.by_id(self.get(run_id).id))

    def _queue_after(self, task_queue: str) -> str:
        """An earlier run's queue, unless that or this client's is one with a worker of its own."""
        is_private = ids.is_private_queue(task_queue) or ids.is_private_queue(self.task_queue)
        return self.task_queue if is_private else task_queue

    def _artifacts(self) -> Artifacts:
        """Opened at each use, since a client that sends no file needs no store."""
        return Artifacts(
            open_store(self.artifacts), self.temporal.data_converter.payload_codec, self.temporal.namespace
        )

    async def _launch(self, request: RunInput, content: Content, id: str | None, priority: int | None) -> str:
        id, after = launch.run_id(request.agent, id), request.after
        if after is not None:
            await self._reader.check_codec(earlier := await self._reader.describe(ids.check_existing_id(after)))
            if earlier.is_open:
                raise ConfigError(f"Run {after!r} hasn't ended. Steer it, or wait for its result and then follow up.")
            # It holds that run's transcript, and so must be counted and deleted with it.
            labels = (await summaries.summarise(earlier.description)).labels | request.labels
            request = request.model_copy(update={"labels": check_labels(labels)})
        place = priorities.of(priority, request.labels, self.fair_by)
        if content.files:
            await content.store(self._artifacts(), id)
        try:
            await self._start(id, request, place)
        except WorkflowAlreadyStartedError:
            await summaries.check_agent((await self._reader.describe(id)).description, request.agent, request.labels)
        return id

    async def _start_from(self, id: str, request: RunInput, earlier: Execution) -> None:
        task_queue, had = earlier.description.task_queue, earlier.description.raw_info.priority
        place = Priority(had.priority_key or None, had.fairness_key or None, had.fairness_weight or None)
        for file in request.files:  # Of a run that never got its task, so that there is no transcript to inherit.
            await self._artifacts().holds.take(id, file.id)
        try:
            await self._start(id, request, place, self._queue_after(task_queue))
        except WorkflowAlreadyStartedError:
            await summaries.check_agent((await self._reader.describe(id)).description, request.agent)

    async def _start(
        self, id: str, request: RunInput, priority: Priority, task_queue: str | None = None, **options: Any
    ) -> None:
        with translated(id):
            start = partial(
                self.temporal.start_workflow,
                WORKFLOW,
                pack(request),
                id=id,
                task_queue=task_queue or self.task_queue,
                id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
                memo=memo_at_start(request),
                priority=priority,
                search_attributes=await self._attributes(request),
                static_summary=title(request.agent, request.input or "a conversation"),
                **options,
            )
            await patiently(start)

    async def _attributes(self, request: RunInput) -> TypedSearchAttributes | None:
        if self._registered is None:
            self._registered = await listing.registered(self.temporal)
        return attributes_at_start(request, self._registered)
