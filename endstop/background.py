"""An event loop in a thread of its own, where nothing that the user's code does can stall it."""

import asyncio
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

_lock = threading.Lock()
# By process id, since a fork copies the loop but not its thread.
_loops: dict[int, asyncio.AbstractEventLoop] = {}


def submit(work: Coroutine[Any, Any, T]) -> Future[T]:
    with _lock:
        if (loop := _loops.get(os.getpid())) is None:
            loop = _loops[os.getpid()] = asyncio.new_event_loop()
            threading.Thread(target=loop.run_forever, name="endstop", daemon=True).start()
    return asyncio.run_coroutine_threadsafe(work, loop)


async def run(work: Coroutine[Any, Any, T]) -> T:
    return await asyncio.wrap_future(submit(work))
