"""Keeping a session with an MCP server, and reporting what became of each call. It all runs on one event loop."""

import asyncio
import contextlib
import contextvars
import sys
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import anyio
import httpx2
import mcp
import mcp_types
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

from endstop.files.content import Content
from endstop.tools.base import OutcomeUnknownError, ToolError, UnusableError
from endstop.tools.mcp.content import content_of, text_of
from endstop.tools.mcp.replies import Mender
from endstop.tools.mcp.target import Endpoint, Program

Listing = mcp_types.Tool

OPEN_TIMEOUT = 60.0
CLOSE_TIMEOUT = 10.0
LISTING_LIFETIME = 300.0
MOST_PAGES = 1_000
REFUSALS = (401, 403, 407)
# Well over a file's limit, so that a result with one too large is still read.
LARGEST_EVENT = 256 * 2**20

# The HTTP statuses that the current request has met. The SDK's errors don't carry them.
_statuses: contextvars.ContextVar[list[int]] = contextvars.ContextVar("statuses")


class Offer(NamedTuple):
    """What a server has for a model. `left_out` has the reason for each tool that can't be called."""

    listings: Sequence[Listing]
    left_out: Mapping[str, str]
    instructions: str


class Connection:
    """One session at a time, opened when it is needed."""

    def __init__(self, target: Program | Endpoint) -> None:
        self._target = target
        self._sessions: list[Session] = []

    async def offer(self) -> Offer:
        if self._sessions and time.monotonic() - self._sessions[-1].listed_at > LISTING_LIFETIME:
            await self._sessions[-1].relist()
        session = self._session()
        await session.client()
        return session.offer

    async def call(self, tool: str, arguments: dict[str, Any]) -> str | Content:
        with contextlib.suppress(SessionNotFoundError):  # The server restarted, and did nothing with it.
            return await self._session().call(tool, arguments)
        try:
            return await self._session().call(tool, arguments)
        except SessionNotFoundError:
            raise ToolError(f"{self._target} forgot its session twice, so the call was not made.") from None

    async def close(self) -> None:
        sessions, self._sessions = self._sessions, []
        await asyncio.gather(*(session.close() for session in sessions))

    def _session(self) -> "Session":
        self._sessions = [session for session in self._sessions if not session.task.done()]
        if not self._sessions or self._sessions[-1].retired:
            self._sessions.append(Session(self._target))
        return self._sessions[-1]


class Session:
    """The SDK's client must be entered and left by one task, so a task holds it for all its callers.

    A retired session takes no new calls, and closes when those in flight have ended.
    """

    def __init__(self, target: Program | Endpoint) -> None:
        self.offer = Offer((), {}, "")
        self.listed_at = float("inf")
        self.retired = False
        self._target = target
        self._calls = 0
        self._mender = Mender()
        self._has_shaken_hands = False
        self._failure: type[ToolError] = ToolError
        self._scope = anyio.CancelScope()
        self._opened: asyncio.Future[mcp.Client | str] = asyncio.get_running_loop().create_future()
        # It outlives the call that opens it, so it must not inherit that call's trace.
        self.task = asyncio.create_task(self._hold(), context=contextvars.Context())

    async def client(self) -> mcp.Client:
        opened = await asyncio.shield(self._opened)
        if isinstance(opened, str):
            raise self._failure(f"{self._target} could not be opened: {opened}")
        return opened

    async def call(self, tool: str, arguments: dict[str, Any]) -> str | Content:
        with self._in_use():
            client = await self.client()
            _statuses.set(statuses := list[int]())
            try:
                result = await client.call_tool(tool, arguments)
            except SessionNotFoundError:
                self.retired = True
                raise
            except Exception as error:
                raise self._verdict(error, statuses) from None  # The cause may quote a secret.
        if result.is_error:
            raise ToolError(self._target.safe_error(text_of(result)) or "The tool failed, and didn't say why.")
        return await content_of(result, self._target.safe_result) or "The tool returned nothing."

    async def relist(self) -> None:
        self.listed_at = time.monotonic()
        with self._in_use():
            try:
                async with asyncio.timeout(OPEN_TIMEOUT):
                    await self._read_offer(await self.client())
            except Exception:  # Opening the next session will either work or report the fault.
                self.retired = True

    async def close(self) -> None:
        self.retired = True
        self._scope.cancel()
        await asyncio.wait([self.task], timeout=CLOSE_TIMEOUT)

    @contextlib.contextmanager
    def _in_use(self) -> Iterator[None]:
        self._calls += 1
        try:
            yield
        finally:
            self._calls -= 1
            if self.retired:
                self._retire()

    def _retire(self) -> None:
        self.retired = True
        if not self._calls:
            self._scope.cancel()

    def _verdict(self, error: Exception, statuses: list[int]) -> Exception:
        cause = self._cause(error, statuses)
        status = max(statuses, default=0)
        lost = isinstance(error, ConnectionClosedError) or getattr(error, "code", 0) == mcp_types.PARSE_ERROR
        self.retired |= lost or status >= 400
        if not statuses and isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout):
            return ToolError(f"{self._target} can't be reached, so the call was not made: {cause}")
        if lost or status >= 500 or not isinstance(error, MCPError):
            return OutcomeUnknownError(f"{self._target} gave no usable answer to the call: {cause}")
        return ToolError(f"{self._target} answered with an error: {cause}")

    def _cause(self, error: BaseException, statuses: list[int]) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        status = f" (HTTP {statuses[-1]})" if statuses and statuses[-1] >= 400 else ""
        return self._target.safe_error(str(error) or type(error).__name__) + status

    async def _hold(self) -> None:
        _statuses.set(statuses := list[int]())
        fault = f"it was closed, or gave no answer within {OPEN_TIMEOUT:g} seconds."
        self._scope.deadline = anyio.current_time() + OPEN_TIMEOUT
        try:
            with self._scope:
                try:
                    await self._serve("auto")
                except Exception:
                    if self._has_shaken_hands or not isinstance(self._target, Program):
                        raise
                    # A program on `mcp` 1.9.3 or older dies when it is asked which protocol it speaks.
                    await self._serve("legacy")
        except Exception as error:
            fault = self._cause(error, statuses)
            if self._is_lasting(statuses):
                self._failure = UnusableError
            if isinstance(self._target, Program):
                fault += ". What it printed is on the worker's standard error."
        finally:
            self.retired = True
            if not self._opened.done():
                self._opened.set_result(fault)

    def _is_lasting(self, statuses: list[int]) -> bool:
        """A program that won't start will not do so later. A gateway answers 404 while its server restarts."""
        if isinstance(self._target, Program):
            return not self._has_shaken_hands
        return bool(statuses) and statuses[-1] in REFUSALS

    async def _serve(self, mode: str) -> None:
        # A result that breaks the server's own output schema is still what the call did.
        async with mcp.Client(
            self._transport(), mode=mode, cache=None, validate_tool_results=False, middleware=[self._mender]
        ) as client:
            self._has_shaken_hands = True
            await self._read_offer(client)
            self._scope.deadline = float("inf")
            self._opened.set_result(client)
            await anyio.sleep_forever()

    async def _read_offer(self, client: mcp.Client) -> None:
        self._mender.left_out = {}
        listings = await _list(client)
        self.offer = Offer(listings, self._mender.left_out, self._target.safe_result(client.instructions or ""))
        self.listed_at = time.monotonic()

    def _transport(self) -> contextlib.AbstractAsyncContextManager[Any]:
        return self._stdio(self._target) if isinstance(self._target, Program) else _http(self._target)

    @contextlib.asynccontextmanager
    async def _stdio(self, target: Program) -> AsyncIterator[Any]:
        """Relay the messages to notice when they end, so that a server that dies between calls fails no call."""
        server = mcp.StdioServerParameters(
            command=target.program, args=target.arguments, env=target.env, cwd=target.cwd
        )
        inlet, outlet = anyio.create_memory_object_stream[Any]()

        async def relay() -> None:
            with inlet, contextlib.suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                async for message in read:
                    await inlet.send(message)
                if self._opened.done():
                    self._retire()

        # A notebook or a test runner may have put something that is no file in place of `sys.stderr`.
        transport = mcp.stdio_client(server, errlog=sys.__stderr__ or sys.stderr)
        with inlet, outlet:
            async with transport as (read, write), anyio.create_task_group() as tasks:
                tasks.start_soon(relay)
                yield outlet, write
                tasks.cancel_scope.cancel()


@contextlib.asynccontextmanager
async def _http(target: Endpoint) -> AsyncIterator[Any]:
    async def note_status(response: httpx2.Response) -> None:
        _statuses.get([]).append(response.status_code)

    timeout = httpx2.Timeout(10, read=None, pool=None)  # Each call has its tool's time-out.
    async with (
        httpx2.AsyncClient(headers=target.headers, timeout=timeout, event_hooks={"response": [note_status]}) as http,
        streamable_http_client(
            target.url, http_client=http, max_sse_event_size=LARGEST_EVENT, keep_open_on_network_error=True
        ) as streams,
    ):
        yield streams


async def _list(client: mcp.Client) -> list[Listing]:
    listings: list[Listing] = []
    cursor, seen = None, set[str]()
    for _ in range(MOST_PAGES):
        page = await client.list_tools(cursor=cursor)
        listings += page.tools
        # A cursor that comes again leads only to pages that have been read.
        if not (cursor := page.next_cursor) or cursor in seen:
            return listings
        seen.add(cursor)
    raise ToolError(f"its list of tools goes on past {MOST_PAGES} pages")
