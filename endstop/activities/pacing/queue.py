"""Which of a worker's waiting model calls goes next.

The order is that of a Temporal task queue: by priority, then tenants in turn, then the call that has waited longest.
Each endpoint has its own order, and only its first call may go. So small calls never overtake a large one, while a call
that waits for one endpoint holds up none that are for another.
"""

import math
from bisect import insort
from collections import Counter
from dataclasses import dataclass, field
from itertools import count

from endstop.activities.pacing.pacer import Pacer
from endstop.models.rate_limits import Demand

# A wait that is shorter than this is a rounding error.
INSTANT = 0.001


@dataclass(frozen=True, eq=False)
class WaitingCall:
    """`since` is when it first waited, on any worker. Unless it `is_paced`, only the worker's limits hold it."""

    pacer: Pacer
    demand: Demand
    priority: int
    tenant: str
    since: float
    is_paced: bool = True


@dataclass
class _Line:
    """One tenant's calls of one priority for one endpoint, oldest first. The line with the lowest `turn` is next."""

    turn: int
    calls: list[WaitingCall] = field(default_factory=list)


class CallQueue:
    def __init__(self) -> None:
        self._lines: dict[Pacer | None, dict[tuple[int, str], _Line]] = {}
        # Over all endpoints, for the worker's own limits: each tenant's turn, and how many calls it has waiting.
        self._turns: dict[tuple[int, str], int] = {}
        self._counts: Counter[tuple[int, str]] = Counter()
        self._serials = count()

    def __len__(self) -> int:
        return self._counts.total()

    def add(self, call: WaitingCall) -> None:
        key, turn = (call.priority, call.tenant), next(self._serials)
        line = self._lines.setdefault(_gate(call), {}).setdefault(key, _Line(turn))
        insort(line.calls, call, key=lambda each: each.since)
        self._turns.setdefault(key, turn)
        self._counts[key] += 1

    def remove(self, call: WaitingCall) -> None:
        key, lines = (call.priority, call.tenant), self._lines[_gate(call)]
        lines[key].calls.remove(call)
        self._counts[key] -= 1
        if not lines[key].calls:
            del lines[key]
        if not lines:
            del self._lines[_gate(call)]
        if not self._counts[key]:
            del self._counts[key], self._turns[key]

    def pop(self, now: float) -> WaitingCall | float:
        """The next call that may be sent, or else the seconds until one may."""
        waits = {call: _wait(call, now) for call in map(self._first, self._lines)}
        if not (ready := [call for call, wait in waits.items() if wait < INSTANT]):
            return min(waits.values(), default=math.inf)
        call = min(ready, key=lambda each: (each.priority, self._turns[each.priority, each.tenant], each.since))
        key = call.priority, call.tenant
        self._turns[key] = self._lines[_gate(call)][key].turn = next(self._serials)
        self.remove(call)
        return call

    def is_held(self, call: WaitingCall, now: float) -> bool:
        """Whether it is its endpoint's rate limit that this call waits for, and not only the worker's own limits."""
        return call.is_paced and _wait(self._first(call.pacer), now) >= INSTANT

    def last(self) -> WaitingCall:
        """The call to turn away if too many wait: the newest of the longest line, at the worst priority."""
        lines = (line.calls for lines in self._lines.values() for line in lines.values())
        return max(lines, key=lambda calls: (calls[0].priority, len(calls), calls[-1].since))[-1]

    def _first(self, gate: Pacer | None) -> WaitingCall:
        lines = self._lines[gate]
        return lines[min(lines, key=lambda key: (key[0], lines[key].turn))].calls[0]


def _gate(call: WaitingCall) -> Pacer | None:
    return call.pacer if call.is_paced else None


def _wait(call: WaitingCall, now: float) -> float:
    return call.pacer.wait(call.demand, call.priority, now) if call.is_paced else 0
