"""`cachetools.LRUCache`, bounded by the sizes of its values, for threads to share."""

from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from cachetools import LRUCache

from endstop import forks

V = TypeVar("V")


class SizedCache(Generic[V]):
    def __init__(self, limit: int) -> None:
        # A value that is larger than the limit counts as filling the cache, and so is kept until the next one comes.
        # Whoever put it there is about to read it page by page, and would otherwise rebuild it for each page.
        self._entries = LRUCache[Hashable, tuple[V, int]](limit, getsizeof=lambda entry: min(entry[1], limit))
        self._lock = forks.Lock()

    def get(self, key: Hashable) -> V | None:
        with self._lock:
            return entry[0] if (entry := self._entries.get(key)) else None

    def put(self, key: Hashable, value: V, size: int) -> None:
        with self._lock:
            self._entries.pop(key, None)  # Or room would be made for both the old value and the new.
            self._entries[key] = (value, size)

    def discard(self, is_unwanted: Callable[[Any], bool]) -> None:
        with self._lock:
            for key in list(filter(is_unwanted, self._entries)):
                del self._entries[key]
