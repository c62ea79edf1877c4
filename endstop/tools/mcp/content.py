"""What a model is given of a tool's result: text, with the images and PDFs in their places."""

import base64
from collections.abc import Callable, Iterator
from urllib.parse import unquote

import mcp_types

from endstop.exceptions import ConfigError, EndstopError
from endstop.files.content import Content, joined
from endstop.files.file import File, ref_of
from endstop.records.data import clean
from endstop.records.files import PDF
from endstop.records.limits import FILE_LIMIT
from endstop.threads import Threads
from endstop.tools.secrets import without_keys

Redact = Callable[[str], str]

DECODING = Threads("endstop-mcp-files", most=32)

# What may be an image or a PDF. The bytes decide.
WORTH_A_LOOK = {"image/png", "image/jpeg", "image/jpg", "image/gif", "image/webp", PDF, "application/octet-stream", ""}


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
        file = _file(encoded, _name(uri, redact))
    except EndstopError as error:
        yield f"{_describe(block)} {error}"
    else:
        yield from (f"[resource {uri}]", file) if uri else (file,)


def _binary(block: mcp_types.ContentBlock) -> tuple[str, str] | None:
    """The URI, if any, and the Base64 of a block that may be a file."""
    match block:
        case mcp_types.ImageContent():
            uri, kind, encoded = "", block.mime_type, block.data
        case mcp_types.EmbeddedResource(resource=mcp_types.BlobResourceContents() as resource):
            uri, kind, encoded = resource.uri, resource.mime_type or "", resource.blob
        case _:
            return None
    return (uri, encoded) if kind.partition(";")[0].strip().lower() in WORTH_A_LOOK else None


def _file(encoded: str, name: str) -> File:
    """Raises `ConfigError` with the reason, if no model could be shown it."""
    encoded = "".join(encoded.split()).rstrip("=")
    if _size(encoded) > FILE_LIMIT:
        raise ConfigError(f"It is over the limit of {FILE_LIMIT:,} bytes.")
    try:
        data = base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
    except ValueError:
        raise ConfigError("Its data isn't valid Base64.") from None
    ref_of(file := File(data=data, name=name))
    return file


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
