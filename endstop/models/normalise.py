"""Whatever a transcript holds, in a form that providers accept.

Each choice depends only on what came before it, so a request starts just as the last one did. Prompt caches
and signed thinking both need that.
"""

import hashlib
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from pydantic_core import from_json, to_json

from endstop.models.adapter import ModelRequest
from endstop.models.lenient import loads, unfenced
from endstop.records.messages import Call, Message, ToolResult, Turn, UserMessage

IDENTIFIER = re.compile(r"[a-zA-Z0-9_-]{1,64}")
NOTHING = "(no text)"
UNIONS = ("anyOf", "oneOf", "allOf")


def conversation(request: ModelRequest) -> Sequence[Message]:
    """The request's messages, starting with the user's, and with no calls unless there are tools."""
    messages = request.messages
    if not messages or not isinstance(messages[0], UserMessage):
        messages = [UserMessage(text=NOTHING), *messages]
    if not request.tools and any(isinstance(message, ToolResult) for message in messages):
        return [narrated(message) for message in messages]
    return messages


def narrated(message: Message) -> Message:
    match message:
        case Turn() if message.provider_calls and not message.calls:
            return message
        case Turn():
            told = [f"(I called {call.name} with {call.arguments})" for call in message.calls]
            return Turn(text="\n".join([message.text, *told]).strip())
        case ToolResult():
            return UserMessage(origin="runner", text=f"Result of {message.tool}:\n{message.text}", files=message.files)
        case UserMessage():
            return message


def user_text(message: UserMessage) -> str:
    return message.text if message.text and not message.text.isspace() else NOTHING


class CallIds:
    """The ids on the wire of one conversation's calls: the provider's own where that is valid."""

    def __init__(self, legal: re.Pattern[str] = IDENTIFIER) -> None:
        self.legal = legal
        self.used: set[str] = set()
        self.chosen: dict[str, str] = {}

    def assign(self, call: Call) -> str:
        choice = call.provider_id
        if not self.is_free(choice):
            choice = call.id
        while not self.is_free(choice):  # Nine letters and digits are legal everywhere.
            choice = hashlib.sha256(f"{choice} {len(self.used)}".encode()).hexdigest()[:9]
        self.used.add(choice)
        self.chosen[call.id] = choice
        return choice

    def is_free(self, choice: str) -> bool:
        return choice not in self.used and self.legal.fullmatch(choice) is not None

    def of(self, result: ToolResult) -> str:
        return self.chosen[result.call_id]


def call_name(call: Call) -> str:
    if IDENTIFIER.fullmatch(call.name):
        return call.name
    return re.sub(r"[^a-zA-Z0-9_-]", "_", call.name[:64]) or "unnamed"


def argument_object(call: Call) -> dict[str, Any]:
    """Servers parse earlier arguments again, so broken ones are shown inside an object."""
    with suppress(ValueError):
        if isinstance(value := from_json(call.arguments, allow_inf_nan=False), dict):
            return value
    with suppress(ValueError):
        if isinstance(value := loads(unfenced(call.arguments) or "{}"), dict):
            return value
    return {"unparsed_arguments": call.arguments}


def argument_text(call: Call) -> str:
    try:  # Each request does this for every earlier call, and `suppress` would cost more than the parsing.
        is_object = isinstance(from_json(call.arguments, allow_inf_nan=False, cache_strings=False), dict)
    except ValueError:
        is_object = False
    return call.arguments if is_object else to_json(argument_object(call)).decode()


def parameters(schema: dict[str, Any]) -> dict[str, Any]:
    """A tool's schema as a plain object with properties. Validation still holds calls to the original."""
    return normalised(to_json(schema))


@lru_cache(maxsize=1024)
def normalised(encoded: bytes) -> dict[str, Any]:
    schema: dict[str, Any] = from_json(encoded)
    give_arrays_items(schema)
    schema.pop("$schema", None)
    if "$ref" in schema:
        schema = definition(schema, schema) | schema
        del schema["$ref"]
    properties = schema.get("properties") or {}
    for branch in (branch for union in UNIONS for branch in schema.pop(union, ())):
        for name, field in definition(branch, schema).get("properties", {}).items():
            known = properties.setdefault(name, field)
            if known != field:
                properties[name] = {"anyOf": [known, field]}
    return schema | {"type": "object", "properties": properties}


def definition(schema: Any, root: dict[str, Any]) -> dict[str, Any]:
    if isinstance(schema, dict) and "$ref" in schema:
        shared = root.get("$defs") or root.get("definitions") or {}
        schema = shared.get(schema["$ref"].rpartition("/")[2])
    return schema if isinstance(schema, dict) else {}


def give_arrays_items(schema: Any) -> None:
    """OpenAI and Gemini refuse an array schema that has no `items`."""
    if isinstance(schema, list):
        for branch in schema:
            give_arrays_items(branch)
    elif isinstance(schema, dict):
        if schema.get("type") == "array":
            schema.setdefault("items", {})
        for key in ("items", "prefixItems", "additionalProperties", *UNIONS):
            give_arrays_items(schema.get(key))
        for key in ("properties", "$defs", "definitions"):
            if isinstance(named := schema.get(key), dict):
                give_arrays_items(list(named.values()))
