"""What is wrong with this worker, and may well be right on another: a key, an address, a codec or a store."""

import logging
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from cachetools import TTLCache

from endstop.records.outcomes import Outcome

log = logging.getLogger("endstop")

# A fault that was only inferred is forgotten once it hasn't been met for this many seconds.
REMEMBERED = 300.0
LOG_EVERY = 60.0
MOST_KNOWN = 10_000
# Longer than a step looks for another worker.
DECLINED_LIFETIME = 900.0
STORE = "the artifact store"


@dataclass(frozen=True)
class Fault:
    """Why this worker couldn't do a step. `subject` is what the step needed, such as a model.

    The run may be to blame just as well: a tenant's own key can be wrong, and a file can have expired. So a fault
    counts against the worker's health only if it `is_certain`, or once another worker has done the step. One that
    `is_ambiguous` never does: the other worker may be the odd one out, or may only have come later.

    One that `is_likely_shared`, such as an outage, is tried on one other worker and not on all.
    """

    subject: str
    reason: str
    is_certain: bool = False
    is_ambiguous: bool = False
    is_likely_shared: bool = False


class GaveWay(BaseException):
    """Stops a step's work, which would otherwise go on with less. Like a cancel, it passes every `except Exception`."""

    def __init__(self, fault: Fault) -> None:
        self.fault = fault


class Attempt(NamedTuple):
    """How a step went on this worker. One that gave way has no outcome."""

    fault: Fault
    outcome: Outcome | None


class Peers:
    """The other workers of this task queue. This base has none, which suits a run in memory."""

    identity = ""

    async def may_have_others(self, declined_by: Mapping[str, int]) -> bool:
        """Whether a live worker has yet to try a step."""
        return False

    def find_out_whose(self, fault: Fault) -> None:
        """Watch the step that is being handed back, and count `fault` as this worker's if another does the step."""

    def close(self) -> None:
        """Stop watching."""


class Faults:
    """The faults for which this worker is unhealthy. Use it on the worker's event loop."""

    def __init__(self) -> None:
        # For each subject, the reason and when it is forgotten.
        self._known: dict[str, tuple[str, float]] = {}
        self._logged = TTLCache[str, bool](MOST_KNOWN, LOG_EVERY)
        self.declined = TTLCache[str, Attempt](MOST_KNOWN, DECLINED_LIFETIME)
        # The models to which the last connection couldn't be opened.
        self.unreachable = TTLCache[str, Fault](MOST_KNOWN, REMEMBERED)
        # The files that no worker had. Without this, each later call of their run would go round the workers again.
        self.files_nowhere = TTLCache[str, bool](MOST_KNOWN, DECLINED_LIFETIME)

    def __contains__(self, subject: str) -> bool:
        return subject in self._known and time.monotonic() < self._known[subject][1]

    @property
    def reasons(self) -> list[str]:
        """Any thread may ask."""
        return [reason for reason, until in list(self._known.values()) if time.monotonic() < until]

    def add(self, fault: Fault) -> None:
        if fault.subject not in self:
            log.error("This worker is misconfigured, and leaves such steps to other workers. %s", fault.reason)
        self._known = {subject: known for subject, known in self._known.items() if subject in self}
        self._known[fault.subject] = fault.reason, math.inf if fault.is_certain else time.monotonic() + REMEMBERED

    def mend(self, subject: str) -> None:
        if self._known.pop(subject, None):
            log.info("This worker can use %s again.", subject)

    def log_hand_back(self, fault: Fault, run_id: str) -> None:
        if fault.subject not in self._logged:
            self._logged[fault.subject] = True
            log.warning("This worker can't do a step of run %s, and hands it back. %s", run_id, fault.reason)
