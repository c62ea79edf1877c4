"""Who streams and who watches in this process, by workflow execution. Any thread may use it."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

from endstop import forks
from endstop.records.beat import Beat

T = TypeVar("T")

# A watcher that has only Temporal renews its lease by this query, which leaves no history.
QUERY = "endstop.watch"
LEASE = 15.0
# The most polls, or extra heartbeats, that a process makes a second. More would slow the runs that are watched.
MOST_A_SECOND = 100


class Listing(Generic[T]):
    def __init__(self) -> None:
        self._reset()
        forks.renew_in_child(self, Listing._reset)  # The parent's steps and watchers don't go on there.

    def _reset(self) -> None:
        self._entries: dict[str, tuple[T, ...]] = {}
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._entries)

    def of(self, execution: str) -> tuple[T, ...]:
        return self._entries.get(execution, ())

    @contextmanager
    def holding(self, execution: str, entry: T) -> Iterator[None]:
        with self._lock:
            self._entries[execution] = (*self.of(execution), entry)
        try:
            yield
        finally:
            with self._lock:
                if rest := tuple(other for other in self._entries.pop(execution, ()) if other is not entry):
                    self._entries[execution] = rest


# Each gives the end of its step's text.
SOURCES: Listing[Callable[[], Beat]] = Listing()
# Each is told that there is new text, and is given the last of a step that is about to leave `SOURCES`.
WATCHERS: Listing[Callable[[Beat | None], object]] = Listing()
# Each is told that a lease has been taken. These and the leases go by the run's uid, which outlasts an execution.
SENDERS: Listing[Callable[[], object]] = Listing()
# The identities of this process's workers. Their steps are in `SOURCES` only while they run, not on the way.
WORKERS: set[str] = set()
forks.in_child(WORKERS.clear)

_leases: dict[str, float] = {}


def lease(uid: str) -> None:
    now = time.monotonic()
    for old in [each for each, until in _leases.copy().items() if until < now]:
        _leases.pop(old, None)
    _leases[uid] = now + LEASE
    for tell in SENDERS.of(uid):
        tell()


def between_polls(least: float) -> float:
    """Seconds between two looks at one of the runs that this process watches."""
    return max(least, len(WATCHERS) / MOST_A_SECOND)


def between_beats(least: float) -> float:
    """Seconds between two extra heartbeats of one of the watched runs that this process works on."""
    return max(least, min(len(_leases), len(SENDERS)) / MOST_A_SECOND)


def is_leased(uid: str) -> bool:
    return _leases.get(uid, 0) > time.monotonic()
