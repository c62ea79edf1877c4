"""Server-sent events: how many streams a server holds, for how long, and how each ends."""

import asyncio
import signal
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Iterator
from contextlib import aclosing, contextmanager, suppress
from typing import TypeVar, cast

from fastapi import Response
from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

from endstop.api.errors import Problem, RefusedError, log, problem_of
from endstop.api.principal import Principal
from endstop.exceptions import EndstopError
from endstop.records.lines import on_one_line
from endstop.runs.reading import sharing

T = TypeVar("T")

KEEP_ALIVE = 15.0
# How soon a stream notices that the server is stopping.
TICK = 0.25
# The callers of one confinement get at most one in so many of a server's streams.
SHARES = 4


def closed(items: AsyncIterator[T]) -> aclosing[AsyncGenerator[T, None]]:
    """For the library's iterators, so that a reader who stops early leaves nothing running."""
    return aclosing(cast(AsyncGenerator[T, None], items))


def frame(data: str, *, event: str | None = None, id: int | None = None) -> str:
    """One event. `data` is JSON on one line."""
    fields = (("event", event), ("id", id), ("data", on_one_line(data)))
    return "".join(f"{name}: {value}\n" for name, value in fields if value is not None) + "\n"


def error_frame(problem: Problem) -> str:
    return frame(to_json({"type": "stream_error", **problem.model_dump()}).decode(), event="stream_error")


class Streams:
    """The open streams of one app. A `holder` names a confinement, or is empty for a caller that has none."""

    def __init__(self, most: int, seconds: float) -> None:
        self.most, self.seconds = most, seconds
        self._open: Counter[str] = Counter()
        self._is_closed = False

    @property
    def count(self) -> int:
        return self._open.total()

    @property
    def is_closing(self) -> bool:
        """Someone else's uvicorn waits for our streams before it says that it is stopping, so its flag is read."""
        server = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
        return self._is_closed or getattr(server, "should_exit", False) is True

    def close(self) -> None:
        self._is_closed = True

    @contextmanager
    def place(self, holder: str) -> Iterator[None]:
        if self.count >= self.most:
            raise RefusedError(429, f"This server has {self.most:,} streams open, which is its limit. Try again soon.")
        if holder and self._open[holder] >= (share := max(1, self.most // SHARES)):
            raise RefusedError(429, f"You have {share:,} streams open here, which is your limit. Close one.")
        self._open[holder] += 1
        try:
            yield
        finally:
            self._open -= Counter([holder])

    async def outlast(self, *tasks: asyncio.Task[object], seconds: float) -> None:
        """Wait until one of the tasks is done, the time is up, or the server is stopping. Then cancel them all."""
        closing = asyncio.create_task(sharing.share(self, self._until_closing, since=sharing.ANY_TIME))
        try:
            await asyncio.wait([*tasks, closing], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in (*tasks, closing):
                task.cancel()
            await asyncio.wait([*tasks, closing])

    async def _until_closing(self) -> None:
        while not self.is_closing:
            await asyncio.sleep(TICK)


class EventStream(Response):
    """Sends `frames` until they end, the caller leaves, the stream's life is over or the server stops.

    If they raise, the last frame is what `on_error` makes of that. With no place left, the answer is 429.
    """

    media_type = "text/event-stream"

    def __init__(
        self,
        frames: AsyncGenerator[str, None],
        streams: Streams,
        holder: str,
        reader: Principal,
        on_error: Callable[[Problem], str] = error_frame,
    ) -> None:
        self.status_code, self.background = 200, None
        self.init_headers({"X-Accel-Buffering": "no"})  # Or nginx would hold events back.
        self._frames, self._streams, self._holder, self._on_error = frames, streams, holder, on_error
        self._reader = reader

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(text: str) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": bool(text)})

        async def pump() -> None:
            try:
                async with aclosing(self._frames):
                    async for each in self._frames:
                        if each:
                            await write(each)
            except Exception as error:
                if not isinstance(error, EndstopError | OSError):
                    log.exception("A stream failed.")
                await write(self._on_error(problem_of(error, self._reader)[1]))

        async def keep_alive() -> None:
            while True:
                await asyncio.sleep(KEEP_ALIVE)
                await write(": keep-alive\n\n")

        async def see_off() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        async def quietly(work: Callable[[], Coroutine[None, None, None]]) -> None:
            with suppress(OSError):  # The caller has left.
                await work()

        with self._streams.place(self._holder):
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            tasks = [asyncio.create_task(quietly(work)) for work in (pump, keep_alive, see_off)]
            await self._streams.outlast(*tasks, seconds=self._streams.seconds)
        with suppress(OSError):  # That includes the time-out, for a caller that has stopped reading.
            async with asyncio.timeout(1):
                await write("")
