"""What a tool's handler is told about the call that it serves."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, cast

from pydantic_core import to_json
from typing_extensions import TypeVar

from endstop.exceptions import ConfigError
from endstop.records.limits import CHECKPOINT_LIMIT

Deps = TypeVar("Deps", default=Any, covariant=True)


@dataclass(frozen=True, kw_only=True)
class ToolContext(Generic[Deps]):
    """Facts about the current call, for a tool that has a parameter of this type. The model can't see or set them.

    `context` is the caller's trusted data. `idempotency_key` is the same for every attempt of one call.
    `deps` is what the agent's `deps` gave on this worker, and `ToolContext[Shop]` tells a type checker that it is
    a `Shop`. A tool with `process=True` has none.
    `write(text)` streams output to watchers; if the call is cut short, it becomes the partial result.
    `cancelled` is set when the call is cancelled or timed out: a sync handler can only stop itself.
    `checkpoint(data)` saves JSON data. If an idempotent tool is run again, `last_checkpoint` is the last that
    reached the server, or None.
    """

    run_id: str = ""
    idempotency_key: str = ""
    context: Mapping[str, Any] = field(default_factory=dict)
    deps: Deps = field(default=cast(Any, None), repr=False)
    write: Callable[[str], None] = field(default=lambda text: None, repr=False)
    cancelled: threading.Event = field(default_factory=threading.Event, repr=False)
    checkpoint: Callable[[Any], None] = field(default=lambda data: None, repr=False)
    last_checkpoint: Any = None


def checkpoint_json(data: object) -> str:
    try:
        encoded = to_json(data)
    except ValueError as error:
        raise ConfigError(f"A checkpoint must be JSON data. {error}") from None
    if len(encoded) > CHECKPOINT_LIMIT:
        raise ConfigError(
            f"A checkpoint may take {CHECKPOINT_LIMIT:,} bytes. Save a position, and not the work itself."
        )
    return encoded.decode()
