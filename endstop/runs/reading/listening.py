"""Hearing from an execution's workers: live text and the reports of workflow tasks.

They are pushed, within this process or through Valkey. Where neither reaches a step, its text is taken from its
heartbeats, which are polled for as long as the step runs.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, aclosing, suppress
from functools import partial

from endstop.exceptions import EndstopError
from endstop.live import board, subscriptions, valkey
from endstop.records.beat import Beat, Report, Watched
from endstop.runs.reading import heartbeats
from endstop.runs.reading.cache import SizedCache
from endstop.runs.reading.executions import Execution
from endstop.runs.reading.history import Task
from endstop.runs.reading.patience import PASSING, patiently
from endstop.runs.reading.reader import Reader

# All in seconds.
HEARTBEAT_POLL = 0.2
# A step that is writing text, and whose worker reaches Valkey, is heard from far more often than this.
LONGEST_SILENCE = 2.0
# How long a completed task's report is waited for, from a worker that has been heard and from one that may be.
REPORT_PATIENCE = 0.5
FIRST_REPORT_PATIENCE = 0.05
MOST_UNCONFIRMED = 100

# Whether the workers of a task queue were last found to report through Valkey.
_queue_reports: SizedCache[bool] = SizedCache(1_000)


class Listener:
    """`on_beat` gets the text, and `on_stir` is called when the history may be about to grow unheard of.

    Heartbeats are asked for only while `is_read` holds. Close it.
    """

    def __init__(
        self,
        reader: Reader,
        at: Execution,
        on_beat: Callable[[Beat], None],
        on_stir: Callable[[], None],
        is_read: Callable[[], bool],
    ) -> None:
        self._reader, self._at, url = reader, at, valkey.configured_url()
        self._on_beat, self._on_stir, self._is_read = on_beat, on_stir, is_read
        self._loop, self._queue = asyncio.get_running_loop(), (reader.token, at.description.task_queue)
        self._from_here: deque[Beat | Report] = deque(maxlen=subscriptions.MOST_UNREAD)
        self._is_called = False

        # Whether this process can reach Valkey, and whether the workflow's worker reports. None until that is known.
        self._has_valkey: bool | None = None if url else False
        self._worker_reports: bool | None = None
        self._reports: dict[int, Report] = {}
        self._has_report = asyncio.Event()

        self._steps: frozenset[int] = frozenset()
        # The history may not have shown the steps that began before this listener.
        self._has_earlier_steps = bool(at.description.raw_description.pending_activities)
        self._step_began = asyncio.Event()
        self._steps_are_here = self._step_lacks_valkey = False
        self._renew_at, self._heard_at, self._looked_at = 0.0, 0.0, 0.0
        self._renewal: asyncio.Task[None] | None = None

        self._stack = ExitStack()
        self._stack.enter_context(board.WATCHERS.holding(at.id, self._hear_from_here))
        self._stack.callback(asyncio.create_task(self._poll_heartbeats()).cancel)
        if url:
            self._stack.callback(asyncio.create_task(self._listen(url)).cancel)

    @property
    def would_hear_news(self) -> bool:
        """Whether the run is at rest, and whichever worker wakes it can be expected to say so."""
        is_heard = self._has_valkey and self._worker_reports is not False and _queue_reports.get(self._queue)
        return bool(is_heard) and not self._has_steps

    def ask_for_text(self) -> None:
        """A watcher has joined. Steps elsewhere send all their text so far every moment anyway."""
        board.ask_for_text(self._at.id)

    def note_steps(self, steps: frozenset[int]) -> None:
        """These activities are open, by the numbers of their events."""
        if steps - self._steps:
            self._steps_are_here, self._looked_at = False, time.monotonic()
            self._step_began.set()
        self._steps = steps

    async def report_of(self, task: Task, *, is_awaited: bool) -> Report | None:
        """Return the report of a task that the server has committed, if there is one with all its events."""
        if is_awaited and task.started not in self._reports:
            if self._has_valkey and self._worker_reports is not False:
                with suppress(TimeoutError):
                    async with asyncio.timeout(REPORT_PATIENCE if self._worker_reports else FIRST_REPORT_PATIENCE):
                        while task.started not in self._reports:
                            self._has_report.clear()
                            await self._has_report.wait()
            if task.started not in self._reports:
                if self._worker_reports is not None:  # The first task may have begun before anyone listened.
                    _queue_reports.put(self._queue, False, size=1)
                self._worker_reports = False
        report = self._reports.get(task.started)
        self._reports = {started: each for started, each in self._reports.items() if started > task.started}
        # A task that is tried again may get the same number, but never the same time.
        return report if report and report.began == task.began and report.events is not None else None

    def close(self) -> None:
        self._stack.close()
        if self._renewal:
            self._renewal.cancel()

    def _take(self, message: Beat | Report) -> None:
        if isinstance(message, Beat):
            self._on_beat(message)
            return
        self._reports[message.task], self._worker_reports = message, True
        if len(self._reports) > MOST_UNCONFIRMED:
            del self._reports[next(iter(self._reports))]
        self._has_report.set()
        self._on_stir()

    def _hear_from_here(self, message: Beat | Report) -> None:
        """Any thread may call it, also while the watcher's loop stands still."""
        self._from_here.append(message)
        if not self._is_called:
            self._is_called = True
            with suppress(RuntimeError):  # The watcher's loop has closed.
                self._loop.call_soon_threadsafe(self._take_from_here)

    def _take_from_here(self) -> None:
        self._is_called = False
        while self._from_here:
            self._take(self._from_here.popleft())

    async def _listen(self, url: str) -> None:
        channel = valkey.Channel(self._reader.client, self._at.run_id, self._at.id)
        async with aclosing(subscriptions.listen(url, channel)) as messages:
            async for message in messages:
                self._has_valkey = message is not False
                if isinstance(message, bool):
                    self._heard_at = time.monotonic()
                    self._on_stir()
                    continue
                if isinstance(message, Report):
                    _queue_reports.put(self._queue, True, size=1)
                else:
                    self._heard_at, self._step_lacks_valkey = time.monotonic(), False
                    self._worker_reports = self._worker_reports is not False
                self._take(message)

    @property
    def _has_steps(self) -> bool:
        return self._has_earlier_steps or bool(self._steps)

    @property
    def _has_text_by_valkey(self) -> bool:
        return self._has_valkey is not False and not self._step_lacks_valkey

    async def _poll_heartbeats(self) -> None:
        at: Execution | None = self._at
        while True:
            # The text is only a preview. Whatever is wrong, reading the journal will meet it too, and say so.
            with suppress(Exception):
                at = at or await patiently(partial(self._reader.describe, self._at.run_id, self._at.id), PASSING)
                await self._look_at(at)
            at, self._looked_at = None, time.monotonic()
            await self._until_a_look_is_due()

    async def _until_a_look_is_due(self) -> None:
        while True:
            while not self._has_steps:
                self._step_began.clear()
                await self._step_began.wait()
            await asyncio.sleep(board.between_polls(HEARTBEAT_POLL))
            is_pushed = self._has_text_by_valkey or self._steps_are_here
            is_silent = time.monotonic() > max(self._heard_at, self._looked_at) + LONGEST_SILENCE
            if self._has_steps and (is_silent or not is_pushed) and self._is_read():
                return

    async def _look_at(self, at: Execution) -> None:
        pending = at.description.raw_description.pending_activities
        begun = [each for each in pending if each.HasField("last_started_time")]
        are_here = all(each.last_worker_identity in board.WORKERS for each in begun)
        are_here = are_here or len(begun) <= len(board.SENDERS.of(at.id))
        self._steps_are_here = are_here and 0 < len(begun) == len(pending)
        self._has_earlier_steps &= bool(pending)
        beats = [beat for beat in await heartbeats.beats(self._reader, at) if beat.has_text]
        if beats and self._has_valkey and time.monotonic() > self._heard_at + LONGEST_SILENCE:
            self._step_lacks_valkey = True
        for beat in beats:
            self._on_beat(beat)
        is_renewing = self._renewal and not self._renewal.done()
        if not (self._has_text_by_valkey or are_here or is_renewing) and time.monotonic() >= self._renew_at:
            self._renew_at = time.monotonic() + board.LEASE / 3
            self._renewal = asyncio.create_task(self._renew())

    async def _renew(self) -> None:
        with suppress(EndstopError):  # The text then comes at the pace of ordinary heartbeats.
            await self._reader.query(self._at.run_id, Watched, board.QUERY, True)
