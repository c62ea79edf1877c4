"""A turn as the ordered parts that a provider sent, and back.

History holds text and calls once, in the turn. `Native` adds only what they don't say: items that just the
provider can read, and slots that mark where the text and the calls stood among them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from endstop.models.lenient import plain
from endstop.records.messages import Call, Native, Turn

SLOT = "$slot"


class Part(NamedTuple):
    """Text or a call, and any `fields` that must return with it. With no content, they are a whole item."""

    content: str | Call | None
    fields: dict[str, Any]


# Where an empty text stood.
EMPTY = Part(None, {SLOT: 0})


def pack(parts: Sequence[Part], api: str, model: str) -> Turn:
    texts, calls, items = [], [], []
    for content, fields in parts:
        if content is None:
            items.append(fields)
        elif isinstance(content, Call):
            calls.append(content)
            items.append({SLOT: "call", **fields})
        elif content:
            texts.append(content)
            items.append({SLOT: len(content), **fields})
    # What has no slot is put last, text before calls, so a plain ending needs none.
    while items and items[-1] == {SLOT: "call"}:
        items.pop()
    while items and items[-1].keys() == {SLOT} and items[-1][SLOT] != "call":
        items.pop()
    needed = any(item.keys() != {SLOT} for item in items)
    native = Native(api=api, model=model, items=plain(items)) if needed else None
    return Turn(text="".join(texts), calls=tuple(calls), native=native)


def unpack(turn: Turn, api: str, model: str, *, blanks: bool = False) -> list[Part]:
    """The parts that `model` may be sent. Providers refuse blank text, so it is left out unless `blanks` is set."""
    parts, text, calls = [], turn.text, list(turn.calls)
    native = turn.native
    for item in native.items if native and (native.api, native.model) == (api, model) else ():
        fields = dict(item)
        slot = fields.pop(SLOT, None)
        if slot is None:
            parts.append(Part(None, fields))
        elif slot != "call":
            piece, text = text[:slot], text[slot:]
            parts += [Part(piece, fields)] if blanks or piece.strip() else []
        elif calls:
            parts.append(Part(calls.pop(0), fields))
    if text.strip():
        parts.append(Part(text, {}))
    return parts + [Part(call, {}) for call in calls]


def is_stale(turn: Turn) -> bool:
    return turn.native is not None and turn.native.stale
