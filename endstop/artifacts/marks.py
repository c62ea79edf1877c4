"""The mark on an artifact that may hold untrusted text.

Any run that is told an artifact's key can read it. So the mark is in the key: its last digits are a checksum of the
others. That needs no second object in the store, which could be lost or left behind.
"""

from endstop.records.data import digest

_DIGITS = 8


def marked(key: str) -> str:
    return key[:-_DIGITS] + digest(("untrusted", key[:-_DIGITS]))[:_DIGITS]


def is_marked(key: str) -> bool:
    return key == marked(key)
