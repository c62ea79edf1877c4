"""A cache that is bounded by the sizes of what it holds."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

V = TypeVar("V")


class SizedCache(Generic[V]):
    """Past `limit`, the least recently used values go. Threads may share one.

    The newest value stays whatever its size, since whoever put it there is about to read it page by page.
    """

    def __init__(self, limit: int) -> None:
        self._limit, self._size = limit, 0
        self._entries: OrderedDict[Hashable, tuple[V, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> V | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def discard(self, unwanted: Callable[[Any], bool]) -> None:
        """Drop the values whose keys are `unwanted`."""
        with self._lock:
            for key in list(filter(unwanted, self._entries)):
                self._size -= self._entries.pop(key)[1]

    def put(self, key: Hashable, value: V, size: int) -> None:
        with self._lock:
            if old := self._entries.pop(key, None):
                self._size -= old[1]
            self._entries[key] = (value, size)
            self._size += size
            while self._size > self._limit and len(self._entries) > 1:
                _, (_, freed) = self._entries.popitem(last=False)
                self._size -= freed
