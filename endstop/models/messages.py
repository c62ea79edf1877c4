"""Anthropic's Messages API."""

import re
from collections.abc import Iterator
from typing import Any

from anthropic import AsyncAnthropic, AsyncAnthropicBedrock, AsyncStream, DefaultAsyncHttpxClient, omit

from endstop.models import attachments, normalise
from endstop.models.adapter import ModelRequest
from endstop.models.assembler import Json
from endstop.models.connection import model_client_options
from endstop.models.endpoints import Access
from endstop.models.messages_replies import API, THINKING, MessagesAssembler, is_thinking
from endstop.models.parts import is_stale, unpack
from endstop.models.sdk import SdkAdapter, ambient_headers
from endstop.models.searching import extra_tools
from endstop.models.strict import StrictTool
from endstop.records.files import PDF, FileRef
from endstop.records.findings import WEB_SEARCH
from endstop.records.messages import Call, Message, ToolResult, Turn, UserMessage
from endstop.records.spec import USE_TOOL

# The API wants a limit, and thinking spends it. Every current model allows this much.
MAX_TOKENS = 32_000
# Later models think by default, and a forced tool is then refused or silences the thinking.
FORCEABLE = re.compile(r"claude-(3|(opus|sonnet|haiku)-4)")
THINKS_ON_REQUEST = re.compile(r"claude-(opus|sonnet)-4-[6-9]")
THINKS_BY_DEFAULT = re.compile(r"claude-(opus|sonnet|haiku|fable|mythos)-[5-9]\b")
# Bedrock serves the earlier ones by an older version of the API.
NEW_ON_BEDROCK = re.compile(r"claude-[a-z]+-(4-[7-9]\b|[5-9]\b)")

# Every model and every cloud that searches has this version. Later ones add only the filtering of results by code.
SEARCH_TOOL: Json = {"type": "web_search_20250305", "name": WEB_SEARCH}
# The first deferred tool in a request changes the provider's own prompt. So this one, which no model is ever shown,
# is there before any has been found. Its name is one that an agent with deferred tools can't use.
NEVER_FOUND: Json = {"name": USE_TOOL, "input_schema": {"type": "object", "properties": {}}, "defer_loading": True}


class MessagesAdapter(SdkAdapter[Any]):
    """Messages, on `anthropic.AsyncAnthropic` or one of its cloud variants.

    `client` may also be a function, sync or async, from the run's trusted context to such a client.

    Raises:
        ConfigError: `client` is neither a function nor an async client of that SDK.
    """

    path = "/v1/messages"
    assembler = MessagesAssembler
    stream_class = AsyncStream[object]
    signs_prefix = True
    can_search = True
    file_limits = attachments.ANTHROPIC
    _takes_added_tools = re.compile(r"claude-[a-z]+-(4-[5-9]|[5-9])\b")

    @classmethod
    def open_client(cls, access: Access, *, official: bool) -> AsyncAnthropic:
        headers: Json = {}
        if not official:  # The SDK sends a bearer token, but many compatible servers read only `x-api-key`.
            headers = dict.fromkeys(ambient_headers("ANTHROPIC_CUSTOM_HEADERS"), omit)
            headers |= {"Authorization": f"Bearer {access.key}", "X-Api-Key": access.key}
        http = DefaultAsyncHttpxClient(**model_client_options(access.base_url))
        return AsyncAnthropic(base_url=access.base_url, api_key=access.key, default_headers=headers, http_client=http)

    def adopt(self, client: Any) -> Any:
        # The SDK's own span carries usage too, which would be counted twice.
        return super().adopt(client).with_options(open_telemetry=False)

    def adjusted(self, body: Json, client: Any) -> Json:
        if isinstance(client, AsyncAnthropicBedrock) and not NEW_ON_BEDROCK.search(body["model"]):
            body.setdefault("anthropic_version", "bedrock-2023-05-31")
        return body

    def fields_for_reasoning(self, request: ModelRequest) -> Json:
        """The newer models send their thinking blank unless they are asked. Only adaptive thinking needs that."""
        settings, own = request.settings, request.settings.extra.get("thinking", {})
        if not isinstance(own, dict) or "display" in own:
            return {}
        is_on = THINKS_BY_DEFAULT.search(request.model) or (
            settings.reasoning_effort and THINKS_ON_REQUEST.search(request.model)
        )
        if own.get("type", "adaptive" if is_on else "disabled") != "adaptive":
            return {}
        return {"thinking": own | {"type": "adaptive", "display": "summarized"}}

    def body(self, request: ModelRequest) -> Json:
        settings = request.settings
        body: Json = {
            "model": request.model,
            "max_tokens": settings.max_output_tokens or MAX_TOKENS,
            "stream": True,
            "messages": render(request),
        }
        if request.system.strip():
            body["system"] = [{"type": "text", "text": request.system}]
        if settings.reasoning_effort:
            body["output_config"] = {"effort": settings.reasoning_effort}
            if THINKS_ON_REQUEST.search(request.model):
                body["thinking"] = {"type": "adaptive"}
        if request.reply_schema:
            body.setdefault("output_config", {})["format"] = {"type": "json_schema", "schema": request.reply_schema}
        if request.tools:
            body["tools"] = [
                {
                    "name": tool.name,
                    "description": tool.description,
                    "input_schema": normalise.parameters(tool.parameters),
                }
                | ({"strict": True} if isinstance(tool, StrictTool) else {})
                | ({"defer_loading": True} if tool.name in request.deferred else {})
                for tool in request.tools
            ] + ([NEVER_FOUND] if request.deferred else [])
        if search := request.web_search:
            domains = {"allowed_domains": list(search.allowed_domains)} if search.allowed_domains else {}
            body.setdefault("tools", []).append(SEARCH_TOOL | {"max_uses": search.max_uses} | domains)
        if "tools" in body or extra_tools(request):
            body["tool_choice"] = tool_choice(request, thinks="thinking" in body or "thinking" in settings.extra)
        body["container"] = open_container(request)
        return body


def open_container(request: ModelRequest) -> str | None:
    """Code that the provider has yet to finish goes on only in the container in which it began."""
    last = next((each for each in reversed(request.messages) if isinstance(each, Turn)), Turn())
    return next((call.container for call in last.provider_calls if call.container), None)


def tool_choice(request: ModelRequest, *, thinks: bool) -> Json | None:
    names = request.answer_with
    if names is not None and not names:
        return {"type": "none"}
    if names is None or thinks or not FORCEABLE.search(request.model):
        return None
    return {"type": "tool", "name": names[0]} if len(names) == 1 else {"type": "any"}


def render(request: ModelRequest) -> list[Json]:
    """Results travel as the user's blocks, and neighbours of one role share a message."""
    rendered: list[Json] = []
    ids = normalise.CallIds()
    for message in normalise.conversation(request):
        role = "assistant" if message.role == "assistant" else "user"
        content = blocks(message, request, ids)
        if rendered and rendered[-1]["role"] == role:
            rendered[-1]["content"] += content
        elif content:
            rendered.append({"role": role, "content": content})
    return rendered


def blocks(message: Message, request: ModelRequest, ids: normalise.CallIds) -> list[Json]:
    def of_file(file: FileRef) -> Json:
        source = {"type": "base64", "media_type": file.media_type, "data": request.files[file.id]}
        return {"type": "document" if file.media_type == PDF else "image", "source": source}

    match message:
        case ToolResult() if message.found and request.deferred:  # The API takes no text beside references.
            references = [{"type": "tool_reference", "tool_name": name} for name in message.found]
            return [{"type": "tool_result", "tool_use_id": ids.of(message), "content": references}]
        case ToolResult():
            shown = attachments.parts(message.text, message.files, "text", of_file) if message.files else message.text
            result: Json = {"type": "tool_result", "tool_use_id": ids.of(message), "content": shown}
            return [result if message.status == "ok" else result | {"is_error": True}]
        case Turn():
            content = list(turn_blocks(message, request.model, ids))
            while content and content[-1]["type"] in THINKING:  # A message may not end in thinking.
                content.pop()
            return content
        case UserMessage():
            return attachments.parts(normalise.user_text(message), message.files, "text", of_file)


def turn_blocks(turn: Turn, model: str, ids: normalise.CallIds) -> Iterator[Json]:
    follows_thinking = follows_blank = False
    for part in unpack(turn, API, model, blanks=True):
        content, fields = part
        if isinstance(content, str) and not content.strip():
            follows_blank = True
            continue
        # Blank text is refused, and so are two signed blocks that have lost what stood between them.
        if follows_thinking and follows_blank and is_thinking(part) and not is_stale(turn):
            yield {"type": "text", "text": normalise.NOTHING}
        follows_thinking, follows_blank = is_thinking(part), False
        if isinstance(content, str):
            yield {"type": "text", "text": content} | fields
        elif isinstance(content, Call):
            name, arguments = normalise.call_name(content), normalise.argument_object(content)
            yield {"type": "tool_use", "id": ids.assign(content), "name": name, "input": arguments}
        elif not (is_stale(turn) and fields["type"] in THINKING):
            yield fields
