"""The searches that the loopback provider plays, and what Messages and Responses refuse of them."""

import json
import re
from collections.abc import Iterator
from typing import Any

from tests.support.provider_requests import Request, blocks, items_of
from tests.support.provider_steps import Step

Json = dict[str, Any]

CANNOT_SEARCH = re.compile(r"gpt-3|gpt-4($|-)|gpt-4\.1-nano|o1($|-)|o3-mini")
FIELDS = {
    "messages": {"type", "name", "max_uses", "allowed_domains", "blocked_domains", "user_location", "cache_control"},
    "responses": {"type", "filters", "search_context_size", "user_location", "external_web_access"},
}


def is_hosted(tool: Json) -> bool:
    return tool.get("type") not in (None, "function", "custom")


def sealed(url: str) -> str:
    """It stands for what a provider encrypts, and wants back unchanged."""
    return f"sealed:{url[::-1]}"


def unplayable(request: Request, step: Step) -> str | None:
    if step.searches and "web_search" not in request.tools:
        return "The script searches, but the request has no such tool."
    return None


def search_blocks(request: Request, step: Step, serial: int) -> Iterator[tuple[Json, list[Json]]]:
    """Each block as it starts, and its deltas. A search that the last reply left open gets only its result."""
    left_open = list(_open_uses(request.body["messages"])) if step.searches else []
    for number, search in enumerate(step.searches):
        id_ = left_open[number] if number < len(left_open) else f"srvtoolu_{serial}x{number}"
        if id_ not in left_open:
            delta = {"type": "input_json_delta", "partial_json": json.dumps({"query": search.query})}
            yield {"type": "server_tool_use", "id": id_, "name": "web_search", "input": {}}, [delta]
        if not search.is_open:
            pages = [
                {"type": "web_search_result", "url": url, "title": title, "encrypted_content": sealed(url)}
                for url, title in search.pages
            ]
            content = {"type": "web_search_tool_result_error", "error_code": search.error} if search.error else pages
            yield {"type": "web_search_tool_result", "tool_use_id": id_, "content": content}, []


def passages(step: Step) -> Iterator[tuple[str, Json | None]]:
    """On Messages, each passage that cites a page is a block of its own."""
    rest = step.text
    for passage, (url, title) in step.cites:
        before, _, rest = rest.partition(passage)
        if before:
            yield before, None
        citation = {"type": "web_search_result_location", "url": url, "title": title}
        yield passage, citation | {"cited_text": f"From {title}.", "encrypted_index": sealed(url)}
    if rest:
        yield rest, None


def search_items(request: Request, step: Step, serial: int) -> Iterator[Json]:
    for number, search in enumerate(step.searches):
        action: Json = {"type": "search", "query": search.query}
        if "web_search_call.action.sources" in request.body.get("include", ()):
            action["sources"] = [{"type": "url", "url": url} for url, _ in search.pages]
        status = "failed" if search.error else "completed"
        yield {"type": "web_search_call", "id": f"ws_{serial}_{number}", "status": status, "action": action}


def annotations(step: Step) -> list[Json]:
    return [
        {"type": "url_citation", "url": url, "title": title, "start_index": at, "end_index": at + len(passage)}
        for passage, (url, title) in step.cites
        for at in [step.text.index(passage)]
    ]


def chat_annotations(step: Step) -> list[Json]:
    return [{"type": each.pop("type"), "url_citation": each} for each in annotations(step)]


def search_faults(request: Request) -> Iterator[str]:
    for tool in filter(is_hosted, request.body.get("tools") or ()):
        if tool["type"].startswith("web_search"):
            yield from _tool_faults(request, tool)
    yield from _block_faults(request) if request.api == "messages" else _item_faults(request)


def _tool_faults(request: Request, tool: Json) -> Iterator[str]:
    if unknown := tool.keys() - FIELDS[request.api]:
        yield f"The search tool has no field {min(unknown)!r}."
    if request.api == "messages" and not re.fullmatch(rf"{tool['name']}_\d{{8}}", tool["type"]):
        yield "A server tool's type is its name with a date."
    if CANNOT_SEARCH.match(request.model):
        yield f"The tool 'web_search' is not supported with {request.model}."
    if tool.get("max_uses", 1) < 1 or {"allowed_domains", "blocked_domains"} <= tool.keys():
        yield "max_uses must be positive, and domains are either allowed or blocked."
    if any("://" in domain for domain in tool.get("filters", tool).get("allowed_domains", ())):
        yield "A domain must not have a scheme."


def _open_uses(messages: list[Json]) -> dict[str, Json]:
    content = [block for message in messages for block in blocks(message["content"])]
    finished = {block.get("tool_use_id") for block in content}
    return {each["id"]: each for each in content if each["type"] == "server_tool_use" and each["id"] not in finished}


def _block_faults(request: Request) -> Iterator[str]:
    waiting, indexes = set(), set()
    for message in request.body["messages"]:
        for block in blocks(message["content"]):
            if waiting and message["role"] == "user" and block["type"] != "tool_result":
                yield f"The server tool use {min(waiting)!r} was found without its result."
            if block["type"] == "server_tool_use":
                waiting.add(block["id"])
                if block["name"] == "web_search" and "web_search" not in request.tools:
                    yield "The tool 'web_search' was used, and is not in `tools`."
            elif block["type"].endswith("_tool_result") and block["type"] != "mcp_tool_result":
                if block["tool_use_id"] not in waiting:
                    yield f"The result {block['tool_use_id']!r} has no server tool use before it."
                waiting.discard(block["tool_use_id"])
            if block["type"] == "web_search_tool_result" and isinstance(block["content"], list):
                indexes |= {sealed(page["url"]) for page in block["content"]}
                if any(page["encrypted_content"] != sealed(page["url"]) for page in block["content"]):
                    yield "Invalid `encrypted_content` in a search result."
            for citation in block.get("citations") or () if block["type"] == "text" else ():
                if message["role"] == "user" or citation["encrypted_index"] not in indexes:
                    yield "Could not find the search result for a citation's index."


def _item_faults(request: Request) -> Iterator[str]:
    for item in items_of(request.body):
        if item.get("type") == "web_search_call" and not item.keys() >= {"id", "status", "action"}:
            yield "A web_search_call needs its id, status and action."
        if item.get("type") in ("server_tool_use", "web_search_tool_result"):
            yield f"Invalid type of item: {item['type']!r}."
