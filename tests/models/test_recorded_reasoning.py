"""The reasoning in replies that real providers sent, held against a plain reading of their JSON."""

import json
import re

from endstop.activities.output import Output
from tests.models.harness import ask
from tests.models.test_recorded import REPLIES, each, serve


def reasoning_in(record):
    lines = re.findall(r"^data: (\{.*)$", record["body"], re.MULTILINE) if record["stream"] else [record["body"]]
    found = []
    for event in map(json.loads, lines):
        if record["api"] == "anthropic":
            found += [block.get("thinking") for block in (event.get("delta") or {}, *event.get("content", ()))]
        elif record["api"] == "responses":
            found += [event["delta"]] if re.fullmatch(r"response.reasoning\w*.delta", event["type"]) else []
        else:
            deltas = [choice.get("delta") or choice.get("message", {}) for choice in event["choices"]]
            found += [delta.get("reasoning_content") or delta.get("reasoning") for delta in deltas]
    return "".join(filter(None, found))


def test_each_wire_format_has_replies_with_reasoning():
    assert {record["api"] for record in REPLIES if reasoning_in(record)} == {"anthropic", "responses", "chat"}


@each(REPLIES)
async def test_all_of_a_replys_reasoning_is_shown_and_what_is_kept_is_the_same(provider, record):
    reply = await ask(serve(provider, record), watcher=(output := Output()))
    shown = output.reasoning.text if output.reasoning else ""
    assert shown.replace("\n", "") == reasoning_in(record).replace("\n", "")
    is_kept = record["api"] != "chat" or reply.turn.calls
    assert reply.turn.reasoning == (shown if is_kept else "")
