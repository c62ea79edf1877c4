"""The other workers of a task queue, as the server lists them."""

import asyncio
import json
import time
from collections.abc import Mapping
from datetime import timedelta
from typing import NamedTuple

from temporalio import activity
from temporalio.api.enums.v1 import WorkerStatus
from temporalio.api.workflowservice.v1 import ListWorkersRequest
from temporalio.client import Client
from temporalio.service import RPCError

from endstop.activities.resources.faults import Fault, Faults, Peers
from endstop.activities.temporal.rpc import ActivityRequests
from endstop.runs.starting.plain_text import STALE, pollers

# All in seconds. Steps that come together share one list.
LIST_LIFETIME = 1.0
LIST_TIMEOUT = 5.0
# The pauses before each question to a run about a step that this worker declined.
ASK_AFTER = (0.5, 1, 2, 4, 8, 16, 32, 64)
# Once a fault has proved to be the run's own, its subject isn't looked into again for this long.
ASK_AGAIN_AFTER = 5.0
# If the server won't list the workers, a step is handed back this many times.
BLIND_TRIES = 20
MOST_LISTED = 1_000


class Listing(NamedTuple):
    """How long ago each worker began a poll, and which have since stopped."""

    ages: dict[str, timedelta]
    stopped: set[str]


class TemporalPeers(Peers):
    """Use it on the worker's event loop."""

    def __init__(self, client: Client, task_queue: str, identity: str, faults: Faults) -> None:
        self.identity = identity
        self._client, self._task_queue, self._faults = client, task_queue, faults
        self._listing: asyncio.Task[Listing | None] | None = None
        self._listed_at = 0.0
        self._inquiries: dict[str, asyncio.Task[None]] = {}

    async def listed(self) -> Listing | None:
        """None if the server won't say."""
        if not self._listing or (self._listing.done() and time.monotonic() > self._listed_at + LIST_LIFETIME):
            self._listing = asyncio.create_task(self._list())
        return await asyncio.shield(self._listing)

    async def may_have_others(self, declined_by: Mapping[str, int]) -> bool:
        if (workers := await self.listed()) is None:
            return sum(declined_by.values()) < BLIND_TRIES
        live = {name for name, age in workers.ages.items() if age < STALE} - workers.stopped
        return bool(live - {self.identity, *declined_by})

    def find_out_whose(self, fault: Fault) -> None:
        if fault.is_certain or fault.is_ambiguous:
            return
        if fault.subject not in self._inquiries:
            inquiry = asyncio.create_task(self._inquire(fault, ActivityRequests(self._client, activity.info())))
            self._inquiries[fault.subject] = inquiry
            inquiry.add_done_callback(lambda _: self._inquiries.pop(fault.subject))

    def close(self) -> None:
        for task in self._inquiries.values():
            task.cancel()

    async def _list(self) -> Listing | None:
        try:
            async with asyncio.timeout(LIST_TIMEOUT):
                return Listing(await pollers(self._client, self._task_queue), await self._stopped())
        except (RPCError, TimeoutError):
            return None
        finally:
            self._listed_at = time.monotonic()

    async def _stopped(self) -> set[str]:
        """A worker that stops says so, but stays among the pollers. An older server doesn't keep what it says."""
        query = f"TaskQueue = {json.dumps(self._task_queue, ensure_ascii=False)}"
        request = ListWorkersRequest(namespace=self._client.namespace, query=query, page_size=MOST_LISTED)
        try:
            listed = (await self._client.workflow_service.list_workers(request)).workers_info
        except RPCError:
            return set()
        beats = [each.worker_heartbeat for each in listed]
        running = {each.worker_identity for each in beats if each.status == WorkerStatus.WORKER_STATUS_RUNNING}
        return {each.worker_identity for each in beats} - running

    async def _inquire(self, fault: Fault, requests: ActivityRequests) -> None:
        for pause in ASK_AFTER:
            await asyncio.sleep(pause)
            if (was_done := await requests.was_done_elsewhere()) is not None:
                if was_done:
                    self._faults.add(fault)
                break
        await asyncio.sleep(ASK_AGAIN_AFTER)
