"""Making content small enough for a span. A backend parses JSON, so JSON is cut inside its strings and lists."""

from typing import Any

from pydantic_core import from_json, to_json

from endstop.records.data import clean, clip, size

SHORTEST_STRING = 200


def fit(value: Any, limit: int) -> tuple[str, bool]:
    """`value` as text of at most `limit` bytes, and whether it had to be cut."""
    text = clean(value) if isinstance(value, str) else to_json(value).decode()
    if len(text.encode()) <= limit:
        return text, False
    try:
        data = from_json(text, allow_inf_nan=False)
    except ValueError:
        return clip(text, limit), True
    width = items = limit
    while items:
        if size(smaller := _cut(data, width, items)) <= limit:
            return to_json(smaller).decode(), True
        width, items = (width * 2 // 3, items) if width > SHORTEST_STRING else (width, items // 2)
    return to_json(clip(text, limit)).decode(), True


def _cut(data: Any, width: int, items: int) -> Any:
    """A list keeps its end, where a conversation's latest messages are."""
    match data:
        case str() if len(data) > width // 6:  # No character takes more than six bytes.
            return clip(data, width)
        case list():
            return [_cut(item, width, items) for item in data[-items:]]
        case dict():
            return {key: _cut(item, width, items) for key, item in data.items()}
    return data
