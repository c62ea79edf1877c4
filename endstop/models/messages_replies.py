"""Putting a reply of Anthropic's Messages API together from its events."""

from contextlib import suppress
from typing import Any

from endstop.models import findings
from endstop.models.adapter import ModelRequest, Stream
from endstop.models.assembler import Assembler, Json, Stop, tokens
from endstop.models.lenient import loads
from endstop.models.parts import EMPTY, Part
from endstop.records.data import clean
from endstop.records.findings import WEB_SEARCH, bounded_calls
from endstop.records.messages import Turn
from endstop.records.models import Reply

API = "messages"
THINKING = ("thinking", "redacted_thinking")
STOPS: dict[str, Stop] = {
    "max_tokens": "truncated",
    "model_context_window_exceeded": "truncated",
    "refusal": "refused",
    "pause_turn": "paused",
    "compaction": "paused",
    "server_timeout": "paused",
    "schema_enforcement_failed": "discarded",
}
# The field of each kind of delta, which adds to the block's field of the same name.
DELTA_FIELDS = ("text", "thinking", "signature", "partial_json", "content")


class MessagesAssembler(Assembler):
    api = API

    def __init__(self, request: ModelRequest, stream: Stream) -> None:
        super().__init__(request, stream)
        self.blocks: list[tuple[Json, dict[str, list[str]]]] = []  # Each as it started, and its deltas.
        self.deltas_at: dict[Any, dict[str, list[str]]] = {}
        self.names_at: dict[Any, str | None] = {}
        self.blocks_at: dict[Any, Json] = {}
        self.container = ""
        self.first_input = 0  # The request's own tokens, before the provider's tools add to them.

    def read(self, event: Json) -> None:
        match event.get("type"):
            case "content_block_delta":
                self.extend(event.get("index"), event["delta"])
            case "content_block_start":
                self.start(event.get("index"), event["content_block"])
            case "message_start":
                self.read_message(event["message"])
                self.first_input = self.usage.input_tokens
            case "message":
                self.read_message(event)
            case "message_delta":
                self.read_state(event.get("delta") or {}, event.get("usage"))
            case "message_stop":
                self.ended = True

    def read_message(self, message: Json) -> None:
        for index, block in enumerate(message.get("content") or ()):
            self.start(index, block)
        self.read_state(message, message.get("usage"))

    def start(self, index: Any, block: Json) -> None:
        self.deltas_at[index], self.names_at[index] = {}, block.get("name")
        self.blocks_at[index] = block = dict(block)
        self.blocks.append((block, self.deltas_at[index]))
        if block["type"] == "text":
            self.show(block.get("text") or "")
        elif block["type"] in findings.USE_BLOCKS or findings.is_result_block(block):
            self.meter.found += len(repr(block))
            self.note_provider_calls()
        self.show_reasoning(len(self.blocks), block.get("thinking"))

    def extend(self, index: Any, delta: Json) -> None:
        if index not in self.deltas_at and "text" in delta:
            self.start(index, {"type": "text"})
        if delta.get("citation"):
            block = self.blocks_at[index]
            block["citations"] = [*(block.get("citations") or ()), delta["citation"]]
        for field in DELTA_FIELDS:
            if delta.get(field):
                self.deltas_at[index].setdefault(field, []).append(delta[field])
                self.meter.written += 0 if field == "signature" else len(delta[field])
        self.show(delta.get("text") or "")
        if "thinking" in delta:
            self.show_reasoning(len(self.blocks), delta["thinking"])
        if delta.get("partial_json") and self.blocks_at[index]["type"] not in findings.USE_BLOCKS:
            self.show_arguments(index, self.names_at.get(index), delta["partial_json"])

    def read_state(self, state: Json, usage: Json | None) -> None:
        if reason := state.get("stop_reason"):
            self.stop = STOPS.get(reason, "done")
            details = state.get("stop_details") or {}
            self.detail = "" if self.stop == "done" else details.get("explanation") or reason
        if isinstance(container := state.get("container"), dict):
            self.container = str(container.get("id") or "")
        if usage:
            self.meter.usage |= {name: value for name, value in usage.items() if value}
            self.meter.note_tier(usage)
            totals = [*map(sum, zip(*map(counts, self.meter.iterations), strict=True))] or [0] * 4
            self.count(*map(max, counts(self.meter.usage), totals))
        if self.stop:
            self.note_provider_calls()

    def note_provider_calls(self) -> None:
        earlier = next((each for each in reversed(self.request.messages) if isinstance(each, Turn)), Turn())
        blocks = (whole(*each) for each in self.blocks if each[0]["type"] not in ("text", "tool_use", *THINKING))
        calls = findings.of_blocks(blocks, earlier.provider_calls)
        self.meter.provider_calls = bounded_calls(
            call.model_copy(update={"container": self.container}) if call.status == "unfinished" else call
            for call in calls
        )
        # A search that fails is free, and one that a reply leaves open is billed with the next.
        billed = ("ok",) if self.stop else ("ok", "unfinished")
        seen = sum(call.tool == WEB_SEARCH and call.status in billed for call in calls)
        told = self.meter.usage.get("server_tool_use")
        self.count_searches(tokens(told.get("web_search_requests")) if self.stop and isinstance(told, dict) else seen)

    def reply(self) -> Reply:
        reply = super().reply()
        sampled = [each for each in self.meter.iterations if each.get("type") in ("message", "fallback_message")]
        # The total then says what was billed, and no longer how much of the window the request took.
        own = counts(sampled[0])[0] if sampled else self.first_input if reply.turn.provider_calls else 0
        return reply.model_copy(update={"request_tokens": own}) if own else reply

    def parts(self) -> list[Part]:
        parts: list[Part] = []
        length, is_complete = 0, self.stop in ("done", "paused")
        turns = [each for each in self.request.messages if isinstance(each, Turn)]
        calls = [*(call for turn in turns for call in turn.provider_calls), *self.meter.provider_calls]
        urls = {source.title: source.url for call in calls for source in call.sources if source.title}
        for start, deltas in self.blocks:
            block = joined(start, deltas)
            arguments = block.pop("partial_json", None)
            if block["type"] == "text":
                text = clean(block.get("text") or "")
                self.citations += findings.block_citations(block, length, length + len(text), urls)
                length += len(text)
                fields = {"citations": block["citations"]} if block.get("citations") and is_complete else {}
                parts.append(EMPTY if not text and parts and is_thinking(parts[-1]) else Part(text, fields))
            elif block["type"] == "tool_use":
                parts.append(Part(self.call(block.get("id"), block.get("name"), arguments or block.get("input")), {}))
            elif block["type"] in THINKING:
                # Thinking that was cut off has no signature, and would be refused.
                parts += [Part(None, block)] if block.get("signature") or block.get("data") else []
            elif is_complete:  # Such as the use of a tool that the provider runs.
                parts.append(Part(None, whole(start, deltas)))
        return parts


def joined(start: Json, deltas: dict[str, list[str]]) -> Json:
    return start | {field: (start.get(field) or "") + "".join(more) for field, more in deltas.items()}


def whole(start: Json, deltas: dict[str, list[str]]) -> Json:
    """A block as it is sent back. An input that was cut off stays as it began."""
    block = joined(start, deltas)
    if arguments := block.pop("partial_json", None):
        with suppress(ValueError):
            block["input"] = loads(arguments)
    return block


def is_thinking(part: Part) -> bool:
    return part.fields.get("type") in THINKING


def counts(usage: Json) -> tuple[int, int, int, int]:
    """Here alone, `input_tokens` leaves out what the cache served or took in."""
    read, written = tokens(usage.get("cache_read_input_tokens")), tokens(usage.get("cache_creation_input_tokens"))
    return tokens(usage.get("input_tokens")) + read + written, tokens(usage.get("output_tokens")), read, written
