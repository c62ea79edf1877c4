"""Chat Completions, as the many compatible servers speak it."""

import re
from typing import Any

from endstop.models import findings, normalise
from endstop.models.adapter import ModelRequest, Stream
from endstop.models.assembler import Assembler, Json, Stop, tokens
from endstop.models.chat_calls import Drafts
from endstop.models.chat_messages import API, for_server, render
from endstop.models.lenient import loads
from endstop.models.openai_sdk import OPENAI_MODEL, OpenAIAdapter
from endstop.models.parts import Part
from endstop.models.strict import StrictTool
from endstop.records.data import clean
from endstop.records.findings import bounded_calls
from endstop.records.messages import Call
from endstop.records.models import Reply

STOPS: dict[str, Stop] = {
    **dict.fromkeys(("length", "max_tokens", "max_output_tokens", "model_length"), "truncated"),
    **dict.fromkeys(("content_filter", "refusal", "safety", "recitation", "prohibited_content"), "refused"),
    **dict.fromkeys(("malformed_function_call", "unexpected_tool_call"), "discarded"),
}
FAILURES = ("error", "abort", "cancelled", "network_error", "insufficient_system_resource")


class ChatAssembler(Assembler):
    api = API

    def __init__(self, request: ModelRequest, stream: Stream) -> None:
        super().__init__(request, stream)
        self.text: list[str] = []
        self.refusal = ""
        self.reasoning: dict[str, list[str]] = {}
        self.details: list[Json] = []
        self.drafts = Drafts(self.tools)
        self.annotations: list[Any] = []
        self.executed: list[Any] = []  # The tools that the server ran by itself.
        # Whether the text is known to be past any leading `<think>` block. Until then watchers see none of it.
        self.is_past_thinking = False
        self.held = ""
        # Some servers send the same reasoning in several fields, so only the first that has any is shown.
        self.reasoning_source = ""

    def fail(self, body: Any, status: int | None = None, headers: Any = None) -> None:
        if self.stop != "truncated" or not isinstance(body, dict):
            return super().fail(body, status, headers)
        # OpenRouter may follow the output limit with an error that says the same.
        return self.read_usage(body.get("usage") or {})

    def done(self) -> None:
        """Some servers give no finish reason. Usage at the end tells their whole reply from a broken one."""
        if self.stop is None and self.usage.output_tokens and all(each.is_whole for each in self.drafts.finished()):
            self.finish("stop", "")

    def show_thought(self, source: str, text: Any, passage: int = 0) -> None:
        if text and self.reasoning_source in ("", source):
            self.reasoning_source = source
            self.show_reasoning(passage, text)

    def show_answer(self, text: str) -> None:
        if not self.is_past_thinking:
            start = (held := self.held + text).lstrip()
            if "<think>".startswith(start):
                self.held = held[-100:]  # A server may send white space without end.
                return
            if start.startswith("<think>"):
                thought, closed, text = start.removeprefix("<think>").partition("</think>")
                # Only what may begin the block's end is held, and after that end only enough to find the first word.
                last = thought[thought.rfind("<") :]
                end = closed or (last if "</think>".startswith(last) else "")
                self.held, thought = "<think>" + end, thought if closed else thought.removesuffix(end)
                self.show_thought("tag", thought if self.reasoning_source else thought.lstrip())
                if not (text := text.lstrip()):
                    return
            else:
                text = held
            self.is_past_thinking = True
        self.show(text)

    def reply(self) -> Reply:
        if not self.is_past_thinking and "<think>" not in self.held:  # It only began like one.
            self.show(self.held)
        return super().reply()

    def read(self, event: Json) -> None:
        if event.get("object") == "error":
            self.fail(event)
        if usage := event.get("usage") or (event.get("x_groq") or {}).get("usage"):
            self.read_usage(usage)
        if "service_tier" in event:
            self.meter.note_tier(event)
        for choice in event.get("choices") or ():
            if choice.get("error"):
                self.fail(choice["error"])
            elif choice.get("delta") is not None:
                self.read_delta(choice["delta"])
            elif choice.get("message") and not (self.text or self.drafts.drafts):
                calls = [call | {"index": n} for n, call in enumerate(choice["message"].get("tool_calls") or ())]
                self.read_delta(choice["message"] | {"tool_calls": calls})
            if choice.get("finish_reason"):
                self.finish(choice["finish_reason"], choice.get("native_finish_reason") or "")

    def read_usage(self, usage: Json) -> None:
        self.meter.usage |= usage
        cache = usage.get("prompt_tokens_details") or {}
        prompt, completion = tokens(usage.get("prompt_tokens")), tokens(usage.get("completion_tokens"))
        if prompt:  # Gemini and xAI count thinking only in the total.
            completion = max(completion, tokens(usage.get("total_tokens")) - prompt)
        read = cache.get("cached_tokens") or usage.get("prompt_cache_hit_tokens") or usage.get("num_cached_tokens")
        self.count(prompt, completion, read, cache.get("cache_write_tokens"))

    def read_delta(self, delta: Json) -> None:
        self.read_reasoning(delta)
        if delta.get("annotations") or delta.get("executed_tools"):
            self.read_findings(delta)
        if isinstance(text := delta.get("content"), list):
            for part in text:  # Mistral's reasoning is a part of the content, with parts of its own.
                self.show_thought("content", text_of(part.get("thinking")))
            text = text_of(text)
        if text:
            self.show_answer(text)
            self.text.append(text)
            self.meter.written += len(text)
        self.refusal += delta.get("refusal") or ""
        if delta.get("function_call"):
            self.meter.written += self.drafts.add({"function": delta["function_call"]})
        calls = delta.get("tool_calls") or ()
        for piece in [calls] if isinstance(calls, dict) else calls:
            self.meter.written += (length := self.drafts.add(piece))
            if length:
                draft = self.drafts.at[piece.get("index")]
                self.show_arguments(id(draft), draft.name, draft.pieces[-1])

    def read_findings(self, delta: Json) -> None:
        for field, kept in (("annotations", self.annotations), ("executed_tools", self.executed)):
            if isinstance(delta.get(field), list):
                kept += delta[field]
        cited = list(findings.annotation_citations(self.annotations, 0))
        self.meter.provider_calls = bounded_calls(findings.of_chat(self.executed, cited))

    def read_reasoning(self, delta: Json) -> None:
        for detail in delta.get("reasoning_details") or ():
            self.read_detail(detail)
            self.show_thought("details", detail.get("text") or detail.get("summary"), len(self.details))
        thought = ""
        for field in ("reasoning_content", "reasoning"):
            if delta.get(field) and isinstance(delta[field], str):
                self.reasoning.setdefault(field, []).append(thought := delta[field])
                self.show_thought(field, thought)
        self.meter.written += len(thought)

    def read_detail(self, detail: Json) -> None:
        """OpenRouter streams a block of reasoning in pieces, and wants it back whole."""
        last = self.details[-1] if self.details else {}
        field = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(detail.get("type", ""))
        if field and not last.get("signature") and all(last.get(k) == detail.get(k) for k in ("type", "index")):
            text = (last.get(field) or "") + (detail.get(field) or "")
            last.update({key: value for key, value in detail.items() if value} | {field: text})
        else:
            self.details.append(dict(detail))

    def finish(self, reason: str, native_reason: str) -> None:
        # A gateway may report an ordinary ending with the model's own reason beside it, or after a colon.
        for word in re.findall(r"\w+", f"{reason} {native_reason}".lower()):
            if word in STOPS:
                self.stop, self.detail = STOPS[word], word
                return
        if reason.lower() in FAILURES:
            self.fail(f"The reply ended with the reason {reason!r}.")
        if self.refusal:
            self.stop, self.detail = "refused", self.refusal
        self.stop = self.stop or "done"

    def parts(self) -> list[Part]:
        text = without_thinking(clean("".join(self.text)))
        calls = [Part(self.call(d.id, d.name, d.arguments), d.fields) for d in self.drafts.finished()]
        if not calls and (tagged := self.tagged_calls(text)):
            text, calls = "", [Part(call, {}) for call in tagged]
        self.citations += findings.annotation_citations(self.annotations, len(text))
        kept: Json = {}
        if calls:  # Servers want reasoning back only with the calls that it led to.
            plain = {field: "".join(pieces) for field, pieces in list(self.reasoning.items())[:1]}
            kept = {"reasoning_details": self.details} if self.details else plain
        return [*([Part(None, kept)] if kept else []), Part(text, {}), *calls]

    def tagged_calls(self, text: str) -> list[Call]:
        """The calls of a reply that is only `<tool_call>` tags, which a server with no parser passes on."""
        *tags, rest = text.split("</tool_call>")
        calls = []
        for tag in tags:
            before, _, inside = tag.partition("<tool_call>")
            try:
                value = loads(inside)
                if before.strip() or rest.strip() or value["name"] not in self.tools:
                    return []
                calls.append(self.call("", value["name"], value["arguments"]))
            except (ValueError, TypeError, KeyError):
                return []
        return calls


def text_of(content: Any) -> str:
    if isinstance(content, list):
        return "".join(part["text"] for part in content if isinstance(part, dict) and part.get("type") == "text")
    return content if isinstance(content, str) else ""


def without_thinking(text: str) -> str:
    """A server with no parser for the model's reasoning leaves it at the start of the text, where it may be cut off."""
    if text.lstrip().startswith("<think>"):
        return text.partition("</think>")[2].lstrip()
    return text


class ChatAdapter(OpenAIAdapter):
    """Chat Completions, on `openai.AsyncOpenAI` or `openai.AsyncAzureOpenAI`.

    `client` may also be a function, sync or async, from the run's trusted context to such a client.

    Raises:
        ConfigError: `client` is neither a function nor an async client of that SDK.
    """

    path = "/chat/completions"
    assembler = ChatAssembler

    def body(self, request: ModelRequest) -> Json:
        limit = "max_completion_tokens" if OPENAI_MODEL.match(request.model) else "max_tokens"
        body: Json = {
            "model": request.model,
            "stream": True,
            "stream_options": {"include_usage": True},
            limit: request.settings.max_output_tokens,
            "reasoning_effort": request.settings.reasoning_effort,
            "messages": render(request),
        }
        if request.reply_schema:
            described = {"name": "reply", "strict": True, "schema": request.reply_schema}
            body["response_format"] = {"type": "json_schema", "json_schema": described}
        if request.tools:
            functions = [
                {
                    "name": tool.name,
                    "description": tool.description,
                    "parameters": normalise.parameters(tool.parameters),
                }
                | ({"strict": True} if isinstance(tool, StrictTool) else {})
                for tool in request.tools
            ]
            body["tools"] = [{"type": "function", "function": function} for function in functions]
            body["tool_choice"] = tool_choice(request)
        return body

    def adjusted(self, body: Json, client: Any) -> Json:
        if client.base_url.host.endswith("mistral.ai"):  # It may refuse this, and sends the usage anyway.
            body.pop("stream_options", None)
        if "gemini-" in body["model"]:
            for_gemini(body)
        return for_server(body, client)


def for_gemini(body: Json) -> None:
    """It takes no function whose name doesn't begin with a letter or `_`, and no title in `$defs`."""
    calls = [call for message in body["messages"] for call in message.get("tool_calls", ())]
    for holder in (*body.get("tools", ()), *calls, body.get("tool_choice")):
        if isinstance(holder, dict) and (function := holder.get("function")):
            holder["function"] = function = function | {"name": re.sub(r"\A(?=[\d-])", "_", function["name"])}
            if shared := function.get("parameters", {}).get("$defs"):
                untitled = {
                    name: {k: v for k, v in each.items() if k != "title"}
                    for name, each in shared.items()
                    if isinstance(each, dict)
                }
                function["parameters"] = function["parameters"] | {"$defs": shared | untitled}


def tool_choice(request: ModelRequest) -> Json | str | None:
    names = request.answer_with
    if names is not None and not names:
        return "none"
    # Of the other models, many that think answer a forced tool with a 400.
    if names is None or not (OPENAI_MODEL.match(request.model) or request.model.startswith("gemini-")):
        return None
    return {"type": "function", "function": {"name": names[0]}} if len(names) == 1 else "required"
