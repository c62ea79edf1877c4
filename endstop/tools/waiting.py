"""`WaitFor` and `sleep`: calls that stay open with nothing running. The workflow does the waiting."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated

from pydantic import Field

from endstop.exceptions import ConfigError
from endstop.records.budget import Duration
from endstop.records.budget import seconds as in_seconds
from endstop.records.limits import LONGEST_KEY, LONGEST_WAIT
from endstop.records.outcomes import WaitBegun
from endstop.tools.function import tool


@dataclass(frozen=True)
class WaitFor:
    """Return this from a tool to keep its call open until `run.deliver(key, payload)`. The payload is its result.

    If nothing comes within `timeout`, the result is `timed_out`.

    Raises:
        ConfigError: `key` isn't 1 to 200 printable characters, or `timeout` isn't between zero and a year.
    """

    key: str
    timeout: Duration = timedelta(days=1)

    def __post_init__(self) -> None:
        if not isinstance(self.key, str) or not 0 < len(self.key) <= LONGEST_KEY or not self.key.isprintable():
            raise ConfigError(f"A wait's key is 1 to {LONGEST_KEY} printable characters, not {self.key!r:.80}.")
        if in_seconds(self.timeout, "A wait's timeout") > LONGEST_WAIT:
            raise ConfigError("A wait's timeout may be a year at most.")


def as_outcome(value: object) -> WaitBegun | None:
    if isinstance(value, WaitFor):
        return WaitBegun(key=value.key, seconds=in_seconds(value.timeout))
    return value if isinstance(value, WaitBegun) else None


@tool(read_only=True, polling=True)
def sleep(seconds: Annotated[float, Field(gt=0, le=LONGEST_WAIT)]) -> WaitBegun:
    """Wait for so many seconds before you go on. It costs nothing, and a new message wakes you early."""
    return WaitBegun(key=None, seconds=seconds)
