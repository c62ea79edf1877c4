"""The other workers of a task queue, as the server lists them."""

import asyncio
import json
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from temporalio import activity
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.enums.v1 import WorkerStatus
from temporalio.api.workflowservice.v1 import ListWorkersRequest
from temporalio.client import Client
from temporalio.service import RPCError

from endstop.activities.resources.faults import Fault, Faults, Peers
from endstop.activities.temporal.rpc import ActivityRequests
from endstop.runs.reading.latest_history import page_from_the_end
from endstop.runs.reading.patience import reconnecting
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
RECENT_EVENTS = 100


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
        # When each worker was last known to work. A server that has just restarted lists only some of them.
        self._last_seen: dict[str, datetime] = {}

    async def listed(self) -> Listing | None:
        """None if the server won't say."""
        if not self._listing or (self._listing.done() and time.monotonic() > self._listed_at + LIST_LIFETIME):
            self._listing = asyncio.create_task(self._list())
        return await asyncio.shield(self._listing)

    async def may_have_others(self, declined_by: Mapping[str, int]) -> bool:
        if (workers := await self.listed()) is None:
            return sum(declined_by.values()) < BLIND_TRIES
        for name, age in workers.ages.items():
            self._saw(name, datetime.now(UTC) - age)
        tried = {self.identity, *declined_by, *workers.stopped}
        if not self._live() - tried:
            await self._learn_from_history()
        return bool(self._live() - tried)

    def _saw(self, name: str, at: datetime) -> None:
        self._last_seen[name] = max(at, self._last_seen.get(name, at))

    def _live(self) -> set[str]:
        self._last_seen = {name: at for name, at in self._last_seen.items() if datetime.now(UTC) - at < STALE}
        return set(self._last_seen)

    async def _learn_from_history(self) -> None:
        """A worker that began after the server's restart has seen no others, but this step's run may have met them."""
        info = activity.info()
        execution = WorkflowExecution(workflow_id=info.workflow_id or "", run_id=info.workflow_run_id or "")
        with suppress(RPCError, TimeoutError):
            async with asyncio.timeout(LIST_TIMEOUT):
                events = (await page_from_the_end(self._client, execution, size=RECENT_EVENTS)).history.events
            queues = [event.workflow_task_scheduled_event_attributes.task_queue for event in events]
            # The run's own workers are no peers of one that serves a tool's or a model's task queue.
            if any(self._task_queue in (queue.name, queue.normal_name) for queue in queues):
                for event in events:
                    if name := event.workflow_task_completed_event_attributes.identity:
                        self._saw(name, event.event_time.ToDatetime(UTC))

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
            listed = (await reconnecting(lambda: self._client.workflow_service.list_workers(request))).workers_info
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
