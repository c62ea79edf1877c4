"""Running the user's code where it can't stall the worker: on the user's own event loop, or in a thread."""

import asyncio
import contextvars
import inspect
import logging
import threading
import time
import types
from collections.abc import Awaitable, Callable, Generator
from contextlib import suppress
from typing import Any

from endstop.activities.usercode import abandoned, exits
from endstop.records.data import clip
from endstop.records.limits import REASON_LIMIT
from endstop.tools.base import OutcomeUnknownError

log = logging.getLogger("endstop")

# Async code that holds its event loop for more seconds than this is named in a warning.
LONG_BLOCK = 1.0


class NotStartedError(Exception):
    """The user's code was never called."""


class RunningCode:
    """One call of a sync or async function of the user's.

    `cancel` interrupts an async one. A sync one is in a thread, which can't be interrupted, so it is only abandoned.
    """

    def __init__(self, function: Callable[[], Any], name: str, user_loop: asyncio.AbstractEventLoop) -> None:
        self._name, self._user_loop, self._here = name, user_loop, asyncio.get_running_loop()
        self._outcome: asyncio.Future[tuple[Any, BaseException | None]] = self._here.create_future()
        self._task: asyncio.Task[None] | None = None
        self._thread: threading.Thread | None = None
        self._cancelled, self._source = False, abandoned.source_of(function, name)
        exits.contain(user_loop)
        if inspect.iscoroutinefunction(function):
            user_loop.call_soon_threadsafe(self._spawn, function)
        elif refusal := abandoned.refusal(self._source, name):
            log.warning("%s", refusal)
            self._outcome.set_result((None, NotStartedError(refusal)))
        else:
            # A thread of its own, so that one that hangs neither drains a pool nor keeps the process alive.
            run, arguments = contextvars.copy_context().run, (self._run_sync, function)
            self._thread = threading.Thread(target=run, args=arguments, name=name, daemon=True)
            self._thread.start()

    async def wait(self, timeout: float) -> bool:
        """Whether it ended within `timeout`."""
        if not self._outcome.done():
            await asyncio.wait([self._outcome], timeout=max(timeout, 0))
        return self._outcome.done()

    def when_ended(self, callback: Callable[[], object]) -> None:
        """Call `callback` when the function ends, even if that is long after it was abandoned."""
        self._outcome.add_done_callback(lambda _: callback())

    def result(self) -> Any:
        value, error = self._outcome.result()
        if isinstance(error, Exception):
            raise error
        if error:  # Such as a call to sys.exit(), which must not end the worker.
            raise exits.as_error(self._name, error) from error
        return value

    def cancel(self) -> None:
        if not self._outcome.done() and not self._cancelled:
            self._cancelled = True
            if self._thread:
                abandoned.add(self._thread, self._source)
            with suppress(RuntimeError):  # The loop has closed.
                self._user_loop.call_soon_threadsafe(self._interrupt)

    def _run_sync(self, function: Callable[[], Any]) -> None:
        exits.inside.set(self._name)
        try:
            value = function()
            if inspect.isawaitable(value):
                self._user_loop.call_soon_threadsafe(self._spawn, lambda: value)
            else:
                self._finish(value, None)
        except BaseException as error:
            self._finish(None, error)

    def _spawn(self, function: Callable[[], Awaitable[Any]]) -> None:
        self._task = self._user_loop.create_task(self._run_async(function), name=self._name)
        if self._cancelled:
            self._interrupt()

    def _interrupt(self) -> None:
        # A task that is cancelled before its first step never reports an outcome, so the cancel waits for that step.
        if self._task:
            self._user_loop.call_soon(self._task.cancel)

    async def _run_async(self, function: Callable[[], Awaitable[Any]]) -> None:
        exits.inside.set(self._name)
        try:
            self._finish(await _warning_of_blocks(function(), self._name), None)
        except BaseException as error:
            if not self._cancelled and self._was_cut_short(error):
                self._finish(None, OutcomeUnknownError(f"{self._name} was cancelled from outside its run."))
            else:
                self._finish(None, error)

    def _was_cut_short(self, error: BaseException) -> bool:
        """Whether a cancel ended it, as when its loop closes, even if its clean-up then raised something else."""
        if isinstance(error, asyncio.CancelledError | GeneratorExit):
            return True
        # A TaskGroup whose task fails can leave `cancelling` set.
        return bool(self._task and self._task.cancelling()) and isinstance(error.__context__, asyncio.CancelledError)

    def _finish(self, value: Any, error: BaseException | None) -> None:
        with suppress(RuntimeError):
            self._here.call_soon_threadsafe(self._outcome.set_result, (value, error))


def describe(error: BaseException) -> str:
    try:
        text = str(error)
    except Exception:
        text = ""
    if isinstance(error, BaseExceptionGroup):  # Its own text only counts them.
        text = "; ".join(map(describe, error.exceptions))
    return clip(f"{type(error).__name__}: {text}" if text else type(error).__name__, REASON_LIMIT)


@types.coroutine
def _warning_of_blocks(awaitable: Awaitable[Any], name: str) -> Generator[Any, Any, Any]:
    """Await `awaitable`, and name it in a warning if it holds the event loop for long between two awaits."""
    steps = awaitable.__await__()
    resume: Callable[[Any], Any] = steps.send
    sent: Any = None
    while True:
        began = time.monotonic()
        try:
            waiting_for = resume(sent)
        except StopIteration as stop:
            return stop.value
        finally:
            if (held := time.monotonic() - began) > LONG_BLOCK:
                log.warning("%s blocked the event loop for %.1f s. Make it a plain def, or await.", name, held)
        try:
            resume, sent = steps.send, (yield waiting_for)
        except BaseException as error:
            resume, sent = steps.throw, error
