"""OpenAI's Responses API, with nothing stored at the provider."""

import re
from collections.abc import Collection, Iterator, Sequence

from endstop.models import attachments, normalise
from endstop.models.adapter import ModelRequest
from endstop.models.assembler import Json
from endstop.models.openai_sdk import OPENAI_MODEL, OpenAIAdapter
from endstop.models.parts import is_stale, unpack
from endstop.models.responses_replies import API, GAP, ResponsesAssembler
from endstop.models.searching import extra_tools
from endstop.models.strict import StrictTool
from endstop.records.files import PDF, FileRef
from endstop.records.messages import Call, ToolResult, Turn, UserMessage
from endstop.records.models import ToolSchema

REASONS = re.compile(r"(gpt-[5-9]|o[3-9])(?!.*-chat)")


class ResponsesAdapter(OpenAIAdapter):
    """Responses, on `openai.AsyncOpenAI` or `openai.AsyncAzureOpenAI`.

    `client` may also be a function, sync or async, from the run's trusted context to such a client.

    Raises:
        ConfigError: `client` is neither a function nor an async client of that SDK.
    """

    path = "/responses"
    assembler = ResponsesAssembler
    _takes_added_tools = re.compile(r"gpt-(5\.([4-9]|\d\d)|[6-9])(?!.*nano)")
    can_search = True

    def fields_for_reasoning(self, request: ModelRequest) -> Json:
        """A summary is all that OpenAI shows of a model's reasoning."""
        settings, own = request.settings, request.settings.extra.get("reasoning", {})
        if not isinstance(own, dict) or own.keys() & {"summary", "generate_summary"}:
            return {}
        if not REASONS.match(request.model) or own.get("effort", settings.reasoning_effort) == "none":
            return {}
        return {"reasoning": own | {"summary": "auto"}}

    def body(self, request: ModelRequest) -> Json:
        effort = request.settings.reasoning_effort
        body: Json = {
            "model": request.model,
            "stream": True,
            "store": False,
            "max_output_tokens": request.settings.max_output_tokens,
            "reasoning": {"effort": effort} if effort else None,
            "input": list(render(request)),
        }
        if request.reply_schema:
            body["text"] = {
                "format": {"type": "json_schema", "name": "reply", "strict": True, "schema": request.reply_schema}
            }
        if request.tools:
            body["tools"] = [definition(tool) for tool in request.tools if tool.name not in request.deferred]
        if search := request.web_search:
            domains = {"filters": {"allowed_domains": list(search.allowed_domains)}} if search.allowed_domains else {}
            body.setdefault("tools", []).append({"type": "web_search"} | domains)
            body |= {"max_tool_calls": search.max_uses, "include": ["web_search_call.action.sources"]}
        if "tools" in body or extra_tools(request):
            body["tool_choice"] = tool_choice(request)
        return body


def definition(tool: ToolSchema) -> Json:
    """Strict is the default, and would make every optional parameter required."""
    named = {"type": "function", "name": tool.name, "description": tool.description}
    return named | {"strict": isinstance(tool, StrictTool), "parameters": normalise.parameters(tool.parameters)}


def tool_choice(request: ModelRequest) -> Json | str | None:
    names = request.answer_with
    if names is not None and not names:
        return "none"
    if names is None or not OPENAI_MODEL.match(request.model):
        return None
    allowed = [{"type": "function", "name": name} for name in names]
    return allowed[0] if len(allowed) == 1 else {"type": "allowed_tools", "mode": "required", "tools": allowed}


def render(request: ModelRequest) -> Iterator[Json]:
    def of_file(file: FileRef) -> Json:
        uri = attachments.data_uri(file, request.files[file.id])
        if file.media_type == PDF:
            return {"type": "input_file", "filename": attachments.pdf_name(file), "file_data": uri}
        return {"type": "input_image", "image_url": uri, "detail": "auto"}

    def shown(text: str, files: Sequence[FileRef]) -> str | list[Json]:
        return attachments.parts(text, files, "input_text", of_file) if files else text

    if request.system.strip():  # Some models leave `instructions` out of the cached prefix.
        yield {"role": "system", "content": request.system}
    ids = normalise.CallIds()
    found: list[str] = []
    for message in (*normalise.conversation(request), None):
        if isinstance(message, ToolResult):
            found += message.found if request.deferred else ()
        elif found:  # Found tools follow the last result of their round.
            tools = [definition(tool) for tool in request.tools if tool.name in found]
            yield {"type": "additional_tools", "role": "developer", "tools": tools}
            found = []
        match message:
            case ToolResult():
                yield {
                    "type": "function_call_output",
                    "call_id": ids.of(message),
                    "output": shown(message.text, message.files),
                }
            case Turn():
                yield from turn_items(message, request.model, ids, request.deferred)
            case UserMessage():
                yield {"role": "user", "content": shown(normalise.user_text(message), message.files)}


def turn_items(turn: Turn, model: str, ids: normalise.CallIds, deferred: Collection[str]) -> Iterator[Json]:
    parts = unpack(turn, API, model)
    while parts and parts[-1].content is None:  # Reasoning that led to nothing is refused.
        parts.pop()
    for content, fields in parts:
        if isinstance(content, Call):
            call = {"type": "function_call", "call_id": ids.assign(content), "name": normalise.call_name(content)}
            if content.name in deferred:  # The API puts each added tool in a namespace of the same name.
                call["namespace"] = content.name
            yield call | {"arguments": normalise.argument_text(content)} | fields
        elif isinstance(content, str):
            annotations = fields.pop("annotations", [])
            text = {"type": "output_text", "text": content.removeprefix(GAP), "annotations": annotations}
            yield {"type": "message", "role": "assistant", "status": "completed", "content": [text]} | fields
        elif not (is_stale(turn) and "signature" in fields):  # Only a gateway to Claude signs the prefix.
            yield fields
