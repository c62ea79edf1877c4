"""Outlasting a server that is throttled, or away. Temporal's client gives a request up after some ten seconds."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

from temporalio.api.workflowservice.v1 import GetSystemInfoRequest
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from endstop.exceptions import ServerError

T = TypeVar("T")
Errors = tuple[type[Exception], ...]
_Send = Callable[..., Awaitable[Any]]
_Call = Callable[[_Send, dict[str, Any]], Awaitable[Any]]

PATIENCE = 300.0
PROBE_TIMEOUT = timedelta(seconds=2)
# The server did nothing with a throttled request, so it is safe to send again. But Temporal's client may have made an
# earlier try that did arrive, so a signal must be repeated under the same request id, as `insistent` does.
THROTTLED = {RPCStatusCode.RESOURCE_EXHAUSTED}
# The statuses of an outage that is likely to pass.
PASSING = THROTTLED | {
    RPCStatusCode.UNAVAILABLE,
    RPCStatusCode.DEADLINE_EXCEEDED,
    RPCStatusCode.CANCELLED,
    RPCStatusCode.UNKNOWN,
}
# A server that is back refuses a query until a worker has polled it again.
UNANSWERED = PASSING | {RPCStatusCode.FAILED_PRECONDITION}
# Those that Temporal's client would have retried by itself.
_TRANSIENT = (PASSING - THROTTLED) | {RPCStatusCode.INTERNAL, RPCStatusCode.ABORTED}


def has_status(error: BaseException, statuses: Collection[RPCStatusCode]) -> bool:
    """Whether the error has one of these gRPC statuses. It may be Temporal's, or one of ours raised from that."""
    cause = error if isinstance(error, RPCError) else error.__cause__
    if isinstance(cause, TimeoutError):
        return RPCStatusCode.DEADLINE_EXCEEDED in statuses
    # gRPC reports a message that is too large with the status of throttling, and no wait would help that.
    return isinstance(cause, RPCError) and cause.status in statuses and "larger than max" not in cause.message


async def patiently(
    request: Callable[[], Awaitable[T]], outlast: Collection[RPCStatusCode] = THROTTLED, *, also: Errors = ()
) -> T:
    """Repeat a request for as long as it fails with a status in `outlast`, and give up after `PATIENCE` seconds.

    A caller that asks to outlast outages too is one that waits for a run, however long that takes. For such a caller,
    throttling shows that the server is alive, and so starts the time anew. It outlasts the errors in `also` too.
    """
    give_up_at = time.monotonic() + PATIENCE
    while True:
        try:
            return await request()
        except Exception as error:
            if outlast != THROTTLED and has_status(error, THROTTLED):
                give_up_at = time.monotonic() + PATIENCE
            elif not (has_status(error, outlast) or isinstance(error, also)) or time.monotonic() > give_up_at:
                raise
        await asyncio.sleep(random.uniform(0.5, 2))


async def reconnecting(request: Callable[[], Awaitable[T]]) -> T:
    """Repeat a request once, and at once, if it failed for any reason that a new connection may mend.

    The server closes each connection after five minutes by default, and a request that is just leaving fails.
    Temporal's client repeats a direct request to a service only with `retry=True`, and then takes ten seconds to find
    that a server is away. This is for callers that can't wait so long.
    """
    try:
        return await request()
    except RPCError as error:
        # The client reports its own time-out with the status of a closed connection.
        has_timed_out = error.status == RPCStatusCode.DEADLINE_EXCEEDED or error.message == "Timeout expired"
        if has_timed_out or not has_status(error, _TRANSIENT):
            raise
    return await request()


async def is_reachable(client: Client) -> bool:
    """For a health check. A server that throttles is there, and a restart of its clients wouldn't help it."""
    try:
        await reconnecting(
            lambda: client.workflow_service.get_system_info(GetSystemInfoRequest(), timeout=PROBE_TIMEOUT)
        )
    except RPCError as error:
        return has_status(error, THROTTLED)
    return True


@contextmanager
def unless_refused(request: str) -> Iterator[None]:
    """Go on without the answer if the server refuses to give it. An outage is no refusal, and raises `ServerError`."""
    try:
        yield
    except RPCError as error:
        if has_status(error, THROTTLED | _TRANSIENT):
            raise ServerError(f"The Temporal server can't be reached to {request}: {error.message}") from error


def insistent(client: Client) -> Client:
    """Return a copy of `client` that repeats a throttled request with the same id, which the server takes once."""
    return _copy(client, lambda send, options: patiently(partial(send, **options)))


def impatient(client: Client) -> Client:
    """Return a copy of `client` that raises at once if a read is throttled. Other failures are retried as usual."""

    async def call(send: _Send, options: dict[str, Any]) -> Any:
        try:
            return await send(**options | {"retry": False})
        except RPCError as error:
            if not has_status(error, _TRANSIENT):
                raise
        return await send(**options)

    return _copy(client, call)


def _copy(client: Client, call: _Call) -> Client:
    config: dict[str, Any] = {**client.config(active_config=True), "plugins": []}
    copy = _WrappedClient(**config)
    copy.call = call
    return copy


class _WrappedClient(Client):
    """Each of its requests to the workflow service goes through `call`."""

    call: _Call

    @property
    def workflow_service(self) -> Any:
        return _WrappedService(super().workflow_service, self.call)


class _WrappedService:
    def __init__(self, service: object, call: _Call) -> None:
        self._service, self._call = service, call

    def __getattr__(self, name: str) -> _Send:
        return lambda *args, **options: self._call(partial(getattr(self._service, name), *args), options)
