"""Threads that were given up and haven't returned. A thread can't be stopped, so their number has to be bounded.

The bound is for each piece of code, so that a tool or a memory whose dependency hangs is the only one to be refused.
"""

import threading
from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

# More than a worker's default of steps at once, so that cancelling all of its runs refuses nothing.
MOST_FOR_ONE = 256
MOST = 2_000

# Workers on several event loops share this. Each use is one operation on the dict, which needs no lock.
_sources: dict[threading.Thread, Hashable] = {}


def source_of(function: Callable[[], Any], name: str) -> Hashable:
    """What calls of the same code have in common. The name isn't enough, since every agent's memory has the same."""
    called: object = function
    while isinstance(called, partial):
        called = called.func
    return name, getattr(called, "__code__", None), id(getattr(called, "__self__", None))


def add(thread: threading.Thread, source: Hashable) -> None:
    _sources[thread] = source


def refusal(source: Hashable, name: str) -> str | None:
    """Why this code gets no further thread for now, if so."""
    if len(_sources) < MOST_FOR_ONE:
        return None
    for thread in list(_sources):
        if not thread.is_alive():
            _sources.pop(thread, None)
    counts = Counter(list(_sources.values()))
    if counts[source] >= MOST_FOR_ONE:
        return f"{name} wasn't called, since {counts[source]:,} earlier calls of it on this worker still hang."
    if counts.total() >= MOST:
        return f"{name} wasn't called, since {counts.total():,} earlier calls of sync code on this worker still hang."
    return None
