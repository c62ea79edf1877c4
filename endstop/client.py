"""`Client`: how a service starts runs and finds them again."""

import builtins
import os
from collections.abc import AsyncIterator, Collection, Mapping
from datetime import datetime
from typing import Any, Self, TypeVar, Unpack, overload

from temporalio import client as temporal
from typing_extensions import TypeForm

from endstop import server
from endstop.agent.config import AgentConfig
from endstop.database import database_of, needed
from endstop.exceptions import ConfigError
from endstop.notifications.records import FailedNotification
from endstop.quotas.records import Quota, QuotaStatus
from endstop.records import ids
from endstop.records.budget import Duration
from endstop.records.result import RunState
from endstop.runs.billing import totals
from endstop.runs.billing.groups import UsageRow
from endstop.runs.deleting.deleter import Deleter, Deletion, Expiry, cutoff_of
from endstop.runs.finding import filters, listing
from endstop.runs.finding.summaries import RunSummary
from endstop.runs.handles import cancel_many, inbox
from endstop.runs.handles.conversation import Conversation
from endstop.runs.handles.handle import RunHandle
from endstop.runs.handles.inbox import InboxItem
from endstop.runs.reading import answer_types
from endstop.runs.reading.reader import Reader
from endstop.runs.starting import priority as priorities
from endstop.runs.starting import schedules
from endstop.runs.starting.launcher import Launcher, prepare
from endstop.runs.starting.new_run import Input
from endstop.runs.starting.options import ConversationOptions, RunOptions, StartOptions, checked
from endstop.runs.starting.schedules import Overlap, ScheduleHandle, ScheduleSummary
from endstop.server.connection import ConnectOptions
from endstop.server.forked import reconnect_in_child

T = TypeVar("T")
In = TypeVar("In")


class Client:
    """Starts runs and finds them again. Wrap your own Temporal client to keep your converter, codec and interceptors.

    `task_queue` is where runs start: by default `ENDSTOP_TASK_QUEUE`, else "endstop". `artifacts` is where files
    are put for the workers: a folder or `s3://bucket/prefix`, by default `ENDSTOP_ARTIFACTS`, as it is for them.
    `fair_by` is the label whose values take turns in a busy queue: by default `ENDSTOP_FAIR_BY`, else "tenant".
    `database` is the URL of the workers' database: by default `ENDSTOP_DATABASE_URL`. With neither, there is a SQLite
    file beside the local server, and none with any other server.

    Raises:
        ConfigError: `task_queue` isn't printable text, `fair_by` isn't a label's name, or `database` is malformed.
    """

    def __init__(
        self,
        client: temporal.Client,
        *,
        task_queue: str | None = None,
        artifacts: str | None = None,
        fair_by: str | None = None,
        database: str | None = None,
    ) -> None:
        self.temporal = client
        reconnect_in_child(client)
        self.task_queue = task_queue or os.environ.get("ENDSTOP_TASK_QUEUE") or "endstop"
        if not isinstance(self.task_queue, str) or not self.task_queue.isprintable():
            raise ConfigError(f"A task queue's name is printable text, not {self.task_queue!r}.")
        self.artifacts = artifacts
        self.fair_by = priorities.fair_label(fair_by)
        self.database = database
        self._reader = Reader(client, database=database_of(client, database))
        self._launcher = Launcher(self, self._reader)

    @classmethod
    async def connect(
        cls,
        target_host: str | None = None,
        *,
        task_queue: str | None = None,
        artifacts: str | None = None,
        fair_by: str | None = None,
        database: str | None = None,
        **options: Unpack[ConnectOptions],
    ) -> Self:
        """Return a client of the server that `target_host`, `TEMPORAL_*` or a profile names, else of the local one.

        `options` are those of Temporal's own `Client.connect`, such as `namespace` and `data_converter`.

        Raises:
            ConfigError: The settings are unusable, or they give an API key, TLS or a namespace with no address.
            ServerError: The server can't be started or reached, or it lacks the namespace.
        """
        connected = await server.connect(target_host=target_host, **options)
        return cls(connected, task_queue=task_queue, artifacts=artifacts, fair_by=fair_by, database=database)

    @overload
    async def start(
        self, agent: AgentConfig[T, In], input: Input[In], **options: Unpack[StartOptions]
    ) -> RunHandle[T]: ...
    @overload
    async def start(
        self, agent: str, input: object, *, output_schema: TypeForm[T], **options: Unpack[StartOptions]
    ) -> RunHandle[T]: ...
    @overload
    async def start(self, agent: str, input: object, **options: Unpack[StartOptions]) -> RunHandle[Any]: ...
    async def start(
        self,
        agent: AgentConfig[Any] | str,
        input: object,
        *,
        output_schema: Any = None,
        **options: Unpack[StartOptions],
    ) -> RunHandle[Any]:
        """Start a run and return its handle. If a run already has this `id`, even an ended one, return that run's.

        Args:
            agent: A config, whose data travels with the run, or the name of one that the worker has.
            input: Text, a `File`, or a list of both. With an `input_schema`, an object takes the place of the text.
            output_schema: For an agent given by name, the type of `parsed`. Without it, `parsed` is JSON data.
            context: Trusted JSON data for tools and policies. The model can't see or set it, but it is in the history.
            allowed_tools: The only tools that this run and its sub-agents may use. `["*"]` stands for all of them.
            after: An ended run whose transcript this one goes on from, with fresh budgets. Its labels are inherited,
                and so is its `allowed_tools` unless you give some. After a rehearsal it is a rehearsal too, unless you
                give `allowed_tools=["*"]`.
            labels: Names and values by which to find and count the run. They are plain text on the server.
            priority: From 1, which goes first in a busy queue, to 5. The default is 3. Sub-agents, retries and forks
                inherit this and the labels.

        Raises:
            ConfigError: An argument is malformed, the run `after` hasn't ended, or `id` is taken: by a run of
                another agent or with another value of a label, or by something that isn't a plain run.
            EndstopError: A file can't be put in the artifact store.
            RunNotFoundError: No run has the id `after`.
            ServerError: The Temporal server can't be reached, or it refused the request.
        """
        new, shapes = await prepare(agent, input, options), answer_types.shapes_of(agent, output_schema)
        await self._launcher.begin(new)
        return RunHandle(self._reader, new.id, shapes, self._launcher)

    @overload
    def conversation(
        self, id: str, agent: AgentConfig[T], **options: Unpack[ConversationOptions]
    ) -> Conversation[T]: ...
    @overload
    def conversation(
        self, id: str, agent: str, *, output_schema: TypeForm[T], **options: Unpack[ConversationOptions]
    ) -> Conversation[T]: ...
    @overload
    def conversation(self, id: str, agent: str, **options: Unpack[ConversationOptions]) -> Conversation[Any]: ...
    def conversation(
        self,
        id: str,
        agent: AgentConfig[Any] | str,
        *,
        output_schema: Any = None,
        **options: Unpack[ConversationOptions],
    ) -> Conversation[Any]:
        """Return the conversation with this id, which begins with its first message. The server isn't asked.

        The arguments are those of `start`, and go with each message that is sent through this object. Without a
        `context`, a turn has that of the turn before it, and its `allowed_tools` unless it gives some. The labels
        and the priority are those that came with the first message. So is `close_after`: once the conversation has
        been idle for that long, it closes by itself.

        Raises:
            ConfigError: An argument is malformed, or `output_schema` has no JSON Schema.
        """
        shapes = answer_types.shapes_of(agent, output_schema)
        return Conversation(self._reader, ids.check_id(id), agent, shapes, self._launcher, options)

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
        **options: Unpack[RunOptions],
    ) -> ScheduleHandle:
        """Start a run at each of these times, and return the schedule's handle. With a known `id`, change that one.

        Args:
            agent: A name follows your deploys. A config's data stays as it is now, until you call this again.
            id: Each run's id is this, with its time appended.
            cron: Five fields, from minute to weekday, read in `timezone`. Give either this or `every`.
            overlap: If the last run is still going: "skip" this time, "queue" one run behind it, "allow" both,
                or "cancel" it.

        Raises:
            ConfigError: An argument is malformed, or `id` belongs to the schedule of another agent or tenant.
            ServerError: The Temporal server can't be reached, or it refused the request.
        """
        timetable = schedules.timetable(cron, every, timezone, overlap)
        given = checked(options, RunOptions) | {"id": ids.check_id(id)}
        # Its runs begin long after this call, and so are no part of the caller's trace.
        await self._launcher.schedule(await prepare(agent, input, given, is_traced=False), timetable)
        return ScheduleHandle(self.temporal, id)

    def get_schedule(self, id: str) -> ScheduleHandle:
        """Return the handle of a schedule. An unknown id raises only when it is used, and a malformed one here."""
        return ScheduleHandle(self.temporal, ids.check_id(id))

    def schedules(self) -> AsyncIterator[ScheduleSummary]:
        """Yield the schedules that start runs. The list lags by a moment. Iterating may raise `ServerError`."""
        return schedules.every_schedule(self.temporal)

    @overload
    def get(self, id: str, *, output_schema: TypeForm[T]) -> RunHandle[T]: ...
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
        return RunHandle(
            self._reader, ids.check_existing_id(id), answer_types.shapes_of(agent, output_schema), self._launcher
        )

    async def list(
        self,
        *,
        agent: str | None = None,
        state: RunState | None = None,
        ending: str | None = None,
        labels: Mapping[str, str] | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        id_prefix: str | None = None,
        failed: bool = False,
        turn_ending: str | None = None,
    ) -> AsyncIterator[RunSummary]:
        """Yield runs, with those in the archive: open ones, then the latest to end. It lags behind by a moment.

        A run must have all of `labels`, and have started at or after `since`, and before `until`. Iterating raises
        `ConfigError` for a malformed filter, `ServerError` if the server fails, and `DatabaseError` if the database
        is needed and fails.

        Args:
            id_prefix: Only the runs whose ids begin with this.
            failed: Only the runs that ended in an error other than `cancelled`, and the conversations with a turn
                that did. It needs a database.
            turn_ending: Only the conversations, open or closed, with a turn that ended so. It needs a database.
        """
        search: dict[str, Any] = {"id_prefix": id_prefix, "failed": failed, "turn_ending": turn_ending}
        wanted = filters.Filter(filters.only(agent), state, ending, labels, since, until, **search)
        async for run in listing.runs(self._reader, wanted):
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
        """Return what was spent, a row for each group. Each model call counts once, at the time when it was sent.

        With no database, a period has the usage of only those runs that lie wholly within it. The rest are `unknown`.
        With one, so are the runs that it has yet to take in, and those that another database keeps.

        Args:
            by: A label's name, or "agent", "model", "ending", or the "day" or "hour" in UTC. None gives one row.
            agent: Only the calls that this agent made, and the runs that it began.

        Raises:
            ConfigError: A filter or `by` is malformed, or `by` is "model" and there is no database. Or no worker has
                ever used this client's database, and the runs are kept in another.
            ServerError: The Temporal server can't list runs.
            DatabaseError: The database fails, or can't be reached.
        """
        wanted = filters.Filter(filters.only(agent), labels=labels, since=since, until=until)
        return await totals.usage(self._reader, wanted, by, self.fair_by)

    async def set_quota(self, quota: Quota) -> None:
        """Add a quota, or change the one that has its name. Workers hold calls to it within about two seconds.

        A cap on money counts what has been spent in its period so far. Raising one wakes the runs that wait for it.

        Raises:
            ConfigError: There is no database, or the quota replaces itself or one that doesn't exist.
            DatabaseError: The database fails, or can't be reached.
        """
        database = needed(self._reader.database, "A quota")
        from endstop.quotas import store

        await store.put(database, quota)

    async def quotas(self, *, labels: Mapping[str, str] | None = None) -> builtins.list[QuotaStatus]:
        """Return the quotas in the order of their names, each with what is used of it.

        With `labels`, it is only those that hold a run with these labels, each with the one use that it would share.

        Raises:
            ConfigError: There is no database, or `labels` is malformed.
            DatabaseError: The database fails, or can't be reached.
        """
        database = needed(self._reader.database, "A quota")
        from endstop.quotas import store

        return await store.every(database, labels)

    async def delete_quota(self, name: str) -> bool:
        """Delete a quota, and return whether there was one of this name. The runs that wait for it go on.

        Raises:
            ConfigError: There is no database, or `name` is malformed.
            DatabaseError: The database fails, or can't be reached.
        """
        database = needed(self._reader.database, "A quota")
        from endstop.quotas import store

        return await store.delete(database, name)

    async def failed_notifications(self, *, receiver: str | None = None) -> AsyncIterator[FailedNotification]:
        """Yield the notifications whose last try failed, the latest first, whether or not they have been given up.

        Iterating raises `ConfigError` if there is no database, and `DatabaseError` if it fails.
        """
        database = needed(self._reader.database, "Listing notifications")
        from endstop.notifications import failed

        async for notification in failed.every(database, receiver):
            yield notification

    async def resend_notifications(self, ids: Collection[str] | None = None, *, receiver: str | None = None) -> int:
        """Have the workers send failed notifications again now, with three more days of tries. Return how many.

        With no `ids` it is all of them. One whose receiver no worker has had for three days is left out.

        Raises:
            ConfigError: There is no database, or an argument is malformed.
            DatabaseError: The database can't be reached, or it refused the request.
        """
        database = needed(self._reader.database, "Sending notifications again")
        from endstop.notifications import failed

        return await failed.resend(database, ids, receiver)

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

        Sub-agents, undos, files and memory go too, and so does all that the database has but what the runs spent.
        If it fails halfway, call it again.

        Args:
            force: Terminate what is in flight. Without it, such a run is refused, or by label is skipped.

        Raises:
            CodecError: The run is encrypted, and this client lacks its codec.
            ConfigError: Neither or both of `run_id` and `labels` are given, or one is empty or malformed. Or the
                run is kept in a database that this client doesn't have.
            ControlError: The run, its retry or its fork is in flight, or it is a sub-agent's or an undo.
            DatabaseError: The database can't be reached.
            EndstopError: The artifact store failed.
            RunNotFoundError: No run has this id.
            ServerError: The Temporal server can't be reached, or it refused the request.
        """
        if (run_id is None) == (labels is None):
            raise ConfigError("Give delete either a run's id or labels.")
        deleter = deleter_of(self, force=force)
        return await (deleter.by_labels(labels or {}) if run_id is None else deleter.by_id(self.get(run_id).id))

    async def expire(self, *, older_than: Duration) -> Expiry:
        """Remove the archived runs that ended longer ago than this, with their files and memory, and return how many.

        A run goes together with its sub-agents and undos, once all of them are that old. Any history that Temporal
        still has goes too. The ledger stays as it is. If it fails halfway, call it again.

        Raises:
            ConfigError: `older_than` isn't seconds or a timedelta of zero or more, or there is no database.
            ControlError: A retry or an undo of one of the runs began meanwhile.
            DatabaseError: The database can't be reached.
            EndstopError: The artifact store failed.
            ServerError: The Temporal server can't be reached, or it refused the request.
        """
        return await deleter_of(self, force=False).ended_before(cutoff_of(older_than))


def launcher_of(client: Client) -> Launcher:
    """For Endstop's own ways in, which prepare a run themselves."""
    return client._launcher  # noqa: SLF001


def reader_of(client: Client) -> Reader:
    """For Endstop's own ways in, which read more of a run than a handle gives."""
    return client._reader  # noqa: SLF001


def deleter_of(client: Client, *, force: bool) -> Deleter:
    launcher = launcher_of(client)
    return Deleter(reader_of(client), launcher.artifacts().holds, launcher.queue_after, force)


def on_queue(client: Client, task_queue: str) -> Client:
    """Return a client that is like this one, but starts its runs on another task queue."""
    settings = {"artifacts": client.artifacts, "fair_by": client.fair_by, "database": client.database}
    return Client(client.temporal, task_queue=task_queue, **settings)
