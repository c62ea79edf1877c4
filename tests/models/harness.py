"""Calling an adapter as the runner does."""

import asyncio
import json

import pytest

from endstop.models import ModelError, ModelRequest, routing
from endstop.models.routing import resolve
from endstop.records.messages import ToolResult, UserMessage
from endstop.records.models import ToolSchema
from endstop.records.usage import Usage
from tests.support.provider import raw

TASK = UserMessage(text="Where is order 7?")
TOOLS = [
    ToolSchema(name=name, description=f"The {name} tool.", parameters={"type": "object", "properties": {}})
    for name in ("read", "search", "submit")
]


class Watcher:
    def __init__(self):
        self.text, self.usage = "", Usage()

    def write(self, text):
        self.text += text.encode().decode()  # Each piece must be valid UTF-8 by itself.

    def count(self, usage):
        self.usage = usage


def request_for(name, messages=(TASK,), **options):
    return ModelRequest(model=name, messages=messages, **{"system": "Be brief.", "tools": TOOLS} | options)


async def ask(model, messages=(TASK,), watcher=None, **options):
    adapter, name = resolve(model)
    return await adapter.generate(request_for(name, messages, **options), watcher or Watcher())


async def failure(model, messages=(TASK,), **options):
    with pytest.raises(ModelError) as raised:
        await ask(model, messages, **options)
    return raised.value


def answered(turn, first=1):
    """`turn` with the ids that the loop would give its calls, and a result for each."""
    calls = tuple(call.model_copy(update={"id": f"c{n}"}) for n, call in enumerate(turn.calls, first))
    results = [ToolResult(call_id=c.id, tool=c.name, status="ok", content=f"result {c.id}") for c in calls]
    return [turn.model_copy(update={"calls": calls}), *results]


def mark_stale(messages):
    def stale(turn):
        return turn.model_copy(update={"native": turn.native.model_copy(update={"stale": True})})

    return [stale(message) if getattr(message, "native", None) else message for message in messages]


def calls_of(reply):
    return [(call.name, json.loads(call.arguments)) for call in reply.turn.calls]


def streamed(*events):
    """A step that sends exactly these events."""
    return raw("".join(f"data: {json.dumps(event)}\n\n" for event in events), content_type="text/event-stream")


def assemble(reader_class, events, watcher=None, **options):
    assembler = reader_class(request_for("m", **options), watcher or Watcher())
    for event in events:
        assembler.feed(event)
    return assembler.reply()


async def close_clients():
    """A worker keeps its clients for good, while each test has an event loop of its own."""
    for adapter in routing.connected.pop(asyncio.get_running_loop(), {}).values():
        await adapter.client.close()
