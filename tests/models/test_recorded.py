"""Each adapter on replies that real providers sent, held against what the official SDK reads in them."""

import json
from pathlib import Path

import anthropic
import openai
import pytest

from endstop.models.routing import resolve
from tests.models.harness import TASK, Watcher, answered, ask, calls_of, failure, request_for
from tests.support.provider import MODELS, raw

FILE = Path(__file__).parents[3] / "shared" / "recorded-replies" / "replies.jsonl"
if not FILE.exists():
    pytest.skip(f"The recorded replies are not part of the project, and {FILE} is absent.", allow_module_level=True)

RECORDS = [json.loads(line) for line in FILE.read_text().split("\n") if line]
MALFORMED = [record for record in RECORDS if '"tool_use_failed"' in record["body"]]
ERRORS = [record for record in RECORDS if record["status"] != 200 and record not in MALFORMED]
REPLIES = [record for record in RECORDS if record not in ERRORS + MALFORMED]
QUESTION = [{"role": "user", "content": "?"}]


def each(records):
    return pytest.mark.parametrize("record", records, ids=[record["source"] for record in records])


def serve(provider, record):
    kind = "text/event-stream" if record["stream"] else "application/json"
    provider.respond = lambda _: raw(record["body"], record["status"], content_type=kind)
    return MODELS[record["api"].replace("anthropic", "messages")]


async def by_anthropic(record):
    if record["stream"]:
        async with (
            anthropic.AsyncAnthropic() as client,
            client.messages.stream(model="m", max_tokens=1, messages=QUESTION) as stream,
        ):
            message = (await stream.get_final_message()).model_dump()
    else:
        message = json.loads(record["body"])
    content, usage = message["content"], message["usage"]
    return (
        "".join(block["text"] for block in content if block["type"] == "text"),
        [(block["name"], block["input"]) for block in content if block["type"] == "tool_use"],
        usage["input_tokens"] + usage["cache_read_input_tokens"] + usage["cache_creation_input_tokens"],
        usage["output_tokens"],
        [secret for block in content if (secret := block.get("signature") or block.get("data"))],
    )


async def by_responses(record):
    async with openai.AsyncOpenAI() as client:
        events = [event async for event in await client.responses.create(model="m", input="?", stream=True)]
    response = events[-1].response
    return (
        "".join(event.delta for event in events if event.type == "response.output_text.delta"),
        [(item.name, json.loads(item.arguments)) for item in response.output if item.type == "function_call"],
        response.usage.input_tokens,
        response.usage.output_tokens,
        [
            kept
            for item in response.output
            for key in ("encrypted_content", "phase")
            if (kept := getattr(item, key, None))
        ],
    )


async def by_chat(record):
    if record["stream"]:
        async with openai.AsyncOpenAI() as client:
            stream = await client.chat.completions.create(model="m", messages=QUESTION, stream=True)
            chunks = [chunk.model_dump() async for chunk in stream]
    else:
        chunks = [json.loads(record["body"])]
    deltas = [choice.get("delta") or choice["message"] for chunk in chunks for choice in chunk["choices"]]
    made = {}
    for delta in deltas:
        for n, piece in enumerate(delta.get("tool_calls") or ()):
            call = made.setdefault(piece.get("index", n), [piece["function"]["name"], ""])
            call[1] += piece["function"]["arguments"]
    usage = [chunk["usage"] for chunk in chunks if chunk["usage"]][-1]
    return (
        "".join(delta.get("content") or "" for delta in deltas),
        [(name, json.loads(arguments)) for name, arguments in made.values()],
        usage["prompt_tokens"],
        usage["completion_tokens"],
        [json.dumps(delta["reasoning_content"]) for delta in deltas if delta.get("reasoning_content")],
    )


@each(REPLIES)
async def test_a_reply_is_read_and_its_thinking_is_sent_back(provider, record):
    model = serve(provider, record)
    read = {"anthropic": by_anthropic, "responses": by_responses, "chat": by_chat}[record["api"]]
    text, made, input_tokens, output_tokens, kept = await read(record)
    assert text or made
    reply = await ask(model, watcher=(watcher := Watcher()))
    assert (reply.stop, reply.turn.text, watcher.text, calls_of(reply)) == ("done", text, text, made)
    assert (reply.usage.input_tokens, reply.usage.output_tokens) == (input_tokens, output_tokens)

    adapter, name = resolve(model)
    body = json.dumps(adapter.body(request_for(name, [TASK, *answered(reply.turn)])))
    assert [piece for piece in kept if piece not in body] == []


@each(ERRORS)
async def test_an_error_is_classified_and_quoted(provider, record):
    error = await failure(serve(provider, record))
    assert (error.kind, error.status) == (
        "transient" if record["status"] == 429 else "permanent",
        record["status"],
    )
    assert json.loads(record["body"])["error"]["message"] in str(error)


@each(MALFORMED)
async def test_a_turn_that_the_provider_found_malformed_is_discarded_not_fatal(provider, record):
    reply = await ask(serve(provider, record))
    assert reply.stop == "discarded"
    assert reply.detail.startswith("Tool ")
