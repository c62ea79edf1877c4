"""What is taken from a client's messages: only what its user has just said."""

from collections.abc import Sequence

from ag_ui import core as ui

from endstop.exceptions import ConfigError
from endstop.files.file import File, from_inline
from endstop.records.data import clean
from endstop.records.files import InlineFile


def unanswered(messages: Sequence[ui.Message]) -> list[ui.UserMessage]:
    """The user's messages after the last reply, oldest first. The conversation may have some of them already."""
    found: dict[str, ui.UserMessage] = {}
    for message in messages:
        if isinstance(message, ui.AssistantMessage | ui.ToolMessage):
            found.clear()
        elif isinstance(message, ui.UserMessage):
            found.setdefault(message.id, message)
    return list(found.values())


def parts_of(message: ui.UserMessage) -> list[str | File]:
    """The message as a conversation's input, or a `ConfigError`."""
    content = [ui.TextPart(text=message.content)] if isinstance(message.content, str) else message.content
    parts = [clean(part.text) if isinstance(part, ui.TextPart) else _file(message.id, part) for part in content]
    if not any(isinstance(part, File) or part.strip() for part in parts):
        raise ConfigError(f"Message {message.id!r} is empty.")
    return parts


def _file(id: str, part: ui.ImagePart | ui.DocumentPart | ui.AudioPart | ui.VideoPart) -> File:
    if isinstance(part, ui.AudioPart | ui.VideoPart):
        raise ConfigError(f"Message {id!r} has {part.type}. Only text, images and PDFs are supported.")
    if not isinstance(part.source, ui.DataSource):
        raise ConfigError(
            f"Message {id!r} has a source of type {part.source.type!r}, which the server never fetches. "
            "Send the bytes, in a source of type 'data'."
        )
    name = part.metadata.get("filename") if isinstance(part.metadata, dict) else None
    uri = clean(f"data:{part.source.mime_type};base64,{part.source.value}")
    return from_inline(InlineFile(file=uri, name=clean(name) if isinstance(name, str) and name else part.type))
