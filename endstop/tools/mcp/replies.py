"""Reading what a server answers. The SDK refuses a whole reply for one faulty part, so the parts are mended first."""

import json
from collections.abc import Iterator
from typing import Any

import mcp_types
from mcp.client import MCPMessage, SendNext
from pydantic import TypeAdapter, ValidationError

from endstop.tools.mcp.schema import as_object

_blocks: TypeAdapter[mcp_types.ContentBlock] = TypeAdapter(mcp_types.ContentBlock)


class Mender:
    """The SDK's middleware. `left_out` has the reason for each listed tool that can't be called."""

    def __init__(self) -> None:
        self.left_out: dict[str, str] = {}

    async def __call__(self, message: MCPMessage[Any], call_next: SendNext) -> dict[str, Any]:
        reply = await call_next(message)
        if message.method == "tools/list" and isinstance(tools := reply.get("tools"), list):
            return reply | {"tools": list(self._usable(tools))}
        if message.method == "tools/call" and reply.get("resultType", "complete") == "complete":
            return _result(reply)
        return reply

    def _usable(self, tools: list[Any]) -> Iterator[dict[str, Any]]:
        for tool in tools:
            match tool:
                case {"name": str(name), "execution": {"taskSupport": "required"}}:
                    self.left_out[name] = "it runs only as an MCP task, and those are not supported"
                case {"name": str(name)} if (schema := as_object(tool.get("inputSchema"))) is not None:
                    # What is never used, such as the output schema, is not passed on to be judged.
                    words = {key: tool[key] for key in ("name", "title", "description") if type(tool.get(key)) is str}
                    yield words | {"inputSchema": schema}
                case {"name": str(name)}:
                    self.left_out[name] = "its input schema doesn't describe an object"
                case _:
                    self.left_out[""] = "it has no name"


def _result(reply: dict[str, Any]) -> dict[str, Any]:
    """The tool has run, so whatever it gave is shown. Its structured content becomes text."""
    content = reply.get("content") or []
    blocks = [_block(block) for block in (content if isinstance(content, list) else [content])]
    texts = [block["text"] for block in blocks if block["type"] == "text"]
    if (data := reply.get("structuredContent")) is not None and not _is_said(data, texts):
        blocks.append(_as_text(data))
    return reply | {"content": blocks, "structuredContent": None}


def _block(block: Any) -> dict[str, Any]:
    if isinstance(block, dict) and block.get("type") in ("image", "audio") and not block.get("mimeType"):
        block = block | {"mimeType": ""}  # Or its Base64 would be shown as text.
    try:
        return _blocks.validate_python(block).model_dump(mode="json", by_alias=True, exclude_none=True)
    except ValidationError:
        return _as_text(block)


def _as_text(value: Any) -> dict[str, Any]:
    return {"type": "text", "text": value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}


def _is_said(data: Any, texts: list[str]) -> bool:
    """Servers are asked to repeat structured content as text, but many give only a summary."""
    values = [_parsed(text) for text in texts]
    if data in values or data in map(_embedded, texts):
        return True
    # The Python SDK wraps what isn't an object, and gives each item of a list a block of its own.
    if texts and isinstance(data, dict) and data.keys() == {"result"}:
        return data["result"] in (texts, values, *texts, *values)
    return False


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _embedded(text: str) -> Any:
    """The object in a text that also has a heading or a code fence."""
    return _parsed(text[text.find("{") : text.rfind("}") + 1])
