"""Reading runs. An open run is asked by query; an ended one, or one with no worker, is replayed here."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, TypeVar

from temporalio import client as temporal
from temporalio.client import WorkflowExecutionStatus as Status
from temporalio.common import RawValue
from temporalio.service import RPCError, RPCStatusCode
from temporalio.worker import Interceptor
from temporalio.workflow import NondeterminismError

from endstop.exceptions import EndstopError, RunNotFoundError, ServerError
from endstop.loop import closing
from endstop.records.data import Data
from endstop.records.errors import AgentError, AgentInternalError, AgentTerminatedError
from endstop.records.result import AgentResult
from endstop.runs import replay
from endstop.workflows.view import EventPage, RunView
from endstop.workflows.wire import WORKFLOW, unpack

D = TypeVar("D", bound=Data)

# After this long a query is taken to have no worker, and the reader replays.
QUERY_PATIENCE = 2.0
QUERY_TIMEOUT = 15.0
# A wait for a result outlasts this many seconds of a server's outage.
OUTAGE = 300
PASSING = {
    RPCStatusCode.UNAVAILABLE,
    RPCStatusCode.DEADLINE_EXCEEDED,
    RPCStatusCode.CANCELLED,
    RPCStatusCode.UNKNOWN,
}


class ReplayError(EndstopError):
    """This process's workflow code doesn't give the history that a run has."""


@dataclass(frozen=True)
class Execution:
    """One workflow execution of a run. A run that continued as new has several."""

    run_id: str
    description: temporal.WorkflowExecutionDescription

    @property
    def id(self) -> str:
        return self.description.run_id

    @property
    def is_open(self) -> bool:
        return self.description.status in (Status.RUNNING, Status.CONTINUED_AS_NEW)

    @property
    def version(self) -> tuple[str, int]:
        """It changes whenever anything happens in the run."""
        return self.id, self.description.history_length


@dataclass(frozen=True)
class Replayed:
    """A run as its history records it, and as it will be once it has taken in the signals that wait."""

    version: tuple[str, int]
    recorded: RunView
    with_pending_signals: RunView


class Reader:
    """`interceptors` are those of the run's worker, since a workflow interceptor may add to its history."""

    def __init__(self, client: temporal.Client, interceptors: Sequence[Interceptor] = ()) -> None:
        self.client = client
        shared = [each for each in client.config(active_config=True)["interceptors"] if isinstance(each, Interceptor)]
        self._interceptors = [*shared, *interceptors]
        # The last replay is kept, since a long run is read page by page.
        self._last: Replayed | None = None
        # The last run that no worker answered for, and until when it isn't asked again.
        self._silent = ("", 0.0)

    async def describe(self, run_id: str, execution: str | None = None) -> Execution:
        with translated(run_id):
            description = await self.client.get_workflow_handle(run_id, run_id=execution).describe()
        if description.workflow_type != WORKFLOW:
            raise RunNotFoundError(f"{run_id!r} is a workflow of type {description.workflow_type}, not a run.")
        return Execution(run_id, description)

    async def query(
        self,
        run_id: str,
        kind: type[D],
        name: str,
        *args: Any,
        execution: str | None = None,
        quick: bool = False,
    ) -> D:
        """Ask a worker."""
        handle = self.client.get_workflow_handle(run_id, run_id=execution)
        patience = timedelta(seconds=QUERY_PATIENCE if quick else QUERY_TIMEOUT)
        with translated(run_id):
            async with asyncio.timeout(patience.total_seconds()):
                raw = await handle.query(name, args=args, result_type=RawValue, rpc_timeout=patience)
        if raw.payload.data == b"null":
            raise ServerError(f"Run {run_id!r} is continuing as new.")
        return unpack(kind, raw)

    async def read(
        self, at: Execution, kind: type[D], name: str, *args: Any, include_pending_signals: bool = False
    ) -> D:
        """Ask a worker if one answers, else replay. `include_pending_signals` then takes in the signals that wait."""
        is_silent = self._silent[0] == at.run_id and time.monotonic() < self._silent[1]
        is_replayed = self._last is not None and self._last.version == at.version
        if at.description.status == Status.RUNNING and not (is_silent or is_replayed):
            try:
                return await self.query(at.run_id, kind, name, *args, quick=True)
            except ServerError:
                self._silent = (at.run_id, time.monotonic() + 2 * QUERY_PATIENCE)
        try:
            page: D = getattr(await self.replay(at, include_pending_signals=include_pending_signals), name)(*args)
        except ReplayError:
            with suppress(ServerError):
                return await self.query(at.run_id, kind, name, *args, execution=at.id)
            raise
        return page

    async def events(self, run_id: str, after: int, at: Execution | None = None) -> tuple[EventPage, int]:
        """The next events from whichever execution holds them, and the cursor to go on from."""
        page = await self.read(at or await self.describe(run_id), EventPage, "events", after)
        if earlier := page.earlier:
            try:
                page = await self.read(await self.describe(run_id, earlier.execution), EventPage, "events", after)
            except RunNotFoundError:  # It is past the namespace's retention.
                return page, earlier.through
            page = EventPage(events=page.events, more=True)
        return page, page.events[-1].cursor if page.events else after

    async def result(self, run_id: str) -> AgentResult[Any]:
        handle = self.client.get_workflow_handle(run_id, result_type=RawValue)
        outage = 0
        while True:
            try:
                await self.describe(run_id)  # The id may be that of another kind of workflow.
                with translated(run_id):
                    return unpack(AgentResult, await handle.result())
            except temporal.WorkflowFailureError:
                if _stopped(at := await self.describe(run_id)):  # Otherwise it was reset, and goes on.
                    return await self._cut_short(at)
            except ServerError as error:
                if not is_passing(error) or (outage := outage + 1) > OUTAGE // 10:
                    raise
                await asyncio.sleep(1)

    async def replay(self, at: Execution, *, include_pending_signals: bool = False) -> RunView:
        if not (replayed := self._last) or replayed.version != at.version:
            replayed = self._last = await self._replay(at)
        return replayed.with_pending_signals if include_pending_signals or not at.is_open else replayed.recorded

    async def _replay(self, at: Execution) -> Replayed:
        with translated(at.run_id):
            history = await self.client.get_workflow_handle(at.run_id, run_id=at.id).fetch_history()
        try:
            recorded = await replay.replay(self.client, history, self._interceptors)
        except NondeterminismError as error:
            raise ReplayError(
                f"Run {at.run_id!r} can't be replayed here: its worker has a newer Endstop, or a plugin "
                "that this client lacks. Only a worker can read it."
            ) from error
        if isinstance(recorded, str):
            recorded = await self.replay(await self.describe(at.run_id, recorded))
        with_pending_signals = replace(recorded, journal=list(recorded.journal))
        for signal, sent_at in await replay.waiting_signals(self.client, history):
            with_pending_signals.learn(signal, sent_at)
        if stopped := _stopped(at):
            with_pending_signals.cut_short(stopped)
        return Replayed(at.version, recorded, with_pending_signals)

    async def _cut_short(self, at: Execution) -> AgentResult[Any]:
        """With what the run had done, unless it can't be replayed, which may be why it was terminated."""
        error = _stopped(at)
        try:
            result = closing.result((await self.replay(at)).state)
        except Exception as cause:
            result = AgentResult(run_id=at.run_id, warnings=(f"Its usage couldn't be read: {cause}",))
        took = (at.description.close_time or at.description.start_time) - at.description.start_time
        changes = {
            "parsed": None,
            "terminal": None,
            "error": error,
            "duration_ms": int(took.total_seconds() * 1000),
        }
        return result.model_copy(update=changes)


def is_passing(error: ServerError) -> bool:
    return isinstance(error.__cause__, RPCError) and error.__cause__.status in PASSING


@contextmanager
def translated(run_id: str) -> Iterator[None]:
    """Temporal's errors as ours."""
    try:
        yield
    except RPCError as error:
        if error.status == RPCStatusCode.NOT_FOUND:
            raise RunNotFoundError(f"There is no run {run_id!r}. Check the id, and the server.") from error
        raise ServerError(f"The Temporal server failed a request on run {run_id!r}: {error.message}") from error
    except (TimeoutError, temporal.WorkflowQueryFailedError) as error:
        raise ServerError(f"No worker answered for run {run_id!r}. {error}".strip()) from error


def _stopped(at: Execution) -> AgentError | None:
    match at.description.status:
        case Status.TERMINATED:
            return AgentTerminatedError(message="The run was terminated from outside.")
        case Status.TIMED_OUT:
            return AgentTerminatedError(message="The workflow's time-out passed. Use the budget's deadline.")
        case Status.FAILED | Status.CANCELED:
            return AgentInternalError(message="The workflow failed. Its history in the Temporal UI says why.")
        case _:
            return None
