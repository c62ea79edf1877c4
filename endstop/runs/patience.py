"""Outlasting a server that is throttled, or away. Temporal's client gives a request up after some ten seconds."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Collection
from typing import TypeVar

from temporalio.service import RPCError, RPCStatusCode

T = TypeVar("T")

PATIENCE = 300.0
# The server did nothing with such a request, so any may be sent again.
THROTTLED = {RPCStatusCode.RESOURCE_EXHAUSTED}
PASSING = THROTTLED | {
    RPCStatusCode.UNAVAILABLE,
    RPCStatusCode.DEADLINE_EXCEEDED,
    RPCStatusCode.CANCELLED,
    RPCStatusCode.UNKNOWN,
}


def has_status(error: BaseException, statuses: Collection[RPCStatusCode]) -> bool:
    """Also for one of our errors that stands for Temporal's."""
    cause = error if isinstance(error, RPCError) else error.__cause__
    # gRPC has the same status for a message that is too large.
    return isinstance(cause, RPCError) and cause.status in statuses and "larger than max" not in cause.message


async def patiently(request: Callable[[], Awaitable[T]], outlast: Collection[RPCStatusCode] = THROTTLED) -> T:
    give_up_at = time.monotonic() + PATIENCE
    while True:
        try:
            return await request()
        except Exception as error:
            if not has_status(error, outlast) or time.monotonic() > give_up_at:
                raise
        await asyncio.sleep(random.uniform(0.5, 2))
