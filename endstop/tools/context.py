"""What a tool's handler is told about the call that it serves."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class ToolContext:
    """Facts about the current call, for a tool that has a parameter of this type. The model can't see or set them.

    `context` is the caller's trusted data. `idempotency_key` is the same for every attempt of one call.
    `deps` is what the agent's `deps` gave on this worker. A tool with `process=True` has none.
    `write(text)` streams output to watchers; if the call is cut short, it becomes the partial result.
    `cancelled` is set when the call is cancelled or timed out: a sync handler can only stop itself.
    """

    run_id: str = ""
    idempotency_key: str = ""
    context: Mapping[str, Any] = field(default_factory=dict)
    deps: Any = field(default=None, repr=False)
    write: Callable[[str], None] = field(default=lambda text: None, repr=False)
    cancelled: threading.Event = field(default_factory=threading.Event, repr=False)
