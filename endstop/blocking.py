"""Running the user's async code for a caller that blocks.

A connection belongs to the event loop that opened it, so the loop has to outlast the call.
"""

import asyncio
import atexit
import os
import threading
from collections.abc import Coroutine
from contextvars import copy_context
from functools import cache
from typing import Any, TypeVar

from endstop import background

T = TypeVar("T")

THREAD = "endstop-sync"


def run(work: Coroutine[Any, Any, T]) -> T:
    """What `work` returns. An interrupt cancels it, and is raised once it has cleaned up."""
    if threading.current_thread() is threading.main_thread() and not _is_in_a_loop():
        # Here, since a script's tools may use what only its main thread can, such as a SQLite connection.
        return _main_runner(os.getpid()).run(work, context=copy_context())
    return _run_apart(work)


@cache
def _main_runner(pid: int) -> asyncio.Runner:
    """By process id, since a fork must not share its parent's loop. It never becomes the thread's default loop."""
    runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
    atexit.register(lambda: runner.close() if os.getpid() == pid else None)
    return runner


def _run_apart(work: Coroutine[Any, Any, T]) -> T:
    """For a notebook, whose own loop is running, and for a server's threads, which share their clients."""
    has_begun, has_ended = threading.Event(), threading.Event()

    async def tracked() -> T:
        has_begun.set()
        try:
            return await work
        finally:
            has_ended.set()

    # An async tool that makes a blocking call holds up its own loop, so that call needs another.
    here = threading.current_thread().name
    future = background.submit(tracked(), thread=f"{here}+" if here.startswith(THREAD) else THREAD)
    try:
        return future.result()
    finally:
        if future.cancel() and has_begun.is_set():
            has_ended.wait()


def _is_in_a_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
