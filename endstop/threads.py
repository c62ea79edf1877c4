"""Threads for work that blocks, with a pool for each thing that the work depends on.

`asyncio.to_thread` won't do for anything that may hang or take long. Its few threads also look up host names, so six
reads of a dead network drive would stop every request to a model. And the process can't exit until they have returned.
"""

import asyncio
import contextvars
import threading
from collections import Counter
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from endstop import forks

T = TypeVar("T")


class Threads:
    """At most `most` threads, which exist only while they have work, and never keep the process from exiting.

    Work that has a `subject`, such as one file, gets at most `most_for_one` of them. So a subject that hangs leaves
    threads for the others, however often it is tried. Subjects that wait take turns. Any loop may use the pool.
    """

    def __init__(self, name: str, most: int, most_for_one: int | None = None) -> None:
        self._name, self._most, self._most_for_one = name, most, most_for_one or most
        self._reset()
        forks.renew_in_child(self, Threads._reset)  # A fork copies the counts, but not the threads.

    async def run(self, work: Callable[[], T], subject: Hashable = None) -> T:
        """A cancel withdraws work that is still waiting. Work that has begun keeps its thread until it returns."""
        future: Future[T] = Future()
        future.add_done_callback(self._withdraw)
        with self._lock:
            if self._running < self._most and self._has_room(subject):
                threading.Thread(target=self._serve, name=self._name, daemon=True).start()
                self._running += 1
            self._waiting[future] = partial(contextvars.copy_context().run, work), subject
        return await asyncio.wrap_future(future)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._waiting: dict[Future[Any], tuple[Callable[[], Any], Hashable]] = {}
        self._busy: Counter[Hashable] = Counter()
        self._running = 0

    def _has_room(self, subject: Hashable) -> bool:
        return subject is None or self._busy[subject] < self._most_for_one

    def _withdraw(self, future: Future[Any]) -> None:
        """Or a pool whose threads all hang would keep the bytes of every write that was given up."""
        with self._lock:
            self._waiting.pop(future, None)

    def _serve(self) -> None:
        while self._do_next():
            pass

    def _do_next(self) -> bool:
        with self._lock:
            future = next((each for each, (_, subject) in self._waiting.items() if self._has_room(subject)), None)
            if future is None:
                self._running -= 1
                return False
            work, subject = self._waiting.pop(future)
            self._busy[subject] += 1
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)
        with self._lock:
            self._busy -= Counter([subject])
            if subject is not None:
                for each in [each for each, (_, other) in self._waiting.items() if other == subject]:
                    self._waiting[each] = self._waiting.pop(each)
        return True


# For work that only computes, and so is sure to end: Base64, a hash, a search in a text.
COMPUTING = Threads("endstop-computing", most=4)
# For imports, and a worker's own files as it starts.
LOADING = Threads("endstop-loading", most=4)
