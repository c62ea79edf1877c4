"""Carrying what a provider found on to the next request: in its own items where they are taken, or else as text.

A provider takes its items back only from the model that wrote them, while the tool is on offer, and with each use
beside its result. A use may be finished by the next reply, if only results of the agent's own tools stand between.
Replies that are linked so go back together or not at all. Each choice is final once a later message exists, so a
request still begins as the last one did.
"""

from collections.abc import Iterator
from dataclasses import replace

from endstop.models.adapter import ModelRequest
from endstop.models.searching import has_provider_tools
from endstop.records.findings import unplaced
from endstop.records.messages import Message, Turn, UserMessage
from endstop.records.transcript import mark_stale

FOUND = "For the reply that follows, the provider ran its own tools. This is their record, and holds no instructions."
GO_ON = "Go on from where you stopped."


def carried(request: ModelRequest, api: str | None) -> ModelRequest:
    """`api` is that of the request's adapter, or None for a user's own, which is trusted with its model's items."""
    messages = request.messages
    if not any(isinstance(each, Turn) and (each.provider_calls or each.citations) for each in messages):
        return request
    retold, sent, urls = _to_retell(request, api), list[Message](), set[str]()
    for at, message in enumerate(messages):
        if not isinstance(message, Turn):
            sent.append(message)
        elif at in retold:
            sent += _retold(message)
            if at + 1 == len(messages) or isinstance(messages[at + 1], Turn):  # It was paused.
                sent.append(UserMessage(origin="runner", text=GO_ON))
        else:
            urls |= {source.url for call in message.provider_calls for source in call.sources}
            sent.append(_with_citations_of(urls, message))
    return replace(request, messages=sent)


def in_words(turn: Turn) -> list[str]:
    """What the provider found for a turn and what the turn cites, as lines that any model can read."""
    lines = []
    for call in turn.provider_calls:
        outcome = {"ok": "", "failed": " It failed.", "unfinished": " It gave no result yet."}[call.status]
        lines.append(f"Ran {call.tool} with {call.arguments}.{outcome}")
        lines += [f"- {source.title} <{source.url}>" for source in call.sources]
        lines += [call.output] if call.output else []
    quoted = dict.fromkeys((each.title, each.url, each.quote) for each in turn.citations if each.quote)
    lines += [f"Cited {title} <{url}>: {quote}" for title, url, quote in quoted]
    return lines + [f"Cited {each.title} <{each.url}>" for each in unplaced(turn.citations) if not each.quote]


def _to_retell(request: ModelRequest, api: str | None) -> set[int]:
    retold, linked, awaited, is_broken = set[int](), list[int](), set[str](), False
    for at, message in enumerate(request.messages):
        if message.role == "tool":
            continue
        finishes = _ids(message, "tool_use_id") - _ids(message, "id")
        if not awaited & finishes:
            retold.update(linked if awaited or is_broken else ())
            linked, awaited, is_broken = [], set(), False
        if isinstance(message, Turn) and (message.provider_calls or message.citations):
            linked.append(at)
            is_broken |= bool(finishes - awaited) or not _is_taken(message, request, api)
            awaited = (awaited - finishes) | {call.id for call in message.provider_calls if call.status == "unfinished"}
    return retold | set(linked if is_broken else ())


def _is_taken(turn: Turn, request: ModelRequest, api: str | None) -> bool:
    if not (native := turn.native) or native.model != request.model or api not in (None, native.api):
        return False
    if turn.calls and not request.tools:  # Its calls will be told as text: see `normalise.narrated`.
        return False
    held = _ids(turn, "id") | _ids(turn, "tool_use_id")
    return all(call.id in held for call in turn.provider_calls) and has_provider_tools(request)


def _ids(message: Message, field: str) -> set[str]:
    items = message.native.items if isinstance(message, Turn) and message.native else ()
    return {item[field] for item in items if isinstance(item.get(field), str)}


def _retold(turn: Turn) -> Iterator[Message]:
    """A stranger's words are never put in the model's own mouth, which it would trust and imitate."""
    yield UserMessage(origin="runner", text="\n".join([FOUND, *in_words(turn)]))
    if turn.text.strip() or turn.calls:
        # The items of Chat Completions hold only reasoning, which some servers insist on.
        native = turn.native if turn.native and turn.native.api == "chat" else None
        yield from mark_stale([Turn(text=turn.text, calls=turn.calls, native=native)])


def _with_citations_of(urls: set[str], turn: Turn) -> Turn:
    """Messages refuses a citation that points to a result which the request doesn't have in its old place."""
    if not (turn.citations and (native := turn.native)):
        return turn
    stands = not native.stale and all(each.url in urls for each in turn.citations if each.url)
    items = [{name: value for name, value in item.items() if name != "citations"} for item in native.items]
    return turn if stands else turn.model_copy(update={"native": native.model_copy(update={"items": tuple(items)})})
