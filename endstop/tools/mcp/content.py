"""What a model is given of a tool's result: text, with its pictures and documents in their places."""

import base64
import re
from collections.abc import Callable, Iterator
from urllib.parse import unquote

import mcp_types

from endstop.exceptions import ConfigError, EndstopError
from endstop.files.content import Content, joined, opened
from endstop.files.file import File
from endstop.records.data import clean
from endstop.records.limits import FILE_LIMIT
from endstop.threads import Threads
from endstop.tools.secrets import without_keys

Redact = Callable[[str], str]

DECODING = Threads("endstop-mcp-files", most=32)

# The bytes decide what any other block is.
NEVER_SHOWN = re.compile(r"\s*(audio/|video/|image/svg|application/(x-)?(g?zip|tar)\b)", re.IGNORECASE)


def text_of(result: mcp_types.CallToolResult) -> str:
    """With a note in place of each file."""
    return "\n".join(filter(None, map(_describe, result.content)))


async def content_of(result: mcp_types.CallToolResult, redact: Redact) -> str | Content:
    if not any(map(_binary, result.content)):
        return redact(text_of(result))
    # Checking a file takes a while, and every session shares this event loop.
    parts = await DECODING.run(lambda: [part for block in result.content for part in _parts(block, redact) if part])
    content = joined(parts)
    text = clean(redact(content.text))
    return Content(text, content.files) if content.files else text


def _parts(block: mcp_types.ContentBlock, redact: Redact) -> Iterator[str | File]:
    if not (binary := _binary(block)):
        yield _describe(block)
        return
    uri, encoded = binary
    try:
        # A document is opened here, so that this server's secrets are taken out of its text too.
        shown = opened(_file(encoded, _name(uri, redact)))
        if isinstance(block, mcp_types.ImageContent) and not any(isinstance(part, File) for part in shown):
            raise ConfigError("The file is no picture.")
    except EndstopError as error:
        yield f"{_describe(block)} {error}"
    else:
        yield from (f"[resource {uri}]", *shown) if uri else shown


def _binary(block: mcp_types.ContentBlock) -> tuple[str, str] | None:
    """The URI, if any, and the Base64 of a block that may be a file."""
    match block:
        case mcp_types.ImageContent():
            uri, kind, encoded = "", block.mime_type, block.data
        case mcp_types.EmbeddedResource(resource=mcp_types.BlobResourceContents() as resource):
            uri, kind, encoded = resource.uri, resource.mime_type or "", resource.blob
        case _:
            return None
    return None if NEVER_SHOWN.match(kind) else (uri, encoded)


def _file(encoded: str, name: str) -> File:
    encoded = "".join(encoded.split()).rstrip("=")
    if _size(encoded) > FILE_LIMIT:
        raise ConfigError(f"It is over the limit of {FILE_LIMIT:,} bytes.")
    try:
        data = base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
    except ValueError:
        raise ConfigError("Its data isn't valid Base64.") from None
    return File(data=data, name=name)


def _name(uri: str, redact: Redact) -> str:
    """Secrets go before the URI is cut up, since a piece of one would no longer be recognised."""
    safe = without_keys(redact(unquote(without_keys(redact(uri)))))
    return safe.partition("?")[0].rstrip("/").rpartition("/")[2]


def _describe(block: mcp_types.ContentBlock) -> str:
    match block:
        case mcp_types.TextContent():
            return block.text
        case mcp_types.ImageContent() | mcp_types.AudioContent():
            return _not_shown(block.type, block.mime_type, block.data)
        case mcp_types.ResourceLink():
            return f"[link to {block.name}: {block.uri}]"
        case mcp_types.EmbeddedResource(resource=resource):
            if isinstance(resource, mcp_types.TextResourceContents):
                return f"[resource {resource.uri}]\n{resource.text}"
            return _not_shown(f"resource {resource.uri}", resource.mime_type, resource.blob)


def _not_shown(what: str, mime_type: str | None, encoded: str) -> str:
    return f"[{what}, not shown: {mime_type or 'unknown type'}, {_size(encoded)} bytes]"


def _size(encoded: str) -> int:
    return len(encoded.rstrip("=")) * 3 // 4
