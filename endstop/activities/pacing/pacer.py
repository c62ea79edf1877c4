"""All that a worker knows of one endpoint's rate limits."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import assert_never

from endstop.activities.pacing.bucket import Bucket, Draw
from endstop.activities.pacing.throttle import WEIGHT, Throttle
from endstop.models.rate_limits import Demand, Reading, Unit
from endstop.records.usage import Usage

# Anthropic rounds what remains to thousands of tokens.
ROUNDING = 1_000
# Our estimate of a call's tokens is rough. A refused call can never fit if the estimate is this many times the limit.
SURELY_TOO_LARGE = 1.5
# Nor can it if the estimate is over the first share of the limit, and it was refused with the second share free.
LIKELY_TOO_LARGE = ((1.0, 0.85), (0.75, 0.99))


@dataclass(eq=False)
class Ticket:
    """A call that was let through."""

    demand: Demand
    priority: int
    sent_at: float
    is_served: bool = False
    readings: Mapping[str, Reading] = field(default_factory=dict)


class Pacer:
    def __init__(self) -> None:
        self._buckets: dict[str, Bucket] = {}
        self._throttle = Throttle()
        # Oldest first.
        self._in_flight: dict[Ticket, None] = {}
        self._served_at = -math.inf
        # From the latest replies: their output tokens, and the share of what they repeated that was read from a cache.
        self._output = self._cached = 0.0

    def wait(self, demand: Demand, priority: int, now: float) -> float:
        """The seconds until such a call may be sent, if nothing more is heard. It is 0 or less if it may go now."""
        waits = (each.wait(self._need(demand, each.reading.unit), priority, now) for each in self._buckets.values())
        return max([self._throttle.wait(demand.tokens, priority, now), *waits])

    def seems_too_large(self, demand: Demand) -> bool:
        """Only the provider can tell, since it does the counting."""
        return any(self._need(demand, each.reading.unit) > each.reading.limit for each in self._buckets.values())

    def send(self, demand: Demand, priority: int, now: float) -> Ticket:
        self._in_flight[ticket := Ticket(demand, priority, now)] = None
        self._throttle.send(demand.tokens, priority, now)
        for bucket in self._buckets.values():
            bucket.draw(ticket, self._draw(ticket, bucket.reading.unit), now)
        return ticket

    def take_back(self, ticket: Ticket, now: float) -> None:
        """The call was let through, and then not sent. Nothing happens if it has ended."""
        if ticket in self._in_flight:
            self._throttle.take_back(ticket.demand.tokens, ticket.priority)
            self._drop(ticket, now)

    def hear(self, ticket: Ticket, readings: Mapping[str, Reading], now: float) -> None:
        """Take in the headers of a call's response, whatever its status."""
        ticket.readings = readings
        for name, reading in readings.items():
            if name not in self._buckets:
                self._buckets[name] = Bucket(
                    reading, ticket.sent_at, {each: self._draw(each, reading.unit) for each in self._in_flight}
                )
            self._buckets[name].read(reading, ticket.sent_at, now)

    def served(self, ticket: Ticket, now: float) -> None:
        """The call's reply has begun."""
        ticket.is_served, self._served_at = True, now
        self._throttle.served(ticket.demand.tokens, ticket.sent_at)
        # A meter that the provider no longer tells of could never be put right again.
        self._buckets = {name: bucket for name, bucket in self._buckets.items() if name in ticket.readings}

    def ended(self, ticket: Ticket, usage: Usage, now: float) -> None:
        """For a call that was sent, and wasn't refused."""
        del self._in_flight[ticket]
        if ticket.is_served and usage.input_tokens:
            self._output += (usage.output_tokens - self._output) * WEIGHT
            if ticket.demand.repeated:
                cached = usage.cache_read_tokens / usage.input_tokens * ticket.demand.tokens / ticket.demand.repeated
                self._cached += (min(cached, 1) - self._cached) * WEIGHT
        for bucket in self._buckets.values():
            if bucket.reading.unit == "output tokens":
                bucket.draw(ticket, Draw(usage.output_tokens / 2, ticket.sent_at, counted_at=now), now)

    def exceeded_by(self, ticket: Ticket) -> Reading | None:
        """The meter that a refused call is too large for, however long it waits."""
        demand, low = ticket.demand, self._low_meters(ticket)
        # A meter of input leaves out what is read from the cache, which may be all that the call repeats.
        least = {"tokens": demand.tokens, "input tokens": demand.tokens - demand.repeated}
        for name, reading in ticket.readings.items():
            if reading.unit not in least:
                continue
            if least[reading.unit] > SURELY_TOO_LARGE * reading.limit:
                return reading
            size, free = self._need(demand, reading.unit) / reading.limit, reading.remaining / reading.limit
            if low.keys() <= {name} and any(size > share and free >= room for share, room in LIKELY_TOO_LARGE):
                return reading
        return None

    def refused(self, ticket: Ticket, retry_after: float | None, memory: float, now: float) -> bool:
        """Take in a 429. Returns whether the endpoint serves other calls, so that this is a queue and no outage.

        A call that this worker had served counts for `memory` seconds. So does an older call that is still in flight,
        since a refusal comes at once. A meter that has run low shows that other workers' calls are served.
        """
        is_serving = now < self._served_at + memory or next(iter(self._in_flight)) is not ticket
        self._drop(ticket, now)
        if low := self._low_meters(ticket):
            for name in self._buckets.keys() & low:
                self._buckets[name].keep_more(low[name], ticket.priority, ticket.sent_at, now)
        elif is_serving:
            self._throttle.refused(ticket.demand.tokens, ticket.priority, retry_after, ticket.sent_at, now)
        else:  # The waiting calls are let go, to find that the endpoint is down.
            self._throttle = Throttle()
        return is_serving or bool(low)

    def _low_meters(self, ticket: Ticket) -> dict[str, float]:
        """The meters that may be why a call was refused, each with what the call needs of it."""
        needs = {name: self._need(ticket.demand, reading.unit) for name, reading in ticket.readings.items()}
        return {name: need for name, need in needs.items() if _is_low(ticket.readings[name], need)}

    def _drop(self, ticket: Ticket, now: float) -> None:
        del self._in_flight[ticket]
        for bucket in self._buckets.values():
            bucket.draw(ticket, None, now)

    def _draw(self, ticket: Ticket, unit: Unit) -> Draw:
        need = self._need(ticket.demand, unit)
        # Output is counted as it is written, so on average a reading has half of what a running call will write.
        if unit == "output tokens":
            return Draw(need / 2, ticket.sent_at, counted_at=math.inf)
        return Draw(need, ticket.sent_at, counted_at=ticket.sent_at)

    def _need(self, demand: Demand, unit: Unit) -> float:
        match unit:
            case "requests":
                return 1
            case "tokens":
                return max(demand.tokens, demand.output_limit)
            case "input tokens":
                return demand.tokens - self._cached * demand.repeated
            case "output tokens":
                return self._output
            case _:
                assert_never(unit)


def _is_low(reading: Reading, need: float) -> bool:
    """Both the reading and the need are rough, so this allows a margin."""
    return reading.remaining < min(2 * need + (0 if reading.unit == "requests" else ROUNDING), reading.limit)
