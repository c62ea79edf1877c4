"""Telling which settings are secret, and keeping their values out of text."""

import functools
import json
import os
import re
from collections.abc import Iterable
from urllib.parse import quote, unquote

SECRET_NAME = re.compile(r"(key|token|secret|password|passwd|credentials?|authorization|cookie)($|[_-])", re.IGNORECASE)
SHORTEST_SECRET = 4
REDACTED = "[redacted]"

# The worker's environment is not written for Endstop, so more than a name must say that a value is a key.
SHORTEST_KEY = 8
ABOUT_A_KEY = re.compile(r"_(path|file|dir|url|uri|endpoint|name|prefix|header|type)$", re.IGNORECASE)
EVERYDAY = re.compile(r"(?=.{,19}$)([A-Z]?[a-z_. -]+|[A-Z_. -]+)|[\d_.,:-]{,15}")
URL_PASSWORD = re.compile(r"://[^/:@\s]*:([^/@\s]+)@")
# A stream doesn't wait on so short a start of a key, or it would often stall on ordinary text.
HARMLESS_START = 3


def is_secret(name: str) -> bool:
    """Whether a variable or header of this name is likely to hold a credential."""
    return bool(SECRET_NAME.search(name))


def redact(text: str, secrets: Iterable[str]) -> str:
    """Replace the longest secret first, so that one that contains another is removed whole."""
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= SHORTEST_SECRET:
            text = text.replace(secret, REDACTED)
    return text


def worker_keys() -> set[str]:
    """The credentials in this process's environment, also as JSON, a repr and a URL would spell them."""
    return {key for name, value in os.environ.copy().items() for key in _keys_in(name, value)}


def without_keys(text: str) -> str:
    return redact(text, worker_keys())


@functools.lru_cache(maxsize=4_096)
def _keys_in(name: str, value: str) -> frozenset[str]:
    found = [spelling for word in URL_PASSWORD.findall(value) for spelling in (word, unquote(word))]
    if is_secret(name) and not ABOUT_A_KEY.search(name) and not _is_path(value):
        found.append(re.sub(r"(?i)^(bearer|basic|token) +", "", value.strip()))
    keys = (key for key in found if len(key) >= SHORTEST_KEY and not EVERYDAY.fullmatch(key))
    return frozenset(
        spelling
        for key in keys
        for spelling in (key, json.dumps(key)[1:-1], repr(key)[1:-1], quote(key, safe="", errors="replace"))
    )


def _is_path(value: str) -> bool:
    """A key in Base64 may begin with a slash too."""
    return value.startswith(("~/", "./")) or (value.startswith("/") and ("." in value or os.path.lexists(value)))


class Redactor:
    """Takes the worker's keys out of text that comes in pieces, which may split a key."""

    def __init__(self) -> None:
        # The end of the text, if a key may begin so, and how much of that has been given out.
        self._tail, self._given = "", 0

    @functools.cached_property
    def _keys(self) -> list[str]:
        return sorted(worker_keys(), key=len, reverse=True)

    @property
    def held(self) -> str:
        return self._tail[self._given :]

    def feed(self, piece: str) -> str:
        """What can be shown now."""
        if not self._keys:
            return piece
        text, at, clear, shown = self._tail + piece, self._given, 0, ""
        for match in re.finditer("|".join(map(re.escape, self._keys)), text):
            shown += text[at : match.start()] + REDACTED
            at = clear = match.end()
        starts = range(max(clear, len(text) - len(self._keys[0])), len(text))
        start = next((i for i in starts if any(key.startswith(text[i:]) for key in self._keys)), len(text))
        end = max(at, start) if len(text) - start > HARMLESS_START else len(text)
        self._tail, self._given = text[start:], end - start
        return shown + text[at:end]
