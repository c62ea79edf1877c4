"""Reading a request's body, which repeats every message of its thread.

A client never drops a message. So if one message could have the whole body refused, by its size or its form, the
thread would never work again. Instead the body is read without what is wrong, and only that message is refused.
"""

import json
import re
from collections import deque
from contextlib import suppress
from typing import Annotated, Any

from ag_ui import core as ui
from pydantic import ValidationError, ValidatorFunctionWrapHandler, WrapValidator

from endstop.records.data import clean, faults

# So many times the limit may arrive. By default that is 500 MB, about the most that a browser can send.
TIMES_THE_LIMIT = 25
# This takes the place of a string that there was no room for.
LEFT_OUT = "endstop:left-out-of-a-large-body"

# A short string is longer than any id.
UP_TO_A_LONG_STRING = re.compile(rb'(?:[^"]++|"(?:[^"\\]|\\.){0,2000}+")*+', re.DOTALL)
START_OF_A_LONG_STRING = re.compile(rb'"(?:[^"\\]|\\.){2001}', re.DOTALL)
REST_OF_A_STRING = re.compile(rb'(?:[^"\\]++|\\.)*+', re.DOTALL)
SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")


def count_values(body: bytes | bytearray) -> int:
    """At least as many as the JSON has, found without parsing it."""
    return sum(map(body.count, b"[{,"))


class TrimmedBody:
    """Collects JSON as it arrives. While it is over either limit, its oldest long strings are left out."""

    def __init__(self, most_bytes: int, most_values: int) -> None:
        self._most_bytes, self._most_values = most_bytes, most_values
        self._size = self._values = 0
        # The content of each long string is a piece of its own.
        self._pieces = [bytearray()]
        self._long_strings: deque[bytearray] = deque()
        self._is_in_long_string = False
        self._unread = b""

    def __len__(self) -> int:
        return self._size

    def __bytes__(self) -> bytes:
        return _without_half_characters(b"".join([*self._pieces, self._unread]))

    def extend(self, chunk: bytes) -> None:
        data, at = self._unread + chunk, 0
        while (end := self._read(data, at)) > at:
            at = end
        self._unread = data[at:]

    def _read(self, data: bytes, at: int) -> int:
        """Take what can be taken from `at` on, and return where that ends."""
        pattern = REST_OF_A_STRING if self._is_in_long_string else UP_TO_A_LONG_STRING
        end = found.end() if (found := pattern.match(data, at)) else at
        if self._is_in_long_string:
            if self._long_strings:  # Otherwise this very string has been left out.
                self._add(self._long_strings[-1], data[at:end])
            if not data.startswith(b'"', end):
                return end
            self._is_in_long_string = False
            self._pieces.append(piece := bytearray())
            self._add(piece, b'"')
            return end + 1
        if not START_OF_A_LONG_STRING.match(data, end):
            self._add(self._pieces[-1], data[at:end])
            return end
        self._add(self._pieces[-1], data[at : end + 1])
        self._is_in_long_string = True
        self._pieces.append(piece := bytearray())
        self._long_strings.append(piece)
        return end + 1

    def _add(self, piece: bytearray, data: bytes) -> None:
        piece += data
        self._size += len(data)
        self._values += count_values(data)
        while self._long_strings and (self._size > self._most_bytes or self._values > self._most_values):
            oldest = self._long_strings.popleft()
            self._size -= len(oldest) - len(LEFT_OUT)
            self._values -= count_values(oldest)
            oldest[:] = LEFT_OUT.encode()


def _without_half_characters(body: bytes) -> bytes:
    """JavaScript cuts an emoji in two when it shortens a text, and writes the half that is left as an escape."""
    if SURROGATE.search(body):
        with suppress(ValueError, RecursionError):  # The gate says what is wrong with it.
            return clean(json.dumps(json.loads(body), ensure_ascii=False, separators=(",", ":"))).encode()
    return body


class Malformed(ui.UserMessage):
    """Stands for a message of the user's that doesn't fit the protocol."""

    fault: str


def _message(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    try:
        return validate(value)
    except ValidationError as error:
        if not (isinstance(value, dict) and isinstance(id := value.get("id"), str)):
            raise
        if value.get("role") == "user":
            return Malformed(id=id, content=LEFT_OUT, fault=faults(error))
        if value.get("role") == "assistant":
            return ui.AssistantMessage(id=id, content=LEFT_OUT)
        return ui.SystemMessage(id=id, content=LEFT_OUT)


def _unchecked(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    """For what is ignored in any case."""
    return value


class RunAgentInput(ui.RunAgentInput):
    """A request to run an agent, as AG-UI defines it."""

    messages: list[Annotated[ui.Message, WrapValidator(_message)]]
    tools: Annotated[list[ui.Tool] | None, WrapValidator(_unchecked)] = None
    context: Annotated[list[ui.Context] | None, WrapValidator(_unchecked)] = None
