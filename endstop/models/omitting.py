"""Optional fields under OpenAI's strict rules, by which a model must write every field.

Neither null nor the default can stand for "not given": to an update tool, null may mean "clear this", and the default
would overwrite what is stored. So the model writes a marker, and its field is taken out again before anything reads it.
"""

import re
from contextlib import suppress
from typing import Any

from endstop.models.lenient import dumps, loads, unfenced

OMITTED = "__omitted__"
SCHEMA = {"type": "string", "enum": [OMITTED], "description": "Write this to leave the field out."}
ADVICE = f'If you must write an optional field that you mean to leave out, write "{OMITTED}" as its value.'

KEY = re.compile(r'\s*,?\s*"(?:[^"\\]|\\.)*"\s*:\s*', re.DOTALL)


def without_omitted(arguments: str) -> str:
    """A call's arguments without the fields that have the marker. Any other arguments stay as they were written."""
    value: Any = arguments
    if OMITTED in arguments:
        with suppress(ValueError):  # Validation will say what is wrong with them.
            while isinstance(value, str):  # A gateway may have encoded them again.
                value = loads(unfenced(value))
            return dumps(_pruned(value))
    return arguments


def _pruned(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _pruned(item) for key, item in value.items() if item != OMITTED}
    return list(map(_pruned, value)) if isinstance(value, list) else value


class LiveOmitter:
    """Does the same to JSON that is still arriving. It holds a field's name back until its value shows."""

    def __init__(self) -> None:
        # For each object that is open, whether a field of it has been passed on. An array has None.
        self._open: list[bool | None] = []
        self._held: str | None = None
        self._is_in_string = self._is_escaped = False

    def feed(self, text: str) -> str:
        return "".join(map(self._take, text))

    def _take(self, char: str) -> str:
        is_syntax = not self._is_in_string
        if self._is_in_string:
            self._is_in_string = self._is_escaped or char != '"'
            self._is_escaped = char == "\\" and not self._is_escaped
        else:
            self._is_in_string = char == '"'
        passed = char if self._held is None else self._hold(self._held + char, closes=is_syntax and char == "}")
        if is_syntax and char in "{[":
            self._open.append(False if char == "{" else None)
        elif is_syntax and char in "}]" and self._open:
            self._open.pop()
        if is_syntax and char == "{":
            self._held = ""
        elif is_syntax and char == "," and self._held is None and self._open and self._open[-1] is not None:
            self._held, passed = ",", ""
        return passed

    def _hold(self, held: str, *, closes: bool) -> str:
        """`held` is the start of a field, with the comma before it."""
        value, marker = held[key.end() :] if (key := KEY.match(held)) else "", f'"{OMITTED}"'
        if marker.startswith(value) and not closes:
            self._held = None if value == marker else held
            return ""
        has_fields, self._open[-1], self._held = self._open[-1], True, None
        return held if has_fields else held.removeprefix(",")
