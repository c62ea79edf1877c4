"""What the loopback provider refuses with a 400. Where real servers differ, it follows the strictest."""

import hashlib
import json
import re
from collections.abc import Iterator
from typing import Any

from tests.support.provider_caches import cache_faults
from tests.support.provider_deferral import deferral_faults
from tests.support.provider_files import file_faults
from tests.support.provider_requests import Request, blocks, items_of
from tests.support.provider_search import is_hosted, search_faults
from tests.support.provider_strict import strict_faults

NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")
IDS = {"messages": r"[a-zA-Z0-9_-]+", "responses": r"[a-zA-Z0-9_-]{1,64}", "chat": r"\S{1,64}"}
NEVER_FORCED = re.compile(r"claude-((opus|sonnet)-5-[5-9]|(fable|mythos)-5-[1-9])")
NO_TEMPERATURE = re.compile(r"claude-[a-z]+-(4-[7-9]|[5-9])\b")
THINKING = ("thinking", "redacted_thinking")
AFTER_REASONING = ("reasoning", "function_call", "web_search_call", "message")


def objection(request: Request) -> str | None:
    """Why a real provider would refuse `request`, if it would."""
    own = {"messages": messages_faults, "responses": responses_faults, "chat": chat_faults}[request.api]
    shared = (conversation_faults, tool_faults, file_faults, strict_faults, deferral_faults, cache_faults)
    try:
        faults = (fault for rule in (*shared, own) for fault in rule(request))
        return next(faults, None)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        return f"The request is malformed: {error!r}"


def conversation_faults(request: Request) -> Iterator[str]:
    if not request.user_texts:
        yield "The conversation needs a user message."
    seen, waiting, previous = set(), set(), None
    for kind, text, id_ in request.entries:
        if not text.strip() and kind != "system":
            yield f"A {kind} block must not be empty."
        if waiting and (kind == "user" or (previous == "result" and kind != "result")):
            yield f"Calls {sorted(waiting)} must be followed at once by their results."
        if kind == "call":
            if not re.fullmatch(IDS[request.api], id_) or not NAME.fullmatch(text):
                yield f"The call {text!r} with id {id_!r} doesn't match the pattern."
            if id_ in seen:
                yield f"Call ids must be unique: {id_}"
            seen.add(id_)
            waiting.add(id_)
        elif kind == "result":
            if id_ not in waiting:
                yield f"The result for {id_!r} answers no call."
            waiting.discard(id_)
        previous = kind
    if waiting:
        yield f"Calls {sorted(waiting)} have no result."


def tool_faults(request: Request) -> Iterator[str]:
    if len(set(request.tools)) < len(request.tools):
        yield "Tool names must be unique."
    if not request.tools and (request.body.get("tool_choice") or request.texts("call")):
        yield "tool_choice, calls and results need `tools`."
    if request.api == "chat" and request.body.get("tools") == []:
        yield "`tools` must not be empty."
    for tool in request.body.get("tools") or ():
        if is_hosted(tool) and request.api != "chat":
            continue
        tool = tool.get("function", tool)
        schema = tool["input_schema" if request.api == "messages" else "parameters"]
        if not NAME.fullmatch(tool["name"]):
            yield f"The tool name {tool['name']!r} doesn't match the pattern."
        if schema.get("type") != "object" or "properties" not in schema:
            yield f"The schema of {tool['name']} must be an object with properties."
        if schema.keys() & {"anyOf", "oneOf", "allOf"}:
            yield f"The schema of {tool['name']} must not have anyOf, oneOf or allOf at the top."


class Prefix:
    """A running digest of all that a thinking block's signature binds."""

    def __init__(self, body: dict[str, Any]) -> None:
        self.digest = hashlib.sha256()
        self.add("system", body.get("system"))
        self.add("tools", [tool for tool in body.get("tools") or () if not tool.get("defer_loading")])

    def add(self, role: str, content: Any) -> None:
        for block in blocks(content):
            bound = {key: value for key, value in block.items() if key != "cache_control"}
            self.digest.update(json.dumps([role, bound], sort_keys=True).encode())

    def sign(self, thinking: str) -> str:
        return hashlib.sha256(self.digest.digest() + json.dumps(thinking).encode()).hexdigest()


def signature(request: Request, thinking: str) -> str:
    prefix = Prefix(request.body)
    for message in request.body["messages"]:
        prefix.add(message["role"], message["content"])
    return prefix.sign(thinking)


def messages_faults(request: Request) -> Iterator[str]:
    yield from search_faults(request)
    body, messages = request.body, request.body["messages"]
    if body["max_tokens"] < 1 or messages[0]["role"] != "user":
        yield "max_tokens must be positive, and the first message must be the user's."
    if any(not text.strip() for text in request.texts("system")):
        yield "A system block must not be empty."
    if "temperature" in body and NO_TEMPERATURE.search(request.model):
        yield "`temperature` is not supported for this model."
    budgeted = body.get("thinking", {}).get("type") == "enabled"
    forced = body.get("tool_choice", {}).get("type") in ("any", "tool")
    if forced and (budgeted or NEVER_FORCED.search(request.model)):
        yield "tool_choice may not force tool use while this model thinks."
    thinks = False
    for message in messages:
        content = blocks(message["content"])
        if not content or content[-1]["type"] in THINKING:
            yield "A message must have content, and must not end with thinking."
        if any(block["type"] == "tool_use" and not isinstance(block["input"], dict) for block in content):
            yield "tool_use.input must be an object."
        thinks = thinks or any(block["type"] == "thinking" for block in content)
    if thinks:
        yield from signature_faults(body)


def signature_faults(body: dict[str, Any]) -> Iterator[str]:
    prefix = Prefix(body)
    for position, message in enumerate(body["messages"]):
        for block in blocks(message["content"]):
            if block["type"] == "thinking" and block["signature"] != prefix.sign(block["thinking"]):
                yield f"messages.{position}: Invalid `signature` in `thinking` block: the prefix has changed."
            # A paused reply and its continuation share a message, and the continuation was signed over the first part.
            prefix.add(message["role"], [block])


def responses_faults(request: Request) -> Iterator[str]:
    yield from search_faults(request)
    items = items_of(request.body)
    for item, following in zip(items, [*items[1:], {}], strict=True):
        if item.get("type") == "reasoning":
            if request.body.get("store") is False and not item.get("encrypted_content"):
                yield f"Item {item.get('id')!r} not found. Items are not kept when `store` is false."
            if following.get("type") not in AFTER_REASONING or not following.get("id"):
                yield f"The reasoning item {item.get('id')!r} came without the item that follows it."
        elif item.get("type") == "function_call":
            yield from argument_faults(item["arguments"])
        elif "role" in item and item.get("type") != "additional_tools" and not item["content"]:
            yield "A message must have content."


def chat_faults(request: Request) -> Iterator[str]:
    previous = None
    for message in request.body["messages"]:
        if not (message.get("content") or message.get("tool_calls")) or message.get("tool_calls") == []:
            yield "A message must have content or tool_calls."
        if message["role"] == previous == "user":
            yield "Conversation roles must alternate."
        for call in message.get("tool_calls") or ():
            yield from argument_faults(call["function"]["arguments"])
        previous = message["role"]


def argument_faults(arguments: str) -> Iterator[str]:
    if not isinstance(json.loads(arguments), dict):
        yield "A call's arguments must be a JSON object."
