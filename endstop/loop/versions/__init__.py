"""All that the loop decides by: every number, switch and sentence, for each version of the loop.

A run is read by replaying it, so it must meet the same rules on every later release. A run therefore keeps the version
that it began on, and so does each turn of a conversation. `rules.py` and `words.py` hold today's version, and
`released.py` says how the earlier ones differ from it.
"""

from endstop.loop.versions.released import FIRST, SECOND, TODAY
from endstop.loop.versions.rules import Version
from endstop.loop.versions.words import Words

__all__ = ["VERSIONS", "Version", "Words", "latest"]

VERSIONS = {version.number: version for version in (FIRST, SECOND, TODAY)}


def latest() -> Version:
    """The version on which new runs and new turns begin."""
    return VERSIONS[max(VERSIONS)]
