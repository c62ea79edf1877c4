"""Outlasting a server that is throttled, or away. Temporal's client gives a request up after some ten seconds."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Collection
from functools import partial
from typing import Any, TypeVar

from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

T = TypeVar("T")

PATIENCE = 300.0
# The server did nothing with such a request. It may have with an earlier try, so a signal needs `insistent`.
THROTTLED = {RPCStatusCode.RESOURCE_EXHAUSTED}
PASSING = THROTTLED | {
    RPCStatusCode.UNAVAILABLE,
    RPCStatusCode.DEADLINE_EXCEEDED,
    RPCStatusCode.CANCELLED,
    RPCStatusCode.UNKNOWN,
}
# A server that is back refuses a query until a worker has polled it again.
UNANSWERED = PASSING | {RPCStatusCode.FAILED_PRECONDITION}


def has_status(error: BaseException, statuses: Collection[RPCStatusCode]) -> bool:
    """Also for one of our errors that stands for Temporal's."""
    cause = error if isinstance(error, RPCError) else error.__cause__
    if isinstance(cause, TimeoutError):
        return RPCStatusCode.DEADLINE_EXCEEDED in statuses
    # gRPC has the same status for a message that is too large.
    return isinstance(cause, RPCError) and cause.status in statuses and "larger than max" not in cause.message


async def patiently(request: Callable[[], Awaitable[T]], outlast: Collection[RPCStatusCode] = THROTTLED) -> T:
    """It gives up after `PATIENCE`. A caller that outlasts more than throttling has no deadline for throttling."""
    give_up_at = time.monotonic() + PATIENCE
    while True:
        try:
            return await request()
        except Exception as error:
            if outlast != THROTTLED and has_status(error, THROTTLED):
                give_up_at = time.monotonic() + PATIENCE
            elif not has_status(error, outlast) or time.monotonic() > give_up_at:
                raise
        await asyncio.sleep(random.uniform(0.5, 2))


def insistent(client: Client) -> Client:
    """`client`, but it repeats a throttled request with the same id, by which the server takes it only once."""
    config: dict[str, Any] = {**client.config(active_config=True), "plugins": []}
    return _InsistentClient(**config)


class _InsistentClient(Client):
    @property
    def workflow_service(self) -> Any:
        return _InsistentService(super().workflow_service)


class _InsistentService:
    def __init__(self, service: object) -> None:
        self._service = service

    def __getattr__(self, name: str) -> Callable[..., Awaitable[Any]]:
        return lambda *args, **options: patiently(partial(getattr(self._service, name), *args, **options))
