"""A run's usage and cost are what the provider bills."""

import socket

import anthropic
import openai
import pytest

from endstop import AgentConfig, Budget, Price
from endstop.models import ChatAdapter, MessagesAdapter, register_adapter
from endstop.models.meter import Meter
from endstop.models.prices import context_window, priced
from endstop.records.usage import Usage
from endstop.testing import run_in_memory
from tests.models.harness import ask, streamed
from tests.support.provider import KEY, broken, call, hang, http_error, say

HAIKU = "claude-haiku-4-5"  # $1 in and $5 out, a million.
MILLION = Usage(input_tokens=1_000_000)


async def run(model, **fields):
    return await run_in_memory(AgentConfig(name="a", model=model, instructions="Greet.", **fields), "Hi.")


def message(**usage):
    return streamed(
        {"type": "message_start", "message": {"content": [{"type": "text", "text": "Hello."}], "usage": usage}},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 0}},
        {"type": "message_stop"},
    )


def completion(**usage):
    choice = {"delta": {"content": "Hello."}, "finish_reason": "stop"}
    return streamed({"choices": [choice], "usage": {"prompt_tokens": 1000, "completion_tokens": 100} | usage})


def response(*items, **fields):
    said = {"type": "message", "content": [{"type": "output_text", "text": "Hello."}]}
    whole = {"status": "completed", "output": [*items, said], "usage": {"input_tokens": 1000, "output_tokens": 100}}
    return streamed({"type": "response.completed", "response": whole | fields})


def search(action):
    return {"type": "web_search_call", "action": {"type": action}}


MIXED_WRITES = {"ephemeral_5m_input_tokens": 1000, "ephemeral_1h_input_tokens": 2000}
OWN_KEY = {"is_byok": True, "cost_details": {"upstream_inference_cost": 0.5}}
BILLS = {
    "writes for an hour": (HAIKU, message(cache_creation_input_tokens=3000, cache_creation=MIXED_WRITES), 0.00525),
    "searches": (HAIKU, message(input_tokens=1000, server_tool_use={"web_search_requests": 2}), 0.021),
    "no tier": ("gpt-5", response(), 0.00225),
    "flex": ("gpt-5", response(service_tier="flex"), 0.001125),
    "priority": ("gpt-5", response(service_tier="priority"), 0.0045),
    "an unknown tier": ("gpt-5", response(service_tier="new"), 0.00225),
    "hosted tools": ("gpt-5", response(search("search"), search("open_page"), {"type": "file_search_call"}), 0.01475),
    "stated": ("openrouter/new/model", completion(cost=0.25), 0.25),
    "stated as free": ("openrouter/openai/gpt-4o", completion(cost=0), 0),
    "an own key": ("openrouter/new/model", completion(cost=0.25, **OWN_KEY), 0.75),
    "no own key": ("openrouter/new/model", completion(cost=0.25, **OWN_KEY | {"is_byok": False}), 0.25),
    "stated badly": ("openrouter/openai/gpt-4o", completion(cost="much"), 0.0035),
    "in an unknown currency": ("compat/local", completion(cost=0.25), None),
}


@pytest.mark.parametrize(("name", "step", "cost"), BILLS.values(), ids=BILLS.keys())
async def test_a_call_costs_what_is_billed(provider, name, step, cost):
    provider.script(step)
    result = await run(name)
    assert (result.parsed, result.usage.cost_usd) == ("Hello.", pytest.approx(cost))


async def test_a_given_price_wins_over_a_stated_cost(provider):
    provider.script(completion(cost=0.25))
    result = await run("openrouter/a/b", prices={"openrouter/a/b": Price(input=1, output=0)})
    assert result.usage.cost_usd == pytest.approx(0.001)


async def test_every_iteration_is_billed_at_its_own_models_price(provider):
    iterations = [
        {"type": "compaction", "input_tokens": 9000, "output_tokens": 200},
        {"type": "advisor_message", "model": "claude-sonnet-5-5", "input_tokens": 500, "output_tokens": 100},
        {"type": "message", "input_tokens": 1000, "output_tokens": 20},
    ]
    provider.script(*[message(input_tokens=1000, output_tokens=20, iterations=iterations)] * 2)
    usage = (await run(HAIKU)).usage
    assert (usage.input_tokens, usage.output_tokens, usage.cost_usd) == (10_500, 320, pytest.approx(0.0131))
    assert (await ask(HAIKU)).request_tokens == 1000


def bedrock(url):
    return MessagesAdapter(anthropic.AsyncAnthropicBedrock(base_url=url, aws_region="r", api_key=KEY))


def vertex(url):
    return MessagesAdapter(anthropic.AsyncAnthropicVertex(base_url=url, region="r", project_id="p", access_token=KEY))


def foundry(url):
    return MessagesAdapter(anthropic.AsyncAnthropicFoundry(base_url=url, api_key=KEY))


def azure(url):
    return ChatAdapter(openai.AsyncAzureOpenAI(azure_endpoint=url, api_key=KEY, api_version="v"))


def tenant(url):
    return MessagesAdapter(lambda context: anthropic.AsyncAnthropic(base_url=url, api_key=KEY))


def bedrock_tenant(url):
    return MessagesAdapter(lambda context: bedrock(url).client)


@pytest.mark.parametrize(
    ("adapter", "name", "cost"),
    [
        (bedrock, f"us.anthropic.{HAIKU}-20251001-v1:0", 1.1),
        (bedrock_tenant, f"us.anthropic.{HAIKU}-20251001-v1:0", 1.1),
        (vertex, f"{HAIKU}@20251001", 1),
        (foundry, HAIKU, 1),
        (azure, "gpt-4.1", 2),
        (tenant, HAIKU, 1),
    ],
)
async def test_a_users_client_has_a_price_and_a_window(provider, adapter, name, cost):
    register_adapter("own", made := adapter(provider.url))
    meter = Meter(made.assembler.api, client=made.client or made.choose({}))
    assert priced(f"own/{name}", MILLION, None, meter).cost_usd == pytest.approx(cost)
    assert context_window(f"own/{name}") >= 200_000


@pytest.mark.parametrize("cut", [hang, broken])
async def test_under_a_cap_a_call_that_was_cut_short_is_estimated(provider, model, cut):
    provider.script(say("Hello."), cut("word " * 400), say("Hello."))
    await ask(model)  # Loading the SDK may take longer than the time-out.
    prices = {model: Price(input=0, output=1000)}
    result = await run(model, model_timeout=1, prices=prices, budget=Budget(max_cost_usd=0.4))
    assert result.usage.cost_usd >= 0.5
    assert any("estimated" in warning for warning in result.warnings)


async def test_a_refused_or_counted_call_is_not_estimated(provider, model):
    provider.script(http_error(500), say("Hello.", input_tokens=50, output_tokens=1))
    result = await run(model, budget=Budget(max_tokens=10_000))
    assert (result.usage.total_tokens, result.warnings) == (51, ())


@pytest.mark.parametrize("cap", [None, 10_000])
async def test_a_server_that_counts_nothing_is_estimated_and_warned_of_under_a_cap(provider, cap):
    provider.script(completion(prompt_tokens=0, completion_tokens=0))
    result = await run("compat/local", budget=Budget(max_tokens=cap))
    assert (result.usage.total_tokens > 0, result.usage.estimated_calls, bool(result.warnings)) == (True, 1, bool(cap))


async def test_a_call_that_is_stopped_before_its_request_has_left_costs_nothing(provider, monkeypatch):
    budget = Budget(max_llm_retries=1)
    provider.script(hang())
    sent = await run("compat/local", budget=budget, model_timeout=1)
    with socket.create_server(("127.0.0.1", 0)) as never_shakes_hands:
        monkeypatch.setenv("ENDSTOP_COMPAT_BASE_URL", f"https://127.0.0.1:{never_shakes_hands.getsockname()[1]}")
        unsent = await run("compat/local", budget=budget, model_timeout=0.2)
    assert "model_timeout" in unsent.error.message
    assert (unsent.usage.estimated_calls, unsent.usage.total_tokens) == (0, 0)
    assert sent.usage.estimated_calls == len(provider.requests)


async def test_mistrals_cached_tokens_are_read(provider):
    provider.script(completion(prompt_tokens=900, completion_tokens=5, num_cached_tokens=800))
    assert (await run("compat/mistral-medium")).usage.cache_read_tokens == 800


async def test_a_call_that_was_cut_short_in_a_tools_arguments_is_estimated(provider, model):
    provider.script(
        call("submit_output", text="word " * 4_000).with_(fault="unfinished"), say("Hello.", output_tokens=2)
    )
    result = await run(model, budget=Budget(max_tokens=100_000))
    assert result.usage.output_tokens >= 5_000
