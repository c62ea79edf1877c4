"""Telling which settings are secret, and keeping their values out of text."""

import re
from collections.abc import Iterable

SECRET_NAME = re.compile(r"(key|token|secret|password|passwd|credentials?|authorization|cookie)($|[_-])", re.IGNORECASE)
SHORTEST_SECRET = 4


def is_secret(name: str) -> bool:
    """Whether a variable or header of this name is likely to hold a credential."""
    return bool(SECRET_NAME.search(name))


def redact(text: str, secrets: Iterable[str]) -> str:
    """Replace the longest secret first, so that one that contains another is removed whole."""
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= SHORTEST_SECRET:
            text = text.replace(secret, "[redacted]")
    return text
