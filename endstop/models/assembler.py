"""What the three wire formats share when a reply is put together from its events."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Literal

from endstop.models.adapter import ModelError, ModelRequest, Stream
from endstop.models.connection import HELD_LIMIT
from endstop.models.errors import ReplyTooLongError, classify, describe, innermost
from endstop.models.meter import Meter
from endstop.models.parts import Part, pack
from endstop.records.data import clean, clip
from endstop.records.findings import Citation, bounded_citations
from endstop.records.limits import REASON_LIMIT
from endstop.records.messages import Call
from endstop.records.models import Reply
from endstop.records.reasoning import BETWEEN_PASSAGES
from endstop.records.usage import Usage

Json = dict[str, Any]
Stop = Literal["done", "truncated", "refused", "paused", "discarded"]

# What a server leaves on a tool's name when it half understands the model's own format.
NAME_DEBRIS = re.compile(r"\A(functions|tools?|default_api)[.:]|\A_(?=[\d-])|<\|.*|:\d+\Z", re.DOTALL)


class Assembler(ABC):
    """One reply, assembled from plain JSON events with no I/O. A whole reply may come as a single event."""

    api: ClassVar[str]

    def __init__(self, request: ModelRequest, stream: Stream) -> None:
        self.request, self.stream = request, stream
        self.tools = {tool.name for tool in request.tools}
        self.usage = Usage()
        self.stop: Stop | None = None
        self.detail = ""
        self.meter = Meter(self.api)
        if attach := getattr(stream, "attach", None):
            attach(self.meter)
        self.ended = False  # The last event has come.
        self.half_pair = ""
        self.unshown: list[str] | None = None
        self.first_call: Any = None
        self.citations: list[Citation] = []  # They are known once `parts` has been called.
        self.unshown_reasoning: list[str] = []
        self.passage: Any = None  # The passage of reasoning that was shown last.

    @abstractmethod
    def read(self, event: Json) -> None:
        """Take in an event that is not an error."""

    @abstractmethod
    def parts(self) -> Sequence[Part]:
        """The turn, once all events are in."""

    def feed(self, event: Json) -> None:
        if event.get("error") or event.get("type") == "error":
            self.fail(event)
        else:
            self.read(event)
            self.meter.events += 1
            # A reply that is only calls shows no text, yet it tells that its provider is up.
            if self.meter.events == 1:
                self.stream.count(self.usage)

    def done(self) -> None:  # noqa: B027  Most formats have a last event of their own.
        """The stream has ended with `[DONE]`."""

    def check_size(self) -> None:
        """Whatever a format keeps of its events is in the assembler's own fields."""
        held = [
            value
            for value in vars(self).values()
            if all(value is not each for each in (self.request, self.stream, self.meter))
        ]
        if len(repr([vars(each) if hasattr(each, "__dict__") else each for each in held])) > 2 * HELD_LIMIT:
            raise ReplyTooLongError

    def fail(self, body: Any, status: int | None = None, headers: Any = None) -> None:
        """Raise the provider's error, unless all it says is that the model's turn was malformed."""
        if (error := innermost(body)).get("code") not in ("tool_use_failed", "output_parse_failed"):
            raise classify(body, status, headers)
        self.stop, self.detail, self.ended = "discarded", describe(error), True

    @contextmanager
    def showing_together(self) -> Iterator[None]:
        """The text of the events that are fed within this block is passed on in one piece, however the block ends."""
        self.unshown = pieces = list[str]()
        try:
            yield
        finally:
            self.unshown = None
            self.pass_reasoning_on()
            self.show("".join(pieces))

    def show(self, text: str) -> None:
        """Pass text on to watchers. The first half of a surrogate pair waits for its second."""
        if self.unshown is not None:
            self.unshown.append(text)
            return
        text, self.half_pair = self.half_pair + text, ""
        if "\ud800" <= text[-1:] <= "\udbff":
            text, self.half_pair = text[:-1], text[-1]
        if text:
            self.stream.write(clean(text))

    def show_reasoning(self, passage: Any, text: Any) -> None:
        """Pass on a piece of reasoning. `passage` is any key but None, which tells one block of it from the next."""
        if not text or not isinstance(text, str):
            return
        self.unshown_reasoning.append(text if self.passage in (None, passage) else BETWEEN_PASSAGES + text)
        self.passage = passage
        if self.unshown is None:
            self.pass_reasoning_on()

    def pass_reasoning_on(self) -> None:
        if self.unshown_reasoning:
            text, self.unshown_reasoning = "".join(self.unshown_reasoning), []
            if write := getattr(self.stream, "write_reasoning", None):
                write(text)

    def show_arguments(self, key: Any, name: str | None, text: str) -> None:
        """Pass on a piece of the turn's first call. An answer is alone in its turn, so no other can be one."""
        if self.first_call is None:
            self.first_call = [key]
        if self.first_call == [key] and (write := getattr(self.stream, "write_answer", None)):
            write(name, text)

    def count(self, input_: Any, output: Any, cache_read: Any, cache_write: Any) -> None:
        """Record the totals so far. Counters in a stream are cumulative, and some come as zero or null."""
        known = self.usage
        self.usage = Usage(
            input_tokens=tokens(input_) or known.input_tokens,
            output_tokens=tokens(output) or known.output_tokens,
            cache_read_tokens=tokens(cache_read) or known.cache_read_tokens,
            cache_write_tokens=tokens(cache_write) or known.cache_write_tokens,
            web_searches=known.web_searches,
        )
        self.stream.count(self.usage)

    def count_searches(self, searches: int) -> None:
        """They are counted as they begin, since a stream that is cut short has paid for them too."""
        if searches != self.usage.web_searches:
            self.usage = self.usage.model_copy(update={"web_searches": searches})
            self.stream.count(self.usage)

    def call(self, provider_id: Any, name: str | None, arguments: Any) -> Call:
        name = clean(name or "").strip()
        if name not in self.tools and (bare := NAME_DEBRIS.sub("", name)) in self.tools:
            name = bare
        text = clean(as_json_text(arguments))
        return Call(name=name, arguments=text if text.strip() else "{}", provider_id=clean(str(provider_id or "")))

    def reply(self) -> Reply:
        if self.stop is None:
            raise ModelError("transient", "The stream ended before the model finished: it has no stop reason.")
        if self.half_pair:
            self.stream.write(clean(self.half_pair))
        # Some servers close the JSON of a call that the limit cut, and report an ordinary ending.
        if self.stop == "done" and self.usage.output_tokens == self.request.settings.max_output_tokens:
            self.stop = "truncated"
        turn = pack(self.parts(), self.api, self.request.model)
        if self.citations or self.meter.provider_calls:
            found = {"citations": bounded_citations(self.citations), "provider_calls": self.meter.provider_calls}
            turn = turn.model_copy(update=found)
        return Reply(turn=turn, stop=self.stop, detail=clip(self.detail, REASON_LIMIT), usage=self.usage)


def tokens(count: Any) -> int:
    return int(count) if isinstance(count, int | float) and 0 < count < 2**53 else 0


def as_json_text(arguments: Any) -> str:
    """Arguments are meant to come as text, but some servers send the object."""
    if isinstance(arguments, str):
        return arguments
    return "" if arguments is None else json.dumps(arguments, ensure_ascii=False)
