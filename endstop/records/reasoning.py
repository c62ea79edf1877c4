"""The reasoning that a person can read in a provider's own items, which a turn keeps in order to send them back."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

BETWEEN_PASSAGES = "\n\n"


def passages(items: Iterable[Mapping[str, Any]]) -> Iterator[str]:
    """The texts of the items that hold reasoning, in any wire format. What is encrypted or redacted has none."""
    for item in items:
        if item.get("type") == "thinking":
            yield from _texts([item], "thinking")
        elif item.get("type") == "reasoning":
            yield from _texts(item.get("content"), "text") or _texts(item.get("summary"), "text")
        elif "type" not in item:
            plain = _texts([item], "reasoning_content", "reasoning")
            yield from plain or _texts(item.get("reasoning_details"), "text", "summary")


def _texts(parts: Any, *fields: str) -> list[str]:
    """The first of `fields` that has text, of each part."""
    listed = [part for part in parts if isinstance(part, Mapping)] if isinstance(parts, list | tuple) else []
    found = (next((part[name] for name in fields if part.get(name)), None) for part in listed)
    return [text for text in found if isinstance(text, str)]
