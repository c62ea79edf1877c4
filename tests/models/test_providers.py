"""What particular providers send, and what they accept."""

import json

import anthropic
import httpx2
import openai
import pytest

from endstop import AgentConfig, tool
from endstop.models import ChatAdapter, MessagesAdapter, connection, register_adapter
from endstop.records.models import ModelSettings, ToolSchema
from endstop.testing import run_in_memory
from tests.models.harness import TASK, Watcher, answered, ask, failure, mark_stale, streamed
from tests.support.provider import KEY, Provider, call, hang, http_error, raw, say

CHAT = "compat/local"
EPHEMERAL = {"type": "ephemeral"}
USAGE = {"choices": [], "usage": {"prompt_tokens": 30, "completion_tokens": 4}}


@tool
def read() -> str:
    """Read a page."""
    return "word " * 600


async def run(model, **fields):
    return await run_in_memory(AgentConfig(name="a", model=model, instructions="Read.", tools=[read], **fields), "Go.")


def chunk(reason=None, **delta):
    return {"choices": [{"delta": delta, "finish_reason": reason}]}


def until_done(*events):
    return raw(streamed(*events).fault.body + "data: [DONE]\n\n", content_type="text/event-stream")


def capturing(sent):
    """An HTTP client that notes each body, and sends nothing."""

    def refuse(request):
        sent.append(json.loads(request.content))
        return httpx2.Response(400, json={"error": {"message": "Noted."}})

    return httpx2.AsyncClient(transport=httpx2.MockTransport(refuse), trust_env=False)


async def test_usage_and_done_end_a_reply_that_has_no_finish_reason(provider):
    provider.script(until_done(chunk(content="Hello."), USAGE))
    reply = await ask(CHAT)
    assert (reply.stop, reply.turn.text) == ("done", "Hello.")


@pytest.mark.parametrize(
    "step",
    [
        until_done(chunk(content="Hel")),
        streamed(chunk(content="Hel"), USAGE),
        until_done(chunk(tool_calls=[{"index": 0, "function": {"name": "read", "arguments": '{"a": '}}]), USAGE),
    ],
    ids=["no usage", "no done", "half a call"],
)
async def test_anything_less_is_a_broken_reply(provider, step):
    provider.script(step)
    assert (await failure(CHAT)).kind == "transient"


async def test_an_error_after_the_output_limit_leaves_the_reply_truncated(provider):
    provider.script(until_done(chunk("length", content="Hel"), USAGE | {"error": {"code": 400, "message": "Limit."}}))
    reply = await ask(CHAT)
    assert (reply.stop, reply.turn.text, reply.usage.total_tokens) == ("truncated", "Hel", 34)


@pytest.mark.parametrize("step", [1, 3, 100])
@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("\n<think>A secret, < 40.</think>\n\nIt is 55.", "It is 55."),
        ("<think></think>Yes.", "Yes."),
        ("<thing> and <think>this</think>", "<thing> and <think>this</think>"),
        ("<", "<"),
    ],
)
async def test_watchers_see_the_answer_and_no_leading_think_block(provider, text, answer, step):
    provider.script(streamed(*(chunk(content=text[at : at + step]) for at in range(0, len(text), step)), chunk("stop")))
    reply = await ask(CHAT, watcher=(watcher := Watcher()))
    assert watcher.text == reply.turn.text == answer


async def test_a_proxy_is_not_used_for_a_model_on_loopback(provider, model, monkeypatch):
    provider.script(say("Hello."))
    with Provider() as proxy:
        for name in ("http_proxy", "all_proxy", "no_proxy"):
            for spelling in (name, name.upper()):
                monkeypatch.setenv(spelling, "" if name == "no_proxy" else proxy.url)
        assert (await ask(model)).turn.text == "Hello."
    assert not proxy.requests


async def test_a_silent_connection_is_given_up(provider, model, monkeypatch):
    monkeypatch.setattr(connection, "SHORTEST_IDLE_TIMEOUT", 0.2)
    provider.script(hang("Hel"))
    error = await failure(model)
    assert (error.kind, "Timeout" in str(error)) == ("transient", True)


@pytest.mark.parametrize(("model_timeout", "idle"), [(60, 300), (3600, 1800)])
async def test_a_longer_model_timeout_allows_a_longer_silence(provider, model_timeout, idle):
    seen = []

    async def note(request):
        seen.append(request.extensions["timeout"])

    http = httpx2.AsyncClient(event_hooks={"request": [note]}, trust_env=False)
    async with openai.AsyncOpenAI(base_url=f"{provider.url}/v1", api_key=KEY, http_client=http) as client:
        register_adapter("own", ChatAdapter(client))
        provider.script(say("Hello."))
        await run("own/local", model_timeout=model_timeout)
    assert (seen[0]["connect"], seen[0]["read"]) == (10, idle)


async def test_extra_tools_are_added_to_the_agents_own(provider):
    hosted = {"type": "web_search_20250305", "name": "web_search"}
    client = anthropic.AsyncAnthropic(base_url=provider.url, api_key=KEY, http_client=capturing(sent := []))
    register_adapter("own", MessagesAdapter(client))
    await failure("own/m", settings=ModelSettings(extra={"tools": [hosted]}))
    assert [each["name"] for each in sent[0]["tools"]] == ["read", "search", "submit", "web_search"]


async def test_extra_goes_only_to_fallbacks_of_the_same_provider(provider):
    provider.script(http_error(404), http_error(404), say("Hello."))
    await run(CHAT, fallbacks=["compat/other", "gpt-6-luna"], model_settings={"extra": {"top_k": 5}})
    assert [request.body.get("top_k") for request in provider.requests] == [5, 5, None]


@pytest.mark.parametrize(("summary_model", "top_k"), [(None, 5), ("gpt-6-luna", None)])
async def test_a_summary_gets_its_models_extra_but_for_what_shapes_an_answer(provider, summary_model, top_k):
    def summaries():
        return [request.body for request in provider.requests if "tools" not in request.body]

    provider.respond = lambda request: say("Done.") if summaries() or "tools" not in request.body else call("read")
    settings = {"extra": {"top_k": 5, "stop": ["END"]}}
    await run(CHAT, context_window=3000, summary_model=summary_model, model_settings=settings)
    assert (summaries()[0].get("top_k"), summaries()[0].get("stop")) == (top_k, None)


@pytest.mark.parametrize(
    ("name", "is_old"),
    [
        ("claude-3-5-haiku-20241022-v1:0", True),
        ("claude-sonnet-4-20250514-v1:0", True),
        ("claude-opus-4-6-v1", True),
        ("claude-opus-4-7", False),
        ("claude-sonnet-5-5", False),
    ],
)
async def test_bedrock_gets_the_older_api_for_older_models(provider, name, is_old):
    http = capturing(sent := [])
    client = anthropic.AsyncAnthropicBedrock(base_url=provider.url, aws_region="r", api_key=KEY, http_client=http)
    register_adapter("aws", MessagesAdapter(client))
    await failure(f"aws/us.anthropic.{name}")
    assert (sent[0]["anthropic_version"] == "bedrock-2023-05-31") == is_old
    marks = sent[0]["messages"][-1]["content"][-1].get("cache_control"), sent[0].get("cache_control")
    assert marks == (EPHEMERAL, None)


@pytest.mark.parametrize(
    ("name", "extra", "mark"),
    [
        ("anthropic/claude-haiku-4.5", {}, EPHEMERAL),
        ("anthropic/claude-haiku-4.5", {"cache_control": {"ttl": "1h"}}, EPHEMERAL | {"ttl": "1h"}),
        ("anthropic/claude-haiku-4.5", {"cache_control": None}, None),
        ("openai/gpt-4o", {}, None),
    ],
)
async def test_claude_through_openrouter_is_told_where_to_cache(provider, name, extra, mark):
    provider.script(call("read"), say("Done."))
    await run(f"openrouter/{name}", model_settings={"extra": extra})
    body = provider.requests[1].body
    assert json.dumps(body).count("cache_control") == (2 if mark else 0)
    assert not mark or [body["messages"][at]["content"][-1]["cache_control"] for at in (0, -1)] == [mark, mark]
    assert not provider.rejections


@pytest.mark.parametrize(("host", "is_sent"), [("api.mistral.ai", False), ("localhost", True)])
async def test_mistral_gets_no_stream_options(host, is_sent):
    client = openai.AsyncOpenAI(base_url=f"https://{host}/v1", api_key=KEY, http_client=capturing(sent := []))
    register_adapter("own", ChatAdapter(client))
    await failure("own/mistral-large-latest")
    assert ("stream_options" in sent[0]) == is_sent


async def test_gemini_gets_names_and_definitions_that_it_takes(provider):
    shared = {"title": "Code", "type": "object", "properties": {"title": {"type": "string"}}}
    schema = {"type": "object", "properties": {"code": {"$ref": "#/$defs/Code"}}, "$defs": {"Code": shared}}
    tools = [ToolSchema(name="2fa", description="Check a code.", parameters=schema)]
    provider.script(call("_2fa"), say("Done."))
    turn = (await ask("gemini-flash-latest", tools=tools)).turn
    await ask("gemini-flash-latest", [TASK, *answered(turn)], tools=tools, answer_with=("2fa",))
    body = provider.requests[1].body
    holders = body["tools"][0], body["tool_choice"], body["messages"][-2]["tool_calls"][0]
    assert (turn.calls[0].name, {each["function"]["name"] for each in holders}) == ("2fa", {"_2fa"})
    assert holders[0]["function"]["parameters"]["$defs"] == {"Code": {k: shared[k] for k in ("type", "properties")}}
    assert shared["title"] == "Code"


@pytest.mark.parametrize("blank", ["", "\n\n"])
async def test_blank_text_still_parts_two_thinking_blocks(provider, blank):
    thought, gap = {"type": "thinking", "thinking": "Hm.", "signature": "s"}, {"type": "text", "text": blank}
    content = [thought, gap, thought, gap, {"type": "tool_use", "id": "t1", "name": "read", "input": {}}]
    provider.script(streamed({"type": "message", "content": content, "stop_reason": "tool_use"}))
    messages = [TASK, *answered((await ask("claude-sonnet-5-5")).turn)]
    await failure("claude-sonnet-5-5", messages)
    await failure("claude-sonnet-5-5", mark_stale(messages))
    fresh, stale = (request.body["messages"][1]["content"] for request in provider.requests[1:])
    assert [block["type"] for block in fresh] == ["thinking", "text", "thinking", "tool_use"]
    assert fresh[1]["text"].strip()
    assert [block["type"] for block in stale] == ["tool_use"]


@pytest.mark.parametrize(
    ("name", "complaint", "field"),
    [
        ("claude-sonnet-5-5", "`thinking` blocks cannot be modified.", '"signature"'),
        ("gpt-6-luna", "The encrypted content could not be verified.", '"encrypted_content"'),
    ],
)
@pytest.mark.parametrize("relents", [True, False])
async def test_refused_thinking_is_left_out_for_one_more_try(provider, name, complaint, field, relents):
    refused = http_error(400, complaint)
    provider.script(call("read").with_(thinking="Hm."), refused, say("Done.") if relents else refused)
    result = await run(name)
    assert [field in json.dumps(request.body) for request in provider.requests] == [False, True, False]
    assert (result.parsed == "Done.") == relents
    assert any("thinking" in warning for warning in result.warnings)


@pytest.mark.parametrize(
    ("name", "fields", "warns"),
    [
        ("ollama/qwen3", {}, True),
        (CHAT, {"fallbacks": ["ollama/qwen3"]}, True),
        ("ollama/qwen3", {"context_window": 32_000}, False),
        (CHAT, {}, False),
    ],
)
async def test_ollama_without_a_window_has_a_warning(provider, name, fields, warns):
    provider.script(say("Hello."))
    assert any("OLLAMA_CONTEXT_LENGTH" in each for each in (await run(name, **fields)).warnings) == warns


async def test_a_durable_run_goes_on_without_refused_thinking(provider, client, serve):
    """The worker's copy of the transcript must follow the change."""
    provider.script(call("read").with_(thinking="Hm."), http_error(400, "Bad encrypted content."), say("Done."))
    await serve(agent := AgentConfig(name="a", model="gpt-6-luna", instructions="Read.", tools=[read]))
    assert (await (await client.start(agent, "Go.")).result()).parsed == "Done."
    assert '"encrypted_content"' not in json.dumps(provider.requests[2].body)
