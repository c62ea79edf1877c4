"""Silence is not death: when Temporal times a step's activity out, its worker may still claim the step.

A worker keeps each step under its id until the run has the outcome (`activities/temporal/keeper.py`).
If it finds the activity
gone, it signals a `Claim`: with the outcome, or with a lease while the step still runs. The run takes the worker for
lost only once a time-out has been followed by no claim. An outcome that comes later still is a `Late` fact.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from threading import Lock
from typing import Literal, Protocol
from weakref import WeakSet, WeakValueDictionary

from temporalio import workflow

from endstop.loop.versions import Version
from endstop.records.data import Data, added
from endstop.records.outcomes import Outcome
from endstop.records.signals import Received

SIGNAL = "endstop.claim"
QUERY = "endstop.standing"
# An activity with such an id belongs to a run that takes claims.
ID_PREFIX = "step-"

# What the run wants of a step. "given_up": it has gone on without the outcome.
Wish = Literal["awaited", "cancelled", "given_up"]


class Claim(Data):
    """`lease` is the seconds within which the worker will claim again, if it has no outcome yet."""

    step_id: str
    outcome: Outcome | None = None
    lease: float = 0
    checkpoint: str = added("")


def read(received: Received) -> Claim | None:
    """None for any other signal, and for a malformed one, which the loop then refuses."""
    with suppress(ValueError):
        return Claim.model_validate(received.data) if received.name == SIGNAL else None
    return None


class Standing(Data):
    """The answer to a worker that asks after a step that it has claimed."""

    wish: Wish


@dataclass(eq=False)
class Line:
    """Joins a step's workflow and its worker where they are in one process. It is no part of any replay."""

    cancelled: bool = False
    # Whether the workflow, here, waits for a claim.
    is_awaited: bool = False
    # Set by the worker while it holds the step. Any thread may call it.
    cancel: Callable[[], object] | None = None


@dataclass(frozen=True)
class Unheard:
    """A step whose activity timed out before its first heartbeat."""

    id: str
    run_id: str
    execution: str
    started_event_id: int


class LocalWorker(Protocol):
    def look_for(self, step: Unheard) -> None:
        """Hand the step back, if it was meant for this worker and never arrived."""


WORKERS: WeakSet[LocalWorker] = WeakSet()


def ask_after(step_id: str, started_event_id: int) -> None:
    """An answer comes as a claim, so a replay needn't ask."""
    if not workflow.unsafe.is_replaying():
        info = workflow.info()
        for worker in list(WORKERS):
            worker.look_for(Unheard(step_id, info.workflow_id, info.run_id, started_event_id))


class Strain:
    """Whether a worker in this process has lately fallen behind. It may then have steps that it has yet to look at."""

    MEMORY = 30.0

    def __init__(self) -> None:
        self._until = 0.0

    def note(self) -> None:
        self._until = time.monotonic() + self.MEMORY

    def __bool__(self) -> bool:
        return time.monotonic() < self._until


STRAIN = Strain()

_lines: WeakValueDictionary[str, Line] = WeakValueDictionary()
_lock = Lock()


def line_to(step_id: str) -> Line:
    with _lock:
        return _lines.setdefault(step_id, Line())


class Lane:
    """A step in flight, through all its activities. `not_found` names the steps for which no worker had the code."""

    def __init__(self, not_found: set[str]) -> None:
        self.not_found = not_found
        self.step_id: str | None = None
        self.is_cancelled = False
        # The last that came in a claim, which is newer than any in a heartbeat.
        self.checkpoint = ""
        # Whether its activity has timed out, and whether its outcome then came in a signal.
        self.is_silent = self.was_claimed = False
        self._line = Line()
        self._claims: list[Claim] = []
        self._news: asyncio.Future[None] | None = None

    def open(self, suffix: str) -> str:
        """The id of the next activity."""
        self.step_id = f"{ID_PREFIX}{workflow.uuid4().hex[:16]}{suffix}"
        self._line, self._claims = line_to(self.step_id), []
        return self.step_id

    def cancel(self) -> None:
        """A step in this process learns of it at once. Any other learns from its next heartbeat."""
        self.is_cancelled = True
        if not workflow.unsafe.is_replaying():
            self._line.cancelled = True
            if cancel := self._line.cancel:
                cancel()

    def receive(self, claim: Claim) -> None:
        self._claims.append(claim)
        self.checkpoint = claim.checkpoint or self.checkpoint
        if self._news and not self._news.done():
            self._news.set_result(None)

    async def claimed_outcome(self, rules: Version, overdue: float) -> Outcome | None:
        """What the worker of a timed-out activity has for it, or None if it makes no claim.

        `overdue` is how many seconds after the time-out its news has come. News that is late tells of a server that
        was away or slow, and then the worker may be held up as well.
        """
        window = min(rules.claim_window + 2 * max(0, overdue - rules.timely_news), rules.longest_claim_window)
        # A replay never compares a timer's length, so this one may depend on what is in this process.
        window = rules.longest_claim_window if STRAIN else window
        self.is_silent, outcome = True, None
        self._line.is_awaited |= not workflow.unsafe.is_replaying()
        while not outcome and await self._next_claim(rules.local_claim_window if self._line.cancel else window):
            claims, self._claims = self._claims, []
            if not (outcome := next((claim.outcome for claim in claims if claim.outcome), None)):
                await self._next_claim(min(max(claims[-1].lease, 1), rules.longest_lease))
                window = rules.longest_claim_window  # The lease may have run out while the server was away.
        self.is_silent, self.was_claimed = False, outcome is not None
        self._line.is_awaited = False
        return outcome

    async def _next_claim(self, timeout: float) -> bool:
        # Not `wait_condition`, which takes a cancel of the workflow for its own.
        if not self._claims:
            self._news = asyncio.get_running_loop().create_future()
            timer = asyncio.create_task(workflow.sleep(timeout, summary="wait for a silent worker"))
            await workflow.wait([self._news, timer], return_when=asyncio.FIRST_COMPLETED)
            timer.cancel()
        return bool(self._claims)
