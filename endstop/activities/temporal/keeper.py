"""All the steps that one worker is running, and how they end when the worker stops.

A step may outlive its activity, so the SDK can't be the one to keep track of them. `running_step.py` explains why.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from temporalio import activity
from temporalio.client import Client
from temporalio.common import RawValue

from endstop.activities.job import Job
from endstop.activities.temporal.running_step import ActivityState, RunningStep
from endstop.activities.temporal.undelivered import UndeliveredSteps
from endstop.live.valkey import Publisher, configured_url
from endstop.records.data import Data
from endstop.records.outcomes import HandedBack
from endstop.workflows import claims
from endstop.workflows.wire import pack

log = logging.getLogger("endstop")

# After its drain, a stopping worker tries for this many seconds to deliver outcomes that the server hasn't taken.
LAST_CHANCE = 5.0


class Keeper:
    def __init__(
        self, client: Client, heartbeat_interval: float, drain_timeout: float, identity: str | None = None
    ) -> None:
        self._undelivered = UndeliveredSteps(client, identity)
        self._client, self._heartbeat_interval, self._drain_timeout = client, heartbeat_interval, drain_timeout
        self._steps: dict[asyncio.Task[None], RunningStep] = {}
        self.publisher = Publisher(url) if (url := configured_url()) else None
        self._draining: asyncio.Task[None] | None = None

    async def keep(self, job: Job, step: Data, work: Callable[[], Awaitable[Data]]) -> RawValue:
        """The body of every step's activity.

        The SDK frees the activity's slot when this ends. So it ends with the step, or earlier if the step is only
        waiting in a queue and has given its slot back.
        """
        self._draining = self._draining or asyncio.create_task(self._drain())
        id = activity.info().activity_id
        if id.startswith(claims.ID_PREFIX) and (not self._undelivered.admit(id) or activity.is_worker_shutdown()):
            return pack(HandedBack())
        running = RunningStep(self._client, job, step, work, self._heartbeat_interval, self.publisher)
        self._steps[task := asyncio.create_task(running.run())] = running
        task.add_done_callback(lambda _: self._remove(task, id))
        while not (task.done() or running.slot_returned.done()):
            try:
                await asyncio.wait([task, running.slot_returned], return_when=asyncio.FIRST_COMPLETED)
            except asyncio.CancelledError:
                # The SDK also cancels an activity when it supposes that it has timed out. That must not stop the work.
                if (why := activity.cancellation_details()) and why.cancel_requested:
                    running.interrupt("cancel")
        if task.done() and not task.cancelled():
            task.result()  # If it raises, the activity fails.
        # This tells the SDK to send nothing, since the step delivers its outcome itself.
        return activity.raise_complete_async()

    async def close(self) -> None:
        """Call it once the SDK's worker has stopped. That didn't wait for steps without a slot, so this does."""
        self._undelivered.close()
        if self._steps:
            await asyncio.wait(list(self._steps))
        if self._draining:
            self._draining.cancel()
        if self.publisher:
            await self.publisher.close()

    def _remove(self, task: asyncio.Task[None], step_id: str) -> None:
        # Any other activity may yet be reported as timed out, and must not then be taken for one that never arrived.
        if self._steps.pop(task).activity_state is ActivityState.COMPLETED:
            self._undelivered.forget(step_id)

    async def _drain(self) -> None:
        """When the worker stops, queued steps go back at once, and the rest get `drain_timeout` to finish."""
        await activity.wait_for_worker_shutdown()
        for step in self._steps.values():
            if step.is_queued:
                step.interrupt("drain")
        await asyncio.sleep(self._drain_timeout)
        for step in self._steps.values():
            step.interrupt("drain")
        # This needs no time-out, because each kind of step limits how long it takes to stop.
        await asyncio.gather(*(step.work for step in self._steps.values()), return_exceptions=True)
        await asyncio.sleep(LAST_CHANCE)
        for task, step in self._steps.items():
            log.warning("The server never took the outcome of a step of run %s.", step.run_id)
            task.cancel()
