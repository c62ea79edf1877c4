"""When each fault began and ended, so that a check excuses only what a fault can explain."""

import math
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

KILL, DRAIN, FREEZE, DEPLOY = "worker killed", "worker drained", "worker frozen", "rolling deploy"
RESTART, THROTTLE, OUTAGE = "server restarted", "server throttled", "provider down"
RATE_LIMIT, WRONG_KEY = "provider at its rate limit", "worker with a wrong key"
NO_DATABASE = "database stopped"
KINDS = (KILL, DRAIN, FREEZE, DEPLOY, RESTART, THROTTLE, OUTAGE, RATE_LIMIT, WRONG_KEY)

DRAIN_TIMEOUT = 1
# The seconds in which a worker that can reach the server must have handed an outcome over.
DELIVERY = 3
# The worker's clock and ours don't start at the same instant.
SLACK = 0.3


@dataclass
class Spell:
    kind: str
    pid: int | None
    start: float
    end: float = math.inf


class Timeline:
    def __init__(self) -> None:
        self.spells: list[Spell] = []

    @contextmanager
    def during(self, kind: str, pid: int | None = None) -> Iterator[None]:
        self.spells.append(spell := Spell(kind, pid, time.time()))
        try:
            yield
        finally:
            spell.end = time.time()

    def between(self, start: float, end: float, *kinds: str, pid: int | None = None) -> list[Spell]:
        """The spells of these kinds that touch that time. With `pid`, other workers' are left out."""
        touching = (each for each in self.spells if each.start <= end and each.end >= start)
        return [each for each in touching if each.kind in kinds and (pid is None or each.pid in (None, pid))]

    def in_touch(self, pid: int, start: float, end: float) -> float:
        """For how much of that time the worker was awake, and the server there for it."""
        return _outside(self.between(start, end, FREEZE, RESTART, THROTTLE, pid=pid), start, end)

    def calm(self, start: float, end: float, aftermath: float) -> float:
        """For how much of that time no process was harmed, nor had been for `aftermath` seconds."""
        spells = self.between(start - aftermath, end, KILL, DRAIN, FREEZE, RESTART, THROTTLE)
        return _outside((Spell(each.kind, None, each.start, each.end + aftermath) for each in spells), start, end)

    def died_with(self, pid: int, ready_at: float) -> str | None:
        """Why an outcome that was ready at that time may have gone with its worker, if it may have."""
        for spell in self.between(0, math.inf, KILL, DRAIN, pid=pid):
            had_time = self.in_touch(pid, ready_at, spell.end) >= DELIVERY
            if spell.kind == KILL and not had_time:
                return "its worker was killed first"
            if spell.kind == DRAIN and ready_at >= spell.start + DRAIN_TIMEOUT - SLACK:
                return "it outlasted its worker's drain"
            if spell.kind == DRAIN and not had_time and self.between(ready_at, spell.end, RESTART, THROTTLE):
                return "its worker stopped while the server was away"
        return None


def _outside(spells: Iterable[Spell], start: float, end: float) -> float:
    seconds = 0.0
    for spell in sorted(spells, key=lambda each: each.start):
        seconds += max(0, min(spell.start, end) - start)
        start = max(start, spell.end)
    return seconds + max(0, end - start)
