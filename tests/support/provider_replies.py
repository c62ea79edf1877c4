"""A step as each API sends it: whole, as a stream of events, or as an error."""

import json
from collections.abc import Iterator
from typing import Any

from tests.support import provider_search as search
from tests.support.provider_requests import Request
from tests.support.provider_rules import signature
from tests.support.provider_steps import HttpError, Step

Json = dict[str, Any]


def pieces(text: str, count: int = 2) -> list[str]:
    return [piece for n in range(count) if (piece := text[len(text) * n // count : len(text) * (n + 1) // count])]


class Format:
    """One reply. A stream is `content()` and then `ending()`, so that a fault can come between them."""

    id_prefix = "call"

    def __init__(self, request: Request, step: Step, serial: int) -> None:
        self.request, self.step, self.serial = request, step, serial
        ids = step.ids or [f"{self.id_prefix}_{serial:04}x{n}" for n in range(len(step.calls))]
        self.calls = [(id_, name, arguments) for id_, (name, arguments) in zip(ids, step.calls, strict=True)]
        written = len(step.text) + len(step.thinking or "") + sum(len(n) + len(a) for n, a in step.calls)
        self.input = request.size // 4 if step.input_tokens is None else step.input_tokens
        self.output = written // 4 + 1 if step.output_tokens is None else step.output_tokens

    @staticmethod
    def frame(event: Json | str) -> str:
        if isinstance(event, str):
            return f"data: {event}\n\n"
        return (f"event: {event['type']}\n" if "type" in event else "") + f"data: {json.dumps(event)}\n\n"

    def error(self, error: HttpError) -> Json:
        kind = "server_error" if error.status >= 500 else "invalid_request_error"
        return {"error": {"message": error.message, "type": kind, "param": None, "code": error.code}}

    def overflow(self) -> HttpError:
        return HttpError(400, "Your input exceeds the context window of this model.", "context_length_exceeded")


class Messages(Format):
    id_prefix = "toolu"

    def error(self, error: HttpError) -> Json:
        kinds = {401: "authentication_error", 403: "permission_error", 404: "not_found_error"}
        kinds |= {413: "request_too_large", 429: "rate_limit_error", 529: "overloaded_error"}
        kind = kinds.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
        details = {"details": {"error_code": error.code}} if error.code else {}
        return {"type": "error", "error": {"type": kind, "message": error.message, **details}}

    def overflow(self) -> HttpError:
        return HttpError(400, f"prompt is too long: {self.input} tokens > the maximum")

    def overload(self) -> Json:
        return self.error(HttpError(529, "Overloaded"))

    def blocks(self) -> Iterator[tuple[Json, list[Json]]]:
        """Each block as it starts, and its deltas."""
        if (thinking := self.step.thinking) is not None:
            deltas = [{"type": "thinking_delta", "thinking": piece} for piece in pieces(thinking)]
            deltas.append({"type": "signature_delta", "signature": signature(self.request, thinking)})
            yield {"type": "thinking", "thinking": "", "signature": ""}, deltas
        yield from search.search_blocks(self.request, self.step, self.serial)
        for text, citation in search.passages(self.step):
            cited = [{"type": "citations_delta", "citation": citation}] if citation else []
            yield (
                {"type": "text", "text": ""},
                [*cited, *({"type": "text_delta", "text": piece} for piece in pieces(text, self.step.chunks))],
            )
        for id_, name, arguments in self.calls:
            deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in pieces(arguments)]
            yield {"type": "tool_use", "id": id_, "name": name, "input": {}}, deltas

    def message(self, content: list[Json], stop: str | None) -> Json:
        read, written = self.step.cache_read_tokens, self.step.cache_write_tokens
        usage = {"input_tokens": self.input - read - written, "output_tokens": self.output if stop else 1}
        usage |= {"cache_read_input_tokens": read, "cache_creation_input_tokens": written}
        if stop and self.step.searches:
            billed = sum(not (each.error or each.is_open) for each in self.step.searches)
            usage["server_tool_use"] = {"web_search_requests": billed, "web_fetch_requests": 0}
        head = {
            "id": f"msg_{self.serial}",
            "type": "message",
            "role": "assistant",
            "model": self.request.model,
        }
        return head | {"content": content, "stop_reason": stop, "stop_sequence": None, "usage": usage}

    def stop(self) -> str:
        done = "tool_use" if self.calls else "end_turn"
        return {"done": done, "truncated": "max_tokens", "refused": "refusal", "paused": "pause_turn"}[self.step.stop]

    def whole(self) -> Json:
        content = []
        for block, deltas in self.blocks():
            for key in block.keys() & {"text", "thinking", "signature"}:
                block[key] = "".join(delta.get(key, "") for delta in deltas)
            if "input" in block:
                block["input"] = json.loads("".join(delta["partial_json"] for delta in deltas) or "{}")
            if citations := [delta["citation"] for delta in deltas if "citation" in delta]:
                block["citations"] = citations
            content.append(block)
        return self.message(content, self.stop())

    def content(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.message([], None)}
        for index, (block, deltas) in enumerate(self.blocks()):
            yield {"type": "content_block_start", "index": index, "content_block": block}
            yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
            yield {"type": "content_block_stop", "index": index}

    def ending(self) -> Iterator[Json]:
        usage = self.message([], self.stop())["usage"]
        yield {"type": "message_delta", "delta": {"stop_reason": self.stop()}, "usage": usage}
        yield {"type": "message_stop"}


class Responses(Format):
    def overload(self) -> Json:
        return {"type": "error", "code": "server_is_overloaded", "message": "Overloaded", "param": None}

    def items(self) -> Iterator[Json]:
        step, serial = self.step, self.serial
        if step.thinking is not None:
            sealed = f"sealed:{step.thinking}"
            is_asked = step.thinking and self.request.body.get("reasoning", {}).get("summary")
            summary = [{"type": "summary_text", "text": step.thinking}] if is_asked else []
            yield {"type": "reasoning", "id": f"rs_{serial}", "summary": summary, "encrypted_content": sealed}
        yield from search.search_items(self.request, step, serial)
        if step.text:
            part = {"type": "output_text", "text": step.text, "annotations": search.annotations(step)}
            part = {"type": "refusal", "refusal": step.text} if step.stop == "refused" else part
            item = {"type": "message", "id": f"msg_{serial}", "role": "assistant", "status": "completed"}
            phase = {"phase": "commentary" if self.calls else "final_answer"}
            yield item | {"content": [part]} | (phase if step.thinking is not None else {})
        for n, (id_, name, arguments) in enumerate(self.calls):
            item = {"type": "function_call", "id": f"fc_{serial}_{n}", "status": "completed"}
            yield item | {"call_id": id_, "name": name, "arguments": arguments}

    def head(self) -> Json:
        head = {
            "id": f"resp_{self.serial}",
            "object": "response",
            "created_at": 1,
            "model": self.request.model,
        }
        return head | {"status": "in_progress", "output": [], "error": None, "usage": None}

    def whole(self) -> Json:
        step, cut = self.step, self.step.stop == "truncated"
        cached = {"cached_tokens": step.cache_read_tokens, "cache_write_tokens": step.cache_write_tokens}
        return self.head() | {
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": list(self.items()),
            "usage": {
                "input_tokens": self.input,
                "input_tokens_details": cached,
                "output_tokens": self.output,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": self.input + self.output,
            },
        }

    def content(self) -> Iterator[Json]:
        yield {"type": "response.created", "response": self.head()}
        for index, item in enumerate(self.items()):
            place = {"output_index": index, "item_id": item["id"]}
            blank = {"content": [], "arguments": "", "encrypted_content": "", "summary": [], "status": "in_progress"}
            started = {key: blank.get(key, value) for key, value in item.items()}
            yield {"type": "response.output_item.added", "output_index": index, "item": started}
            for piece in pieces(self.step.thinking if item.get("summary") else ""):
                yield {"type": "response.reasoning_summary_text.delta", "summary_index": 0, "delta": piece, **place}
            for part in item.get("content", ()):
                for piece in pieces(self.step.text, self.step.chunks):
                    yield {
                        "type": f"response.{part['type']}.delta",
                        "content_index": 0,
                        "delta": piece,
                        **place,
                    }
            for piece in pieces(item.get("arguments", "")):
                yield {"type": "response.function_call_arguments.delta", "delta": piece, **place}
            yield {"type": "response.output_item.done", "output_index": index, "item": item}

    def ending(self) -> Iterator[Json]:
        response = self.whole()
        yield {"type": f"response.{response['status']}", "response": response}


class Chat(Format):
    def overload(self) -> Json:
        return self.error(HttpError(503, "Overloaded"))

    def head(self, kind: str) -> Json:
        return {"id": f"chatcmpl-{self.serial}", "object": kind, "created": 1, "model": self.request.model}

    def chunk(self, delta: Json, finish: str | None = None) -> Json:
        choice = {"index": 0, "delta": delta, "finish_reason": finish}
        return self.head("chat.completion.chunk") | {"choices": [choice]}

    def finish(self) -> str:
        return "length" if self.step.stop == "truncated" else "tool_calls" if self.calls else "stop"

    def text_field(self) -> str:
        return "refusal" if self.step.stop == "refused" else "content"

    def usage(self) -> Json:
        cached = {
            "cached_tokens": self.step.cache_read_tokens,
            "cache_write_tokens": self.step.cache_write_tokens,
        }
        counts = {"prompt_tokens": self.input, "completion_tokens": self.output}
        return counts | {"total_tokens": self.input + self.output, "prompt_tokens_details": cached}

    def whole(self) -> Json:
        message: Json = {"role": "assistant", "content": None, self.text_field(): self.step.text or None}
        if self.step.thinking:
            message["reasoning_content"] = self.step.thinking
        if self.step.cites:
            message["annotations"] = search.chat_annotations(self.step)
        if self.calls:
            message["tool_calls"] = [
                {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}
                for id_, name, arguments in self.calls
            ]
        choice = {"index": 0, "message": message, "finish_reason": self.finish()}
        return self.head("chat.completion") | {"choices": [choice], "usage": self.usage()}

    def content(self) -> Iterator[Json]:
        yield self.chunk({"role": "assistant", "content": ""})
        yield from (self.chunk({"reasoning_content": piece}) for piece in pieces(self.step.thinking or ""))
        yield from (self.chunk({self.text_field(): piece}) for piece in pieces(self.step.text, self.step.chunks))
        if self.step.cites:
            yield self.chunk({"annotations": search.chat_annotations(self.step)})
        for index, (id_, name, arguments) in enumerate(self.calls):
            start = {
                "index": index,
                "id": id_,
                "type": "function",
                "function": {"name": name, "arguments": ""},
            }
            yield self.chunk({"tool_calls": [start]})
            for piece in pieces(arguments):
                yield self.chunk({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})

    def ending(self) -> Iterator[Json | str]:
        yield self.chunk({}, self.finish())
        if self.request.body.get("stream_options", {}).get("include_usage"):
            yield self.head("chat.completion.chunk") | {"choices": [], "usage": self.usage()}
        yield "[DONE]"


FORMATS = {"messages": Messages, "responses": Responses, "chat": Chat}
