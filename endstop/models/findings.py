"""Reading what a provider ran by itself, and what it cites, out of each wire format."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from endstop.models.lenient import dumps
from endstop.records.data import clean
from endstop.records.findings import WEB_SEARCH, Citation, ProviderCall, Source

Json = dict[str, Any]

USE_BLOCKS = ("server_tool_use", "mcp_tool_use")
# The items of Responses that ask the caller to run something.
CALLERS_ITEMS = ("function_call", "custom_tool_call", "computer_call", "local_shell_call", "apply_patch_call")
# The arguments that an item has as fields of its own, where it has no object of them.
ARGUMENT_FIELDS = ("queries", "code", "revised_prompt")
# The fields of a result that hold words. Others are encrypted, or are ids.
READABLE_FIELDS = ("error_code", "error_message", "stdout", "stderr", "text", "snippet", "logs", "output", "message")


def is_result_block(block: Json) -> bool:
    return str(block.get("type")).endswith("_tool_result") and "tool_use_id" in block


def of_blocks(blocks: Iterable[Json], earlier: Sequence[ProviderCall]) -> list[ProviderCall]:
    """The calls in the blocks of a Messages reply. A result may be that of a call which an `earlier` reply began."""
    calls: dict[str, ProviderCall] = {}
    begun = {call.id: call for call in earlier}
    for block in blocks:
        if block["type"] in USE_BLOCKS:
            id, name, arguments = _text(block.get("id")), _text(block.get("name")), _json(block.get("input"))
            calls[id] = ProviderCall(id=id, tool=name or block["type"], arguments=arguments, status="unfinished")
        elif is_result_block(block):
            id, content = _text(block["tool_use_id"]), block.get("content")
            use = calls.get(id) or begun.get(id) or ProviderCall(tool=block["type"].removesuffix("_tool_result"))
            has_failed = block.get("is_error") or (isinstance(content, dict) and "error_code" in content)
            calls[id] = ProviderCall(
                id=id,
                tool=use.tool,
                arguments=use.arguments,
                status="failed" if has_failed else "ok",
                sources=_sources(content),
                output="\n".join(_words(content)),
            )
    return list(calls.values())


def of_item(item: Json) -> ProviderCall | None:
    """The call that an item of a Responses reply is, if it is one that the provider ran."""
    kind = _text(item.get("type"))
    if not kind.endswith("_call") or kind in CALLERS_ITEMS or item.get("execution") == "client":
        return None
    given: Any = item.get("arguments") or item.get("action")
    given = given or {field: item[field] for field in ARGUMENT_FIELDS if item.get(field)}
    found = [*_objects(item.get("results")), *_objects(given)]
    feeds = []  # A source such as a weather service has a name and no address.
    if isinstance(given, dict):
        found += (sources := _objects(given.get("sources")))
        feeds = [each.get("name") for each in sources if not each.get("url")]
        given = {name: value for name, value in given.items() if name != "sources"}
    has_failed = item.get("error") or item.get("status") in ("failed", "incomplete")
    # In a stream, an image that is done still has the status "generating".
    is_over = item.get("status") in (None, "completed") or item.get("result")
    return ProviderCall(
        id=_text(item.get("id")),
        tool=_text(item.get("name")) or kind.removesuffix("_call"),
        arguments=_json(given),
        status="failed" if has_failed else "ok" if is_over else "unfinished",
        sources=_sources(found),
        output="\n".join(_words([*map(item.get, ("error", "output", "outputs", "results")), *feeds])),
    )


def of_chat(executed: Iterable[Any], citations: Sequence[Citation]) -> list[ProviderCall]:
    """Groq lists what it ran, at its start and again at its end. Of other servers, only citations show a search."""
    calls = {
        each.get("index", at): ProviderCall(
            tool=_text(each.get("type")) or "tool",
            arguments=_json(each.get("arguments")),
            sources=_sources(
                [page for found in _objects(each.get("search_results")) for page in _objects(found.get("results"))]
            ),
            output=_text(each.get("output")),
        )
        for at, each in enumerate(_objects(list(executed)))
    }
    if calls or not citations:
        return list(calls.values())
    return [ProviderCall(tool=WEB_SEARCH, sources=_sources([dict(each) for each in citations]))]


def block_citations(block: Json, start: int, end: int, urls: Mapping[str, str]) -> Iterator[Citation]:
    """On Messages a citation is for its whole block. One of a fetched page has only its title, which `urls` is by."""
    for each in _objects(block.get("citations")):
        title = Source(url="", title=_text(each.get("title") or each.get("document_title"))).title
        url = _text(each.get("url") or each.get("source")) or urls.get(title, "")
        yield Citation(url=url, title=title, start=start, end=end, quote=_text(each.get("cited_text")))


def annotation_citations(annotations: Any, length: int) -> Iterator[Citation]:
    """The citations among OpenAI's annotations on a text of `length` characters."""
    for outer in _objects(annotations):
        if not _text(outer.get("type")).endswith("citation"):
            continue
        each = next(iter(_objects(outer.get("url_citation"))), outer)  # Chat Completions nests it.
        start, end = (each.get(name, each.get("index")) for name in ("start_index", "end_index"))
        if isinstance(start, int) and isinstance(end, int) and 0 <= start <= end and end > 0:
            start, end = min(start, length), min(end, length)
        else:
            start = end = None
        yield Citation(
            url=_text(each.get("url")),
            title=_text(each.get("title") or each.get("filename")),
            start=start,
            end=end,
            quote=_text(each.get("content")),
        )


def _sources(content: Any) -> tuple[Source, ...]:
    found: dict[str, Source] = {}
    for each in _objects(content):
        document = next(iter(_objects(each.get("content"))), {})
        source = Source(url=_text(each.get("url")), title=_text(each.get("title") or document.get("title")))
        if source.url:
            found.setdefault(source.url, source)
    return tuple(found.values())


def _words(value: Any) -> Iterator[str]:
    if isinstance(value, str) and value:
        yield clean(value)
    elif isinstance(value, list):
        for each in value:
            yield from _words(each)
    elif isinstance(value, dict):
        data = value.get("data") if value.get("type") == "text" else None  # A PDF's is base64.
        yield from _words([data, *map(value.get, (*READABLE_FIELDS, "content", "source"))])


def _objects(value: Any) -> list[Json]:
    return [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, dict)]


def _text(value: Any) -> str:
    return clean(value) if isinstance(value, str) else ""


def _json(value: Any) -> str:
    return clean(value if isinstance(value, str) else dumps(value or {}))
