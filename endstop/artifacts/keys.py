"""What every store accepts: the names of artifacts and marks, and an age to expire them by."""

import re
from collections.abc import Container
from datetime import UTC, datetime, timedelta

from endstop.exceptions import ConfigError

KEY = re.compile(r"[0-9a-f]{32}")
MARK = re.compile(rf"by-(?:key|holder)/{KEY.pattern}/{KEY.pattern}")
# Under this holder, each database whose archive needs the store has a mark, so that a process without it can tell.
ARCHIVES = "f" * 32


def checked(key: str) -> str:
    if not isinstance(key, str) or not KEY.fullmatch(key):
        raise ValueError(f"An artifact's key is 32 hex digits in lower case, not {key!r:.80}.")
    return key


def checked_mark(path: str) -> str:
    if not MARK.fullmatch(path):
        raise ValueError(f"{path!r:.120} isn't the path of a mark.")
    return path


def is_spared(path: str, keep: Container[str]) -> bool:
    """Whether this is one of the artifacts to keep, a mark of one, or an archive's mark."""
    return path.startswith(f"by-holder/{ARCHIVES}/") or any(part in keep for part in path.split("/"))


def cutoff(older_than: timedelta) -> datetime:
    if not isinstance(older_than, timedelta) or older_than < timedelta(0):
        raise ConfigError(f"older_than must be a timedelta of zero or more, not {older_than!r}.")
    now = datetime.now(UTC)
    return now - min(older_than, timedelta(seconds=now.timestamp()))
