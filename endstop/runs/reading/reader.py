"""Reading runs. An open run is asked by query. What the archive has is read from there, and the rest is replayed here.

All the readers on one Temporal client share their requests and their replays.
"""

import asyncio
import atexit
import os
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakKeyDictionary

from temporalio import client as temporal
from temporalio.client import WorkflowExecutionStatus as Status
from temporalio.common import RawValue
from temporalio.service import RPCError, RPCStatusCode
from temporalio.worker import Interceptor
from temporalio.workflow import NondeterminismError

from endstop.database import Database
from endstop.exceptions import CodecError, EndstopError, RunNotFoundError, ServerError
from endstop.loop import closing, core, earlier_turns
from endstop.loop.versions import latest
from endstop.records import ids
from endstop.records.data import Data
from endstop.records.events import Event
from endstop.records.result import AgentResult, RunStatus
from endstop.records.spec import RunInput
from endstop.runs.reading import askers, codec, decoding, replay, sharing, sub_agent_start
from endstop.runs.reading.cache import SizedCache
from endstop.runs.reading.executions import Execution, Replayed, imposed_ending
from endstop.runs.reading.mismatches import MismatchWatch
from endstop.runs.reading.patience import PASSING, has_status, patiently
from endstop.workflows import final_status
from endstop.workflows.view import EventPage, MessageView, RunView
from endstop.workflows.wire import WORKFLOW, unpack

if TYPE_CHECKING:
    from endstop.runs.reading.archive import Archive

D = TypeVar("D", bound=Data)
T = TypeVar("T")

# If a query has no answer after this many seconds, the reader takes it that no worker is up, and replays the run.
QUERY_PATIENCE = 2.0
QUERY_TIMEOUT = 15.0
REPLAYS_AT_ONCE = 4
REPLAY_CACHE_BYTES = 64_000_000
MOST_RUNS_WITH_NO_WORKER = 10_000
MOST_READABLE_RUNS = 10_000


class ForeignWorkflowError(RunNotFoundError):
    """The id is that of another kind of workflow."""


class ReplayError(EndstopError):
    """This process's workflow code doesn't give the history that a run has."""


# Each key begins with a client's token. Two clients share nothing: their servers, codecs or rights may differ.
_tokens: WeakKeyDictionary[temporal.Client, object] = WeakKeyDictionary()
_replays: SizedCache[Replayed] = SizedCache(REPLAY_CACHE_BYTES)
# By process id, since a fork would inherit the slots that its parent's replays hold.
_replay_slots: defaultdict[int, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(REPLAYS_AT_ONCE))
_codec_slots: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = WeakKeyDictionary()
# If no worker answered a query on a run, readers go straight to a replay until this time, and don't each wait again.
_no_worker_until: SizedCache[float] = SizedCache(MOST_RUNS_WITH_NO_WORKER)
# The executions that a client's codec is known to open.
_readable: SizedCache[bool] = SizedCache(MOST_READABLE_RUNS)

# Temporal shuts its runtime down at exit, and a replay that went on would log errors. Its handler was registered
# when it was imported above, so this one runs first.
atexit.register(sharing.abandon)


class Reader:
    """Reads runs through one Temporal client.

    Give it the `interceptors` of the run's worker. A workflow interceptor may add commands to a history, which then
    replays only with that interceptor.
    """

    def __init__(
        self, client: temporal.Client, interceptors: Sequence[Interceptor] = (), database: Database | None = None
    ) -> None:
        self.client, self.database = client, database
        self.mismatches = MismatchWatch(database)
        shared = [each for each in client.config(active_config=True)["interceptors"] if isinstance(each, Interceptor)]
        self._interceptors = [*shared, *interceptors]
        self.token = _tokens.setdefault(client, object())

    @cached_property
    def archive(self) -> "Archive | None":
        if not self.database:
            return None
        from endstop.runs.reading.archive import Archive

        return Archive(self.database, self.client)

    async def describe(self, run_id: str, execution: str | None = None, *, needs_archive: bool = True) -> Execution:
        """The run as it is now, with every signal that was sent before this call.

        While the database is away, it can't be known that there is no such run. That raises a `DatabaseError`. A
        caller that has to go on all the same turns `needs_archive` off.
        """

        async def ask() -> Execution:
            handle, asked_at = self.client.get_workflow_handle(run_id, run_id=execution), sharing.now()
            try:
                return Execution(run_id, await handle.describe(), asked_at)
            except RPCError as error:
                if execution or error.status != RPCStatusCode.NOT_FOUND:
                    raise
                if not await sub_agent_start.may_exist_by_now(self.client, run_id):
                    raise
            return Execution(run_id, await handle.describe(), asked_at)

        try:
            with translated(run_id):
                at = await self._share(("describe", run_id, execution), partial(patiently, ask), since=sharing.now())
        except RunNotFoundError:
            if archived := await self._describe_archived(run_id, execution, needs_archive):
                return archived
            raise
        if (kind := at.description.workflow_type) != WORKFLOW:
            raise ForeignWorkflowError(f"{run_id!r} is a workflow of type {kind}, not a run.")
        await self.mismatches.look_at(at)
        return at

    async def check_codec(self, at: Execution) -> None:
        """Raises `CodecError` if the run was started through a codec that this client lacks."""
        if not _readable.get(key := (self.token, at.id)):
            if at.is_archived and self.archive:
                await self.archive.check_codec(at)
            elif not await decoding.memo_opens(at.description):
                decoding.check_input(await self._raw_input(at), self.client.data_converter, _named(at.run_id))
            _readable.put(key, True, size=1)

    async def query(self, run_id: str, kind: type[D], name: str, *args: Any, execution: str | None = None) -> D:
        """Send a query to the run's worker. Unlike `read`, this fails if no worker is up."""
        ask = partial(self._query, run_id, execution, name, args, QUERY_TIMEOUT)
        return unpack(
            kind,
            await self._share(("query", run_id, execution, name, args), partial(patiently, ask), since=sharing.now()),
        )

    async def read(
        self, at: Execution, kind: type[D], name: str, *args: Any, include_pending_signals: bool = False
    ) -> D:
        """Return the answer to a query: from a worker if one is up, and otherwise from a replay in this process.

        With `include_pending_signals`, a replay also takes in the signals that no worker has seen yet. The caller then
        learns what the run is going to make of them.
        """
        await self.check_codec(at)
        if at.description.status == Status.RUNNING and not self._cached(at):
            ask = partial(self._quick_query, at.run_id, name, args)
            if raw := await self._share(("quick query", at.run_id, name, args), ask, since=at.asked_at):
                return unpack(kind, raw)
        try:
            page: D = getattr(await self.replay(at, include_pending_signals=include_pending_signals), name)(*args)
        except ReplayError:
            with suppress(ServerError, RunNotFoundError):
                return await self.query(at.run_id, kind, name, *args, execution=at.id)
            raise
        return page

    async def message(self, at: Execution, id: str) -> MessageView:
        """Where a conversation's message stands, however long ago it was sent."""
        view = await self.read(at, MessageView, "message", id, include_pending_signals=True)
        return (view.stage == "unknown" and self.archive and await self.archive.message(at, id)) or view

    async def status(self, at: Execution) -> RunStatus:
        if at.description.status == Status.COMPLETED:
            with translated(at.run_id):
                if status := final_status.read(await self.raw_result(at)):
                    return status
        return await self.read(at, RunStatus, "status", include_pending_signals=True)

    async def events(self, run_id: str, after: int, at: Execution | None = None) -> tuple[EventPage, int]:
        """The next events from whichever execution holds them, and the cursor to go on from."""
        at = at or await self.describe(run_id)
        if self.archive and not self._cached(at) and (kept := await self.archive.events(at, after)):
            return kept, kept.events[-1].cursor if kept.events else after
        page = await self.read(at, EventPage, "events", after)
        if earlier := page.earlier:
            try:
                page = await self.read(await self.describe(run_id, earlier.execution), EventPage, "events", after)
            except RunNotFoundError:  # It is past the namespace's retention.
                return page, earlier.through
            page = EventPage(events=page.events, more=True)
        return page, page.events[-1].cursor if page.events else after

    async def result(self, run_id: str) -> AgentResult[Any]:
        """Wait for the run's result. The wait outlasts each outage of the server that is shorter than `PATIENCE`."""
        while True:
            at = await patiently(partial(self.describe, run_id), PASSING)  # It may be another kind of workflow.
            if at.is_archived and imposed_ending(at):
                return await self._cut_short(at)
            try:
                with translated(run_id):
                    return unpack(AgentResult, await self.raw_result(at))
            except temporal.WorkflowFailureError:
                at = await patiently(partial(self.describe, run_id), PASSING)
                if imposed_ending(at):  # Otherwise it was reset, and goes on.
                    return await self._cut_short(at)
            except ServerError as error:
                if not has_status(error, PASSING):
                    raise
                await asyncio.sleep(1)

    async def replay(self, at: Execution, *, include_pending_signals: bool = False) -> RunView:
        await self.check_codec(at)
        # A codec runs on its caller's event loop, and a replay that uses it stands still if that loop closes. So such
        # replays are shared only within one loop, and each loop has its own slots.
        loop = asyncio.get_running_loop() if self.client.data_converter.payload_codec else None
        slots = (
            _codec_slots.setdefault(loop, asyncio.Semaphore(REPLAYS_AT_ONCE)) if loop else _replay_slots[os.getpid()]
        )
        # A replay that fails for want of an interceptor must not fail a reader that has it.
        key = (self.token, "replay", at.id, loop, *map(id, self._interceptors))
        replayed = self._cached(at) or await self._from_archive(at)
        while not (replayed and replayed.covers(at)):  # The replay in flight may be of an older history.
            work = partial(self._replay, codec.for_replay(self.client), at)
            async with askers.at_most(REPLAYS_AT_ONCE // 2, "replays"):
                replayed = await sharing.share_apart(key, work, since=sharing.ANY_TIME, slots=slots)
        return replayed.with_pending_signals if include_pending_signals or not at.is_open else replayed.recorded

    async def first_input(self, at: Execution) -> RunInput:
        return unpack(RunInput, await self._raw_input(at))

    async def journal(self, run_id: str, after: int = 0) -> AsyncIterator[Event]:
        """The events so far, of all the executions that are still kept."""
        at, page = await patiently(partial(self.describe, run_id), PASSING), EventPage(more=True)
        while page.more:
            page, after = await patiently(partial(self.events, run_id, after, at), PASSING)
            for event in page.events:
                yield event

    def forget(self, executions: Iterable[str]) -> None:
        """Drop these executions from the cache of replays, for every client, because they have been deleted."""
        unwanted = set(executions)
        _replays.discard(lambda key: key[1] in unwanted)

    async def _share(self, key: Hashable, work: Callable[[], Awaitable[T]], *, since: int) -> T:
        return await sharing.share((self.token, key), work, since=since)

    async def _query(
        self, run_id: str, execution: str | None, name: str, args: Sequence[Any], patience: float
    ) -> RawValue:
        handle = self.client.get_workflow_handle(run_id, run_id=execution)
        with translated(run_id), decoding.by_codec(self.client.data_converter, _named(run_id)):
            async with asyncio.timeout(patience):
                raw: RawValue = await handle.query(
                    name, args=args, result_type=RawValue, rpc_timeout=timedelta(seconds=patience)
                )
        if raw.payload.data == b"null":
            raise ServerError(f"Run {run_id!r} is continuing as new.")
        return decoding.checked(raw, _named(run_id))

    async def _quick_query(self, run_id: str, name: str, args: Sequence[Any]) -> RawValue | None:
        """Return a worker's answer, or None if no worker answers soon, or if none did a moment ago."""
        if time.monotonic() < (_no_worker_until.get((self.token, run_id)) or 0):
            return None
        try:
            return await self._query(run_id, None, name, args, QUERY_PATIENCE)
        except ServerError:
            _no_worker_until.put((self.token, run_id), time.monotonic() + 2 * QUERY_PATIENCE, size=1)
            return None

    async def _raw_input(self, at: Execution) -> RawValue:
        handle = self.client.get_workflow_handle(at.run_id, run_id=at.id)
        with translated(at.run_id):
            start = await patiently(lambda: anext(handle.fetch_history_events(page_size=1)))
        with decoding.by_codec(self.client.data_converter, _named(at.run_id)):
            return await replay.input_of(self.client, at.run_id, start)

    async def raw_result(self, at: Execution) -> RawValue:
        """Waits for the run's end, through any executions that follow `at`."""
        if at.is_archived and self.archive:
            if not (archived := await self.archive.result(at)):
                raise _not_archived(at)
            return archived
        handle = self.client.get_workflow_handle(at.run_id, run_id=at.id, result_type=RawValue)
        await self.check_codec(at)
        with decoding.by_codec(self.client.data_converter, _named(at.run_id)):
            raw = await self._share(("result", at.id), partial(patiently, handle.result), since=sharing.ANY_TIME)
        return decoding.checked(raw, _named(at.run_id))

    def _cached(self, at: Execution) -> Replayed | None:
        replayed = _replays.get((self.token, at.id))
        return replayed if replayed and replayed.covers(at) else None

    async def _describe_archived(self, run_id: str, execution: str | None, is_needed: bool) -> Execution | None:
        if not (self.archive and self.database):
            return None
        found = await self.archive.describe(run_id, execution, is_needed=False, is_patient=not is_needed)
        if found or not (is_needed and self.database.is_shunned):
            return found
        # Undos and retries are looked for although they mostly don't exist, and that must work in an outage too.
        # They end after their run, so Temporal keeps them for at least as long.
        if origin := ids.undone_or_retried_by(run_id):
            await self.describe(origin)
            return None
        return await self.archive.describe(run_id, execution, is_needed=True)

    async def _from_archive(self, at: Execution) -> Replayed | None:
        if not (self.archive and at.is_closed):
            return None
        view = await self._share(("archived", at.id), partial(self.archive.view, at), since=sharing.ANY_TIME)
        if view is None:
            if at.is_archived:
                raise _not_archived(at)
            return None
        replayed = Replayed(at.history_length, bool(imposed_ending(at)), view, view)
        _replays.put((self.token, at.id), replayed, replayed.size)
        return replayed

    async def _replay(self, client: temporal.Client, at: Execution) -> Replayed:
        if replayed := self._cached(at):  # Another replay may have ended while this one waited for a slot.
            return replayed
        with translated(at.run_id):
            history = await patiently(self.client.get_workflow_handle(at.run_id, run_id=at.id).fetch_history)
        await decoding.check_history(client, history, _named(at.run_id))
        try:
            recorded = await replay.replay(client, history, self._interceptors)
        except NondeterminismError as error:
            raise ReplayError(
                f"Run {at.run_id!r} can't be replayed here: its worker has a newer Endstop, or a plugin "
                "that this client lacks. Only a worker can read it."
            ) from error
        if isinstance(recorded, str):
            # The state is still in the earlier execution. That is replayed in the slot that we hold, since waiting for
            # a second slot could deadlock.
            earlier = await self.describe(at.run_id, recorded)
            recorded = (await self._from_archive(earlier) or await self._replay(client, earlier)).recorded
        with_pending_signals = replace(
            recorded, journal=list(recorded.journal), marks=recorded.marks and recorded.marks.copy()
        )
        for signal, sent_at in await replay.waiting_signals(client, history):
            if earlier_turns.needs_newer_version(with_pending_signals.state, signal):
                with_pending_signals.learn(core.Upgraded(latest().number), sent_at)
            with_pending_signals.learn(signal, sent_at)
        if imposed := imposed_ending(at):
            with_pending_signals.cut_short(imposed)
        # The history was fetched after `at`, and may have grown since.
        length = max(at.history_length, replay.settled_length(history))
        replayed = Replayed(length, bool(imposed), recorded, with_pending_signals)
        if not self._cached(at):
            _replays.put((self.token, at.id), replayed, replayed.size)
        return replayed

    async def _cut_short(self, at: Execution) -> AgentResult[Any]:
        """Build the result of a run that was ended from outside, and so has none.

        A replay gives what the run had done by then. That may fail, since a run is often terminated because it can't be
        replayed.
        """
        error = imposed_ending(at)
        try:
            result = closing.result((await self.replay(at)).state)
        except CodecError:
            raise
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


@contextmanager
def translated(run_id: str) -> Iterator[None]:
    """Raise Endstop's own errors in place of Temporal's, for a request on this run."""
    try:
        yield
    except RPCError as error:
        if error.status == RPCStatusCode.NOT_FOUND:
            raise RunNotFoundError(f"There is no run {run_id!r}. Check the id, and the server.") from error
        raise ServerError(f"The Temporal server failed a request on run {run_id!r}: {error.message}") from error
    except (TimeoutError, temporal.WorkflowQueryFailedError) as error:
        raise ServerError(f"No worker answered for run {run_id!r}. {error}".strip()) from error


def _not_archived(at: Execution) -> ReplayError:
    return ReplayError(
        f"Temporal no longer keeps run {at.run_id!r}, and this Endstop can't read all of it from the archive. Either a "
        "newer Endstop archived it, or no worker could do so before its history went."
    )


def _named(run_id: str) -> str:
    return f"Run {run_id!r}"
