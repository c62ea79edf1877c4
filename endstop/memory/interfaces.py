"""What the runner asks of a store."""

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
    """Notes from earlier runs. `context` is the run's trusted context. Methods may be sync or async."""

    def recall(self, context: Mapping[str, Any], query: str) -> Sequence[str] | Awaitable[Sequence[str]]:
        """The notes that bear on `query`, the most relevant first."""

    def store(self, context: Mapping[str, Any], episode: Episode) -> Awaitable[None] | None:
        """Storing one id twice must be the same as storing it once."""


class Feedback(Protocol):
    """Earlier results to imitate. `context` is the run's trusted context. Methods may be sync or async."""

    def examples(self, context: Mapping[str, Any], query: str) -> Sequence[Episode] | Awaitable[Sequence[Episode]]:
        """The best-scored of the episodes that bear on `query`, the best first."""

    def store(self, context: Mapping[str, Any], episode: Episode) -> Awaitable[None] | None:
        """Storing one id twice must be the same as storing it once."""
