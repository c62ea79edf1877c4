"""What a response's headers say of the account's rate limits, and how much of them a request will take."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from endstop.models.adapter import ModelRequest
from endstop.models.resets import from_now
from endstop.records.data import size
from endstop.records.messages import Message, Turn

# "tokens" is OpenAI's meter, which takes the larger of a request's own tokens and its output limit.
Unit = Literal["requests", "tokens", "input tokens", "output tokens"]

BYTES_PER_TOKEN = 4
MINUTE = 60.0
# A limit that takes longer than this to refill is a quota, such as Groq's requests a day. To pace by it would hold
# calls back for hours, although there is room for them.
LONGEST_PERIOD = 150.0

# Anthropic's `tokens` headers only repeat the tighter of its two meters of tokens.
ANTHROPIC: dict[str, Unit] = {"requests": "requests", "input-tokens": "input tokens", "output-tokens": "output tokens"}
OPENAI: dict[str, Unit] = {"requests": "requests", "tokens": "tokens", "project-tokens": "tokens"}


@dataclass(frozen=True)
class Reading:
    """One meter, for all who share the account. It refills from nothing to its `limit` in `period` seconds."""

    unit: Unit
    limit: float
    remaining: float
    period: float = MINUTE


@dataclass(frozen=True)
class Demand:
    """A request's size, by our estimate. `repeated` of its `tokens` were in the one before it, and may be cached."""

    tokens: int
    repeated: int = 0
    output_limit: int = 0


def readings(headers: Mapping[str, str]) -> dict[str, Reading]:
    """Each meter that the headers describe soundly, by its name in them."""
    said = {name.lower(): value for name, value in headers.items() if "ratelimit" in name.lower()}
    found = {}
    for name, unit in ANTHROPIC.items() if said else ():
        with suppress(KeyError, ValueError):
            limit, remaining = (float(said[f"anthropic-ratelimit-{name}-{part}"]) for part in ("limit", "remaining"))
            found[name] = Reading(unit, limit, remaining)
    for name, unit in OPENAI.items() if said else ():
        with suppress(KeyError, ValueError, OverflowError):
            limit, remaining = (float(said[f"x-ratelimit-{part}-{name}"]) for part in ("limit", "remaining"))
            # The reset is when the meter will be full again, which tells how fast it refills.
            until_full = from_now(said[f"x-ratelimit-reset-{name}"])
            period = until_full * limit / (limit - remaining) if until_full > 0 and remaining < limit else MINUTE
            found[name] = Reading(unit, limit, remaining, period)
    return {name: each for name, each in found.items() if _is_sound(each)}


def _is_sound(reading: Reading) -> bool:
    """Some gateways send -1 or 0 for a limit that they don't know."""
    has_numbers = 0 < reading.limit < math.inf and 0 <= reading.remaining <= reading.limit
    return has_numbers and 0 < reading.period <= LONGEST_PERIOD


def demand_of(request: ModelRequest) -> Demand:
    messages = request.messages
    fixed = (len(request.system) + size(request.tools)) // BYTES_PER_TOKEN
    tokens = list(map(_tokens_of, messages))
    last_turn = next((at for at in reversed(range(len(messages))) if isinstance(messages[at], Turn)), 0)
    # Runs of one agent share their instructions and tools, so even a run's first request repeats those.
    return Demand(fixed + sum(tokens) + 1, fixed + sum(tokens[:last_turn]), request.settings.max_output_tokens or 0)


def _tokens_of(message: Message) -> int:
    arguments = sum(len(call.arguments) for call in message.calls) if isinstance(message, Turn) else 0
    return (len(message.text) + arguments) // BYTES_PER_TOKEN + message.file_tokens
