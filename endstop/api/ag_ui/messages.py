"""What is taken from a client's messages: only what its user has just said."""

from collections.abc import Sequence

from ag_ui import core as ui

from endstop.api.ag_ui.body import LEFT_OUT, Malformed
from endstop.api.errors import RefusedError
from endstop.exceptions import ConfigError
from endstop.files.file import File, from_inline
from endstop.records.data import clean, digest
from endstop.records.files import InlineFile
from endstop.records.limits import LONGEST_KEY

ANSWER_AGAIN = "(Answer this again. What your tools have already done stands, so don't do it twice.)"


def unanswered(messages: Sequence[ui.Message]) -> list[ui.UserMessage]:
    """The user's messages after the last reply, oldest first. The conversation may have some of them already."""
    found: dict[str, ui.UserMessage] = {}
    for message in messages:
        if isinstance(message, ui.AssistantMessage):  # A tool's message is no reply, since the client may write one.
            found.clear()
        elif isinstance(message, ui.UserMessage):
            found.setdefault(message.id, message)
    return list(found.values())


def to_regenerate(request: ui.RunAgentInput) -> ui.UserMessage | None:
    """The user's last message, if the client wants a new reply to it in place of any that it has had."""
    props = request.forwarded_props
    if request.resume or not (isinstance(props, dict) and props.get("regenerate") is True):
        return None
    return next((each for each in reversed(request.messages) if isinstance(each, ui.UserMessage)), None)


def once_more(message: ui.UserMessage, run_id: str) -> ui.UserMessage:
    """A message that asks the same again. Its id comes from the run's, so that a repeated request sends it once."""
    content = _content(message)
    # A note would spoil the input of an agent that has an `input_schema`.
    is_object = any(isinstance(part, ui.TextPart) and part.text.lstrip().startswith("{") for part in content)
    note = [] if is_object else [ui.TextPart(text=ANSWER_AGAIN)]
    return message.model_copy(update={"id": f"again-{digest([message.id, run_id])}", "content": [*content, *note]})


def parts_of(message: ui.UserMessage) -> list[str | File]:
    """The message as a conversation's input. Raises `ConfigError`, or `RefusedError` if it is too large."""
    if not 0 < len(message.id) <= LONGEST_KEY:
        raise ConfigError(f"A message's id has at least one and at most {LONGEST_KEY} characters.")
    if isinstance(message, Malformed):
        raise ConfigError(f"Message {message.id!r} doesn't fit the protocol. {message.fault}")
    content = _content(message)
    if any(LEFT_OUT in (part.text if isinstance(part, ui.TextPart) else part.source.value) for part in content):
        raise RefusedError(413, f"Message {message.id!r} is too large for this server. Send less at a time.")
    parts = [clean(part.text) if isinstance(part, ui.TextPart) else _file(message.id, part) for part in content]
    if not any(isinstance(part, File) or part.strip() for part in parts):
        raise ConfigError(f"Message {message.id!r} is empty.")
    return parts


def _content(message: ui.UserMessage) -> Sequence[ui.ContentPart]:
    return [ui.TextPart(text=message.content)] if isinstance(message.content, str) else message.content


def _file(id: str, part: ui.ImagePart | ui.DocumentPart | ui.AudioPart | ui.VideoPart) -> File:
    if isinstance(part, ui.AudioPart | ui.VideoPart):
        raise ConfigError(f"Message {id!r} has {part.type}. Only text, pictures and documents are supported.")
    if not isinstance(part.source, ui.DataSource):
        raise ConfigError(
            f"Message {id!r} has a source of type {part.source.type!r}, which the server never fetches. "
            "Send the bytes, in a source of type 'data'."
        )
    name = part.metadata.get("filename") if isinstance(part.metadata, dict) else None
    uri = clean(f"data:{part.source.mime_type};base64,{part.source.value}")
    return from_inline(InlineFile(file=uri, name=clean(name) if isinstance(name, str) and name else part.type))
