"""The client and `run_agent` for code with no event loop, such as a script or a Django view."""

import builtins
import functools
import os
from collections.abc import AsyncIterator, Callable, Collection, Coroutine, Iterator, Mapping
from datetime import datetime
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, Unpack, overload

from typing_extensions import TypeForm

from endstop import background, blocking
from endstop.agent.config import AgentConfig
from endstop.client import Client
from endstop.notifications.records import FailedNotification
from endstop.quotas.records import Quota, QuotaStatus
from endstop.records.budget import Budget, Duration
from endstop.records.events import Event
from endstop.records.result import AgentResult, RunState
from endstop.runner import run_agent
from endstop.runs.billing.groups import UsageRow
from endstop.runs.deleting.deleter import Deletion, Expiry
from endstop.runs.finding.summaries import RunSummary
from endstop.runs.handles import exporting
from endstop.runs.handles.conversation import Conversation, TurnHandle, WhenBusy
from endstop.runs.handles.diffing import Diff, diff
from endstop.runs.handles.handle import RunHandle
from endstop.runs.handles.inbox import InboxItem
from endstop.runs.starting.new_run import Input
from endstop.runs.starting.options import ConversationOptions, RunOptions, StartOptions
from endstop.runs.starting.schedules import Overlap, ScheduleHandle, ScheduleSummary
from endstop.server.connection import ConnectOptions

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")
In = TypeVar("In")
V = TypeVar("V", covariant=True)


def run_agent_sync(agent: AgentConfig[T, In], input: Input[In], **options: Unpack[StartOptions]) -> AgentResult[T]:
    """`run_agent`, blocking: it returns and raises the same. Ctrl-C cancels the run.

    Async tools run on an event loop that lasts from one call to the next, so they may share a client.
    """
    return blocking.run(run_agent(agent, input, **options))


def _wait(work: Coroutine[Any, Any, R], timeout: float | None = None) -> R:
    future = background.submit(work)
    try:
        return future.result(timeout)
    finally:
        future.cancel()


def _iterate(items: AsyncIterator[R]) -> Iterator[R]:
    async def take() -> list[R]:
        async for item in items:
            return [item]
        return []

    while taken := _wait(take()):
        yield taken[0]


def _blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, R]],
) -> Callable[Concatenate[Any, P], R]:
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> R:
        # By its name, since a turn has its own version of some of a run's methods.
        result: R = _wait(getattr(self._inner, method.__name__)(*args, **kwargs))
        return result

    functools.update_wrapper(call, method)
    return call


class SyncRunHandle(Generic[V]):
    """`RunHandle` with blocking methods, which return and raise the same. `SyncClient` makes these."""

    def __init__(self, run: RunHandle[V]) -> None:
        self.id = run.id
        self._inner = run

    def result(self, timeout: float | None = None) -> AgentResult[V]:
        """Wait for the run to end, and return its result. A run that fails sets `error` on the result.

        Raises:
            TimeoutError: `timeout` seconds passed first. The run goes on.
            RunNotFoundError: No run has this id.
            ServerError: The Temporal server can't be reached, or it refused the request.
        """
        try:
            return _wait(self._inner.result(), timeout)
        except TimeoutError:
            why = "It goes on. Check that a worker is up, and whether `pending()` has something for a person."
            raise TimeoutError(f"Run {self.id!r} didn't end within {timeout} s. {why}") from None

    def events(self, after: int = 0, *, follow: bool = True) -> Iterator[Event]:
        """`RunHandle.events` as a blocking iterator: it yields and raises the same."""
        return _iterate(self._inner.events(after, follow=follow))

    def partial_answers(self) -> Iterator[Any]:
        """`RunHandle.partial_answers` as a blocking iterator: it yields and raises the same."""
        return _iterate(self._inner.partial_answers())

    status = _blocking(RunHandle.status)
    summary = _blocking(RunHandle.summary)
    transcript = _blocking(RunHandle.transcript)
    pending = _blocking(RunHandle.pending)
    cancel = _blocking(RunHandle.cancel)
    pause = _blocking(RunHandle.pause)
    resume = _blocking(RunHandle.resume)
    steer = _blocking(RunHandle.steer)
    approve = _blocking(RunHandle.approve)
    deny = _blocking(RunHandle.deny)
    answer = _blocking(RunHandle.answer)
    deliver = _blocking(RunHandle.deliver)
    effects = _blocking(RunHandle.effects)
    undo = _blocking(RunHandle.undo)

    def retry(self, *, budget: Budget | None = None, model: str | None = None) -> "SyncRunHandle[V]":
        """Return the handle of the run's retry. The arguments and errors are those of `RunHandle.retry`."""
        again = _wait(self._inner.retry(budget=budget, model=model))
        return SyncTurnHandle(again) if isinstance(again, TurnHandle) else SyncRunHandle(again)

    def fork(
        self,
        *,
        step: int = 1,
        model: str | None = None,
        instructions: str | None = None,
        budget: Budget | None = None,
        agent: AgentConfig[Any] | None = None,
        live_tools: bool = False,
        id: str | None = None,
    ) -> "SyncRunHandle[V]":
        """Return the handle of a new fork. The arguments and errors are those of `RunHandle.fork`."""
        forking = self._inner.fork(
            step=step, model=model, instructions=instructions, budget=budget, agent=agent, live_tools=live_tools, id=id
        )
        return SyncRunHandle(_wait(forking))


class SyncTurnHandle(SyncRunHandle[V]):
    """`TurnHandle` with blocking methods, which return and raise the same."""

    def __init__(self, turn: TurnHandle[V]) -> None:
        super().__init__(turn)
        self.message_id = turn.message_id


class SyncConversation(Generic[V]):
    """`Conversation` with blocking methods, which return and raise the same. `SyncClient` makes these."""

    def __init__(self, conversation: Conversation[V]) -> None:
        self.id = conversation.id
        self._inner = conversation

    def send(self, input: object, *, id: str | None = None, when_busy: WhenBusy = "queue") -> SyncTurnHandle[V]:
        """Send a message and return its turn. The arguments and errors are those of `Conversation.send`."""
        return SyncTurnHandle(_wait(self._inner.send(input, id=id, when_busy=when_busy)))

    def turn(self, message_id: str) -> SyncTurnHandle[V]:
        """Return the turn of a message that was sent before. An unknown id raises only when the handle is used."""
        return SyncTurnHandle(self._inner.turn(message_id))

    transcript = _blocking(Conversation.transcript)
    status = _blocking(Conversation.status)
    close = _blocking(Conversation.close)


class SyncScheduleHandle:
    """`ScheduleHandle` with blocking methods, which return and raise the same. `SyncClient` makes these."""

    def __init__(self, schedule: ScheduleHandle) -> None:
        self.id = schedule.id
        self._inner = schedule

    describe = _blocking(ScheduleHandle.describe)
    pause = _blocking(ScheduleHandle.pause)
    resume = _blocking(ScheduleHandle.resume)
    trigger = _blocking(ScheduleHandle.trigger)
    delete = _blocking(ScheduleHandle.delete)


class SyncClient:
    """`Client`, blocking. Threads may share one. In a forked child it connects again by itself."""

    def __init__(self, client: Client) -> None:
        self._client = client

    @classmethod
    def connect(
        cls,
        target_host: str | None = None,
        *,
        task_queue: str | None = None,
        artifacts: str | None = None,
        fair_by: str | None = None,
        database: str | None = None,
        **options: Unpack[ConnectOptions],
    ) -> Self:
        """Return a client. The arguments and errors are those of `Client.connect`."""
        connecting = Client.connect(
            target_host, task_queue=task_queue, artifacts=artifacts, fair_by=fair_by, database=database, **options
        )
        return cls(_wait(connecting))

    @overload
    def start(
        self, agent: AgentConfig[T, In], input: Input[In], **options: Unpack[StartOptions]
    ) -> SyncRunHandle[T]: ...
    @overload
    def start(
        self, agent: str, input: object, *, output_schema: TypeForm[T], **options: Unpack[StartOptions]
    ) -> SyncRunHandle[T]: ...
    @overload
    def start(self, agent: str, input: object, **options: Unpack[StartOptions]) -> SyncRunHandle[Any]: ...
    def start(self, agent: Any, input: object, **options: Any) -> SyncRunHandle[Any]:
        """Start a run and return its handle. The arguments and errors are those of `Client.start`."""
        return SyncRunHandle(_wait(self._client.start(agent, input, **options)))

    @overload
    def get(self, id: str, *, output_schema: TypeForm[T]) -> SyncRunHandle[T]: ...
    @overload
    def get(self, id: str, agent: AgentConfig[T]) -> SyncRunHandle[T]: ...
    @overload
    def get(self, id: str) -> SyncRunHandle[Any]: ...
    def get(self, id: str, *args: Any, **options: Any) -> SyncRunHandle[Any]:
        """Return the handle of a run. The arguments and errors are those of `Client.get`."""
        return SyncRunHandle(self._client.get(id, *args, **options))

    @overload
    def conversation(
        self, id: str, agent: AgentConfig[T], **options: Unpack[ConversationOptions]
    ) -> SyncConversation[T]: ...
    @overload
    def conversation(
        self, id: str, agent: str, *, output_schema: TypeForm[T], **options: Unpack[ConversationOptions]
    ) -> SyncConversation[T]: ...
    @overload
    def conversation(self, id: str, agent: str, **options: Unpack[ConversationOptions]) -> SyncConversation[Any]: ...
    def conversation(self, id: str, agent: Any, **options: Any) -> SyncConversation[Any]:
        """Return a conversation. The arguments and errors are those of `Client.conversation`."""
        return SyncConversation(self._client.conversation(id, agent, **options))

    def schedule(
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
    ) -> SyncScheduleHandle:
        """Make or change a schedule, and return its handle. The arguments and errors are those of `Client.schedule`."""
        scheduling = self._client.schedule(
            agent, input, id=id, cron=cron, every=every, timezone=timezone, overlap=overlap, **options
        )
        return SyncScheduleHandle(_wait(scheduling))

    def get_schedule(self, id: str) -> SyncScheduleHandle:
        """Return the handle of a schedule. The errors are those of `Client.get_schedule`."""
        return SyncScheduleHandle(self._client.get_schedule(id))

    def diff(self, left: SyncRunHandle[Any], right: SyncRunHandle[Any]) -> Diff:
        """Return where two runs or turns part. It returns and raises what `endstop.diff` does."""
        return _wait(diff(left._inner, right._inner))  # noqa: SLF001

    def export(self, run: SyncRunHandle[Any], path: str | os.PathLike[str]) -> None:
        """Save an ended run or turn as a file. It raises what `endstop.testing.export` does."""
        _wait(exporting.export(run._inner, path))  # noqa: SLF001

    def schedules(self) -> Iterator[ScheduleSummary]:
        """`Client.schedules` as a blocking iterator: it yields and raises the same."""
        return _iterate(self._client.schedules())

    def list(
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
    ) -> Iterator[RunSummary]:
        """`Client.list` as a blocking iterator: it yields and raises the same."""
        runs = self._client.list(
            agent=agent,
            state=state,
            ending=ending,
            labels=labels,
            since=since,
            until=until,
            id_prefix=id_prefix,
            failed=failed,
            turn_ending=turn_ending,
        )
        return _iterate(runs)

    def pending(self, *, agent: str | None = None, labels: Mapping[str, str] | None = None) -> Iterator[InboxItem]:
        """`Client.pending` as a blocking iterator: it yields and raises the same."""
        return _iterate(self._client.pending(agent=agent, labels=labels))

    def usage(
        self,
        *,
        by: str | None = None,
        agent: str | None = None,
        labels: Mapping[str, str] | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> builtins.list[UsageRow]:
        """Return what runs have spent. The arguments and errors are those of `Client.usage`."""
        return _wait(self._client.usage(by=by, agent=agent, labels=labels, since=since, until=until))

    def set_quota(self, quota: Quota) -> None:
        """Add a quota, or change the one that has its name. The errors are those of `Client.set_quota`."""
        _wait(self._client.set_quota(quota))

    def quotas(self, *, labels: Mapping[str, str] | None = None) -> builtins.list[QuotaStatus]:
        """Return the quotas, each with what is used of it. The argument and errors are those of `Client.quotas`."""
        return _wait(self._client.quotas(labels=labels))

    def delete_quota(self, name: str) -> bool:
        """Delete a quota, and return whether there was one. The errors are those of `Client.delete_quota`."""
        return _wait(self._client.delete_quota(name))

    def failed_notifications(self, *, receiver: str | None = None) -> Iterator[FailedNotification]:
        """`Client.failed_notifications` as a blocking iterator: it yields and raises the same."""
        return _iterate(self._client.failed_notifications(receiver=receiver))

    def resend_notifications(self, ids: Collection[str] | None = None, *, receiver: str | None = None) -> int:
        """Have failed notifications sent again. It returns and raises what `Client.resend_notifications` does."""
        return _wait(self._client.resend_notifications(ids, receiver=receiver))

    def cancel(self, *, labels: Mapping[str, str]) -> builtins.list[str]:
        """Cancel the runs that have these labels, and return their ids. The errors are those of `Client.cancel`."""
        return _wait(self._client.cancel(labels=labels))

    def delete(
        self, run_id: str | None = None, *, labels: Mapping[str, str] | None = None, force: bool = False
    ) -> Deletion:
        """Delete runs, and return what went and what remains. The arguments and errors are those of `Client.delete`."""
        return _wait(self._client.delete(run_id, labels=labels, force=force))

    def expire(self, *, older_than: Duration) -> Expiry:
        """Remove old runs, and return how many went. The argument and errors are those of `Client.expire`."""
        return _wait(self._client.expire(older_than=older_than))
