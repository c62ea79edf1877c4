"""What the official SDKs read in a reply. Nothing here uses Endstop's own reading, which is held against it."""

import json
from dataclasses import dataclass, field

import anthropic
import openai

QUESTION = [{"role": "user", "content": "?"}]


@dataclass
class Reading:
    text: str = ""
    # Each is a URL, a title, a quote, a start and an end.
    citations: list = field(default_factory=list)
    # Each is a tool, its arguments, its status and the URLs of its sources.
    calls: list = field(default_factory=list)
    # For each call, the pieces of its result that can be read.
    outputs: list = field(default_factory=list)
    searches: int = 0
    file_searches: int = 0
    # All input, output, and the input that a cache served and took in.
    tokens: tuple = ()
    # The reply in the provider's own form.
    items: list = field(default_factory=list)

    def add_call(self, tool, arguments, status, urls, output):
        self.calls.append((tool, arguments, status, list(dict.fromkeys(filter(None, urls)))))
        self.outputs.append([piece for piece in output if piece])

    def cite(self, url, title, quote, start, end):
        self.citations.append((url or "", " ".join((title or "").split()), quote or "", start, end))


def plain(model):
    return model.to_dict(mode="json", warnings=False)


def under(value, *names):
    """Every text that has one of these names, at any depth."""
    if isinstance(value, list):
        return [text for each in value for text in under(each, *names)]
    if not isinstance(value, dict):
        return []
    own = [value[name] for name in names if isinstance(value.get(name), str)]
    return own + under(list(value.values()), *names)


async def of_messages(is_streamed):
    asked = {"model": "m", "max_tokens": 1, "messages": QUESTION}
    async with anthropic.AsyncAnthropic() as client:
        if is_streamed:
            async with client.beta.messages.stream(**asked) as stream:
                message = plain(await stream.get_final_message())
        else:
            message = plain(await client.beta.messages.create(**asked))
    usage, blocks = message["usage"], message["content"]
    read, written = (usage.get(f"cache_{name}_input_tokens") or 0 for name in ("read", "creation"))
    found = Reading(
        items=blocks, tokens=(usage["input_tokens"] + read + written, usage["output_tokens"], read, written)
    )
    found.searches = (usage.get("server_tool_use") or {}).get("web_search_requests", 0)
    results = {block["tool_use_id"]: block for block in blocks if "tool_use_id" in block}
    fetched = [each["content"] for each in results.values() if each["type"] == "web_fetch_tool_result"]
    pages = {each["content"].get("title"): each["url"] for each in fetched if "url" in each}
    for block in blocks:
        if block["type"] == "text":
            start, found.text = len(found.text), found.text + block["text"]
            for each in block.get("citations") or ():
                title = each.get("title") or each.get("document_title")
                found.cite(each.get("url") or pages.get(title), title, each["cited_text"], start, len(found.text))
        elif block["type"] in ("server_tool_use", "mcp_tool_use"):
            result = results.get(block["id"], {})
            has_failed = result.get("is_error") or under(result, "error_code")
            status = "unfinished" if not result else "failed" if has_failed else "ok"
            is_binary = "base64" in under(result, "type")
            output = [] if is_binary else under(result, "text", "stdout", "stderr", "error_code", "content", "data")
            found.add_call(block["name"], block["input"], status, under(result, "url"), output)
    return found


async def of_responses(is_streamed):
    async with openai.AsyncOpenAI() as client:
        response = await client.responses.create(model="m", input="?", stream=is_streamed)
        response = plain([event async for event in response][-1].response if is_streamed else response)
    usage = response["usage"]
    cached = usage["input_tokens_details"]["cached_tokens"]
    found = Reading(items=response["output"], tokens=(usage["input_tokens"], usage["output_tokens"], cached, 0))
    for item in found.items:
        kind, status = item["type"], "failed" if item.get("error") or item.get("status") == "failed" else "ok"
        if kind == "message":
            if found.text and any(under(item["content"], "text")):
                found.text += "\n\n"
            for part in item["content"]:
                before, found.text = len(found.text), found.text + part["text"]
                for each in part.get("annotations") or ():
                    start, end = (before + each.get(name, each.get("index")) for name in ("start_index", "end_index"))
                    place = (start, end) if end > before else (None, None)
                    found.cite(each.get("url"), each.get("title") or each.get("filename"), "", *place)
        elif kind == "web_search_call":
            action = {name: value for name, value in (item.get("action") or {}).items() if name != "sources"}
            found.searches += status == "ok" and action.get("type", "search") == "search"
            found.add_call("web_search", action, status, under(item, "url"), under(item, "name"))
        elif kind == "mcp_call":
            found.add_call(item["name"], json.loads(item["arguments"]), status, [], [item.get("output")])
        elif kind in ("file_search_call", "code_interpreter_call", "image_generation_call"):
            found.file_searches += kind == "file_search_call"
            given = {name: item[name] for name in ("queries", "code", "revised_prompt") if item.get(name)}
            found.add_call(kind.removesuffix("_call"), given, status, [], under(item, "logs", "text"))
    return found


async def of_chat(is_streamed):
    async with openai.AsyncOpenAI() as client:
        reply = await client.chat.completions.create(model="m", messages=QUESTION, stream=is_streamed)
        chunks = [plain(chunk) async for chunk in reply] if is_streamed else [plain(reply)]
    deltas = [choice.get("delta") or choice.get("message") or {} for chunk in chunks for choice in chunk["choices"]]
    found = Reading(text="".join(delta.get("content") or "" for delta in deltas))
    for usage in filter(None, (chunk.get("usage") or chunk.get("x_groq", {}).get("usage") for chunk in chunks)):
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        found.tokens = (usage["prompt_tokens"], usage["completion_tokens"], cached, 0)
    for each in (each.get("url_citation") for delta in deltas for each in delta.get("annotations") or ()):
        if each:
            place = (each["start_index"], each["end_index"]) if each.get("end_index") else (None, None)
            found.cite(each["url"], each.get("title"), each.get("content"), *place)
    for each in {each["index"]: each for delta in deltas for each in delta.get("executed_tools") or ()}.values():
        found.add_call(each["type"], json.loads(each["arguments"]), "ok", under(each, "url"), [each.get("output")])
    if found.citations and not found.calls:
        found.add_call("web_search", {}, "ok", [url for url, *_ in found.citations], [])
    return found


READERS = {"messages": of_messages, "responses": of_responses, "chat": of_chat}
