"""Putting a reply of OpenAI's Responses API together from its events."""

from collections import Counter
from typing import Any

from endstop.models import findings
from endstop.models.adapter import ModelRequest, Stream
from endstop.models.assembler import Assembler, Json
from endstop.models.parts import Part
from endstop.records.data import clean
from endstop.records.findings import bounded_calls
from endstop.records.reasoning import passages

API = "responses"
ENDINGS = ("response.completed", "response.incomplete", "response.failed", "response.done")
REASONING_FIELDS = ("type", "id", "summary", "encrypted_content", "content", "signature", "format")
# The events that stream reasoning, and the field by which each numbers the passages of its item.
REASONING_DELTAS = {
    "response.reasoning_summary_text.delta": "summary_index",
    "response.reasoning_text.delta": "content_index",
    "response.reasoning.delta": "content_index",
}
# Between the messages of one turn, such as a remark and then the answer.
GAP = "\n\n"


class ResponsesAssembler(Assembler):
    api = API

    def __init__(self, request: ModelRequest, stream: Stream) -> None:
        super().__init__(request, stream)
        self.started: dict[Any, Json] = {}
        self.deltas: dict[Any, list[str]] = {}
        self.finished: dict[Any, Json] = {}
        self.output: list[Json] = []
        self.speaking: Any = None  # The item whose text was shown last.
        # Of an item that has both its reasoning and a summary of that, only what comes first is shown.
        self.reasoning_kinds: dict[Any, str] = {}

    def read(self, event: Json) -> None:
        kind, item = event.get("type"), event.get("item") or {}
        key = event.get("output_index", event.get("item_id") or item.get("id") or 0)
        if isinstance(delta := event.get("delta"), str):
            self.meter.written += len(delta)
        if kind == "response.output_text.delta":
            self.started.setdefault(key, {"type": "message"})
            self.deltas.setdefault(key, []).append(event["delta"])
            self.show(event["delta"] if self.speaking in (None, key) else GAP + event["delta"])
            self.speaking = key
        elif kind == "response.function_call_arguments.delta":
            self.deltas.setdefault(key, []).append(event["delta"])
            self.show_arguments(key, self.started.get(key, {}).get("name"), event["delta"])
        elif kind in REASONING_DELTAS:
            if self.reasoning_kinds.setdefault(key, kind) == kind:
                self.show_reasoning((key, event.get(REASONING_DELTAS[kind])), delta)
        elif kind == "response.output_item.added":
            self.started[key] = item
            self.note_streamed(item)
        elif kind == "response.output_item.done":
            self.started.setdefault(key, item)
            self.finished[key] = item
            self.note_streamed(item)
        elif kind in ENDINGS:
            self.end(event["response"], kind.removeprefix("response."))
        elif event.get("object") == "response":
            self.end(event, "completed")

    def note_streamed(self, item: Json) -> None:
        if findings.of_item(item):
            self.note_provider_calls(list((self.started | self.finished).values()))

    def note_provider_calls(self, items: list[Json]) -> None:
        self.meter.provider_calls = bounded_calls(filter(None, map(findings.of_item, items)))
        self.meter.uses = Counter(filter(None, map(billed_use, items)))
        self.count_searches(self.meter.uses["web_searches"])

    def end(self, response: Json, ending: str) -> None:
        self.ended = True
        self.meter.note_tier(response)
        if usage := response.get("usage"):
            self.meter.usage = usage
            cache = usage.get("input_tokens_details") or {}
            read, written = cache.get("cached_tokens"), cache.get("cache_write_tokens")
            self.count(usage.get("input_tokens"), usage.get("output_tokens"), read, written)
        self.output = response.get("output") or [self.item(key) for key in self.started]
        self.note_provider_calls(self.output)
        status = response.get("status") or ending
        if response.get("error") or status not in ("completed", "incomplete", "done"):
            self.fail(response.get("error") or f"The response's status is {status}.")
            return
        self.stop = "done"
        if "incomplete" in (status, ending, *(item.get("status") for item in self.output)):
            self.detail = (response.get("incomplete_details") or {}).get("reason") or "incomplete"
            self.stop = "refused" if self.detail == "content_filter" else "truncated"
        if refusal := "".join(said(item, "refusal") for item in self.output):
            self.stop, self.detail = "refused", refusal
        if self.passage is None:
            for number, text in enumerate(passages(self.output)):
                self.show_reasoning(number, text)
        if self.speaking is None:
            self.show(GAP.join(filter(None, (said(item, "text") for item in self.output))))

    def item(self, key: Any) -> Json:
        """An item from its events, for a server that leaves the last event's output empty."""
        if key in self.finished:
            return self.finished[key]
        item, text = self.started[key], "".join(self.deltas.get(key, ()))
        if item.get("type") == "reasoning":  # The first event holds only the start of it.
            return {}
        return item | {"content": text, "arguments": text or item.get("arguments")}

    def parts(self) -> list[Part]:
        parts: list[Part] = []
        reasoned, length = False, 0
        for item in self.output:
            # Reasoning is tied to the items after it by their ids. Without it, they need none.
            fields = {key: item[key] for key in (("id", "phase") if reasoned else ("phase",)) if item.get(key)}
            if item.get("type") == "reasoning" and (item.get("encrypted_content") or item.get("content")):
                kept = {key: item[key] for key in REASONING_FIELDS if item.get(key)}
                parts.append(Part(None, {"summary": []} | kept))
                reasoned = True
            elif item.get("type") == "function_call":
                parts.append(Part(self.call(item.get("call_id"), item.get("name"), item.get("arguments")), fields))
            elif text := clean(said(item, "text")):
                own_length = len(text)
                text, annotations = GAP + text if length else text, annotations_of(item)
                length += len(text)
                cited = findings.annotation_citations(annotations, own_length)
                self.citations += [each.moved(length - own_length) for each in cited]
                parts.append(Part(text, fields | ({"annotations": annotations} if annotations else {})))
            elif item.get("type") == "web_search_call" and item.get("status") in ("completed", "failed"):
                # The items of its other tools refer to what the provider stores, and we have it store nothing.
                parts.append(Part(None, item))
        return parts


def annotations_of(item: Json) -> list[Json]:
    """A message's annotations, placed in the one text that its parts are joined to."""
    found, before = [], 0
    for part in item["content"] if isinstance(item.get("content"), list) else ():
        for each in part.get("annotations") or ():
            places = (name for name in ("start_index", "end_index", "index") if isinstance(each.get(name), int))
            found.append(each | {name: each[name] + before for name in places})
        before += len(clean(part.get("text") or ""))
    return found


def billed_use(item: Json) -> str | None:
    """A tool that the provider runs is billed by the call. Opening a page that a search found is free."""
    if item.get("status") == "failed":
        return None
    if item.get("type") == "web_search_call" and (item.get("action") or {}).get("type", "search") == "search":
        return "web_searches"
    return "storage_searches" if item.get("type") == "file_search_call" else None


def said(item: Json, field: str) -> str:
    """A message's "text" or its "refusal"."""
    if item.get("type") != "message":
        return ""
    content = item.get("content") or ()
    return "".join(part.get(field) or "" for part in ([{"text": content}] if isinstance(content, str) else content))
