"""A response's body as JSON events.

The SDKs' own readers differ in what they skip and what they raise, and none takes a reply that came whole.
"""

import json
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

from endstop.models.adapter import ModelError
from endstop.models.connection import HELD_LIMIT
from endstop.models.errors import ReplyTooLongError, classify

DONE = "[DONE]"
# What a line takes in memory beyond its bytes, so that endless empty ones count too.
PER_LINE = 8


async def events(chunks: AsyncIterator[bytes], decoder: "Decoder | None" = None) -> AsyncGenerator[Any]:
    """The data of each server-sent event, parsed. A body that is no stream is one event."""
    decoder = decoder or Decoder()
    async for chunk in chunks:
        for event in decoder.feed(chunk):
            yield event
    for event in decoder.close():
        yield event


class Decoder:
    def __init__(self) -> None:
        self.unfinished = bytearray()
        self.data: list[bytes] = []
        self.others: list[bytes] = []  # Lines that are no part of a stream.
        self.is_error = False
        self.held = 0

    def feed(self, chunk: bytes) -> list[Any]:
        self.unfinished += chunk
        if self.held + len(self.unfinished) > HELD_LIMIT:
            raise ReplyTooLongError
        if b"\n" not in chunk:
            return []
        *lines, rest = bytes(self.unfinished).split(b"\n")
        self.unfinished = bytearray(rest)
        return [event for line in lines if (event := self.read(line.rstrip(b"\r"))) is not None]

    def close(self) -> list[Any]:
        found = self.feed(b"\n\n")
        return [*found, parse(b"\n".join(self.others), is_error=False)] if self.others else found

    def read(self, line: bytes) -> Any:
        field, _, value = line.partition(b":")
        if field in (b"data", b"error"):  # llama.cpp has sent its errors in a field of their own.
            self.data.append(value)
            self.held += len(value) + PER_LINE
            self.is_error |= field == b"error"
        elif field == b"event":
            self.is_error = value.strip() == b"error"
        elif not line:
            data, is_error = b"\n".join(self.data).strip(), self.is_error
            self.held -= sum(len(each) + PER_LINE for each in self.data)
            self.data, self.is_error = [], False
            return parse(data, is_error) if data else None
        elif field not in (b"", b"id", b"retry"):
            self.others.append(line)
            self.held += len(line) + PER_LINE
        return None


def parse(data: bytes, is_error: bool) -> Any:
    if (text := data.decode(errors="replace")) == DONE:
        return DONE
    try:
        event = json.loads(text, strict=False)
    except ValueError:
        if is_error:
            raise classify(text) from None
        # It is not quoted: a cut in it could leave half of a secret that redaction would miss.
        raise ModelError("transient", "The reply is cut short, or is not JSON. Check the base URL.") from None
    return {"error": event} if is_error and not (isinstance(event, dict) and "error" in event) else event
