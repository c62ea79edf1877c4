"""The one encoding of a message by which it is measured and digested, on every release.

It is JSON. The fields of format 1 always stand, in their first order. A field that came later follows them by name,
and only where it differs from its default. So a new field changes no size or digest of a message that doesn't use it.
"""

from typing import Any

from pydantic_core import to_json

from endstop.records.data import Data
from endstop.records.messages import Call, Message, Native, ToolResult, Turn, UserMessage

FIRST_FIELDS: dict[type[Data], tuple[str, ...]] = {
    UserMessage: ("role", "origin", "text"),
    Turn: ("role", "text", "calls", "native"),
    ToolResult: ("role", "call_id", "tool", "status", "content", "partial", "verified", "artifact"),
    Call: ("id", "name", "arguments", "provider_id"),
    Native: ("api", "model", "items", "stale"),
}


def encode(message: Message) -> bytes:
    return to_json(_canonical(message))


def _canonical(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_canonical(item) for item in value]
    if not isinstance(value, Data):
        return value
    fields = type(value).model_fields
    first = next((FIRST_FIELDS[kind] for kind in type(value).__mro__ if kind in FIRST_FIELDS), ())
    later = [name for name in sorted(fields.keys() - first) if getattr(value, name) != fields[name].default]
    return {name: _canonical(getattr(value, name)) for name in (*first, *later)}
