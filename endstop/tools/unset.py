"""Keeping a field unset through a person's edit.

To an update tool, a field that is unset means "leave this alone", and the same field set to its default may mean "clear
this". An approver is shown every default, and sends them all back with an edit. So those that the call had left out,
and that the edit didn't touch, are taken out again.
"""

from contextlib import suppress
from typing import Any

from pydantic_core import to_json

from endstop.tools.base import InvalidArgumentsError, Tool


def edit_as_meant(tool: Tool, edit: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
    """The JSON to run for a valid `edit` of a call that would have run with `stored`. It may block."""
    with suppress(InvalidArgumentsError):
        pruned = _pruned(edit, tool.pin(stored).shown, stored)
        if pruned != edit:
            meant: dict[str, Any] = _restored(pruned, edit, tool.pin(pruned).shown)
            tool.validate(meant)
            return meant
    return edit


def _pruned(edit: Any, shown: Any, stored: Any) -> Any:
    if all(isinstance(each, dict) for each in (edit, shown, stored)):
        untouched = {key for key in (edit.keys() & shown.keys()) - stored.keys() if edit[key] == shown[key]}
        return {key: _pruned(edit[key], shown.get(key), stored.get(key)) for key in edit if key not in untouched}
    if all(isinstance(each, list) for each in (edit, shown, stored)) and len(shown) == len(stored) > 0:
        places = {to_json(item): at for at, item in enumerate(shown)}
        origins = (_origin(item, at, shown, places, len(shown) - len(edit)) for at, item in enumerate(edit))
        return [_pruned(item, shown[at], stored[at]) for item, at in zip(edit, origins, strict=True)]
    return edit


def _origin(item: Any, at: int, shown: list[Any], places: dict[bytes, int], removed: int) -> int:
    """Where an item of an edited list stood, given that others may have been moved, added or removed."""
    if shown[at : at + 1] == [item]:
        return at
    if (moved_from := places.get(to_json(item))) is not None:
        return moved_from

    def likeness(place: int) -> int:
        other = shown[place]
        are_objects = isinstance(item, dict) and isinstance(other, dict)
        return sum(key in other and other[key] == item[key] for key in item) if are_objects else 0

    nearby = range(max(at + min(removed, 0), 0), min(at + max(removed, 0) + 1, len(shown)))
    return max(nearby, key=likeness)


def _restored(pruned: Any, edit: Any, result: Any) -> Any:
    """Put back what validation filled in otherwise than the edit has it, as for another member of a union."""
    if isinstance(edit, dict) and isinstance(result, dict):
        implied = {key for key in (edit.keys() & result.keys()) - pruned.keys() if edit[key] == result[key]}
        kept = (key for key in edit if key not in implied)
        return {key: _restored(pruned[key], edit[key], result.get(key)) if key in pruned else edit[key] for key in kept}
    if isinstance(edit, list) and isinstance(result, list) and len(edit) == len(result):
        return [_restored(*parts) for parts in zip(pruned, edit, result, strict=True)]
    return edit
