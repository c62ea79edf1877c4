"""An event loop in a thread of its own, where nothing that the user's code does can stall it."""

import asyncio
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from endstop import forks

T = TypeVar("T")

_lock = forks.Lock()
# By process id, since a fork copies the loop but not its thread.
_loops: dict[tuple[int, str], asyncio.AbstractEventLoop] = {}


def submit(work: Coroutine[Any, Any, T], *, thread: str = "endstop") -> Future[T]:
    """Each name of a `thread` has a loop of its own."""
    with _lock:
        if (loop := _loops.get((os.getpid(), thread))) is None:
            loop = _loops[os.getpid(), thread] = asyncio.new_event_loop()
            threading.Thread(target=loop.run_forever, name=thread, daemon=True).start()
    return asyncio.run_coroutine_threadsafe(work, loop)


async def run(work: Coroutine[Any, Any, T]) -> T:
    return await asyncio.wrap_future(submit(work))


def freeze(thread: str) -> None:
    """Halt a loop for good, at the process's exit. Any later work gets a new one."""
    frozen = threading.Event()

    def halt() -> None:
        _tasks = asyncio.all_tasks()  # Held, since a task that is collected runs its `finally` and logs an error.
        frozen.set()
        threading.Event().wait()

    with _lock:
        loop = _loops.pop((os.getpid(), thread), None)
    if loop:
        loop.call_soon_threadsafe(halt)
        frozen.wait(timeout=1)
