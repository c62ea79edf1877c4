"""How a model is shown the tools that it has found, so that each request still extends the one before it.

A provider's cache begins with the list of tools, so a found tool can't simply join that. Some providers can add a tool
in mid-conversation. For any other, the definitions are text in the search's result, and the model calls a found tool
through one fixed tool, the *relay*. Such a call becomes an ordinary one as the reply is read, so no run knows of it.

A transcript holds only the names of what was found. The definitions are those of the run's agent as it is now.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from pydantic_core import to_json

from endstop.models import normalise
from endstop.models.lenient import dumps, loads, unfenced
from endstop.records.messages import Call, Message, ToolResult, Turn, UserMessage
from endstop.records.models import ToolSchema
from endstop.records.spec import FIND_TOOLS, USE_TOOL, Spec


class Shown(NamedTuple):
    """The parts of a request that deferred tools bear on. See `ModelRequest`."""

    messages: Sequence[Message]
    tools: Sequence[ToolSchema]
    deferred: Collection[str] = ()


def shown(spec: Spec, messages: Sequence[Message], *, adds_tools: bool) -> Shown:
    if spec.deferred or any(message.found for message in messages):
        messages = list(_each_found_once(spec, messages))
    if not spec.deferred:
        return Shown(messages, (*spec.tools, *spec.terminals))
    if spec.settings.protocol == "native" and adds_tools:
        return _added_in_place(spec, messages)
    has_relay = spec.settings.protocol == "native" or _is_held_to_envelope(spec)
    messages = [_with_definitions(spec, message, has_relay=has_relay) for message in messages]
    if not has_relay:
        return Shown(messages, ())
    names = {name for tool in spec.deferred for name in (tool.name, *tool.aliases)}
    is_strict = spec.settings.strict
    return Shown(
        [_through_relay(message, names, is_strict=is_strict) for message in messages],
        (*spec.offered, _relay(is_strict=is_strict), *spec.terminals),
    )


def for_protocol(spec: Spec) -> Sequence[ToolSchema]:
    """The tools that a text protocol describes. A model that is free to write any name needs no relay."""
    return (*spec.offered, _relay(is_strict=True)) if spec.deferred and _is_held_to_envelope(spec) else spec.offered


def without_relay(spec: Spec, turn: Turn) -> Turn:
    if not spec.deferred or all(call.name != USE_TOOL for call in turn.calls):
        return turn
    calls = tuple(_unwrapped(call) if call.name == USE_TOOL else call for call in turn.calls)
    return turn.model_copy(update={"calls": calls})


def _is_held_to_envelope(spec: Spec) -> bool:
    return spec.settings.strict and spec.settings.protocol == "json"


def _relay(*, is_strict: bool) -> ToolSchema:
    """A strict schema can't allow just any object, so there the arguments are text."""
    arguments: dict[str, Any] = {"type": "object", "additionalProperties": True, "description": "As its schema says."}
    if is_strict:
        arguments = {"type": "string", "description": "A JSON object, as its schema says."}
    return ToolSchema(
        name=USE_TOOL,
        description=f"Call a tool that {FIND_TOOLS} has found.",
        parameters={
            "type": "object",
            "properties": {"name": {"type": "string"}, "arguments": arguments},
            "required": ["name", "arguments"],
        },
    )


def _each_found_once(spec: Spec, messages: Sequence[Message]) -> Iterator[Message]:
    """Each name is today's, and is that of a tool which this agent defers and the run is allowed."""
    unseen = {tool.name for tool in spec.deferred}
    for message in messages:
        if message.found:
            found = tuple(name for name in dict.fromkeys(map(spec.name_of, message.found)) if name in unseen)
            unseen -= set(found)
            message = message.model_copy(update={"found": found})
        yield message


def _added_in_place(spec: Spec, messages: Sequence[Message]) -> Shown:
    """A tool whose search has been compacted has no result to follow, so from then on it is an ordinary tool."""
    kept = spec.found(name for message in messages if isinstance(message, UserMessage) for name in message.found)
    added = spec.found(name for message in messages if isinstance(message, ToolResult) for name in message.found)
    deferred = frozenset(tool.name for tool in spec.deferred) - {tool.name for tool in kept}
    return Shown(messages, (*spec.offered, *kept, *spec.terminals, *added), deferred)


def _with_definitions(spec: Spec, message: Message, *, has_relay: bool) -> Message:
    if not message.found:
        return message
    field = "content" if isinstance(message, ToolResult) else "text"
    lines = [getattr(message, field), f"You can call these tools{f' through {USE_TOOL}' if has_relay else ''}:"]
    for tool in spec.found(message.found):
        parameters = normalise.parameters(tool.parameters)
        lines.append(to_json({"name": tool.name, "description": tool.description, "parameters": parameters}).decode())
    return message.model_copy(update={field: "\n".join(lines), "found": ()})


def _through_relay(message: Message, names: Collection[str], *, is_strict: bool) -> Message:
    """The model sees its earlier calls in the form in which it must make the next."""

    def wrapped(call: Call) -> Call:
        arguments = dumps(call.arguments) if is_strict else normalise.argument_text(call)
        text = f'{{"name": {dumps(call.name)}, "arguments": {arguments}}}'
        return call.model_copy(update={"name": USE_TOOL, "arguments": text})

    if isinstance(message, Turn) and any(call.name in names for call in message.calls):
        calls = tuple(wrapped(call) if call.name in names else call for call in message.calls)
        return message.model_copy(update={"calls": calls})
    if isinstance(message, ToolResult) and message.tool in names:
        return message.model_copy(update={"tool": USE_TOOL})
    return message


def _unwrapped(call: Call) -> Call:
    """A call that doesn't clearly name one tool and its arguments stays as it is, and the loop sends it back."""
    value: Any = call.arguments
    with suppress(ValueError):
        while isinstance(value, str):  # A gateway may have encoded it again.
            value = loads(unfenced(value))
    # Arguments that stand beside the name would be lost, and the tool would run on its defaults.
    if not isinstance(value, dict) or value.keys() - {"name", "arguments"}:
        return call
    if not isinstance(name := value.get("name"), str) or not name.strip():
        return call
    arguments = value.get("arguments") or {}
    text = arguments if isinstance(arguments, str) else dumps(arguments)
    return call.model_copy(update={"name": name.strip(), "arguments": text})
