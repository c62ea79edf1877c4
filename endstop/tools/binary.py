"""Bytes within a tool's result. They become text, a file or a short note, and never pages of escapes."""

import dataclasses
import io
import re
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

from pydantic import BaseModel, RootModel

from endstop.files import encodings
from endstop.files.file import File
from endstop.files.kinds import kind_of
from endstop.records.limits import FILE_LIMIT

BINARY = (bytes, bytearray, memoryview, io.BufferedIOBase, io.RawIOBase)
# A key or a hash is of use to a model, and is shown in hex.
LONGEST_ID = 32
CONTROL = re.compile("[\0-\x06\x0e-\x19\x1c-\x1f\ufffd]")
LITERAL = re.compile(r"""\bb(['"])(?:\\.|(?!\1)[^\\])*+(?:\1|$)""")
MOST_ESCAPES = 8


def without_bytes(value: Any) -> Any:
    """`value`, with a `File` or a string for all the bytes in it. Whatever holds none keeps its type."""
    if isinstance(value, BINARY):
        return _shown(bytes_of(value))
    if isinstance(value, Iterator):
        return (without_bytes(item) for item in value)
    if not _may_hold_bytes(value):
        return value
    if isinstance(value, RootModel):
        return without_bytes(value.root)
    if isinstance(value, BaseModel):  # It is dumped first, so that its aliases, exclusions and serialisers hold.
        dumped, fields = value.model_dump(by_alias=True), type(value).model_fields
        for name, item in value:
            key = (name in fields and fields[name].serialization_alias) or name
            if isinstance(dumped, dict) and key in dumped and _may_hold_bytes(item):
                dumped[key] = item
        return without_bytes(dumped)
    if (entries := _entries(value)) is not None:
        return {
            str(_shown(key)) if isinstance(key, bytes) else key: without_bytes(item) for key, item in entries.items()
        }
    return [without_bytes(item) for item in value]


def bytes_of(value: bytes | bytearray | memoryview | io.BufferedIOBase | io.RawIOBase) -> bytes:
    if isinstance(value, io.BytesIO):  # One that has just been written stands at its end.
        return value.getvalue()
    return (value.read(FILE_LIMIT + 1) or b"") if isinstance(value, io.IOBase) else bytes(value)


def without_escapes(text: str) -> str:
    """For an object's `repr` or an exception's message, which may quote bytes that nothing else can get at."""
    return LITERAL.sub(lambda found: "[binary data]" if found[0].count("\\x") > MOST_ESCAPES else found[0], text)


def _may_hold_bytes(value: Any) -> bool:
    if value is None or isinstance(value, str | int | float | range):
        return False
    if isinstance(value, (*BINARY, Iterator)):
        return True
    if (entries := _entries(value)) is not None:
        return any(map(_may_hold_bytes, (*entries, *entries.values())))
    return isinstance(value, Sequence | Set) and any(map(_may_hold_bytes, value))


def _entries(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, BaseModel):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return value if isinstance(value, Mapping) else None


def _shown(data: bytes) -> str | File:
    if kind_of(data):
        too_large = f"[a file, not shown: it is over the limit of {FILE_LIMIT:,} bytes]"
        return File(data=data) if len(data) <= FILE_LIMIT else too_large
    if encoding := encodings.of_stream(io.BytesIO(data)):
        text = data.decode(encoding, "replace")
        if len(CONTROL.findall(text)) <= len(text) // 50 and (len(data) > LONGEST_ID or not _is_id(data)):
            return text
    return f"0x{data.hex()}" if len(data) <= LONGEST_ID else f"[binary data, not shown: {len(data):,} bytes]"


def _is_id(data: bytes) -> bool:
    """So few random bytes often happen to be letters in Windows-1252, but words have far fewer accents."""
    return 4 * data.decode(errors="replace").count("\ufffd") > len(data)
