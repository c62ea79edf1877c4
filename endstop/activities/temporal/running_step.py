"""One step on its worker, from the start of its activity until its run has the outcome.

The problem
-----------
Temporal finds a dead worker by silence: an activity that sends no heartbeat for some seconds is timed out. But a busy
worker is silent too, and so is one whose server is away. Left to itself, the SDK would then cancel the work and drop
its result, although a refund may have been paid or a reply billed. So here a step outlives its activity, and the
worker makes the requests to the server itself, in order to learn whether each one arrived.

The words
---------
A *heartbeat* tells the server that the worker is alive. It also carries the end of the step's text, its checkpoint,
what its model call has used and whether it is queued, which Temporal gives to the run if the activity times out. The
reply says whether the run wants the step cancelled, or else that the activity no longer exists.

A *claim* is a signal from the worker to the run, which says "I still have this step". A worker sends one only if the
activity no longer exists. It holds either the step's outcome or a lease.

A *lease* is a claim's promise of another claim within so many seconds. It stands in for the heartbeats that can no
longer be sent. Each claim adds to the run's history, so each lease is twice as long as the one before, up to a limit.

To *hand a step back* is to tell the run that nothing came of it here, so that the run may send it again at no cost.

An *orphan* is a step whose run has gone on without it.

The run's side is in `workflows/claims.py`. After a time-out it waits a little for a claim, and then for as long as each
lease says. Only if no claim comes does it take the worker for lost.

The states
----------
A step has three parts to its state, which change independently.

`Progress` says how far the work has come, and so whether it is safe to hand the step back:

    WORKING -> CHECKING -> WORKING                     it arrived late, so the worker asked if it is still wanted
    WORKING -> QUEUED -> WORKING                       its model call waited its turn
    WORKING -> QUEUED -> REPORTED_QUEUED -> WORKING    it waited, and a heartbeat said so

If the last heartbeat of a timed-out activity says "queued", the run sends the call again without counting it. That is
safe only because a call that was reported as queued isn't sent to its model until another heartbeat has said otherwise.

`ActivityState` says how the outcome will reach the run:

    OPEN -> COMPLETED    the usual way: the server took the outcome as the activity's result
    OPEN -> GONE         the server refused a heartbeat, so leases and the outcome go to the run as claims

`Interruption` says why the work's task was cancelled, if it was:

    None -> "cancel"     the run asked for it
    None -> "drain"      the worker is stopping
    None -> "orphan"     and then perhaps -> "cancel" or "drain"

An orphan can be interrupted again, because a tool that isn't idempotent ignores that first interruption: a side effect
that is cut in half is worse than a late one. Its outcome is still sent as a claim, which the run records as late.

A run on version 1 of the loop takes no claims, and nothing can be handed back to it. A step of such a run is an orphan
as soon as its activity is gone.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from enum import Enum, auto
from functools import partial
from typing import assert_never

from temporalio import activity
from temporalio.client import Client
from temporalio.exceptions import ApplicationError

from endstop.activities.job import Interruption, Job, Supervisor
from endstop.activities.temporal.live_text import LiveTextSender
from endstop.activities.temporal.rpc import ActivityRequests, GoneError, send_claim
from endstop.activities.usercode.running import describe
from endstop.live.valkey import Channel, Publisher
from endstop.records import steps as do
from endstop.records.beat import Beat
from endstop.records.data import Data
from endstop.records.ledger import Billed, Line, Payer, Source
from endstop.records.outcomes import HandedBack, Lost, MayHaveSent, Unstarted
from endstop.records.usage import SoFar
from endstop.workflows import claims, same_process
from endstop.workflows.view import LOCAL_RUNS

log = logging.getLogger("endstop")

# All in seconds. To report a wait in the queue costs two heartbeats, so a shorter wait than this isn't reported.
SHORT_WAIT = 0.3
# Checkpoints that come within this time of each other share one heartbeat.
CHECKPOINT_DELAY = 1.0
FIRST_LEASE = 30.0
LONGEST_LEASE = 600.0


class Progress(Enum):
    CHECKING = auto()
    QUEUED = auto()
    REPORTED_QUEUED = auto()
    WORKING = auto()


class ActivityState(Enum):
    OPEN = auto()
    COMPLETED = auto()
    GONE = auto()


class RunningStep(Supervisor):
    """Build it inside the step's activity, which starts the work. Then await `run`."""

    def __init__(
        self,
        client: Client,
        job: Job,
        step: Data,
        work: Callable[[], Awaitable[Data]],
        heartbeat_interval: float,
        publisher: Publisher | None,
    ) -> None:
        info, self._loop = activity.info(), asyncio.get_running_loop()
        self.run_id, self._execution, self._id = info.workflow_id or "", info.workflow_run_id or "", info.activity_id
        self._step, self._client, self._publisher, self._output = step, client, publisher, job.output
        self._job = job
        self._requests = ActivityRequests(client, info)
        self._link = same_process.link_to(self._id) if self.run_takes_claims else same_process.StepLink()
        self._live_text = (
            LiveTextSender(self._execution, step, job.output) if isinstance(step, do.CallModel | do.CallTool) else None
        )

        self._progress = Progress.WORKING
        self._reason_to_wait: Callable[[], str] = str
        self.activity_state = ActivityState.OPEN
        self._interruption: Interruption | None = None

        timeout = info.heartbeat_timeout
        self._interval = min(heartbeat_interval, timeout.total_seconds() / 2) if timeout else heartbeat_interval
        self._heartbeat_due = asyncio.Event()
        # Heartbeats go one at a time, or an older one could overtake a newer one.
        self._sending_heartbeat = asyncio.Lock()
        # Done once the step no longer needs its place among the worker's `max_concurrent_steps`.
        self.slot_returned: asyncio.Future[None] = self._loop.create_future()

        job.supervisor = self
        job.payer = Payer.of(step, step.account) if isinstance(step, Billed) and step.account else None
        job.output.on_checkpoint = _DelayedCall(self._heartbeat_due.set, CHECKPOINT_DELAY).request
        self.work = asyncio.ensure_future(self._work_if_wanted(work, age=time.time() - info.started_time.timestamp()))

    @property
    def run_takes_claims(self) -> bool:
        return self._id.startswith(claims.ID_PREFIX)

    @property
    def interruption(self) -> Interruption:
        return self._interruption or "cancel"

    @property
    def is_queued(self) -> bool:
        match self._progress:
            case Progress.QUEUED | Progress.REPORTED_QUEUED:
                return True
            case Progress.CHECKING | Progress.WORKING:
                return False
            case _:
                assert_never(self._progress)

    async def run(self) -> None:
        """Show that the step is alive until its work ends, and then get the outcome to its run."""
        self._link.interrupt = partial(self._loop.call_soon_threadsafe, self.interrupt, "cancel")
        if self._link.is_cancelled:
            self.interrupt("cancel")
        companions = [asyncio.create_task(self._prove_life())]
        if self._live_text and isinstance(self._step, do.CallModel | do.CallTool):
            companions.append(asyncio.create_task(self._send_live_text(self._live_text, self._step)))
        if isinstance(self._step, do.Payload) and self._step.slow_after:
            companions.append(asyncio.create_task(self._say_if_slow(self._step.slow_after)))
        try:
            await asyncio.wait([self.work])
            if self._live_text:
                await self._live_text.finish()
            await self._deliver(self._with_requests(self._outcome()))
        finally:
            self._link.interrupt = None
            for task in (*companions, self.work):
                task.cancel()

    def interrupt(self, why: Interruption) -> None:
        match self._interruption:
            case None:
                takes_effect = True
            case "orphan":
                takes_effect = why != "orphan"
            case "cancel" | "drain":
                takes_effect = False
            case _:
                assert_never(self._interruption)
        if takes_effect:
            self._interruption = why
            self.work.cancel()

    def join_queue(self, reason: Callable[[], str], *, frees_slot: bool) -> None:
        self._reason_to_wait = reason
        if not self.is_queued:
            self._progress = Progress.QUEUED
        if frees_slot and not self.slot_returned.done():
            self.slot_returned.set_result(None)
        self._loop.call_later(SHORT_WAIT, lambda: self._heartbeat_due.set() if self.is_queued else None)

    async def leave_queue(self) -> None:
        before, self._progress = self._progress, Progress.WORKING
        if before is Progress.REPORTED_QUEUED:
            await self._heartbeat()
            if self.activity_state is ActivityState.GONE:  # The run heard "queued", and has sent the call again.
                self.interrupt("orphan")
            await asyncio.sleep(0)  # An interruption takes effect here, before the model is called.

    async def _work_if_wanted(self, work: Callable[[], Awaitable[Data]], age: float) -> Data:
        """A step that took long to arrive may have timed out and gone to another worker, so a heartbeat asks first."""
        if self.run_takes_claims and age > self._interval / 2:
            self._progress = Progress.CHECKING
            await self._heartbeat()
            if self.activity_state is ActivityState.GONE:
                return HandedBack()
            self._progress = Progress.WORKING
        return await work()

    async def _prove_life(self) -> None:
        """Send heartbeats while the activity exists, and then leases while the run waits for the step."""
        while self.activity_state is not ActivityState.GONE:
            # The wait comes first, so that a quick step costs no heartbeat at all.
            timer = self._loop.call_later(self._interval, self._heartbeat_due.set)
            try:
                await self._heartbeat_due.wait()
            finally:
                timer.cancel()
            self._heartbeat_due.clear()
            await self._heartbeat()
        if not self.work.done():
            same_process.WORKER_LAG.note()
        # A queued call takes no lease. It has cost nothing, so the run may as well send it again, and without
        # heartbeats the worker would have no way to say when it leaves the queue.
        if self.run_takes_claims and not self.is_queued and not self.work.done():
            with suppress(GoneError):
                await self._renew_leases()
        self.interrupt("orphan")

    async def _say_if_slow(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
        with suppress(GoneError):
            await send_claim(self._client, self.run_id, claims.Claim(step_id=self._id, is_slow=True))

    async def _heartbeat(self) -> None:
        async with self._sending_heartbeat:
            try:
                if await self._requests.heartbeat(self._heartbeat_details):
                    self.interrupt("cancel")
            except GoneError:
                self.activity_state = ActivityState.GONE

    def _heartbeat_details(self) -> Beat:
        # A heartbeat may arrive even if its request fails, so the step counts as reported before it is sent.
        if self._progress is Progress.QUEUED:
            self._progress = Progress.REPORTED_QUEUED
        # The end of the text goes along even if nobody watches: it is the partial output if this worker is lost.
        beat = self._live_text.beat() if self._live_text else Beat()
        waiting = {"queued": True, "waiting_for": self._reason_to_wait()} if self.is_queued else {}
        so_far = SoFar(sent=self._job.sent, usage=self._job.last_usage()) if self._job.sent else None
        told = {"at": time.time(), "checkpoint": self._output.checkpoint, "so_far": so_far}
        return beat.model_copy(update=told | waiting)

    async def _renew_leases(self) -> None:
        """Returns once the run has gone on without this step. A signal has no reply, so a query asks the run."""
        lease = FIRST_LEASE
        while True:
            claim = claims.Claim(step_id=self._id, lease=lease, checkpoint=self._output.checkpoint)
            await send_claim(self._client, self.run_id, claim)
            renew_at = time.monotonic() + lease / 2
            while time.monotonic() < renew_at:
                await asyncio.sleep(self._interval)
                # A workflow in this process says through the link what it expects, which saves the query.
                if self._link.is_awaited and time.monotonic() < renew_at:
                    continue
                if (expectation := await self._requests.expectation()) == "given_up":
                    return
                if expectation == "cancelled":
                    self.interrupt("cancel")
            lease = min(2 * lease, LONGEST_LEASE)

    def _with_requests(self, outcome: Data) -> Data:
        """Whatever its outcome, a step says which requests it sent, so that the history alone can bill them."""
        if not (isinstance(self._step, Billed) and isinstance(outcome, MayHaveSent)):
            return outcome
        used = {"usage": self._job.last_usage()} if isinstance(outcome, Lost) else {}
        return outcome.model_copy(update={"sent": self._job.sent} | used)

    def _outcome(self) -> Data:
        if self.work.cancelled():
            return self._outcome_of_interruption()
        if not (error := self.work.exception()):
            return self.work.result()
        if self.run_takes_claims:
            log.error("A step of run %s raised", self.run_id, exc_info=error)
            return Lost(reason=f"Its worker failed: {describe(error)}")
        # A run that takes no claims leaves it to Temporal to try a step again, so its activity fails.
        # That is impossible once the activity's function has returned, as it has if the slot was given back.
        if not self.slot_returned.done():
            raise error
        return Lost(reason=describe(error))

    def _outcome_of_interruption(self) -> Data:
        """A model call or a tool that has begun catches an interruption and gives an outcome itself.

        So work that let the interruption through has, as a rule, done nothing that can't be done again.
        """
        if self.interruption == "cancel" and isinstance(self._step, do.Payload):
            return Unstarted(reason="The run was interrupted before this began.")
        reason = "Its worker shut down."
        if not self.run_takes_claims:
            if not self.slot_returned.done():
                raise ApplicationError(reason)
            return Unstarted(reason=reason)
        match self._progress:
            case Progress.CHECKING | Progress.QUEUED | Progress.REPORTED_QUEUED:
                return HandedBack()
            case Progress.WORKING:
                # Graders and hooks are the exception: they catch nothing, and must not run twice.
                return Lost(reason=reason) if isinstance(self._step, do.Grade | do.RunHooks) else HandedBack()
            case _:
                assert_never(self._progress)

    async def _deliver(self, outcome: Data) -> None:
        """As the activity's result if the server still has the activity, and otherwise as a claim."""
        if self.activity_state is ActivityState.OPEN:
            with suppress(GoneError):
                await self._requests.complete(outcome)
                self.activity_state = ActivityState.COMPLETED
                return
        if (payer := self._job.payer) and not self._job.sent:
            # The run may have taken this step for lost, and a claim can come too late to put its bill right.
            self._job.resources.record(Line(payer, 0, time.time(), "", None, Source.SETTLED), lambda: None)
        if self.run_takes_claims:
            claim = claims.Claim.model_validate({"step_id": self._id, "outcome": outcome})
            with suppress(GoneError):  # The run has ended.
                await send_claim(self._client, self.run_id, claim)

    async def _send_live_text(self, sender: LiveTextSender, step: do.CallModel | do.CallTool) -> None:
        valkey = (self._publisher, Channel(self._client, self.run_id, self._execution)) if self._publisher else None
        # A step is told whether its run is watched. But a run's first call, and a call that has just been approved,
        # are sent before a watcher could have made itself known. Such a step asks, unless it has a quicker way.
        precedes_watchers = step.number == 1 if isinstance(step, do.CallModel) else step.approved
        asks = precedes_watchers and self.run_takes_claims and not valkey and step.run.uid not in LOCAL_RUNS
        await sender.run(self._heartbeat_due.set, valkey, self._requests.is_watched if asks else None)


class _DelayedCall:
    """Calls a function on the event loop a little after it is asked to, once for all the requests until then."""

    def __init__(self, function: Callable[[], object], delay: float) -> None:
        self._function, self._delay, self._loop = function, delay, asyncio.get_running_loop()
        self._is_scheduled = False

    def request(self) -> None:
        """Any thread may call it."""
        if not self._is_scheduled:
            self._is_scheduled = True
            with suppress(RuntimeError):  # A tool's thread may outlive the worker's loop.
                self._loop.call_soon_threadsafe(self._loop.call_later, self._delay, self._call)

    def _call(self) -> None:
        self._is_scheduled = False
        self._function()
