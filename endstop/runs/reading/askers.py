"""Whose request is being served, so that one caller of the HTTP API can't take all of what its callers share.

The API sets this for each request. A program that uses a client directly is one asker, whose name is empty.
"""

import asyncio
from contextlib import AbstractAsyncContextManager, nullcontext
from contextvars import ContextVar
from weakref import WeakValueDictionary

ASKER = ContextVar("endstop_asker", default="")

# Each is kept only while a request holds it or waits for it.
_limits: WeakValueDictionary[tuple[asyncio.AbstractEventLoop, str, str], asyncio.Semaphore] = WeakValueDictionary()


def at_most(count: int, what: str) -> AbstractAsyncContextManager[None]:
    """Wait until the current asker has fewer than `count` of `what` going. The nameless asker never waits."""
    if not (asker := ASKER.get()):
        return nullcontext()
    return _limits.setdefault((asyncio.get_running_loop(), asker, what), asyncio.Semaphore(count))
