"""What Messages and Responses refuse of tools that are added in mid-conversation."""

import re
from collections.abc import Iterator

from tests.support.provider_requests import Request, blocks, items_of, references

TOO_OLD = re.compile(r"claude-(3|[a-z]+-4(-[01]\b|-20|$))|gpt-(3|4|5(\.[0-3]|-|$))|gpt-.*nano|o\d")


def deferral_faults(request: Request) -> Iterator[str]:
    if request.api == "chat":
        return
    tools = request.body.get("tools") or []
    hidden = [tool for tool in tools if tool.get("defer_loading")]
    if (hidden or request.added_tools) and TOO_OLD.match(request.model):
        yield f"{request.model} doesn't support deferred tools."
    yield from _of_messages(request, tools, hidden) if request.api == "messages" else _of_responses(request)


def _of_messages(request: Request, tools: list[dict], hidden: list[dict]) -> Iterator[str]:
    if hidden and len(hidden) == len(tools):
        yield "At least one tool must have defer_loading=false."
    if any("cache_control" in tool for tool in hidden):
        yield "Tools with defer_loading cannot use prompt caching."
    if missing := set(request.added_tools) - set(request.tools):
        yield f"Tool reference {min(missing)!r} not found in available tools."
    for block in (block for message in request.body["messages"] for block in blocks(message["content"])):
        if block["type"] == "tool_result" and 0 < len(references(block)) < len(block["content"]):
            yield "Tool references cannot be mixed with other content."


def _of_responses(request: Request) -> Iterator[str]:
    added, plain = request.added_tools, request.tools
    if twice := [name for name in added if name in plain or added.count(name) > 1]:
        yield f"The tool {twice[0]!r} is declared twice."
    for item in items_of(request.body):
        if item.get("type") == "additional_tools" and (item["role"] != "developer" or not item["tools"]):
            yield "additional_tools needs the role developer, and a tool."
        elif item.get("type") == "function_call" and item["name"] in added and item.get("namespace") != item["name"]:
            yield f"Missing namespace for function_call {item['name']!r}. It does not exist in the default namespace."
        elif item.get("type") == "function_call" and item["name"] in plain and "namespace" in item:
            yield f"The function {item['name']!r} is in the default namespace."
