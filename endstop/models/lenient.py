"""JSON as models write it. Small syntax errors are accepted, but nothing that is missing is filled in."""

import json
import math
import re
from typing import Any

from pydantic_core import to_jsonable_python

from endstop.records.data import clean

DEEPEST = 64
TOO_DEEP = f"it is nested more than {DEEPEST} levels deep"

# An unclosed string runs to the end of the text, which keeps the scan linear.
SPELLING = re.compile(
    r"""
      "(?:[^"\\]++|\\.)*+"?
    | '(?P<single>(?:[^'\\]++|\\.)*+)(?P<closed>')?
    | (?P<comma>,)(?=\s*+[}\]])
    | (?P<word>\w++)(?P<colon>\s*+:)?
    """,
    re.VERBOSE | re.DOTALL,
)
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


class Written(float):
    """A number that a float doesn't hold digit for digit, with the `text` that it was written as."""

    text: str


def _number(text: str) -> float:
    if repr(number := float(text)) == text:
        return number
    written = Written(number)
    written.text = text
    return written


def loads(text: str) -> Any:
    """The finite, valid JSON data that `text` means, or a `ValueError`.

    Accepted: raw line breaks in strings, trailing commas, single quotes, bare keys and Python's constants.
    """
    try:
        try:
            value = json.loads(text, strict=False, parse_float=_number)
        except json.JSONDecodeError as error:
            try:
                value = json.loads(SPELLING.sub(respell, text), strict=False, parse_float=_number)
            except json.JSONDecodeError:
                raise error from None  # Its position is one in the text that the model wrote.
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    return plain(value)


def respell(token: re.Match[str]) -> str:
    if token["closed"]:
        quotes = {"\\'": "'", '"': '\\"'}
        return '"' + re.sub(r'\\.|"', lambda found: quotes.get(found[0], found[0]), token["single"]) + '"'
    if token["colon"]:
        return f'"{token["word"]}":'
    return "" if token["comma"] else PYTHON_WORDS.get(token[0], token[0])


def plain(value: Any, depth: int = 0) -> Any:
    """Parsed JSON as history can hold it, or a `ValueError`."""
    if depth > DEEPEST:
        raise ValueError(TOO_DEEP)
    if isinstance(value, str):
        return clean(value)
    if isinstance(value, dict):
        return {clean(key): plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item, depth + 1) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError("a number is not finite")
    return value


def dumps(value: Any) -> str:
    """As `json.dumps` writes it, with each number's own digits."""
    if isinstance(value, Written):
        return value.text
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return "{" + ", ".join(f"{dumps(key)}: {dumps(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(dumps, value))}]"
    return json.dumps(value, ensure_ascii=False, default=to_jsonable_python)


def unfenced(text: str) -> str:
    """`text` without the Markdown code fence around it, if it has one."""
    text = text.strip()
    if len(text) >= 6 and text.startswith("```") and text.endswith("```"):
        return re.sub(r"\A(?i:json5?|javascript|js|python)", "", text[3:-3]).strip()
    return text
