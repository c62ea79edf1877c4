"""A function may return before its work is done, as a generator or a coroutine. A tool's call ends only with it."""

import inspect
import io
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncContextDecorator, ContextDecorator
from functools import partial
from itertools import islice
from typing import Any

from endstop.tools.base import ToolError
from endstop.tools.binary import bytes_of

MOST_ITEMS = 1_000_000


def to_its_end(handler: Callable[[], Any]) -> Callable[[], Any]:
    """`handler`, which now also awaits or runs through what it returns."""
    return partial(_call_async if inspect.iscoroutinefunction(handler) else _call, handler)


def is_unrun(value: object) -> bool:
    """What `contextmanager` makes is a decorator too, unlike a file or a connection."""
    return inspect.isawaitable(value) or isinstance(value, AsyncIterator | ContextDecorator | AsyncContextDecorator)


def _call(handler: Callable[[], Any]) -> Any:
    value = handler()
    return _finish(value) if inspect.isawaitable(value) or isinstance(value, AsyncIterator) else _collected(value)


async def _call_async(handler: Callable[[], Any]) -> Any:
    return await _finish(handler())


async def _finish(value: Any) -> Any:
    while inspect.isawaitable(value):
        value = await value
    if not isinstance(value, AsyncIterator):
        return _collected(value)
    items = []
    async for item in value:
        items.append(item)
        if len(items) > MOST_ITEMS:
            break
    return _collected(iter(items))


def _collected(value: Any) -> Any:
    if is_unrun(value):
        raise ToolError("The tool returned a context manager, whose body never ran.")
    if isinstance(value, io.BufferedIOBase | io.RawIOBase):  # Its lines would be pieces of a file.
        return bytes_of(value)
    if not isinstance(value, Iterator):
        return value
    if len(items := list(islice(value, MOST_ITEMS + 1))) > MOST_ITEMS:
        raise ToolError(f"The tool yielded more than {MOST_ITEMS:,} items, and was stopped.")
    return items
