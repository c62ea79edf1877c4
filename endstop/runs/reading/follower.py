"""Waiting for a run's news. All who wait on one execution, with one client and on one event loop, share a follower.

The history is the authority: a follower long-polls it, and so learns of each workflow task that the server has
committed. The history doesn't hold the task's events, though. Those come in the worker's report, which is believed only
for the very task that the history shows as completed. Where there is no such report, a watcher reads by query, replay
or archive, as any reader does. So a report that is lost, late or from a failed task costs a query, and nothing else.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial

from endstop.exceptions import RunNotFoundError
from endstop.live import board
from endstop.records.beat import Beat, Report
from endstop.records.events import Event
from endstop.runs.reading import sharing
from endstop.runs.reading.executions import Execution
from endstop.runs.reading.history import History, Task
from endstop.runs.reading.listening import Listener
from endstop.runs.reading.patience import PASSING, patiently
from endstop.runs.reading.reader import Reader
from endstop.workflows.wire import validator

# The seconds between two long polls of an idle run whose worker would tell of any news.
REST = 12.0
# By default a server takes 1,200 at once for a namespace. Further followers describe their runs to see if they grew.
MOST_LONG_POLLS = 500
SHORT_POLL = 0.25
# For a watcher that is a little behind.
MOST_REPORTS = 8

_followers: dict[Hashable, "_Follower"] = {}
_polling: set["_Follower"] = set()


class _Follower:
    def __init__(self, key: Hashable, reader: Reader, at: Execution) -> None:
        self._key, self._reader, self._at = key, reader, at
        self.history, self.moved_at = History(reader, at), sharing.now()
        self.watches: set[Watch] = set()
        self.listener: Listener | None = None
        # These follow the history once the reports of its tasks have come, or have been given up.
        self.length, self.last_task, self.has_ended = 0, 0, False
        self.reports: deque[Report] = deque(maxlen=MOST_REPORTS)
        # The run's cursor after its `last_task`, if that was reported.
        self.head: int | None = None
        self.error: Exception | None = None
        self.stirred = asyncio.Event()
        self._task = asyncio.create_task(self._follow())

    @property
    def journal_watches(self) -> list["JournalWatch"]:
        return [watch for watch in self.watches if isinstance(watch, JournalWatch)]

    def listen(self, at: Execution) -> None:
        if not self.listener:
            self.listener = Listener(self._reader, at, self._hear, self.stirred.set, self._is_read)
            self.listener.note_steps(self.history.position.open_steps)
        self.listener.ask_for_text()

    def leave(self, watch: "Watch") -> None:
        self.watches.discard(watch)
        if self.listener and not self.journal_watches:
            self.listener.close()
            self.listener = None
        if not self.watches:
            self._unlist()
            self._task.cancel()

    async def _follow(self) -> None:
        try:
            self._advance()
            while not self.history.has_ended:
                await self._until_worth_a_poll()
                self.stirred.clear()
                tasks = await self._poll()
                self.moved_at = sharing.now()
                if self.listener:
                    self.listener.note_steps(self.history.position.open_steps)
                for task in tasks or ():
                    await self._take_report(task, is_last=task.ended == self.history.position.last_task)
                self._advance()
                if tasks is None and not self.has_ended and self._may_rest():
                    await self._rest(REST)
        except Exception as error:
            self.error = error
        finally:
            self._unlist()
            self._wake()

    async def _poll(self) -> list[Task] | None:
        _polling.add(self)
        try:
            return await self.history.read_on()
        finally:
            _polling.discard(self)

    async def _until_worth_a_poll(self) -> None:
        while len(_polling) >= MOST_LONG_POLLS:
            self.stirred.clear()
            at = await patiently(partial(self._reader.describe, self._at.run_id, self._at.id), PASSING)
            if at.is_closed or at.history_length > self.history.position.length:
                return
            await self._rest(max(SHORT_POLL, (len(_followers) - len(_polling)) / board.MOST_A_SECOND))

    async def _take_report(self, task: Task, *, is_last: bool) -> None:
        is_new = task.ended > self._at.history_length
        report = await self.listener.report_of(task, is_awaited=is_last and is_new) if self.listener else None
        if report and report.through > report.after:
            self.reports.append(report)
        self.last_task, self.head = task.ended, report.through if report else None

    def _advance(self) -> None:
        position = self.history.position
        if (last := max(position.passed, position.last_task)) > self.last_task:
            self.last_task, self.head = last, None
        self.length, self.has_ended = position.length, self.history.has_ended
        self._wake()

    def _may_rest(self) -> bool:
        """One who waits for a turn must also hear of a signal that no worker takes."""
        return bool(self.listener and self.listener.would_hear_news) and len(self.journal_watches) == len(self.watches)

    async def _rest(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.stirred.wait()

    def _hear(self, beat: Beat) -> None:
        for watch in self.journal_watches:
            watch.hear(beat)
            watch.news.set()

    def _is_read(self) -> bool:
        return any(watch.is_attentive for watch in self.watches)

    def _wake(self) -> None:
        for watch in self.watches:
            watch.news.set()

    def _unlist(self) -> None:
        if _followers.get(self._key) is self:
            del _followers[self._key]


class Watch:
    """One caller's share in the follower of an open execution. Close it."""

    def __init__(self, reader: Reader, at: Execution) -> None:
        self._reader, self._at = reader, at
        self.news = asyncio.Event()
        self._left_at: float | None = time.monotonic()
        key = (asyncio.get_running_loop(), reader.token, at.id)
        self._follower = _followers[key] = _followers.get(key) or _Follower(key, reader, at)
        self._follower.watches.add(self)
        self._follower.stirred.set()

    @property
    def at(self) -> Execution:
        """The execution with the length that its history is now known to have, which saves describing it again."""
        if (length := self._follower.history.position.settled) <= self._at.history_length:
            return self._at
        return replace(self._at, grown_to=length, asked_at=self._follower.moved_at)

    @property
    def has_ended(self) -> bool:
        return self._follower.has_ended

    @property
    def is_attentive(self) -> bool:
        """False if its caller has long stopped reading."""
        return self._left_at is None or time.monotonic() < self._left_at + board.LEASE

    def has_changed(self, *, ignores_steps: bool) -> bool:
        history = self._follower.history
        return not history.has_ended and history.position.has_news(self._at.history_length, ignores_steps=ignores_steps)

    async def wait(self) -> None:
        """Return once anything has happened since the last call. It raises what stopped the follower."""
        self._left_at = None
        if not self._follower.error:
            await self.news.wait()
        self.news.clear()
        self._left_at = time.monotonic()
        if self._follower.error:
            raise self._follower.error

    def close(self) -> None:
        self._follower.leave(self)


class JournalWatch(Watch):
    """Gives the events after `cursor`, and calls `hear` with each beat of live text."""

    def __init__(self, reader: Reader, at: Execution, cursor: int, hear: Callable[[Beat], None]) -> None:
        self.cursor, self.hear = cursor, hear
        # The length of history whose events have all been given.
        self._read_through = -1
        super().__init__(reader, at)
        try:
            self._follower.listen(at)
        except BaseException:
            self.close()
            raise

    @property
    def has_read_all(self) -> bool:
        """Whether the run has ended by itself, and its last event has been given."""
        follower = self._follower
        return follower.history.position.has_completed and follower.head is not None and self.cursor >= follower.head

    async def read(self) -> Sequence[Event] | None:
        """Return the next events, or None if there are none for now. An ended execution's last may be left unread."""
        follower = self._follower
        if self._read_through >= follower.last_task:
            return None
        if report := next((each for each in follower.reports if each.after <= self.cursor < each.through), None):
            # Each watcher gets its own copies, since a caller may edit an item's arguments in order to approve them.
            events: list[Event] = validator(list[Event]).validate_json(report.events or "")
            unread, self.cursor = events[self.cursor - report.after :], report.through
            return unread
        if follower.head is not None and self.cursor >= follower.head:
            self._read_through = follower.last_task
            return None
        if follower.history.has_ended:
            return None
        at = self.at
        page, self.cursor = await patiently(partial(self._reader.events, at.run_id, self.cursor, at), PASSING)
        if not page.more:
            self._read_through = at.history_length
        return page.events

    async def catch_up(self) -> None:
        """Wait until `read` would give all that had happened before this call."""
        at = await patiently(partial(self._reader.describe, self._at.run_id, self._at.id), PASSING)
        self._follower.stirred.set()
        while self._follower.length < at.history_length and not self.has_ended:
            await self.wait()


async def next_change(reader: Reader, at: Execution, *, ignores_steps: bool = False) -> Execution:
    """Wait until an open run may have changed since `at`, and return it as it then is.

    With `ignores_steps`, a workflow task that leaves a step under way is no change.
    """
    with closing(Watch(reader, at)) as watch:
        while not watch.has_ended:
            if watch.has_changed(ignores_steps=ignores_steps):
                return watch.at
            await watch.wait()
    return await what_follows(reader, at)


async def await_change(reader: Reader, at: Execution, *, at_most: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(at_most):
            await next_change(reader, at)


async def what_follows(reader: Reader, at: Execution) -> Execution:
    """Describe a run whose execution's history has ended. It may have continued as new, or been reset."""
    later = await patiently(partial(reader.describe, at.run_id), PASSING)
    if later.description.raw_info.first_run_id != at.description.raw_info.first_run_id:
        raise RunNotFoundError(f"Run {at.run_id!r} has been deleted, and its id is now another run's.")
    if later.id == at.id and later.is_open:  # Temporal has paused it, and gives no long poll for that.
        await asyncio.sleep(1)
    return later
