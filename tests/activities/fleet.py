"""Workers' real queues and pacers against the loopback provider's real meters, on a simulated clock.

A run here makes its calls one after another, and after a refusal does as the loop does.
"""

import heapq
import itertools
from dataclasses import dataclass, field
from random import Random

from endstop import Usage
from endstop.activities.pacing.pacer import Pacer
from endstop.activities.pacing.queue import CallQueue, WaitingCall
from endstop.loop.versions import latest
from endstop.models.rate_limits import Demand, readings
from tests.support.provider_limits import Charge

NETWORK = 0.03
MEMORY = 90


@dataclass
class Run:
    calls: int = 3
    tokens: int = 2_000
    priority: int = 3
    tenant: str = ""
    cached: int = 0
    output: int = 50
    # How long each of its calls waited, from when it was due until it was taken.
    waits: list[float] = field(default_factory=list)
    due: float = 0
    refusals: int = 0


@dataclass
class Worker:
    pacer: Pacer = field(default_factory=Pacer)
    queue: CallQueue = field(default_factory=CallQueue)
    runs: dict[WaitingCall, Run] = field(default_factory=dict)
    alarm: float | None = None


class Fleet:
    """`first_byte` and `reply` are the seconds that a served call takes to begin, and then to end."""

    def __init__(self, limit, workers=3, *, is_anthropic=False, first_byte=0.5, reply=2.0, seed=0):
        self.limit, self.is_anthropic, self.first_byte, self.reply = limit, is_anthropic, first_byte, reply
        self.workers = [Worker() for _ in range(workers)]
        self.now = self.last_served_at = 0.0
        self.served = self.refused = self.taken_for_outage = 0
        self._random, self._events, self._serials = Random(seed), [], itertools.count()

    def start(self, run, at=0.0):
        self._at(at, self._next_call, run)
        return run

    def flood(self, runs=300, over=5, **shape):
        return [self.start(Run(**shape), over * number / runs) for number in range(runs)]

    def play(self):
        while self._events:
            self.now, _, function, arguments = heapq.heappop(self._events)
            assert self.now < latest().longest_queueing, "The calls got no turn."
            function(*arguments)
        return self

    def share(self, meter="tokens"):
        """Of all that the limit allowed until the last call was taken."""
        limit = self.limit.meters[meter]
        taken = self.served if meter == "requests" else self.limit.tokens_taken
        return taken / (limit.limit * (1 + self.last_served_at / limit.period))

    def _at(self, at, function, *arguments):
        heapq.heappush(self._events, (at, next(self._serials), function, arguments))

    def _next_call(self, run):
        run.due, run.refusals = self.now, 0
        self._arrive(run)

    def _arrive(self, run):
        worker = self._random.choice(self.workers)
        call = WaitingCall(worker.pacer, Demand(run.tokens, run.cached), run.priority, run.tenant, run.due)
        worker.runs[call] = run
        worker.queue.add(call)
        self._at(self.now + latest().longest_stay, self._go_back, worker, call)
        self._admit(worker)

    def _go_back(self, worker, call):
        if run := worker.runs.pop(call, None):
            worker.queue.remove(call)
            self._arrive(run)
            self._admit(worker)

    def _admit(self, worker, alarm=None):
        if alarm not in (None, worker.alarm):
            return
        while worker.runs:
            if not isinstance(call := worker.queue.pop(self.now), WaitingCall):
                worker.alarm = self.now + call
                self._at(worker.alarm, self._admit, worker, worker.alarm)
                return
            ticket = worker.pacer.send(call.demand, call.priority, self.now)
            self._at(self.now + NETWORK, self._judge, worker, worker.runs.pop(call), ticket)

    def _judge(self, worker, run, ticket):
        verdict = self.limit.admit(Charge(self.is_anthropic, run.tokens, run.cached), self.now)
        if verdict.refusal:
            self.refused += 1
            self._at(self.now + NETWORK, self._refused, worker, run, ticket, verdict)
            return
        self.served, self.last_served_at = self.served + 1, self.now
        run.waits.append(self.now - run.due)
        self._at(self.now + self.first_byte * self._random.uniform(0.5, 1.5), self._began, worker, run, ticket, verdict)

    def _refused(self, worker, run, ticket, verdict):
        worker.pacer.hear(ticket, readings(verdict.headers), self.now)
        asked = verdict.refusal.retry_after
        self.taken_for_outage += not worker.pacer.refused(ticket, asked, MEMORY, self.now)
        backoff = min(
            latest().first_backoff * 2 ** (run.refusals // 2), latest().longest_backoff
        ) * self._random.uniform(0.5, 1)
        run.refusals += 1
        self._at(self.now + max(backoff, asked or 0), self._arrive, run)
        self._admit(worker)

    def _began(self, worker, run, ticket, verdict):
        worker.pacer.hear(ticket, readings(verdict.headers), self.now)
        worker.pacer.served(ticket, self.now)
        for quarter in (0.25, 0.75):
            self._at(self.now + self.reply * quarter, lambda: self.limit.wrote(run.output // 2, self.now))
        self._at(self.now + self.reply, self._ended, worker, run, ticket)
        self._admit(worker)

    def _ended(self, worker, run, ticket):
        usage = Usage(input_tokens=run.tokens, cache_read_tokens=run.cached, output_tokens=run.output)
        worker.pacer.ended(ticket, usage, self.now)
        if len(run.waits) < run.calls:
            self._at(self.now + 0.1, self._next_call, run)
        self._admit(worker)
