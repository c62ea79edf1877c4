"""Shortcuts between a workflow and a worker that are in the same process, which is the usual case.

They make a cancel immediate, and keep a run from giving up on a worker that is plainly alive. A replay has none of
this, so it may change how long a timer is, but never which commands a workflow gives.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Protocol
from weakref import WeakSet, WeakValueDictionary

from temporalio import workflow

from endstop import forks
from endstop.workflows.index import News
from endstop.workflows.view import RunView


@dataclass(eq=False)
class StepLink:
    """What a workflow and a worker share about one activity. In different processes, each has a link to itself."""

    # The workflow sets these: whether it has cancelled the step, and whether it is now waiting for a claim.
    is_cancelled: bool = False
    is_awaited: bool = False
    # The worker sets this for as long as it has the step. Any thread may call it.
    interrupt: Callable[[], object] | None = None


_links: WeakValueDictionary[str, StepLink] = WeakValueDictionary()
_lock = forks.Lock()


def link_to(step_id: str) -> StepLink:
    with _lock:
        return _links.setdefault(step_id, StepLink())


@dataclass(frozen=True)
class SilentStep:
    """A step whose activity timed out before its first heartbeat. It may never have reached its worker."""

    id: str
    run_id: str
    execution: str
    started_event_id: int


class LocalWorker(Protocol):
    def look_for(self, step: SilentStep) -> None:
        """Hand the step back, if it was meant for this worker and never arrived."""


WORKERS: WeakSet[LocalWorker] = WeakSet()
forks.in_child(WORKERS.clear)


def ask_workers_about(step_id: str, started_event_id: int) -> None:
    """A worker answers with a claim. The history records that, so a replay needn't ask again."""
    if not workflow.unsafe.is_replaying():
        info = workflow.info()
        for worker in list(WORKERS):
            worker.look_for(SilentStep(step_id, info.workflow_id, info.run_id, started_event_id))


class RunInMemory(Protocol):
    """What a worker's cache asks of a run's workflow. It asks from another thread, so none of this may use the SDK."""

    view: RunView | None

    def contents(self) -> tuple[object, ...]:
        """The data that the run keeps in memory."""

    def has_work_before(self, time: float) -> bool:
        """Whether it awaits an activity, or a timer that is due before then."""

    def tell_news_to(self, listener: Callable[[News], None]) -> None:
        """Its worker has a database. This is called before the run begins."""

    def let_go(self) -> None:
        """It has been evicted. The SDK's objects form cycles, which would hold its data until a full collection."""


_cache_meets: ContextVar[Callable[[RunInMemory], None] | None] = ContextVar("cache_meets", default=None)


@contextmanager
def run_is_introduced_to(meet: Callable[[RunInMemory], None]) -> Iterator[None]:
    """If the SDK makes a run's workflow within this block, `meet` is called with it."""
    token = _cache_meets.set(meet)
    try:
        yield
    finally:
        _cache_meets.reset(token)


def introduce(run: RunInMemory) -> None:
    if meet := _cache_meets.get():
        meet(run)


class WorkerLag:
    """When a worker in this process last fell behind.

    Such a worker may have been given steps that it hasn't looked at yet, so runs wait longer for its claims.
    """

    RECENT = 30.0

    def __init__(self) -> None:
        self._recent_until = 0.0

    def note(self) -> None:
        self._recent_until = time.monotonic() + self.RECENT

    @property
    def is_recent(self) -> bool:
        return time.monotonic() < self._recent_until


WORKER_LAG = WorkerLag()
