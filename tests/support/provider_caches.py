"""Each maker's published rules for caching prompts, and the bill that follows from them. It is all simulated.

Both makers cache a request's beginning, in the order tools, instructions, messages, if it has at least 1,024 tokens.
They write only at a marker, at most four times a request, and a read keeps an entry alive.

Anthropic's markers are `cache_control`, on a block or, for the last block, at the top. It looks for an entry at each
marker and the 20 blocks before it. Messages are cached apart for each `tool_choice`, thinking and output setting.

OpenAI, from GPT-5.6 on, puts a marker at the latest message of the user or of a tool, unless the mode is "explicit".
From there it looks back over 20 such endings, and at the end of the instructions. A `prompt_cache_breakpoint` is a
marker too, but is only looked up itself. The reply's format and the reasoning setting come before all else.

A tool with `defer_loading` is outside the key, and isn't billed. A token is four bytes of what the model reads.
"""

import hashlib
import json
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tests.support.provider_requests import Request, blocks, items_of
from tests.support.provider_steps import Step

SMALLEST, LOOK_BACK, MOST_WRITES = 1_024, 20, 4
MARKERS = ("cache_control", "prompt_cache_breakpoint")
# They are in the key, but are the API's framing and no text for the model.
FRAMING = ("type", "id", "call_id", "tool_use_id", "tool_call_id", "status", "annotations", "strict", "is_error")
# How many seconds an entry lasts, and what writing it costs as a multiple of plain input.
LIFETIMES = {"5m": (300, 1.25), "1h": (3_600, 2.0), "30m": (1_800, 1.25), "12h": (43_200, 2.5)}


class Rates(NamedTuple):
    """Dollars for a million tokens of plain input, and for a million that are read from the cache."""

    plain: float
    read: float


# Those of claude-sonnet-5-5 and of gpt-6-luna.
ANTHROPIC, OPENAI = Rates(2.0, 0.10), Rates(0.10, 0.01)


class Piece(NamedTuple):
    """A tool, a block or an item. `key` stands for all of the request up to its end, and `total` counts that."""

    role: str
    content: dict[str, Any]
    key: bytes
    total: int
    marker: dict[str, Any] | None
    ends_message: bool


class Line(NamedTuple):
    """One request's input, in tokens and in dollars."""

    plain: int
    read: int
    written: int
    dollars: float

    @property
    def tokens(self) -> int:
        return self.plain + self.read + self.written


def is_claude(request: Request) -> bool:
    return request.api == "messages" or "claude" in request.model


def rates_of(request: Request) -> Rates:
    return ANTHROPIC if is_claude(request) else OPENAI


def pieces(request: Request) -> list[Piece]:
    body, found, total = request.body, [], 0
    if is_claude(request):
        first, before_messages = (), ("tool_choice", "thinking", "output_config", "response_format")
    else:
        first, before_messages = ("text", "response_format", "reasoning", "reasoning_effort", "prompt_cache_key"), ()
    digest = hashlib.sha256(json.dumps([request.model, *map(body.get, first)]).encode())
    for role, part, ends_message in _parts(request):
        if before_messages and role not in ("tools", "system"):
            digest.update(json.dumps([body.get(name) for name in before_messages]).encode())
            before_messages = ()
        content = {key: value for key, value in part.items() if key not in MARKERS}
        digest.update(json.dumps([role, content], sort_keys=True).encode())
        total += _bytes_read(content) // 4 + 1
        marker = part.get("cache_control" if is_claude(request) else "prompt_cache_breakpoint")
        found.append(Piece(role, content, digest.digest(), total, marker, ends_message))
    return found


def _parts(request: Request) -> Iterator[tuple[str, dict[str, Any], bool]]:
    body = request.body
    for tool in body.get("tools") or ():
        if not tool.get("defer_loading"):
            yield "tools", tool, False
    leading = body.get("system") or body.get("instructions")
    items = items_of(body) if request.api == "responses" else body["messages"]
    for item in [{"role": "system", "content": leading}, *items]:
        is_result = item.get("type") == "function_call_output"
        if not (is_result or "content" in item) or item.get("type") == "reasoning":
            yield "assistant", item, False
            continue
        role = "tool" if is_result else item["role"].replace("developer", "system")
        rest = {key: value for key, value in item.items() if key not in ("role", "content", "output", "type")}
        # A plain string is short for one block of text.
        parts = [
            part | {"type": "text"} if part["type"].endswith("put_text") else part
            for part in blocks(item["output" if is_result else "content"])
        ]
        parts = parts or ([{}] if rest else [])
        for number, part in enumerate(parts, 1):
            yield role, (rest | part if number == 1 else part), number == len(parts)


def _bytes_read(value: Any) -> int:
    if isinstance(value, list):
        return sum(map(_bytes_read, value))
    if not isinstance(value, dict):
        return len(value.encode()) if isinstance(value, str) else 0
    total = 0
    for key, each in value.items():
        if key in ("parameters", "input_schema", "input", "arguments"):
            data = json.loads(each) if key == "arguments" and isinstance(each, str) else each
            total += len(json.dumps(data, separators=(",", ":")))
        elif key not in FRAMING:
            total += _bytes_read(each)
    return total


def cache_faults(request: Request) -> Iterator[str]:
    body = request.body
    if request.api != "messages":
        return
    tools = body.get("tools") or ()
    in_messages = [block for message in body["messages"] for block in blocks(message["content"])]
    marked = [each for each in (body, *tools, *blocks(body.get("system")), *in_messages) if each.get("cache_control")]
    if len(marked) > MOST_WRITES:
        yield f"A maximum of {MOST_WRITES} blocks with cache_control may be provided."
    if any(each.get("type") in ("thinking", "redacted_thinking") for each in marked):
        yield "A thinking block can't have cache_control."


@dataclass
class Caches:
    """One account's caches. As a `Provider`'s `caches`, it gives each reply its usage, and keeps the `bill`."""

    clock: Callable[[], float] = time.monotonic
    bill: list[Line] = field(default_factory=list)
    # For each entry, when it was last used and how long it lasts after that.
    _entries: dict[bytes, tuple[float, float]] = field(default_factory=dict)

    @property
    def dollars(self) -> float:
        return sum(line.dollars for line in self.bill)

    def billed(self, request: Request, step: Step) -> Step:
        line = self.charge(request)
        return step.with_(input_tokens=line.tokens, cache_read_tokens=line.read, cache_write_tokens=line.written)

    def charge(self, request: Request) -> Line:
        now, found = self.clock(), pieces(request)
        writes, looked_up = (_by_anthropic if is_claude(request) else _by_openai)(request.body, found)
        read = 0
        for piece in (found[at] for at in looked_up):
            used_at, lifetime = self._entries.get(piece.key, (now, 0))
            if now - used_at < lifetime:
                self._entries[piece.key], read = (now, lifetime), max(read, piece.total)
        cached, for_writes = read, 0.0
        for at, ttl in sorted(writes.items()):
            if (piece := found[at]).total >= SMALLEST:
                lifetime, multiple = LIFETIMES[ttl]
                self._entries[piece.key] = (now, lifetime)
                for_writes += max(piece.total - cached, 0) * multiple
                cached = max(cached, piece.total)
        plain, rates = found[-1].total - cached, rates_of(request)
        dollars = ((plain + for_writes) * rates.plain + read * rates.read) / 1e6
        self.bill.append(Line(plain, read, cached - read, dollars))
        return self.bill[-1]


def _by_anthropic(body: dict[str, Any], found: list[Piece]) -> tuple[dict[int, str], set[int]]:
    markers = {at: piece.marker for at, piece in enumerate(found) if piece.marker}
    if body.get("cache_control"):
        markers[len(found) - 1] = body["cache_control"]
    looked_up = {at for end in markers for at in range(max(end - LOOK_BACK, 0), end + 1)}
    return {at: marker.get("ttl", "5m") for at, marker in markers.items()}, looked_up


def _by_openai(body: dict[str, Any], found: list[Piece]) -> tuple[dict[int, str], set[int]]:
    options = body.get("prompt_cache_options") or {}
    markers = [at for at, piece in enumerate(found) if piece.marker]
    looked_up = set(markers)
    if options.get("mode") != "explicit":
        roles = [piece.role for piece in found]
        endings = [
            at
            for at, (piece, following) in enumerate(zip(found, [*roles[1:], ""], strict=True))
            if piece.ends_message and (piece.role == "user" or (piece.role == "tool" and following != "tool"))
        ]
        looked_up |= {*endings[-LOOK_BACK - 1 :], *[at for at, role in enumerate(roles) if role == "system"][-1:]}
        markers.append(endings[-1])
    return dict.fromkeys(markers[-MOST_WRITES:], options.get("ttl", "30m")), looked_up
