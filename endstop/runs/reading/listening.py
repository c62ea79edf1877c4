"""The receiving side of live text: from this process, from Valkey, or else by asking for more heartbeats."""

import asyncio
import time
from collections import deque
from contextlib import ExitStack, suppress

from endstop.exceptions import EndstopError
from endstop.live import board, valkey
from endstop.records.beat import Beat, Watched
from endstop.runs.reading.executions import Execution
from endstop.runs.reading.reader import Reader

# This bounds the memory of a watcher that has stopped reading. Dropping old beats loses little, since the whole tail of
# the text is sent again every moment.
MOST_UNREAD = 1_000
# In seconds. A step that is writing text, and whose worker reaches Valkey, is heard from far more often than this.
LONGEST_SILENCE = 2.0


class Listener:
    """Collects the beats of live text for one watcher, from one execution of the run at a time."""

    def __init__(self, reader: Reader) -> None:
        self._reader, self._url = reader, valkey.configured_url()
        self._loop, self._news = asyncio.get_running_loop(), asyncio.Event()
        self._execution, self._stack = "", ExitStack()
        self._heard: deque[Beat] = deque(maxlen=MOST_UNREAD)
        # Whether this process can reach Valkey. It is None until the first try has shown that.
        self._has_valkey: bool | None = None if self._url else False
        self._renew_at = self._heard_at = 0.0
        self._worker_lacks_valkey = False
        self._renewal: asyncio.Task[None] | None = None

    def attend(self, at: Execution) -> None:
        if at.id != self._execution:
            self.close()
            self._execution, self._renew_at = at.id, 0
            self._stack.enter_context(board.WATCHERS.holding(at.id, self._wake))
            if self._url:
                channel = valkey.Channel(self._reader.client, at.run_id, at.id)
                self._stack.callback(asyncio.create_task(self._listen(self._url, channel)).cancel)
        begun = [
            each for each in at.description.raw_description.pending_activities if each.HasField("last_started_time")
        ]
        are_here = all(each.last_worker_identity in board.WORKERS for each in begun)
        by_valkey = self._has_valkey is not False and not self._worker_lacks_valkey
        is_direct = by_valkey or are_here or len(begun) <= len(board.SOURCES.of(at.id))
        if not is_direct and time.monotonic() >= self._renew_at and not (self._renewal and not self._renewal.done()):
            self._renew_at = time.monotonic() + board.LEASE / 3
            self._renewal = asyncio.create_task(self._renew(at.run_id))

    def beats(self) -> list[Beat]:
        self._news.clear()
        heard = [self._heard.popleft() for _ in range(len(self._heard))]  # A step's thread may be adding one.
        return [*heard, *(source() for source in board.SOURCES.of(self._execution))]

    def beats_of(self, call_id: str) -> list[Beat]:
        """Return the beats of this tool call that have arrived. They stay here, and `beats` gives them too."""
        return [beat for beat in self._heard.copy() if beat.call_id == call_id]

    def compare(self, heartbeats: list[Beat]) -> None:
        """Notice if text is in the heartbeats but isn't coming by Valkey, and so the worker can't reach that."""
        is_silent = self._has_valkey and time.monotonic() > self._heard_at + LONGEST_SILENCE
        if is_silent and any(beat.text or beat.answer for beat in heartbeats):
            self._worker_lacks_valkey = True

    def keep(self, beats: list[Beat]) -> None:
        """Put these beats back, so that the next call of `beats` gives them again."""
        self._heard.extendleft(reversed(beats))

    async def has_news(self, until: float) -> bool:
        """Wait for new text, at most until this time of the monotonic clock."""
        with suppress(TimeoutError):
            async with asyncio.timeout(until - time.monotonic()):
                await self._news.wait()
        return time.monotonic() < until

    def close(self) -> None:
        self._stack.close()
        if self._renewal:
            self._renewal.cancel()

    def _wake(self, last: Beat | None) -> None:
        if last:
            self._heard.append(last)
        if not self._news.is_set():
            with suppress(RuntimeError):  # The watcher's loop has closed.
                self._loop.call_soon_threadsafe(self._news.set)

    async def _listen(self, url: str, channel: valkey.Channel) -> None:
        async for heard in valkey.listen(url, channel):
            self._has_valkey, self._heard_at = heard is not False, time.monotonic()
            if isinstance(heard, Beat):
                self._worker_lacks_valkey = False
                self._heard.append(heard)
                self._news.set()

    async def _renew(self, run_id: str) -> None:
        with suppress(EndstopError):  # The text then comes at the pace of ordinary heartbeats.
            await self._reader.query(run_id, Watched, board.QUERY, True)
