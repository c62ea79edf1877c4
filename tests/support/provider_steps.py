"""What the loopback provider can be told to do. A step means the same over all three APIs."""

import json
import threading
from dataclasses import dataclass, replace
from typing import Any, Literal


@dataclass(frozen=True)
class HttpError:
    status: int
    message: str
    code: str | None = None
    retry_after: float | str | None = None
    html: bool = False


@dataclass(frozen=True)
class Raw:
    body: str | bytes
    status: int
    headers: dict[str, str]


@dataclass(frozen=True)
class Search:
    """A search that the provider runs before it writes. On Messages, the next step can finish one that `is_open`."""

    query: str
    pages: tuple[tuple[str, str], ...] = ()  # The address and the title of each.
    error: str = ""
    is_open: bool = False


@dataclass(frozen=True)
class Step:
    """One answer to one request. Any field can be set with `with_`, or as a keyword of `say` and `calls`."""

    text: str = ""
    calls: tuple[tuple[str, str], ...] = ()
    ids: tuple[str, ...] | None = None  # The calls' ids. By default each is unique.
    thinking: str | None = None
    input_tokens: int | None = None  # With both cache counts. By default, the request's bytes // 4.
    output_tokens: int | None = None
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    searches: tuple[Search, ...] = ()
    cites: tuple[tuple[str, tuple[str, str]], ...] = ()  # Passages of the text, in order, each with its page.
    stop: Literal["done", "truncated", "refused", "paused"] = "done"
    fault: Literal["broken", "unfinished", "stream_error", "hang", "overflow"] | HttpError | Raw | None = None
    gate: threading.Event | None = None
    chunks: int = 2  # The most pieces that the text comes in.
    seconds: float = 0  # The reply's content is spread over this long.

    def with_(self, **changes: Any) -> "Step":
        return replace(self, **changes)


def say(text: str, **options: Any) -> Step:
    return Step(text=text, **options)


def call(name: str, /, **arguments: Any) -> Step:
    """One call. Every keyword is an argument, so options go through `with_`."""
    return calls((name, arguments))


def calls(*each: tuple[str, dict[str, Any] | str], **options: Any) -> Step:
    """Several calls in one turn. Arguments given as a string are sent as they are."""
    encoded = tuple((name, given if isinstance(given, str) else json.dumps(given)) for name, given in each)
    return Step(calls=encoded, **options)


def truncated(step: Step) -> Step:
    """The whole of `step`, but reported as cut off by the output limit."""
    return step.with_(stop="truncated")


def refusal(text: str = "I can't help with that.") -> Step:
    return Step(text=text, stop="refused")


def http_error(
    status: int,
    message: str = "Something went wrong.",
    code: str | None = None,
    retry_after: float | str | None = None,
    html: bool = False,
) -> Step:
    return Step(fault=HttpError(status, message, code, retry_after, html))


def overflow() -> Step:
    return Step(fault="overflow")


def broken(text: str = "") -> Step:
    """Stream `text`, then drop the connection."""
    return Step(text=text, fault="broken")


def unfinished(step: Step) -> Step:
    """Stream `step`, then end the response cleanly with no stop reason."""
    return step.with_(fault="unfinished")


def stream_error(text: str = "") -> Step:
    """Stream `text`, then report an overload inside the 200."""
    return Step(text=text, fault="stream_error")


def hang(text: str = "") -> Step:
    """Stream `text` in one piece, so that who sees any of it sees all. Then stay open until the client goes."""
    return Step(text=text, fault="hang", chunks=1)


def gated(gate: threading.Event, step: Step) -> Step:
    """Send nothing until `gate` is set."""
    return step.with_(gate=gate)


def raw(body: str | bytes, status: int = 200, **headers: str) -> Step:
    """Exactly this body. An underscore in a header's name is a hyphen."""
    return Step(fault=Raw(body, status, {name.replace("_", "-"): value for name, value in headers.items()}))
