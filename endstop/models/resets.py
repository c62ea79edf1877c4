"""When a spent rate limit allows calls again, by the headers of a provider that sends no Retry-After."""

import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime

UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3_600}
# A number above this is no wait but a moment, in seconds or in milliseconds since 1970.
EPOCH = 1e9


def until_reset(headers: Mapping[str, object]) -> float | None:
    """Every limit has a reset, so only those with nothing remaining count."""
    named = {name.lower(): str(value) for name, value in headers.items()}
    waits = []
    for name, value in named.items():
        if "ratelimit" in name and "remaining" in name and value == "0":
            with suppress(KeyError, ValueError, OverflowError):
                waits.append(from_now(named[name.replace("remaining", "reset")]))
    return max((wait for wait in waits if 0 < wait < math.inf), default=None)


def duration(text: str) -> float:
    """The seconds in "41s" or "1m2.5s". A malformed number is a `ValueError`."""
    return sum(float(number) * UNITS[unit] for number, unit in re.findall(r"([\d.]+) ?(ms|[hms])", text))


def from_now(reset: str) -> float:
    if "T" in reset:
        return datetime.fromisoformat(reset).timestamp() - time.time()
    if reset.endswith(tuple(UNITS)):
        return duration(reset)
    if (number := float(reset)) < EPOCH:
        return number
    return (number / 1000 if number > 1000 * EPOCH else number) - time.time()
