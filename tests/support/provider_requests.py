"""A request as the loopback provider saw it, in terms that belong to no API."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from tests.support.provider_files import Sent, files_in
from tests.support.provider_strict import strict_schemas

Api = Literal["messages", "responses", "chat"]


class Entry(NamedTuple):
    """One piece of a conversation. A call's `text` is its tool's name."""

    kind: Literal["system", "user", "assistant", "call", "result"]
    text: str
    id: str = ""


@dataclass
class Request:
    api: Api
    body: dict[str, Any] = field(repr=False)
    headers: Mapping[str, str] = field(repr=False)
    size: int
    port: int  # The client's end, which tells one connection from another.

    @property
    def model(self) -> str:
        return self.body["model"]

    @property
    def system(self) -> str:
        return "\n".join(self.texts("system"))

    @property
    def tools(self) -> list[str]:
        """A tool that the provider runs may have only a type."""
        return [tool.get("function", tool).get("name") or tool["type"] for tool in self.body.get("tools") or ()]

    @property
    def added_tools(self) -> list[str]:
        """The tools that were added in mid-conversation, in the API's own way."""
        if self.api == "responses":
            items = [item for item in items_of(self.body) if item.get("type") == "additional_tools"]
            return [tool["name"] for item in items for tool in item["tools"]]
        content = [block for message in self.body["messages"] for block in blocks(message.get("content"))]
        return [name for block in content if block["type"] == "tool_result" for name in references(block)]

    @property
    def user_texts(self) -> list[str]:
        return self.texts("user")

    @property
    def is_trial(self) -> bool:
        return any("only a test of the connection" in text for text in self.user_texts[-3:])

    @property
    def asks_for_reasoning(self) -> bool:
        thinking, reasoning = (self.body.get(name) or {} for name in ("thinking", "reasoning"))
        return thinking.get("display") == "summarized" or reasoning.get("summary") == "auto"

    @property
    def apart_from_reasoning(self) -> dict[str, Any]:
        return {name: value for name, value in self.body.items() if name not in ("thinking", "reasoning")}

    @property
    def results(self) -> list[str]:
        return self.texts("result")

    @property
    def turns(self) -> int:
        """How many times the model has spoken."""
        spoke = [entry.kind in ("assistant", "call") for entry in self.entries]
        return sum(now and not before for before, now in zip([False, *spoke], spoke, strict=False))

    @cached_property
    def files(self) -> list[Sent]:
        return list(files_in(self.api, self.body))

    @property
    def strict_schemas(self) -> dict[str, dict[str, Any]]:
        return strict_schemas(self.api, self.body)

    def texts(self, kind: str) -> list[str]:
        return [entry.text for entry in self.entries if entry.kind == kind]

    @cached_property
    def entries(self) -> list[Entry]:
        read = {"messages": of_messages, "responses": of_responses, "chat": of_chat}[self.api]
        return list(read(self.body))


def blocks(content: Any) -> list[dict[str, Any]]:
    """Content as a list of blocks, which a plain string is short for."""
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def joined(content: Any) -> str:
    return "".join(block["text"] for block in blocks(content) if "text" in block)


def references(result: dict[str, Any]) -> list[str]:
    """The tools that a result of Messages reveals."""
    return [block["tool_name"] for block in blocks(result.get("content")) if block["type"] == "tool_reference"]


def spoken(role: str, content: Any) -> list[Entry]:
    kind = {"developer": "system", "system": "system", "user": "user", "assistant": "assistant"}[role]
    return [Entry(kind, block["text"]) for block in blocks(content) if "text" in block]


def of_messages(body: dict[str, Any]) -> Iterator[Entry]:
    yield from spoken("system", body.get("system"))
    for message in body["messages"]:
        for block in blocks(message["content"]):
            if block["type"] == "text":
                yield from spoken(message["role"], [block])
            elif block["type"] == "tool_use":
                yield Entry("call", block["name"], block["id"])
            elif block["type"] == "tool_result":
                text = joined(block.get("content")) + ", ".join(references(block))
                yield Entry("result", text, block["tool_use_id"])


def items_of(body: dict[str, Any]) -> list[dict[str, Any]]:
    return [{"role": "user", "content": body["input"]}] if isinstance(body["input"], str) else body["input"]


def of_responses(body: dict[str, Any]) -> Iterator[Entry]:
    yield from spoken("system", body.get("instructions"))
    for item in items_of(body):
        kind = item.get("type", "message")
        if kind == "message":
            yield from spoken(item["role"], item["content"])
        elif kind == "function_call":
            yield Entry("call", item["name"], item["call_id"])
        elif kind == "function_call_output":
            yield Entry("result", joined(item["output"]), item["call_id"])


def of_chat(body: dict[str, Any]) -> Iterator[Entry]:
    for message in body["messages"]:
        if message["role"] == "tool":
            yield Entry("result", joined(message["content"]), message["tool_call_id"])
            continue
        yield from spoken(message["role"], message.get("content") or None)
        for call in message.get("tool_calls") or ():
            yield Entry("call", call["function"]["name"], call["id"])
