"""Holding the requests that the provider got against what the real model was sent."""

import json
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from jsonschema import Draft202012Validator

from benchmarks.real_conversations.recordings import Json, Recording, tool_names

# What Endstop sends for a result that is empty, which some providers refuse.
NO_OUTPUT = "(no output)"
# Endstop offers this beside any agent's tools, for reading a result that is too large to send whole.
OWN_TOOL = "read_artifact"


class Difference(NamedTuple):
    """`part` is what differs: the role of a message, "call", "tools", "requests" or "answers"."""

    part: str
    detail: str


def differences(recording: Recording, bodies: Sequence[Json]) -> Iterator[Difference]:
    """At most one for the messages of each request, and one for its tools."""
    ends = [*recording.replies, *[len(recording.messages)] * recording.ends_on_a_result]
    for number, (body, end) in enumerate(zip(bodies, ends, strict=False), 1):
        if found := next(_in_messages(recording.messages[:end], body["messages"]), None):
            yield Difference(found.part, f"request {number}, {found.detail}")
        if fault := next(_in_tools(recording, body.get("tools", []), bodies[0].get("tools", [])), None):
            yield Difference("tools", f"request {number}: {fault}")
    if len(bodies) != len(ends):
        yield Difference("requests", f"There were {len(bodies)}, and not {len(ends)}.")


def _in_messages(recorded: list[Json], sent: list[Json]) -> Iterator[Difference]:
    for number, (wanted, got) in enumerate(zip_longest(_as_sent(recorded, sent), sent, fillvalue={}), 1):
        if wanted != got:
            part = "call" if wanted.get("tool_calls") != got.get("tool_calls") else (wanted or got)["role"]
            yield Difference(part, f"message {number}: {got!r:.300} in place of {wanted!r:.300}")


def _as_sent(recorded: list[Json], sent: list[Json]) -> Iterator[Json]:
    """The recorded messages with the three changes that Endstop makes on purpose. All else must match exactly.

    An empty result is `NO_OUTPUT`. A result has no `name`, which the API doesn't define. And where the recording uses
    a call's id again, which some providers refuse, the call and its result may have any other id that is new.
    """
    sent_ids = (call["id"] for message in sent for call in message.get("tool_calls") or ())
    ids: dict[str, str] = {}
    used: set[str] = set()
    for message in recorded:
        if message["role"] == "tool":
            content = message["content"] or NO_OUTPUT
            yield {"role": "tool", "tool_call_id": ids[message["tool_call_id"]], "content": content}
        elif calls := message.get("tool_calls"):
            for call, sent_id in zip(calls, sent_ids, strict=False):
                ids[call["id"]] = sent_id if call["id"] in used and sent_id not in used else call["id"]
                used.add(ids[call["id"]])
            yield message | {"tool_calls": [call | {"id": ids.setdefault(call["id"], call["id"])} for call in calls]}
        else:
            yield message


def _in_tools(recording: Recording, tools: list[Json], at_first: list[Json]) -> Iterator[str]:
    """The recordings have no definitions, so these are held against the calls that the real model made."""
    schemas: dict[str, Any] = {each["function"]["name"]: each["function"]["parameters"] for each in tools}
    if len(schemas) != len(tools) or schemas.keys() != tool_names() | {OWN_TOOL}:
        yield f"The tools are {sorted(each['function']['name'] for each in tools)}."
    if tools != at_first:
        yield "The tools aren't those of the first request."
    for function in (call["function"] for call in recording.calls):
        schema, arguments = schemas[function["name"]], json.loads(function["arguments"])
        if schema["properties"].keys() != arguments.keys() or not Draft202012Validator(schema).is_valid(arguments):
            yield f"The schema of {function['name']} doesn't describe {arguments}."
