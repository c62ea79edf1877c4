"""Holding each step from its activity's start until its run has the outcome, whatever becomes of the activity.

The keeper heartbeats and completes activities by its own requests. The SDK would do both in silence, and drop an
outcome that the server didn't take. `workflows/claims.py` is the run's side of this.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from temporalio import activity
from temporalio.client import Client
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError

from endstop.activities.job import Interruption, Job, Keeping
from endstop.activities.temporal.feed import Feed
from endstop.activities.temporal.rpc import GoneError, Server, claim
from endstop.activities.temporal.undelivered import Strays
from endstop.activities.usercode.running import describe
from endstop.live.valkey import Channel, Publisher, configured_url
from endstop.records import steps as do
from endstop.records.beat import Beat
from endstop.records.data import Data
from endstop.records.outcomes import HandedBack, Lost, Unstarted
from endstop.workflows import claims
from endstop.workflows.view import LOCAL_RUNS
from endstop.workflows.wire import pack

log = logging.getLogger("endstop")

# A wait for a limit that is shorter than this isn't worth two heartbeats.
SHORT_WAIT = 0.3
CHECKPOINT_DELAY = 1.0
# A lease doubles, so that a step of hours adds little to its history.
FIRST_LEASE = 30.0
LONGEST_LEASE = 600.0
# How long a stopping worker goes on with outcomes that the server hasn't taken, after its drain.
LAST_CHANCE = 5.0


class Keeper:
    """The steps that one worker holds."""

    def __init__(self, client: Client, interval: float, drain_timeout: float, identity: str | None = None) -> None:
        self._strays = Strays(client, identity)
        self._client, self._interval, self._drain_timeout = client, interval, drain_timeout
        self._held: dict[asyncio.Task[None], Held] = {}
        self._publisher = Publisher(url) if (url := configured_url()) else None
        self._draining: asyncio.Task[None] | None = None

    async def keep(self, job: Job, step: Data, work: Callable[[], Awaitable[Data]]) -> RawValue:
        """The body of an activity. It ends with the step, or as soon as the step gives its slot back."""
        self._draining = self._draining or asyncio.create_task(self._drain())
        id = activity.info().activity_id
        if id.startswith(claims.ID_PREFIX) and (not self._strays.admit(id) or activity.is_worker_shutdown()):
            return pack(HandedBack())
        held = Held(self._client, job, step, work, self._interval, self._publisher)
        self._held[task := asyncio.create_task(held.see_through())] = held
        task.add_done_callback(self._held.pop)
        task.add_done_callback(lambda _: self._strays.forget(id) if held.is_completed else None)
        while not (task.done() or held.slot_returned.done()):
            try:
                await asyncio.wait([task, held.slot_returned], return_when=asyncio.FIRST_COMPLETED)
            except asyncio.CancelledError:  # The SDK also cancels for a time-out that it only supposes.
                if (why := activity.cancellation_details()) and why.cancel_requested:
                    held.interrupt("cancel")
        if task.done() and not task.cancelled():
            task.result()
        return activity.raise_complete_async()

    async def close(self) -> None:
        """Wait for the steps that had given their slots back, once the worker has stopped."""
        self._strays.close()
        if self._held:
            await asyncio.wait(list(self._held))
        if self._draining:
            self._draining.cancel()
        if self._publisher:
            await self._publisher.close()

    async def _drain(self) -> None:
        await activity.wait_for_worker_shutdown()
        for held in self._held.values():
            if held.is_queued:
                held.interrupt("drain")
        await asyncio.sleep(self._drain_timeout)
        for held in self._held.values():
            held.interrupt("drain")
        # A step that has been interrupted ends within its own limits. Then its outcome gets a last chance.
        await asyncio.gather(*(held.work for held in self._held.values()), return_exceptions=True)
        await asyncio.sleep(LAST_CHANCE)
        for task, held in self._held.items():
            log.warning("The server never took the outcome of a step of run %s.", held.run_id)
            task.cancel()


class Held(Keeping):
    """One step, in the context of its activity."""

    def __init__(
        self,
        client: Client,
        job: Job,
        step: Data,
        work: Callable[[], Awaitable[Data]],
        interval: float,
        publisher: Publisher | None,
    ) -> None:
        info, self._loop = activity.info(), asyncio.get_running_loop()
        self.run_id, self._execution, self._id = info.workflow_id or "", info.workflow_run_id or "", info.activity_id
        self._step, self._client, self._publisher = step, client, publisher
        self._feed = Feed(self._execution, step, job.output) if isinstance(step, do.CallModel | do.CallTool) else None
        self._server = Server(client, info)
        timeout = info.heartbeat_timeout
        self._interval = min(interval, timeout.total_seconds() / 2) if timeout else interval
        # A run on version 1 of the loop knows of no claim and no hand-back.
        self.may_hand_back = self._id.startswith(claims.ID_PREFIX)
        self.slot_returned: asyncio.Future[None] = self._loop.create_future()
        self.is_queued = self.is_completed = self._said_queued = self._is_gone = self._is_interrupted = False
        self._has_begun = True
        self._beating = asyncio.Lock()
        self._beat_now = asyncio.Event()
        self._line = claims.line_to(self._id) if self.may_hand_back else claims.Line()
        self._output, self._has_checkpoint_due = job.output, False
        job.keeping, job.output.on_checkpoint = self, self._checkpointed
        self.work = asyncio.ensure_future(self._do(work, age=time.time() - info.started_time.timestamp()))

    async def _do(self, work: Callable[[], Awaitable[Data]], age: float) -> Data:
        """A step that was long on its way here may have been sent elsewhere since, so the server is asked first."""
        if self.may_hand_back and age > self._interval / 2:
            self._has_begun = False
            await self._beat()
            if self._is_gone:
                return HandedBack()
            self._has_begun = True
        return await work()

    def interrupt(self, why: Interruption) -> None:
        """Only a step that has gone on as an orphan is interrupted again."""
        if not self._is_interrupted or (self.interruption == "orphan" and why != "orphan"):
            self._is_interrupted, self.interruption = True, why
            self.work.cancel()

    def _checkpointed(self) -> None:
        """Any thread may call it. Checkpoints that come together share a heartbeat."""

        def beat() -> None:
            self._has_checkpoint_due = False
            self._beat_now.set()

        if not self._has_checkpoint_due:
            self._has_checkpoint_due = True
            with suppress(RuntimeError):  # A tool's thread may outlive the worker's loop.
                self._loop.call_soon_threadsafe(self._loop.call_later, CHECKPOINT_DELAY, beat)

    def join_queue(self, *, frees_slot: bool) -> None:
        self.is_queued = True
        if frees_slot:
            self.slot_returned.set_result(None)
        self._loop.call_later(SHORT_WAIT, lambda: self._beat_now.set() if self.is_queued else None)

    async def leave_queue(self) -> None:
        """A run that loses a queued call sends it again for free, so the server must know that it no longer is."""
        self.is_queued = False
        if self._said_queued:
            await self._beat()
            if self._is_gone:
                self.interrupt("orphan")
            await asyncio.sleep(0)  # An interruption takes effect here.

    async def see_through(self) -> None:
        line = self._line
        line.cancel = partial(self._loop.call_soon_threadsafe, self.interrupt, "cancel")
        if line.cancelled:
            self.interrupt("cancel")
        beside = [asyncio.create_task(self._prove_life())]
        if self._feed and isinstance(self._step, do.CallModel | do.CallTool):
            beside.append(asyncio.create_task(self._send_text(self._feed, self._step)))
        try:
            await asyncio.wait([self.work])
            if self._feed:
                await self._feed.finish()
            await self._deliver(self._outcome())
        finally:
            line.cancel = None
            for task in (*beside, self.work):
                task.cancel()

    def _outcome(self) -> Data:
        """A step that has begun what can't be repeated answers an interruption with an outcome of its own."""
        if not self.work.cancelled() and not self.work.exception():
            return self.work.result()
        error = ApplicationError("Its worker shut down.") if self.work.cancelled() else self.work.exception()
        assert error
        if self.work.cancelled() and self.interruption == "cancel" and isinstance(self._step, do.Payload):
            return Unstarted(reason="The run was interrupted before this began.")
        if not self.may_hand_back:
            if self.slot_returned.done():
                return Unstarted(reason=str(error)) if self.work.cancelled() else Lost(reason=describe(error))
            raise error  # Such a run leaves it to Temporal to try a step again.
        if not self.work.cancelled():
            log.error("A step of run %s raised", self.run_id, exc_info=error)
            return Lost(reason=f"Its worker failed: {describe(error)}")
        has_begun = isinstance(self._step, do.Grade | do.RunHooks) and self._has_begun and not self.is_queued
        return Lost(reason=str(error)) if has_begun else HandedBack()

    async def _deliver(self, outcome: Data) -> None:
        with suppress(GoneError):
            if not self._is_gone:
                await self._server.complete(outcome)
                self.is_completed = True
                return
        with suppress(GoneError):
            if self.may_hand_back:
                await claim(
                    self._client, self.run_id, claims.Claim.model_validate({"step_id": self._id, "outcome": outcome})
                )

    async def _prove_life(self) -> None:
        """The first heartbeat comes only after an interval, so a quick step costs none."""
        while not self._is_gone:
            timer = self._loop.call_later(self._interval, self._beat_now.set)
            try:
                await self._beat_now.wait()
            finally:
                timer.cancel()
            self._beat_now.clear()
            await self._beat()
        if not self.work.done():
            claims.STRAIN.note()
        # Nothing is lost if a queued call goes back, and a lease can't say when it is sent.
        if self.may_hand_back and not self.is_queued and not self.work.done():
            with suppress(GoneError):
                await self._hold_without_activity()
        self.interrupt("orphan")

    async def _beat(self) -> None:
        async with self._beating:  # Or an older one could overtake a newer one.
            try:
                if await self._server.heartbeat(self._details):
                    self.interrupt("cancel")
            except GoneError:
                self._is_gone = True

    async def _hold_without_activity(self) -> None:
        """Renew a lease in place of heartbeats, until the run has gone on without this step."""
        lease = FIRST_LEASE
        while True:
            await claim(
                self._client,
                self.run_id,
                claims.Claim(step_id=self._id, lease=lease, checkpoint=self._output.checkpoint),
            )
            renew_at = time.monotonic() + lease / 2
            while time.monotonic() < renew_at:
                await asyncio.sleep(self._interval)
                if self._line.is_awaited and time.monotonic() < renew_at:  # A workflow here says so itself.
                    continue
                if (wish := await self._server.wish()) == "given_up":
                    return
                if wish == "cancelled":
                    self.interrupt("cancel")
            lease = min(2 * lease, LONGEST_LEASE)

    def _details(self) -> Beat:
        self._said_queued |= self.is_queued
        # The end of the text goes along even if nobody watches: it is the partial output if this worker is lost.
        beat = self._feed.beat() if self._feed else Beat()
        return beat.model_copy(
            update={"at": time.time(), "queued": self.is_queued, "checkpoint": self._output.checkpoint}
        )

    async def _send_text(self, feed: Feed, step: do.CallModel | do.CallTool) -> None:
        channel = (self._publisher, Channel(self._client, self.run_id, self._execution)) if self._publisher else None
        # These follow a start or a wait, when no watcher could have had a lease yet.
        is_first = step.number == 1 if isinstance(step, do.CallModel) else step.approved
        asks = is_first and self.may_hand_back and not channel and step.run.uid not in LOCAL_RUNS
        await feed.run(self._beat_now.set, channel, self._server.is_watched if asks else None)
