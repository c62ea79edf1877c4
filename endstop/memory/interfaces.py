"""The interfaces of the memory and feedback stores."""

from collections.abc import Awaitable, Mapping, Sequence
from typing import Any, Protocol

from endstop.records.data import Data


class Episode(Data):
    """A successful run. `id` is unique to the run, and the same on every attempt to store it."""

    id: str
    input: str
    output: str
    scores: dict[str, float] = {}  # noqa: RUF012


class Memory(Protocol):
    """Notes from earlier runs. `context` is the run's trusted context. Methods may be sync or async.

    For `Client.delete` to reach it, it also needs a method `forget`, like that of `SQLiteMemory`.
    """

    def recall(self, context: Mapping[str, Any], query: str) -> Sequence[str] | Awaitable[Sequence[str]]:
        """Return the notes that are relevant to `query`, the most relevant first. An exception ends no run."""

    def store(self, context: Mapping[str, Any], episode: Episode) -> Awaitable[None] | None:
        """Keep a successful run, once for each `id` even if this is called twice. An exception ends no run."""


class Feedback(Protocol):
    """Earlier results to imitate. `context` is the run's trusted context. Methods may be sync or async.

    For `Client.delete` to reach it, it also needs a method `forget`, like that of `SQLiteFeedback`.
    """

    def examples(self, context: Mapping[str, Any], query: str) -> Sequence[Episode] | Awaitable[Sequence[Episode]]:
        """Return the best-scored episodes that are relevant to `query`, the best first. An exception ends no run."""

    def store(self, context: Mapping[str, Any], episode: Episode) -> Awaitable[None] | None:
        """Keep a successful run, once for each `id` even if this is called twice. An exception ends no run."""
