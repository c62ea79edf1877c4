"""The pytest plugin that spares the CPU, by which the whole suite is bound."""

import gc
import os
from contextlib import suppress
from pathlib import Path

import pytest

TIMER_SLACK_NS = 1_000_000


def pytest_configure():
    # Each process that a test starts inherits these two, on Linux. Temporal's server wakes thousands of times a second,
    # and costs a fifth less if timers may be a millisecond late and its threads interrupt no other as they wake.
    with suppress(OSError):
        Path("/proc/self/timerslack_ns").write_text(str(TIMER_SLACK_NS))
    with suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The tests and the SDKs that they import live for good, and each full collection would walk them for a second."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(10_000)
        gc.enable()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """The tests that ask for more time start first, so that no core idles at the end while one of them finishes.

    Each of xdist's processes begins with an equal slice of the list, so they are dealt to the heads of the slices.
    """
    if not (processes := int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0))):
        return
    long = [item for item in items if item.get_closest_marker("timeout")]
    rest = [item for item in items if not item.get_closest_marker("timeout")]
    ordered = []
    for number in range(processes):
        first = long[number::processes]
        room = max(0, (len(items) - len(ordered)) // (processes - number) - len(first))
        ordered, rest = [*ordered, *first, *rest[:room]], rest[room:]
    items[:] = ordered + rest
