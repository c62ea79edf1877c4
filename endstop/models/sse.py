"""A response's body as JSON events.

The SDKs' own readers differ in what they skip and what they raise, and none takes a reply that came whole.
"""

import json
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from typing import Any

from pydantic_core import from_json

from endstop.models.adapter import ModelError
from endstop.models.connection import HELD_LIMIT
from endstop.models.errors import ReplyTooLongError, classify

DONE = "[DONE]"
# What a line takes in memory beyond its bytes, so that endless empty ones count too.
PER_LINE = 8


async def batches(chunks: AsyncIterator[bytes], decoder: "Decoder") -> AsyncGenerator[Iterator[Any]]:
    """The data of each chunk's server-sent events, parsed. A body that is no stream is one event."""
    async for chunk in chunks:
        yield decoder.feed(chunk)
    yield decoder.close()


class Decoder:
    """It parses an event only when that is asked for, so a bad one doesn't cost those before it."""

    def __init__(self) -> None:
        self.unfinished = bytearray()
        self.data: list[bytes] = []
        self.others: list[bytes] = []  # Lines that are no part of a stream.
        self.is_error = False
        self.held_in_data = self.held_in_others = 0

    def feed(self, chunk: bytes) -> Iterator[Any]:
        self.unfinished += chunk
        if self.held_in_data + self.held_in_others + len(self.unfinished) > HELD_LIMIT:
            raise ReplyTooLongError
        if b"\n" not in chunk:
            return
        *lines, rest = bytes(self.unfinished).split(b"\n")
        self.unfinished = bytearray(rest)
        for line in lines:
            if (event := self.read(line.rstrip(b"\r"))) is not None:
                yield event

    def close(self) -> Iterator[Any]:
        yield from self.feed(b"\n\n")
        if self.others:
            yield parse(b"\n".join(self.others), is_error=False)

    def read(self, line: bytes) -> Any:
        field, _, value = line.partition(b":")
        if field in (b"data", b"error"):  # llama.cpp has sent its errors in a field of their own.
            self.data.append(value)
            self.held_in_data += len(value) + PER_LINE
            self.is_error |= field == b"error"
        elif field == b"event":
            self.is_error = value.strip() == b"error"
        elif not line:
            data, is_error = b"\n".join(self.data).strip(), self.is_error
            self.data, self.is_error, self.held_in_data = [], False, 0
            return parse(data, is_error) if data else None
        elif field not in (b"", b"id", b"retry"):
            self.others.append(line)
            self.held_in_others += len(line) + PER_LINE
        return None


def parse(data: bytes, is_error: bool) -> Any:
    try:
        event = from_json(data, cache_strings="keys")
    except ValueError:
        if data == DONE.encode():
            return DONE
        event = parse_leniently(data.decode(errors="replace"), is_error)
    return {"error": event} if is_error and not (isinstance(event, dict) and "error" in event) else event


def parse_leniently(text: str, is_error: bool) -> Any:
    """This parser is slower, but takes raw line breaks in a string, and half of a surrogate pair."""
    try:
        return json.loads(text, strict=False)
    except ValueError:
        if is_error:
            raise classify(text) from None
        # It is not quoted: a cut in it could leave half of a secret that redaction would miss.
        raise ModelError("transient", "The reply is cut short, or is not JSON. Check the base URL.") from None
