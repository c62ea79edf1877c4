"""Telling a provider which beginnings of a request to cache.

Anthropic, and OpenAI from GPT-5.6 on, charge a quarter more for what they write to a cache, and at most a tenth for
what they read from it. They write only up to a marker, and find an earlier write only at or shortly before one. The
request's `CachePlan` says where markers are worth it, and this module puts them into a finished body.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from endstop.models.adapter import CachePlan, ModelError, ModelRequest

Json = dict[str, Any]

MOST_MARKERS = 4
# Earlier models cache by themselves and for free, and refuse these fields. The prefix is that of a gateway.
TAKES_BREAKPOINTS = re.compile(r"(openai/)?gpt-(5\.([6-9]|\d\d)|[6-9])")


def add_markers(body: Json, request: ModelRequest, client: object, *, is_messages: bool) -> None:
    if is_messages or ("anthropic/claude" in request.model and "messages" in body):
        _for_claude(body, request, is_messages=is_messages)
    # Azure's dated versions of the API refuse fields that are newer than they are.
    elif TAKES_BREAKPOINTS.match(request.model) and not getattr(client, "_api_version", None):
        _for_openai(body, request)


def _options(request: ModelRequest, field: str) -> Json | None:
    """Return what the user has asked of the cache in `extra`. None asks for no markers."""
    options = request.settings.extra.get(field, {})
    if options is None or isinstance(options, dict):
        return options
    advice = 'Give an object such as {"ttl": ...}, or None to send no markers.'
    raise ModelError("config", f"{field!r} in the model settings' extra can't be {options!r:.80}. {advice}")


def _for_claude(body: Json, request: ModelRequest, *, is_messages: bool) -> None:
    """Markers go on blocks, since Bedrock refuses the one that stands at the top of a request."""
    body.pop("cache_control", None)
    if (options := _options(request, "cache_control")) is None:
        return
    plan, marker = request.cache, {"cache_control": {"type": "ephemeral", **options}}
    if request.answer_with is not None and body.get("tool_choice"):
        # Claude caches messages apart for each `tool_choice`, so no other request shares these.
        plan = replace(plan, replies_back=())
    tools = body.get("tools", [])
    if (room := MOST_MARKERS - sum("cache_control" in tool for tool in tools)) <= 0:
        return
    first = body["messages"][0]
    holder, key = (first, "content") if first["role"] == "system" else (body, "system")
    if not _mark_instructions(holder, key, "text", plan, marker) and is_messages and plan.shares_instructions:
        shown = [at for at, tool in enumerate(tools) if not tool.get("defer_loading")]  # A deferred one takes none.
        if shown:
            tools[shown[-1]] = tools[shown[-1]] | marker
    for message in _endings(body["messages"], sorted(plan.replies_back)[: room - 1]):
        _mark_end(message, "text", marker)


def _for_openai(body: Json, request: ModelRequest) -> None:
    """Unless it is told that all are explicit, OpenAI puts a marker of its own at the request's end."""
    if _options(request, "prompt_cache_options") is None:
        return
    plan, marker = request.cache, {"prompt_cache_breakpoint": {"mode": "explicit"}}
    items, text_type = (body["input"], "input_text") if "input" in body else (body["messages"], "text")
    if 0 not in plan.replies_back:
        body["prompt_cache_options"] = {"mode": "explicit"} | body.get("prompt_cache_options", {})
    if items[0].get("role") == "system":
        _mark_instructions(items[0], "content", text_type, plan, marker)
    for item in _endings(items, [back for back in plan.replies_back if back]):
        _mark_end(item, text_type, marker)


def _mark_instructions(holder: Json, key: str, text_type: str, plan: CachePlan, marker: Json) -> bool:
    """Returns whether there were instructions to mark. What follows the shared part becomes a block of its own."""
    if not plan.shares_instructions or not holder.get(key):
        return False
    *before, last = _blocks(holder[key], text_type)
    length = plan.shared_length
    if not (shared := last["text"][:length]).strip():
        return False
    rest = "" if length is None else last["text"][length:].removeprefix("\n\n")
    own = [{"type": text_type, "text": rest}] if rest.strip() else []
    holder[key] = [*before, last | {"text": shared} | marker, *own]
    return True


def _endings(items: list[Json], replies_back: list[int]) -> Iterator[Json]:
    """The last item of all for 0, the one before the model's last reply for 1, and so on."""
    back, is_next = 0, True
    for item in reversed(items):
        if back > max(replies_back, default=-1) or item.get("role") == "system":
            return
        if item.get("role") in ("user", "tool") or item.get("type") == "function_call_output":
            if is_next and back in replies_back:
                yield item
            is_next = False
        elif not is_next and _is_from_model(item):
            back, is_next = back + 1, True


def _is_from_model(item: Json) -> bool:
    return item.get("role") == "assistant" or item.get("type") == "function_call"


def _mark_end(item: Json, text_type: str, marker: Json) -> None:
    key = "output" if "output" in item else "content"
    *before, last = _blocks(item[key], text_type)
    item[key] = [*before, last | marker]


def _blocks(content: str | list[Json], text_type: str) -> list[Json]:
    return [{"type": text_type, "text": content}] if isinstance(content, str) else content
