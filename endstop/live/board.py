"""Who streams and who watches in this process, by workflow execution. Any thread may use it."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

from endstop import forks
from endstop.records.beat import Beat, Report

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


# Each is given what the execution's steps and workflow tasks in this process push.
WATCHERS: Listing[Callable[[Beat | Report], object]] = Listing()
# Each is a step that may write text, and is told when there is a new watcher.
SENDERS: Listing[Callable[[], object]] = Listing()
# The identities of this process's workers. Their steps are in `SENDERS` only while they run, not on the way.
WORKERS: set[str] = set()
forks.in_child(WORKERS.clear)

# By the run's uid, which outlasts an execution.
_leases: dict[str, float] = {}


def ask_for_text(execution: str) -> None:
    for tell in SENDERS.of(execution):
        tell()


def lease(uid: str, execution: str) -> None:
    now = time.monotonic()
    for old in [each for each, until in _leases.copy().items() if until < now]:
        _leases.pop(old, None)
    _leases[uid] = now + LEASE
    ask_for_text(execution)


def between_polls(least: float) -> float:
    """Seconds between two looks at the heartbeats of one of the runs that this process watches."""
    return max(least, len(WATCHERS) / MOST_A_SECOND)


def between_beats(least: float) -> float:
    """Seconds between two extra heartbeats of one of the watched runs that this process works on."""
    return max(least, min(len(_leases), len(SENDERS)) / MOST_A_SECOND)


def is_leased(uid: str) -> bool:
    return _leases.get(uid, 0) > time.monotonic()
