"""Keeping a `sys.exit()` in a task of the user's code from stopping the event loop, and the worker with it."""

import asyncio
from collections.abc import Coroutine, Generator
from contextvars import ContextVar
from typing import Any

# The name of the user's code that is running. The tasks that it starts inherit this, and the application's have none.
inside: ContextVar[str | None] = ContextVar("endstop_user_code", default=None)


def contain(loop: asyncio.AbstractEventLoop) -> None:
    """Put our task factory in front of the loop's own. Ask each time, since an application may set one later."""
    if not isinstance(earlier := loop.get_task_factory(), _Factory):
        loop.set_task_factory(_Factory(earlier))


def as_error(name: str, error: BaseException) -> RuntimeError:
    return RuntimeError(f"{name} raised {error!r}")


class _Factory:
    def __init__(self, earlier: Any) -> None:
        self._earlier = earlier

    def __call__(self, loop: asyncio.AbstractEventLoop, coro: Any, /, **options: Any) -> Any:
        if (name := inside.get()) and isinstance(coro, Coroutine) and not isinstance(coro, _Contained):
            coro = _Contained(coro, name)
        return self._earlier(loop, coro, **options) if self._earlier else asyncio.Task(coro, loop=loop, **options)


class _Contained(Coroutine[Any, Any, Any]):
    """A coroutine whose `SystemExit` becomes an ordinary error.

    An `async def` wrapper would leave the coroutine unawaited if its task were cancelled before it began.
    """

    def __init__(self, coroutine: Coroutine[Any, Any, Any], name: str) -> None:
        self._coroutine, self._name = coroutine, name

    def send(self, value: Any) -> Any:
        try:
            return self._coroutine.send(value)
        except SystemExit as error:
            raise as_error(self._name, error) from error

    def throw(self, *thrown: Any) -> Any:
        try:
            return self._coroutine.throw(*thrown)
        except SystemExit as error:
            raise as_error(self._name, error) from error

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Generator[Any, Any, Any]:
        return self

    def __next__(self) -> Any:
        return self.send(None)

    def __getattr__(self, name: str) -> Any:
        """Debuggers and anyio look at a task's coroutine for its name and its frame."""
        return getattr(self._coroutine, name)
