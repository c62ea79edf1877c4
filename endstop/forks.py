"""What a forked child must not share with its parent.

A fork copies memory, but of the threads only the one that forked. So in the child, a lock that another thread held is
never released, and an event loop or a connection that another thread served never answers. Whatever outlives a call
and has such a part registers here, and is given a new one in the child.
"""

import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

T = TypeVar("T")

_renewals: WeakKeyDictionary[Any, Callable[[Any], object]] = WeakKeyDictionary()
# Closing the child's copy of a socket or an event loop may unregister the parent's, so these are never collected.
_left_alone: list[object] = []


def in_child(renew: Callable[[], object]) -> None:
    """Call `renew` in each child that is forked from now on, before anything else runs there."""
    if hasattr(os, "register_at_fork"):  # Windows can't fork.
        os.register_at_fork(after_in_child=renew)


def renew_in_child(owner: T, renew: Callable[[T], object]) -> None:
    """Call `renew(owner)` in each forked child, for as long as `owner` lives. It gives the owner new attributes."""
    _renewals[owner] = renew


def _renew_all() -> None:
    for owner, renew in list(_renewals.items()):
        _left_alone.append(dict(vars(owner)))
        renew(owner)


class Lock:
    """A lock for threads, which a forked child finds released."""

    def __init__(self) -> None:
        self._renew()
        renew_in_child(self, Lock._renew)

    def _renew(self) -> None:
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()


in_child(_renew_all)
