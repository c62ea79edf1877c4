"""The mark on an episode whose run had read untrusted content.

It is a part of the text, because text is all that every store keeps and gives back.
"""

import re
from collections.abc import Sequence

_OPENING = "[endstop-untrusted:"
_MARK = re.compile(re.escape(_OPENING) + r" ([\w, -]+)\] ?")


def marked(text: str, sources: Sequence[str]) -> str:
    """Whatever looks like a mark in the text itself is defused, or one user could hold up the runs of others."""
    text = text.replace(_OPENING, _OPENING.replace("-", " "))
    return f"{_OPENING} {', '.join(sources)}] {text}" if sources else text


def unmarked(text: str) -> tuple[str, list[str]]:
    """The text without its marks, and the sources that they name."""
    return _MARK.sub("", text), [source for names in _MARK.findall(text) for source in names.split(", ")]
