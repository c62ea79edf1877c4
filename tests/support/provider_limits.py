"""A rate limit as the two providers keep it: buckets that refill steadily, and headers that tell of them.

Anthropic has separate meters of requests, input and output. Input leaves out cache reads, output is charged as it is
written, and what remains is rounded to thousands. OpenAI has one meter of tokens, which takes the larger of the output
limit and an estimate from the request's length. It counts a refused request too, and never refunds a failed one.
This follows their documents, and no live account. It reads no clock, so a simulation can use it as well.
"""

import math
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import NamedTuple, Self

from tests.support.provider_requests import Request
from tests.support.provider_steps import HttpError, Step

# Every refusal's message has this in it, but for that of a request that is too large for OpenAI.
MARK = "Rate limit reached"


class Charge(NamedTuple):
    is_anthropic: bool
    input: int
    cache_read: int = 0
    output_limit: int = 0

    @classmethod
    def of(cls, request: Request, step: Step) -> Self:
        if request.api == "messages":
            return cls(True, step.input_tokens or request.size // 4, step.cache_read_tokens)
        limits = (request.body.get(name) for name in ("max_output_tokens", "max_completion_tokens", "max_tokens"))
        return cls(False, request.size // 4, output_limit=next(filter(None, limits), 0))


class Verdict(NamedTuple):
    refusal: HttpError | None
    headers: dict[str, str]


@dataclass
class Meter:
    limit: int
    period: float
    level: float
    at: float | None = None

    def refill(self, now: float) -> None:
        elapsed = 0 if self.at is None else now - self.at
        self.level, self.at = min(self.level + elapsed * self.limit / self.period, self.limit), now

    def until(self, level: float) -> float:
        return max(level - self.level, 0) * self.period / self.limit


class RateLimit:
    """So many of each in `period` seconds. With `is_bare`, a 429 says nothing, and no response has the headers.

    The meters begin `full` to that share. Anthropic's headers imply a minute, so give only OpenAI another period.
    """

    def __init__(
        self,
        tokens: int | None = None,
        *,
        requests: int | None = None,
        output_tokens: int | None = None,
        period: float = 60,
        full: float = 1,
        is_bare: bool = False,
    ) -> None:
        limits = {"requests": requests, "tokens": tokens, "output-tokens": output_tokens}
        self.meters = {name: Meter(limit, period, limit * full) for name, limit in limits.items() if limit}
        self.is_bare = is_bare
        self.tokens_taken = 0

    def admit(self, charge: Charge, now: float) -> Verdict:
        tokens = charge.input - charge.cache_read if charge.is_anthropic else max(charge.input, charge.output_limit)
        needs = {"requests": 1, "tokens": tokens} | ({"output-tokens": 1} if charge.is_anthropic else {})
        needs = {name: need for name, need in needs.items() if name in self.meters}
        for meter in self.meters.values():
            meter.refill(now)
        if not (short := [name for name, need in needs.items() if self.meters[name].level < need]):
            for name in needs.keys() - {"output-tokens"}:
                self.meters[name].level -= needs[name]
            self.tokens_taken += tokens
            return Verdict(None, self._headers(charge))
        if not charge.is_anthropic and (requests := self.meters.get("requests")):
            requests.level = max(requests.level - 1, 0)
        name = max(short, key=lambda name: self.meters[name].until(needs[name]))
        return Verdict(self._refusal(charge, name, needs[name]), self._headers(charge))

    def wrote(self, tokens: int, now: float) -> None:
        if meter := self.meters.get("output-tokens"):
            meter.refill(now)
            meter.level -= tokens

    def _refusal(self, charge: Charge, name: str, need: int) -> HttpError:
        if self.is_bare:
            return HttpError(429, f"{MARK}.")
        meter = self.meters[name]
        wait = math.ceil(meter.until(min(need, meter.limit)))
        if charge.is_anthropic:
            return HttpError(429, f"{MARK}: this request would exceed {meter.limit:,} {name} per minute.", None, wait)
        if need > meter.limit:
            message = f"Request too large on tokens per min (TPM): Limit {meter.limit}, Requested {need}."
            return HttpError(429, message, "rate_limit_exceeded")
        sizes = f"Limit {meter.limit}, Used {meter.limit - int(meter.level)}, Requested {need}"
        return HttpError(429, f"{MARK} on {name} per min: {sizes}.", "rate_limit_exceeded", wait)

    def _headers(self, charge: Charge) -> dict[str, str]:
        headers: dict[str, str] = {}
        for name, meter in () if self.is_bare else self.meters.items():
            left, until_full = max(int(meter.level), 0), meter.until(meter.limit)
            if charge.is_anthropic:
                reset = (datetime.now(UTC) + timedelta(seconds=math.ceil(until_full))).strftime("%Y-%m-%dT%H:%M:%SZ")
                left = left if name == "requests" else min(round(left, -3), meter.limit)
                names = ("input-tokens", "tokens") if name == "tokens" else (name,)
                parts = {"limit": meter.limit, "remaining": left, "reset": reset}
                headers |= {f"anthropic-ratelimit-{each}-{part}": str(parts[part]) for each in names for part in parts}
            elif name != "output-tokens":
                minutes, seconds = divmod(until_full, 60)
                reset = f"{minutes:.0f}m{seconds:.3f}s" if minutes else f"{seconds:.3f}s"
                parts = {"limit": meter.limit, "remaining": left, "reset": reset}
                headers |= {f"x-ratelimit-{part}-{name}": str(value) for part, value in parts.items()}
        return headers
