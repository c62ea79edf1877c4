"""SIGINT and SIGTERM, for the commands and workers that stop in good order."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

Handler = Callable[..., object] | signal.Handlers


def handle(handler: Handler) -> dict[signal.Signals, Any]:
    """Give both signals to `handler`, and return what had them. Only the main thread can."""
    if threading.current_thread() is not threading.main_thread():
        return {}
    return {number: signal.signal(number, handler) for number in (signal.SIGINT, signal.SIGTERM)}


@contextmanager
def handled(handler: Handler) -> Iterator[None]:
    before = handle(handler)
    try:
        yield
    finally:
        for number, earlier in before.items():
            with suppress(TypeError):  # A handler that wasn't set from Python can't be set back.
                signal.signal(number, earlier)
