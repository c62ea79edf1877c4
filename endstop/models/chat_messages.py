"""A transcript as the messages of a Chat Completions request."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from endstop.models import attachments, normalise
from endstop.models.adapter import ModelRequest
from endstop.models.assembler import Json
from endstop.models.openai_sdk import OPENAI_MODEL
from endstop.models.parts import is_stale, unpack
from endstop.records.files import PDF, FileRef
from endstop.records.messages import Call, Message, ToolResult, Turn, UserMessage

API = "chat"


MISTRAL = re.compile(r"(mi[sx]|magis|minis|code?s|devs|pix)tral", re.IGNORECASE)
# Kimi reads its own ids, such as "functions.search:0", so they are kept as they came.
ANY_ID, OPENAI_ID, MISTRAL_ID = (
    re.compile(r"[!-~]{1,64}"),
    re.compile(r"[!-~]{1,40}"),
    re.compile(r"[a-zA-Z0-9]{9}"),
)
# A gateway puts its own prefix before these, and takes files as OpenAI does.
GOOGLE_NAMES = ("gemini-", "models/gemini-")
# What Gemini takes in place of a signature, on a call that another model made.
UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}


def render(request: ModelRequest) -> list[Json]:
    """Neighbouring user messages share one, since many chat templates insist that roles alternate."""
    model, mistral = request.model, MISTRAL.search(request.model)
    ids = normalise.CallIds(MISTRAL_ID if mistral else OPENAI_ID if OPENAI_MODEL.match(model) else ANY_ID)
    rendered: list[Json] = [{"role": "system", "content": request.system}] if request.system.strip() else []
    for message in with_files_after_results(normalise.conversation(request)):
        last = rendered[-1] if rendered else {}
        match message:
            case ToolResult():
                rendered.append({"role": "tool", "tool_call_id": ids.of(message), "content": message.text})
            case Turn() if message.calls or message.text.strip():
                rendered.append(assistant(message, model, ids))
            case UserMessage() if last.get("role") == "user":
                last["content"] = text_parts(last["content"]) + text_parts(user_content(message, request))
            case UserMessage():
                if mistral and last.get("role") == "tool":  # It lets only the model speak after a result.
                    rendered.append({"role": "assistant", "content": "I have the results."})
                rendered.append({"role": "user", "content": user_content(message, request)})
    return rendered


def with_files_after_results(messages: Sequence[Message]) -> Iterator[Message]:
    """A result is only text here, so the files of a turn's results follow them in a message of the user's."""
    for _, group in groupby(messages, type):
        yield from (neighbours := list(group))
        if files := tuple(file for each in neighbours if isinstance(each, ToolResult) for file in each.files):
            yield UserMessage(origin="runner", text="The files in those results:", files=files)


def user_content(message: UserMessage, request: ModelRequest) -> str | list[Json]:
    def of_file(file: FileRef) -> Json:
        uri = attachments.data_uri(file, request.files[file.id])
        if file.media_type == PDF:
            return {"type": "file", "file": {"filename": attachments.pdf_name(file), "file_data": uri}}
        return {"type": "image_url", "image_url": {"url": uri}}

    text = normalise.user_text(message)
    return attachments.parts(text, message.files, "text", of_file) if message.files else text


def for_server(body: Json, client: object) -> Json:
    """Google's own servers refuse a part of the type "file", and read the same PDF if it is sent as a picture is."""
    if body["model"].startswith(GOOGLE_NAMES) or attachments.host_of(client).endswith(".googleapis.com"):
        for message in body["messages"]:
            if isinstance(content := message.get("content"), list):
                message["content"] = [
                    {"type": "image_url", "image_url": {"url": part["file"]["file_data"]}}
                    if part.get("type") == "file"
                    else part
                    for part in content
                ]
    return body


def text_parts(content: str | list[Json]) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def assistant(turn: Turn, model: str, ids: normalise.CallIds) -> Json:
    message: Json = {"role": "assistant", "content": turn.text if turn.text.strip() else None}
    calls: list[dict[str, Any]] = []
    for content, fields in unpack(turn, API, model):
        if isinstance(content, Call):
            function = {"name": normalise.call_name(content), "arguments": normalise.argument_text(content)}
            calls.append({"id": ids.assign(content), "type": "function", "function": function, **fields})
        elif content is None:
            message |= fields
    if is_stale(turn) and "claude" in model:
        message.pop("reasoning_details", None)
    if calls:
        message["tool_calls"] = calls
        # These two refuse a call that has no reasoning, as one by another model hasn't.
        if model.startswith("gemini-"):
            calls[0].setdefault("extra_content", UNSIGNED)
        elif model.startswith(("deepseek-", "kimi-")) and "reasoning" not in message:
            message.setdefault("reasoning_content", " ")
    return message
