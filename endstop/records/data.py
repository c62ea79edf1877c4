"""The base of everything that is recorded, and how it is measured and cut.

Every version of the loop decides by these functions, so what they return never changes.
"""

from hashlib import blake2b
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import to_json

MOST_FAULTS = 20


class Data(BaseModel):
    """An immutable record. Unknown fields are ignored, so that an older reader opens a newer record."""

    model_config = ConfigDict(frozen=True, defer_build=True)


if TYPE_CHECKING:
    from dataclasses import replace as replace
else:

    def replace(record, /, **changes):
        """The standard one goes through every field of a `State`, which each step copies many times."""
        copy = object.__new__(type(record))
        vars(copy).update(vars(record), **changes)
        return copy


def added(default: Any) -> Any:
    """A field that came after the first release. It is written only when it is used, so that an older reader that
    refuses unknown fields still takes the record, and so that its size stays what it was.
    """
    return Field(default=default, exclude_if=lambda value: value == default)


def size(value: object) -> int:
    """How many bytes `value` takes as JSON."""
    return len(to_json(value))


def digest(value: object) -> str:
    return blake2b(to_json(value), digest_size=8).hexdigest()


def clean(text: str) -> str:
    """`text` as UTF-8 can hold it: split surrogate pairs are joined and lone halves replaced."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def clip(text: str, limit: int) -> str:
    """`text` in at most `limit` bytes of JSON. Its start and end stay, and the cut is marked."""
    text = clipped = clean(text)
    keep = len(text)
    while (actual := size(clipped)) > limit:
        if keep == 0:
            return ""
        keep = min(keep - 1, keep * limit // actual)
        head, tail = text[: keep - keep // 4], text[len(text) - keep // 4 :]
        clipped = f"{head}\n[... {len(text) - keep} characters left out ...]\n{tail}"
    return clipped


def faults(error: ValidationError) -> str:
    """One line for each fault, with its place and without the value, which may be large or secret."""
    found = error.errors(include_url=False, include_input=False)
    lines = [f"{'.'.join(map(str, fault['loc'])) or 'value'}: {fault['msg']}" for fault in found]
    if len(lines) > MOST_FAULTS:
        lines[MOST_FAULTS:] = [f"and {len(lines) - MOST_FAULTS} more"]
    return "\n".join(lines)
