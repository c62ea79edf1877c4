"""The requests that a worker makes to the server about one step.

A heartbeat, an outcome or a claim is sent again until the server takes it, or says that it never will.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

from temporalio import activity
from temporalio.api.workflowservice.v1 import RecordActivityTaskHeartbeatRequest, RespondActivityTaskCompletedRequest
from temporalio.client import Client
from temporalio.common import RawValue
from temporalio.converter import ActivitySerializationContext
from temporalio.service import RPCError, RPCStatusCode

from endstop.activities.usercode.running import describe
from endstop.live import board
from endstop.records.beat import Watched
from endstop.records.data import Data
from endstop.workflows import claims
from endstop.workflows.same_process import SilentStep
from endstop.workflows.wire import pack, unpack

T = TypeVar("T")

log = logging.getLogger("endstop")

# The pause is short and fixed. The client's own retries would back off for longer than a run waits for a claim.
RETRY_PAUSE = 0.5
# A request's time-out starts short and then doubles, so that a dead connection is noticed soon, and yet a slow
# server gets the time to answer.
FIRST_TIMEOUT = 5.0
LONGEST_TIMEOUT = 60.0


class GoneError(Exception):
    """The server will never take this request: its activity or its run is over, or the request is malformed."""


class ActivityRequests:
    """The SDK can send heartbeats and results too, but it doesn't tell its caller whether they arrived."""

    def __init__(self, client: Client, info: activity.Info) -> None:
        self._client, self._info = client, info
        self._sender: dict[str, Any] = {
            "task_token": info.task_token,
            "namespace": client.namespace,
            "identity": client.identity,
        }
        self._converter = client.data_converter.with_context(
            ActivitySerializationContext(
                namespace=info.namespace,
                workflow_id=info.workflow_id,
                workflow_type=info.workflow_type,
                activity_type=info.activity_type,
                activity_id=info.activity_id,
                activity_task_queue=info.task_queue,
                is_local=False,
            )
        )

    async def heartbeat(self, details: Callable[[], Data]) -> bool:
        """Returns whether the run has asked for a cancel. Each try calls `details`, so that they are never stale."""

        async def send(timeout: timedelta) -> bool:
            payloads = await self._converter.encode_wrapper([pack(details())])
            request = RecordActivityTaskHeartbeatRequest(details=payloads, **self._sender)
            response = await self._client.workflow_service.record_activity_task_heartbeat(request, timeout=timeout)
            return response.cancel_requested

        return await _until_taken(send)

    async def complete(self, outcome: Data) -> None:
        async def send(timeout: timedelta) -> None:
            payloads = await self._converter.encode_wrapper([pack(outcome)])
            request = RespondActivityTaskCompletedRequest(result=payloads, **self._sender)
            await self._client.workflow_service.respond_activity_task_completed(request, timeout=timeout)

        await _until_taken(send)

    async def expectation(self) -> claims.Expectation | None:
        """What the run expects of this step. None if no worker answers the query in time."""
        standing = await self._ask(claims.Standing, claims.QUERY, self._info.activity_id)
        return standing.wish if standing else None

    async def was_done_elsewhere(self) -> bool | None:
        """For a step that this worker handed back. None while that isn't known."""
        answer = await self._ask(claims.Declined, claims.DECLINED_QUERY, self._info.activity_id)
        return answer.was_done_elsewhere if answer else None

    async def is_watched(self) -> bool:
        answer = await self._ask(Watched, board.QUERY, False)
        return bool(answer and answer.watched)

    async def _ask(self, kind: type[T], query: str, argument: object) -> T | None:
        run, timeout = self._client.get_workflow_handle(self._info.workflow_id or ""), timedelta(seconds=FIRST_TIMEOUT)
        with suppress(Exception):
            async with asyncio.timeout(FIRST_TIMEOUT):
                return unpack(kind, await run.query(query, argument, result_type=RawValue, rpc_timeout=timeout))
        return None


async def send_claim(client: Client, run_id: str, claim: claims.Claim) -> None:
    run = client.get_workflow_handle(run_id)
    await _until_taken(lambda timeout: run.signal(claims.SIGNAL, pack(claim), rpc_timeout=timeout))


async def assigned_worker(client: Client, step: SilentStep) -> str | None:
    """The identity of the worker that the server gave a step to. The SDK's time-out error doesn't hold it."""
    run = client.get_workflow_handle(step.run_id, run_id=step.execution)

    async def read(timeout: timedelta) -> str | None:
        async for event in run.fetch_history_events(rpc_timeout=timeout):
            if event.event_id == step.started_event_id:
                return str(event.activity_task_started_event_attributes.identity)
        return None

    return await _until_taken(read)


async def _until_taken(request: Callable[[timedelta], Awaitable[T]]) -> T:
    """Make a request until the server takes it, or raise `GoneError`. It may arrive more than once."""
    timeout, has_warned = FIRST_TIMEOUT, False
    while True:
        try:
            return await request(timedelta(seconds=timeout))
        except RPCError as error:
            if error.status in (RPCStatusCode.NOT_FOUND, RPCStatusCode.INVALID_ARGUMENT):
                raise GoneError from error
            if error.status in (RPCStatusCode.DEADLINE_EXCEEDED, RPCStatusCode.CANCELLED):
                timeout = min(2 * timeout, LONGEST_TIMEOUT)
        except Exception as error:  # A team's codec may depend on a service of its own.
            if not has_warned:
                log.warning("A step's heartbeat or outcome can't be sent yet. %s", describe(error))
            has_warned = True
        await asyncio.sleep(RETRY_PAUSE)
