"""What is cached and what that costs, by the makers' rules as the loopback provider simulates them."""

import re
from pathlib import Path

import openai
import pytest
from pydantic import BaseModel, Field

from endstop import AgentConfig, Budget, ModelGrader, ModelSettings, tool
from endstop.models import ResponsesAdapter, register_adapter
from endstop.testing import conversation_in_memory, run_in_memory
from tests.support.provider import KEY, Request, call, calls, say
from tests.support.provider_caches import Caches, pieces

CLAUDE, GPT = "claude-sonnet-5-5", "gpt-6-luna"
INSTRUCTIONS = "Follow the rules of the house. " * 200
every_route = pytest.mark.parametrize("name", [CLAUDE, GPT, f"compat/{GPT}", "openrouter/anthropic/claude-sonnet-5.5"])


@tool
async def page(n: int) -> str:
    return f"Page {n}. " * 500


class Memory:
    def recall(self, context, query):
        return [f"Recalled for {query}"]

    def store(self, context, episode):
        pass


@pytest.fixture
def bill(provider):
    provider.caches = Caches()
    yield provider.caches.bill
    assert not provider.rejections


def agent(name, **options):
    return AgentConfig(**{"name": "desk", "model": name, "instructions": INSTRUCTIONS} | options)


async def talk(config, *messages):
    async with conversation_in_memory(config) as chat:
        for message in messages:
            (await (await chat.send(message)).result()).unwrap()


@every_route
@pytest.mark.parametrize("memory", [None, Memory()])
async def test_a_batch_caches_its_instructions_and_none_of_its_documents(provider, bill, name, memory):
    provider.respond = lambda request: call("submit_output", value=1)
    for number in range(3):
        result = await run_in_memory(agent(name, output_schema=int, memory=memory), f"Document {number}. " * 500)
    shared = bill[0].written
    assert 1_500 < shared < 1_700
    assert [(line.read, line.written) for line in bill] == [(0, shared), (shared, 0), (shared, 0)]
    assert (result.usage.cache_read_tokens, result.usage.input_tokens) == (shared, bill[-1].tokens)
    assert ("Recalled for Document 2" in provider.requests[-1].system) == bool(memory)


async def test_with_no_instructions_claude_caches_the_tools(provider, bill):
    async def long() -> str:
        return ""

    long.__doc__ = INSTRUCTIONS
    provider.respond = lambda request: say("Done.")
    for task in ("One.", "Two."):
        await run_in_memory(agent(CLAUDE, instructions="", tools=[tool(long)]), task)
    assert bill[1].read > 1_500


async def test_a_nested_type_is_sent_without_the_titles_that_repeat_its_names(provider):
    class Leg(BaseModel):
        flight_number: str
        title: str = Field(title="Mr, Ms or Dr")

    @tool
    async def book(legs: list[Leg]) -> str:
        return "Booked."

    provider.script(say("Done."))
    await run_in_memory(agent(CLAUDE, tools=[book]), "Go.")
    [leg] = provider.requests[0].body["tools"][0]["input_schema"]["$defs"].values()
    fields = {"flight_number": {"type": "string"}, "title": {"type": "string", "title": "Mr, Ms or Dr"}}
    assert (leg["properties"], "title" in leg) == (fields, False)


@every_route
async def test_a_run_reads_all_of_its_last_request_through_notes_and_a_wide_round(provider, bill, name):
    wide = calls(*(("page", {"n": n}) for n in range(100, 125)))
    provider.script(*(call("page", n=n) for n in range(7)), wide, call("page", n=8), say("Done."))
    (await run_in_memory(agent(name, tools=[page], budget=Budget(max_llm_calls=10, max_tool_calls=99)), "Go.")).unwrap()
    assert "Finish now" in " ".join(provider.requests[-1].user_texts)
    assert [line.read for line in bill[1:]] == [line.tokens for line in bill[:-1]]


@every_route
async def test_a_summary_and_a_graders_material_are_not_written(provider, bill, name):
    numbers = iter(range(12))

    def respond(request):
        if not request.tools:
            return say("All was pages." if "condense" in request.system else '{"good": 1}')
        return say("Done. " * 1_000) if (n := next(numbers, None)) is None else call("page", n=n)

    provider.respond = respond
    options = {"budget": Budget(max_tool_calls=99), "grader": ModelGrader(model=name, criteria={"good": "Is it?"})}
    await run_in_memory(agent(name, tools=[page], context_window=12_000, **options), "Go.")
    once = [line for line, request in zip(bill, provider.requests, strict=True) if not request.tools]
    assert len(once) > 1 and all(line.plain > 1_024 and not line.written for line in once)


@every_route
async def test_a_wrap_up_writes_nothing(provider, bill, name):
    provider.script(call("page", n=1), call("page", n=2), say("Done."))
    await run_in_memory(agent(name, tools=[page], budget=Budget(max_llm_calls=3, on_max="wrap_up")), "Go.")
    assert bill[-1].written == 0
    # The `tool_choice` that makes Claude answer costs it the cache of the messages.
    assert 1_500 < bill[-1].read < bill[0].tokens if "claude" in name else bill[-1].read == bill[-2].tokens


@every_route
async def test_the_turn_after_a_note_reads_up_to_that_note_however_far_back(provider, bill, name):
    rounds = [call("page", n=n).with_(thinking="Hm.") for n in range(79)]
    provider.script(*rounds, say("Done."), say("Welcome."))
    await talk(agent(name, tools=[page], budget=Budget(max_llm_calls=80, max_tool_calls=99)), "Go.", "Thanks.")
    noted = ["your turns" in " ".join(request.user_texts) for request in provider.requests]
    assert noted == [False] * 55 + [True] * 25 + [False]
    assert bill[-1].read == bill[54].tokens


@every_route
async def test_what_memory_recalls_for_a_turn_spares_the_cache_of_earlier_turns(provider, bill, name):
    provider.respond = lambda request: say("An answer. " * 200, thinking="Hm.")
    await talk(agent(name, memory=Memory()), *(f"Question {n}." for n in range(6)))
    for number, request in enumerate(provider.requests):
        said = " ".join([request.system, *request.user_texts])
        assert re.findall(r"Recalled for Question (\d)", said) == [str(number)]
    assert all(line.tokens - line.read < 1_300 for line in bill[1:]) and bill[-1].tokens > 4_000


@pytest.mark.parametrize(
    ("name", "extra"), [("gpt-5.5", {}), ("o3", {}), ("compat/local", {}), (GPT, {"prompt_cache_options": None})]
)
async def test_a_model_that_takes_no_markers_gets_none(provider, name, extra):
    provider.script(say("Done."))
    await run_in_memory(agent(name, model_settings={"extra": extra}), "Go.")
    assert "cache" not in str(provider.requests[0].body)


async def test_a_dated_version_of_azures_api_gets_no_markers(provider):
    async with openai.AsyncAzureOpenAI(base_url=f"{provider.url}/v1", api_key=KEY, api_version="2025-04-01") as client:
        register_adapter("azure", ResponsesAdapter(client))
        provider.script(say("Done."))
        (await run_in_memory(agent(f"azure/{GPT}"), "Go.")).unwrap()
    assert "cache" not in str(provider.requests[0].body)


async def test_the_guides_advice_on_a_temperature_works_with_its_own_model(provider):
    guide = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
    [example] = [block for block in re.findall(r"```python\n(.*?)```", guide, re.DOTALL) if "temperature" in block]
    exec(example, names := {})
    provider.respond = lambda request: say("Done.")
    for name in (names["agent"].model, *names["agent"].fallbacks):
        (await run_in_memory(names["agent"].with_(model=name, fallbacks=[]), "Go.")).unwrap()
    assert [request.body.get("temperature") for request in provider.requests] == [None, 0]
    assert (await run_in_memory(agent(CLAUDE, model_settings={"extra": {"temperature": 0}}), "Go.")).error


def by_hand(api, *texts, **fields):
    """A request whose user and model speak in turn. Claude is told to cache at its end, as OpenAI does by itself."""
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    own = {"model": CLAUDE, "cache_control": {"type": "ephemeral"}} if api == "messages" else {"model": GPT}
    return Request(api, own | {"input" if api == "responses" else "messages": messages} | fields, {}, 0, 0)


@pytest.mark.parametrize(("api", "in_sight", "lifetime"), [("messages", 10, 300), ("responses", 20, 1_800)])
def test_the_simulated_caches_have_the_published_limits(api, in_sight, lifetime):
    def read_after(first, second, seconds=0):
        caches = Caches(clock=iter([0, seconds]).__next__)
        return [caches.charge(each).read for each in (first, second)][1]

    first = by_hand(api, INSTRUCTIONS)
    whole = pieces(first)[-1].total
    assert read_after(first, by_hand(api, INSTRUCTIONS, *["Yes.", "More."] * in_sight)) == whole
    assert read_after(first, by_hand(api, INSTRUCTIONS, *["Yes.", "More."] * (in_sight + 1))) == 0
    assert [read_after(first, first, seconds) for seconds in (lifetime - 1, lifetime)] == [whole, 0]
    assert read_after(by_hand(api, "Short."), by_hand(api, "Short.")) == 0
    assert read_after(by_hand(api, INSTRUCTIONS, "Yes.", "A note."), by_hand(api, INSTRUCTIONS, "Yes.", "More.")) == 0
    assert read_after(first, by_hand(api, INSTRUCTIONS, tools=[{"name": "new"}])) == 0
    assert read_after(first, by_hand(api, INSTRUCTIONS, tools=[{"name": "new", "defer_loading": True}])) == whole
    assert Caches().charge(first).dollars == pytest.approx(whole * 1.25 * (2 if api == "messages" else 0.1) / 1e6)


@pytest.mark.parametrize("value", ["1h", True, False])
@pytest.mark.parametrize(("name", "field"), [(CLAUDE, "cache_control"), (GPT, "prompt_cache_options")])
async def test_malformed_options_for_the_cache_are_named_before_any_request(provider, name, field, value):
    agent = AgentConfig(name="desk", model=name, model_settings=ModelSettings(extra={field: value}))
    result = await run_in_memory(agent, "Hello.")
    assert (result.ending, provider.requests) == ("invalid_config", [])
    assert f"{field!r} in the model settings' extra can't be {value!r}" in result.error.message
