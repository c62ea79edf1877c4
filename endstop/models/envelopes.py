"""The JSON protocol's envelopes: the schema of those that are allowed, and the answer in one that is still arriving."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from endstop.models import normalise
from endstop.records.models import ToolSchema

Json = dict[str, Any]

# Providers want an object at the top of a schema, so the choice of envelopes is this field of one.
WRAPPER = "reply"
OUTPUT = re.compile(r'"final_answer"(.*?)"output"\s*:\s*(?=\{)', re.DOTALL)
NAME = re.compile(r'"name"\s*:\s*"([\w-]+)"')
LONGEST_LEAD = 4_000


def schema(tools: Sequence[ToolSchema], terminals: Sequence[ToolSchema], *, allows_text: bool) -> Json:
    shared: Json = {}

    def fields_of(tool: ToolSchema) -> Json:
        """Two tools may each have a definition of one name."""
        text = re.sub(
            r'"#/(\$defs|definitions)/', f'"#/$defs/{tool.name}.', json.dumps(normalise.parameters(tool.parameters))
        )
        shared[tool.name] = own = json.loads(text)
        inner = own.pop("$defs", None) or own.pop("definitions", {})
        shared.update({f"{tool.name}.{name}": part for name, part in inner.items()})
        return {"$ref": f"#/$defs/{tool.name}"}

    forms = []
    if calls := [_object(name=_only(tool.name), args=fields_of(tool)) for tool in tools]:
        forms.append(
            _object(type=_only("tool_call"), calls={"type": "array", "items": {"anyOf": calls}, "minItems": 1})
        )
    for terminal in terminals:
        named = {"name": _only(terminal.name)} if len(terminals) > 1 else {}
        forms.append(_object(type=_only("final_answer"), **named, output=fields_of(terminal)))
    if allows_text or not terminals:
        forms.append(_object(type=_only("final_answer"), output={"type": "string"}))
    return _object(**{WRAPPER: {"anyOf": forms}}) | {"$defs": shared}


def _object(**fields: Json) -> Json:
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


def _only(text: str) -> Json:
    return {"type": "string", "enum": [text]}


class AnswerFinder:
    """Is fed a reply's text, and passes on the object that is its `output`, with its terminal's name."""

    def __init__(self, terminals: Sequence[str], write: Callable[[str, str], object]) -> None:
        self._terminals, self._write = terminals, write
        self._lead, self._terminal = "", ""
        self._depth = 0
        self._is_in_string = self._is_escaped = self._is_over = False

    def feed(self, text: str) -> None:
        if self._is_over:
            return
        if not self._terminal:
            if not (found := OUTPUT.search(lead := self._lead + text)):
                self._lead = lead[-LONGEST_LEAD:]
                return
            named = NAME.search(found[1])
            self._terminal, text = named[1] if named else self._terminals[0], lead[found.end() :]
            if self._terminal not in self._terminals or (not named and len(self._terminals) > 1):
                self._is_over = True
                return
        self._write(self._terminal, text[: self._end_in(text)])

    def _end_in(self, text: str) -> int:
        for at, char in enumerate(text, 1):
            if self._is_in_string:
                self._is_in_string = self._is_escaped or char != '"'
                self._is_escaped = char == "\\" and not self._is_escaped
                continue
            self._is_in_string = char == '"'
            self._depth += (char == "{") - (char == "}")
            if not self._depth:
                self._is_over = True
                return at
        return len(text)
