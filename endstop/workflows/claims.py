"""The run's side of claims: what it does when Temporal says that a step's activity has timed out.

A time-out shows only that the worker was silent. If the worker is alive, it finds its activity gone and signals a
`Claim`, with the step's outcome or with a lease. So the run waits, and takes the worker for lost only if no claim
comes. An outcome that comes after that reaches the loop as a `Late` fact.

`activities/temporal/running_step.py` has the worker's side, and explains heartbeats, claims and leases in full.
"""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

from temporalio import workflow

from endstop.loop.versions import Version
from endstop.records.data import Data, added
from endstop.records.outcomes import Outcome
from endstop.records.signals import Received
from endstop.workflows import same_process
from endstop.workflows.requests import Requests

SIGNAL = "endstop.claim"
QUERY = "endstop.standing"
DECLINED_QUERY = "endstop.declined"
MOST_DECLINED = 100
# A worker can tell from this beginning of an activity's id that its run takes claims.
ID_PREFIX = "step-"

# What a run now expects of a step. "given_up" means that it has gone on without the outcome.
Expectation = Literal["awaited", "cancelled", "given_up"]


class Claim(Data):
    """A worker's word that it still has a step.

    Until it has the `outcome`, it gives a `lease`: the seconds within which it will claim the step again.
    One that says that the step `is_slow` has nothing to do with a time-out, and only wakes the run: see `index.py`.
    """

    step_id: str
    outcome: Outcome | None = None
    lease: float = 0
    checkpoint: str = added("")
    is_slow: bool = added(False)


def read(received: Received) -> Claim | None:
    """None for any other signal, and for a malformed one, which the loop then refuses."""
    with suppress(ValueError):
        return Claim.model_validate(received.data) if received.name == SIGNAL else None
    return None


class Standing(Data):
    """The answer to `QUERY`, by which a worker with a lease asks whether the run still wants its step."""

    wish: Expectation


class Declined(Data):
    """The answer to `DECLINED_QUERY`, by which a worker learns whether a step failed for it alone. None if unknown."""

    was_done_elsewhere: bool | None


@dataclass
class Searches:
    """How a run's searches for a worker have ended. All its steps share this."""

    # The steps for which no worker had the code.
    not_found: set[str] = field(default_factory=set)
    # For each of the latest activities that a worker declined for a fault, whether another then did the step.
    done_elsewhere: dict[str, bool] = field(default_factory=dict)

    def conclude(self, declined: Iterable[str], *, was_done: bool) -> None:
        known = [*self.done_elsewhere.items(), *((id, was_done) for id in declined)]
        self.done_elsewhere = dict(known[-MOST_DECLINED:])


class StepTracker:
    """The workflow's record of one step in flight. A step that is sent again has a new activity, and this tracker."""

    def __init__(self, searches: Searches, requests: Requests | None, wake_run: Callable[[], None]) -> None:
        self.searches, self.requests, self.wake_run = searches, requests, wake_run
        # Whether it ended in the workflow task in which it began.
        self.took_no_time = False
        # While the step looks for a worker that can do it, why the last one couldn't.
        self.declined_for = ""
        # The id of the step's latest activity.
        self.step_id: str | None = None
        self.is_cancelled = False
        # For a step that runs a sub-agent: whether the server has started it, so that it can take a signal.
        self.child_exists = False
        # The last checkpoint that came in a claim. Claims follow heartbeats, so it is newer than any in those.
        self.checkpoint = ""
        # What has followed the step's latest time-out. None if it has had no time-out.
        self.after_timeout: Literal["awaiting_claim", "claimed", "unclaimed"] | None = None
        self._link = same_process.StepLink()
        self._unread: list[Claim] = []
        self._arrival: asyncio.Future[None] | None = None

    def next_activity_id(self, suffix: str) -> str:
        """From now on, only claims with this id are for this step."""
        self.step_id = f"{ID_PREFIX}{workflow.uuid4().hex[:16]}{suffix}"
        self._link, self._unread = same_process.link_to(self.step_id), []
        return self.step_id

    def cancel(self) -> None:
        """A worker in this process learns of it at once. Any other learns from its next heartbeat or query."""
        self.is_cancelled = True
        if not workflow.unsafe.is_replaying():
            self._link.is_cancelled = True
            if interrupt := self._link.interrupt:
                interrupt()

    def receive(self, claim: Claim) -> None:
        self._unread.append(claim)
        self.checkpoint = claim.checkpoint or self.checkpoint
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)

    async def claimed_outcome(self, rules: Version, overdue: float) -> Outcome | None:
        """Wait for the worker of a timed-out activity to send the outcome. None if the worker stays silent.

        `overdue` is how many seconds after the time-out the run has learnt of it. A long delay means that the server
        was away or slow. The worker's claim may then be held up as well, so the run waits longer.
        """
        window = min(rules.claim_window + 2 * max(0, overdue - rules.timely_news), rules.longest_claim_window)
        # A replay never compares the length of a timer, so it may depend on what is happening in this process.
        if same_process.WORKER_LAG.is_recent:
            window = rules.longest_claim_window
        self.after_timeout, outcome = "awaiting_claim", None
        self._link.is_awaited |= not workflow.unsafe.is_replaying()
        while not outcome and await self._wait_for_claim(rules.local_claim_window if self._worker_is_here else window):
            claims, self._unread = self._unread, []
            if not (outcome := next((claim.outcome for claim in claims if claim.outcome), None)):
                await self._wait_for_claim(min(max(claims[-1].lease, 1), rules.longest_lease))
                # A lease may run out while the server is away, so the worker gets one more long window after it.
                window = rules.longest_claim_window
        self.after_timeout = "unclaimed" if outcome is None else "claimed"
        self._link.is_awaited = False
        return outcome

    @property
    def _worker_is_here(self) -> bool:
        return self._link.interrupt is not None

    async def _wait_for_claim(self, timeout: float) -> bool:
        # `workflow.wait_condition` would be simpler, but a cancel of the whole workflow would end that wait.
        if not self._unread:
            self._arrival = asyncio.get_running_loop().create_future()
            timer = asyncio.create_task(workflow.sleep(timeout, summary="wait for a silent worker"))
            await workflow.wait([self._arrival, timer], return_when=asyncio.FIRST_COMPLETED)
            timer.cancel()
        return bool(self._unread)
