"""Holds the adapters against the official SDKs, on each recorded reply in which a provider ran a tool or cited.

    python -m tests.models.cassettes FOLDER

FOLDER has VCR cassettes in the form that Pydantic AI's tests keep. The loopback provider serves each reply.
"""

import argparse
import asyncio
import json
import os
import re
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import genai_prices
import yaml

from endstop.models import ModelError, retelling
from endstop.models.prices import priced
from endstop.models.routing import resolve
from endstop.records.messages import UserMessage
from endstop.records.models import ModelSettings
from tests.models.cassette_readings import READERS, under
from tests.models.harness import TASK, Watcher, answered, close_clients, request_for
from tests.support.provider import PATHS, Provider, raw

FINDINGS = re.compile(
    r"(server|mcp)_tool_use\"[,}\s]|type: (server|mcp)_tool_use|cited_text|(url|file)_citation|executed_tools"
    r"|(_search|code_interpreter|mcp|image_generation)_call\b"
)
PREFIXES = {"messages": "anthropic", "responses": "openai", "chat": "compat"}
# The most that a record keeps of a quote, of arguments or of an output.
EXCERPT = 8_000
# Both makers' list prices, in dollars for one use.
SEARCH, FILE_SEARCH = 0.01, 0.0025


@dataclass
class Recording:
    name: str
    api: str
    request: dict
    body: str
    is_streamed: bool
    next_request: dict


class Metered(Watcher):
    def attach(self, meter):
        self.meter = meter


def recordings(folder):
    for path in sorted(folder.rglob("*.yaml")):
        if not FINDINGS.search(text := path.read_text()):
            continue
        exchanges = yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))["interactions"]
        requests = [each["request"].get("parsed_body") or {} for each in exchanges] + [{}]
        for at, each in enumerate(exchanges):
            response, api = each["response"], PATHS.get(each["request"]["uri"].partition("?")[0].rpartition("/")[2])
            if not api or response["status"]["code"] != 200:
                continue
            is_streamed = "parsed_body" not in response
            body = response["body"]["string"] if is_streamed else json.dumps(response["parsed_body"])
            # A reply of Responses repeats what its request asked to have included.
            if FINDINGS.search(re.sub(r"_call\.(action\.sources|outputs|results)", "", body)):
                yield Recording(f"{path.stem}[{at}]", api, requests[at], body, is_streamed, requests[at + 1])


def list_cost(recording, read):
    names = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")
    usage = genai_prices.Usage(**dict(zip(names, read.tokens, strict=True)))
    tokens = genai_prices.calc_price(usage, recording.request["model"], provider_id=PREFIXES[recording.api])
    return round(float(tokens.total_price) + SEARCH * read.searches + FILE_SEARCH * read.file_searches, 8)


def essence(value):
    """An item without its empty fields, which say nothing, or a marker for the cache."""
    if isinstance(value, dict):
        return {
            name: essence(each) for name, each in value.items() if each not in (None, []) and name != "cache_control"
        }
    return [essence(each) for each in value] if isinstance(value, list) else value


def providers_items(request):
    """What a request carries of earlier replies."""
    turns = [each["content"] for each in request.get("messages", ()) if each["role"] == "assistant"]
    items = [each for each in request.get("input", ()) if each.get("role") in (None, "assistant")]
    return [block for turn in turns if isinstance(turn, list) for block in turn] + items


def returnable(items):
    """What can go back: not blank text, which is refused, nor reasoning that only the provider has stored."""
    kept = []
    for item in items:
        if item["type"] == "message":
            kept += [{"text": each["text"], "annotations": each.get("annotations")} for each in item["content"]]
        elif item["type"] == "reasoning":
            kept += (
                [{name: item[name] for name in ("id", "encrypted_content")}] if item.get("encrypted_content") else []
            )
        elif item["type"] not in ("tool_use", "function_call", "function_call_output"):
            kept.append(item)
    return essence([each for each in kept if each.get("text", "?").strip()])


def parsed(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments


async def compare(provider, recording, counts):
    """Yield what is compared, what Endstop has for it, and what it should have."""
    kind = "text/event-stream" if recording.is_streamed else "application/json"
    provider.respond = lambda _: raw(recording.body, content_type=kind)
    read = await READERS[recording.api](recording.is_streamed)
    counts.update({"citations": len(read.citations), "calls": len(read.calls), "searches": read.searches})

    adapter, name = resolve(model := f"{PREFIXES[recording.api]}/{recording.request['model']}")
    tools = [tool for tool in recording.request.get("tools") or () if tool.get("type") not in (None, "function")]
    extra = (
        {"tools": essence(tools), "mcp_servers": recording.request.get("mcp_servers")}
        if recording.api != "chat"
        else {}
    )
    settings = ModelSettings(extra=extra)
    reply = await adapter.generate(request_for(name, settings=settings), watcher := Metered())
    turn, usage = reply.turn, reply.usage
    yield "stop", reply.stop if reply.stop != "paused" else "done", "done"
    yield "text", turn.text, read.text
    yield "live text", watcher.text, read.text
    cited = [(each.url, each.title, each.quote, each.start, each.end) for each in turn.citations]
    yield "citations", cited, read.citations
    ran = turn.provider_calls
    made = [(each.tool, parsed(each.arguments), each.status, [page.url for page in each.sources]) for each in ran]
    yield "calls", made, read.calls
    for call, pieces in zip(ran, read.outputs, strict=False):
        lost = [piece for piece in pieces if piece[:200] not in call.output and len(call.output) < EXCERPT]
        yield f"output lost from {call.tool}", lost, []
    yield "searches", usage.web_searches, read.searches
    counted = (usage.input_tokens, usage.output_tokens, usage.cache_read_tokens, usage.cache_write_tokens)
    yield "tokens", counted, read.tokens or (0, 0, 0, 0)
    if recording.api != "chat":
        bill = priced(model, usage, None, watcher.meter)
        yield "price", round(bill.cost_usd or 0, 8), list_cost(recording, read)
        is_billed_apart = any("code_" in tool or tool == "image_generation" for tool, *_ in read.calls)
        yield "unpriced calls", bill.unpriced_calls, int(is_billed_apart)

    after = [TASK, *answered(turn), *([] if turn.calls or reply.stop == "paused" else [UserMessage(text="And then?")])]
    # It isn't sent, since the loopback provider takes only the signatures that it has made itself.
    request = retelling.carried(request_for(name, after, settings=settings), recording.api)
    sent = json.loads(adapter.payload(adapter.client, request, Watcher())["content"])
    # Chat Completions has no form for a tool's record. Of Responses, only a search's is whole with nothing stored.
    if recording.api == "chat" or (recording.api == "responses" and any(tool != "web_search" for tool, *_ in made)):
        counts["sent back as text"] += 1
        words = "\n".join(under(sent, "content", "text"))
        due = [read.text, *(url for *_, urls in read.calls for url in urls)]
        due += [piece for call in ran for piece in (call.arguments, call.output)]
        yield "lost from the next request", [piece for piece in due if piece.strip() not in words], []
        return
    counts["sent back as items"] += 1
    ours = providers_items(sent)
    yield "items of the next request", returnable(ours), returnable(read.items)
    ids = {each["id"] for each in read.items if "id" in each and each["type"].endswith(("_tool_use", "search_call"))}

    def of_tools(items):
        return essence([each for each in items if each.get("id") in ids or each.get("tool_use_id") in ids])

    if theirs := of_tools(providers_items(recording.next_request)):
        counts["held against a recorded next request"] += 1
        yield "items of the recorded next request", within(of_tools(ours), theirs), theirs


def within(ours, theirs):
    """Only the fields that the recording's own client sent back. It leaves out some, such as a search's sources."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return {name: within(each, theirs[name]) for name, each in ours.items() if name in theirs}
    if isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        return [*map(within, ours, theirs)]
    return ours


def difference(ours, theirs, place=""):
    """The first place at which two values differ."""
    if isinstance(ours, list | tuple) and isinstance(theirs, list | tuple):
        for at, (one, other) in enumerate(zip(ours, theirs, strict=False)):
            if one != other:
                return difference(one, other, f"{place}[{at}]")
    elif isinstance(ours, dict) and isinstance(theirs, dict):
        name = next(name for name in ours | theirs if ours.get(name, ...) != theirs.get(name, ...))
        return difference(ours.get(name, ...), theirs.get(name, ...), f"{place}.{name}")
    return f"{place} is {ours!r:.200}, and should be {theirs!r:.200}"


async def check(provider, folder):
    """Return the counts of what was compared, and each difference."""
    counts, faults = Counter(), []
    for recording in recordings(folder):
        counts.update(["replies", recording.api, *(["streamed"] if recording.is_streamed else [])])
        try:
            async for what, ours, theirs in compare(provider, recording, counts):
                if ours != theirs:
                    faults.append(f"{recording.name}: {what}{difference(ours, theirs)}")
        except ModelError as error:
            faults.append(f"{recording.name}: the call failed: {error}")
    return counts, faults if counts else [f"No cassette in {folder} has a provider's tool or a citation."]


async def main(folder):
    with Provider() as provider:
        os.environ.update(provider.env)
        counts, faults = await check(provider, folder)
        await close_clients()
    print(*faults, *(f"{name}: {count}" for name, count in counts.items()), f"differences: {len(faults)}", sep="\n")
    return bool(faults)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    sys.exit(asyncio.run(main(parser.parse_args().folder)))
