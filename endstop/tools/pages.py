"""Cutting a built-in tool's output into pages that are small enough to reach the model whole."""

from collections.abc import Iterable

from endstop.records.data import size

PAGE_LIMIT = 12_000


def head(text: str, limit: int = PAGE_LIMIT) -> str:
    """A start of `text` that takes at most `limit` bytes of JSON, and nearly that if there is enough."""
    text = text[:limit]
    while (actual := size(text)) > limit:
        text = text[: len(text) * limit // actual]
    return text


def fill_page(lines: Iterable[str]) -> tuple[list[str], bool]:
    """As many of `lines` as fit a page, and whether there are more."""
    page: list[str] = []
    room = PAGE_LIMIT
    for line in lines:
        room -= size(line)
        if room < 0 and page:
            return page, True
        page.append(line)
    return page, False
