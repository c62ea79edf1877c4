"""Searches in whole runs: the real loop and the real SDKs, against the loopback provider."""

import json
import threading

import pytest
from pydantic import BaseModel

from endstop import AgentConfig, Budget, Citation, ConfigError, ModelSettings, Price, tool
from endstop.models import register_endpoint, routing
from endstop.testing import ScriptedModel, cited, conversation_in_memory, reasoning, run_in_memory
from endstop.tools import WebSearch
from tests.models.harness import close_clients
from tests.support.provider import MODELS, Search, call, gated, http_error, say, truncated
from tests.web_search.pages import ANSWER, CITES, CLAUDE, FERRY, GPT, PLACED, SEARCH, TEXT, TIDES, guide, placed

both = pytest.mark.parametrize("model", [CLAUDE, GPT])
OPEN = Search(SEARCH.query, is_open=True)
PAUSED = say("Looking.", searches=(OPEN,), stop="paused")
FOUND = call("clock").with_(searches=(SEARCH,), text=TEXT, cites=CITES, thinking="Hm.")
IN_EXTRA = {CLAUDE: {"type": "web_search_20260318", "name": "web_search"}, GPT: {"type": "web_search"}}


@pytest.fixture(autouse=True)
async def own_clients(monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)  # Loading certificates would take longer than a test.
    routes = dict(routing.routes)
    yield
    await close_clients()
    routing.routes.clear()
    routing.routes.update(routes)


@tool(read_only=True)
def clock() -> str:
    return "noon"


@tool
def book() -> str:
    return "booked"


async def run(agent, **options):
    events = []
    result = await run_in_memory(agent, "When is high tide?", on_event=events.append, **options)
    return result, events


def provider_calls(events):
    turns = [each.turn if each.type == "model_replied" else each for each in events]
    return [each for turn in turns for each in getattr(turn, "provider_calls", ())]


@both
@pytest.mark.parametrize("way", ["WebSearch", "extra"])
async def test_searches_and_citations_are_kept_and_priced_however_the_tool_was_given(provider, model, way):
    by_hand = AgentConfig(name="guide", model=model, model_settings=ModelSettings(extra={"tools": [IN_EXTRA[model]]}))
    provider.script(ANSWER, ANSWER.with_(searches=(), cites=()))
    result, events = await run(agent := guide(model) if way == "WebSearch" else by_hand)
    assert (result.unwrap(), placed(result.parsed, result.citations)) == (TEXT, PLACED)
    [search] = provider_calls(events)
    assert (search.tool, search.status, json.loads(search.arguments)["query"]) == ("web_search", "ok", SEARCH.query)
    if (model, way) != (GPT, "extra"):  # Responses lists the pages only if it is asked to.
        assert [each.url for each in search.sources] == [TIDES[0], FERRY[0]]
    without, _ = await run(agent)
    assert (result.usage.web_searches, result.usage.unpriced_calls, without.citations) == (1, 0, ())
    assert result.usage.cost_usd - without.usage.cost_usd == pytest.approx(0.01)


async def test_each_api_is_sent_the_limits_in_its_own_form(provider):
    provider.respond = lambda _: say("Six.")
    for model in (CLAUDE, GPT):
        search = WebSearch(max_uses=2, allowed_domains=["tides.example"])
        (await run(AgentConfig(name="guide", model=model, tools=[search])))[0].unwrap()
    messages, responses = (each.body for each in provider.requests)
    assert messages["tools"][0].items() >= {"max_uses": 2, "allowed_domains": ["tides.example"]}.items()
    assert responses["tools"] == [{"type": "web_search", "filters": {"allowed_domains": ["tides.example"]}}]
    assert responses["max_tool_calls"] == 2


async def test_a_chat_servers_citations_are_kept_and_untrusted_and_its_price_is_said_to_be_partial(provider):
    provider.script(call("book").with_(text=TEXT, cites=CITES), say(TEXT, cites=CITES))
    asked, prices = [], {MODELS["chat"]: Price(input=1, output=1)}
    agent = AgentConfig(name="guide", model=MODELS["chat"], tools=[book], prices=prices)
    result, _ = await run(agent, decide=lambda item: asked.append(item.untrusted) or True)
    assert (placed(result.parsed, result.citations), asked) == (PLACED, [("web_search",)])
    assert result.usage.unpriced_calls == 2


@both
async def test_an_effect_in_the_very_reply_that_searched_needs_a_person(provider, model):
    provider.script(call("book"), call("book").with_(searches=(SEARCH,)), say("Not booked."))
    asked = []
    result, _ = await run(guide(model, book), decide=lambda item: asked.append(item.untrusted) or False)
    assert (result.unwrap(), asked) == ("Not booked.", [("web_search",)])
    assert [each == "booked" for each in provider.requests[-1].results] == [True, False]


@both
async def test_the_provider_gets_its_own_items_back(provider, model):
    provider.script(FOUND, say("Six."))
    (await run(guide(model, clock)))[0].unwrap()
    sent = json.dumps(provider.requests[1].body)
    own = ("encrypted_content", "encrypted_index", "signature") if model == CLAUDE else ("ws_1_0", "url_citation")
    assert [each for each in own if each not in sent] == []
    assert provider.requests[1].user_texts == ["When is high tide?"]


@both
async def test_a_search_goes_with_strict_schemas_and_deferred_tools(provider, model):
    @tool(read_only=True, deferred=True)
    def moon() -> str:
        """The phase of the moon."""
        return "full"

    provider.script(call("find_tools", query="moon").with_(searches=(SEARCH,), thinking="Hm."), call("moon"), ANSWER)
    result, _ = await run(guide(model, moon, strict=True))
    assert (placed(result.unwrap(), result.citations), provider.requests[2].results[-1]) == (PLACED, "full")
    assert all("web_search" in each.tools for each in provider.requests)


async def test_a_paused_reply_is_one_answer_and_each_search_is_billed_once(provider):
    first = say("High tide is at six.", searches=(SEARCH, OPEN), cites=CITES[:1], stop="paused")
    provider.script(first, say(" And the ferry leaves at five.", searches=(SEARCH,), cites=CITES[1:]))
    result, events = await run(guide())
    assert result.unwrap() == "High tide is at six. And the ferry leaves at five."
    assert (placed(result.parsed, result.citations), result.usage.web_searches) == (PLACED, 2)
    _, begun, finished = provider_calls(events)
    assert (begun.status, finished.status, finished.id) == ("unfinished", "ok", begun.id)
    assert finished.arguments == begun.arguments
    assert provider.requests[1].body["messages"][-1]["role"] == "assistant"


@pytest.mark.parametrize("first", [PAUSED, call("clock").with_(searches=(OPEN,))], ids=["paused", "beside a call"])
async def test_steering_waits_for_an_open_search_and_is_then_read(provider, first):
    provider.script(gated(gate := threading.Event(), first), ANSWER, say("Seven in Bergen."))
    async with conversation_in_memory(guide(CLAUDE, clock)) as chat:
        turn = await chat.send("When is high tide?")
        async for event in turn.events():
            if event.type == "model_started":
                break
        await chat.send("In Bergen.", when_busy="steer")
        gate.set()
        assert (await turn.result()).unwrap() == "Seven in Bergen."
    assert ["In Bergen." in " ".join(each.user_texts) for each in provider.requests] == [False, False, True]
    assert "encrypted_content" in json.dumps(provider.requests[2].body)


@pytest.mark.parametrize("calls", [2, 3, 4])
async def test_pauses_count_against_the_budget_and_no_note_breaks_a_request(provider, calls):
    provider.respond = lambda request: say(
        "More.", searches=(SEARCH, OPEN) if request.turns else (OPEN,), stop="paused"
    )
    result, _ = await run(guide(budget=Budget(max_llm_calls=calls)))
    assert (result.error is not None, len(provider.requests), provider.rejections) == (True, calls, [])


@pytest.mark.parametrize(
    ("model", "fallback", "first"), [(CLAUDE, GPT, FOUND), (GPT, CLAUDE, FOUND), (CLAUDE, GPT, PAUSED)]
)
async def test_a_fallback_is_told_in_words_what_the_other_provider_found(provider, model, fallback, first):
    provider.script(first, http_error(401), call("book"), ANSWER)
    asked = []
    agent = guide(model, clock, book, fallbacks=[fallback])
    result, _ = await run(agent, decide=lambda item: asked.append(item.untrusted) or True)
    assert (placed(result.unwrap(), result.citations), asked) == (PLACED, [("web_search",)])
    told = "\n".join((request := provider.requests[2]).user_texts)
    assert (request.model, SEARCH.query in told, TIDES[0] in told) == (fallback, True, first is FOUND)
    assert "sealed" not in json.dumps(request.body)


class Advice(BaseModel):
    text: str


@both
async def test_sources_and_the_mark_outlast_a_summary(provider, model):
    @tool(read_only=True)
    def read() -> str:
        return "word " * 900

    steps, summaries, asked = [FOUND, *[call("read")] * 6, call("book"), call("submit_output", text="Six.")], [], []

    def respond(request):
        if request.tools:
            return steps.pop(0)
        summaries.append(request.user_texts[0])
        return say("It was looked up.")

    provider.respond = respond
    agent = guide(model, clock, read, book, context_window=6_000, output_schema=Advice)
    result, _ = await run(agent, decide=lambda item: asked.append(item.untrusted) or True)
    assert TIDES[0] in summaries[0] and TIDES[0] not in json.dumps(provider.requests[-1].body)
    assert [(each.url, each.start) for each in result.citations] == [(TIDES[0], None), (FERRY[0], None)]
    assert (result.unwrap(), asked) == (Advice(text="Six."), [("web_search",)])


@both
async def test_a_typed_answer_has_a_page_that_was_found_before_a_summary(provider, model):
    @tool(read_only=True)
    def read() -> str:
        return "word " * 900

    steps = [FOUND.with_(cites=()), *[call("read")] * 6, call("submit_output", text=f"See {FERRY[0]}.")]
    provider.respond = lambda request: steps.pop(0) if request.tools else say(f"It is at {FERRY[0]}.")
    result, _ = await run(guide(model, clock, read, context_window=6_000, output_schema=Advice))
    assert TIDES[0] not in json.dumps(provider.requests[-1].body)
    assert [each.url for each in result.citations] == [FERRY[0]]


@both
async def test_a_typed_answer_has_the_found_pages_that_it_names(provider, model):
    pages = Search("tides", (("https://tides.example", "Home"), TIDES, FERRY))
    provider.script(call("submit_output", text=f"See {TIDES[0]}, or https://made.up/.").with_(searches=(pages,)))
    result, _ = await run(guide(model, output_schema=Advice))
    assert [each.url for each in result.citations] == [TIDES[0]]


@both
async def test_a_later_turn_has_only_its_own_citations_and_may_lose_the_tool(provider, model):
    provider.script(ANSWER.with_(thinking="Hm."), say("Yes."))
    async with conversation_in_memory(guide(model, clock)) as chat:
        assert (await (await chat.send("When?")).result()).citations
        chat._allowed_tools = ["clock"]
        second = await (await chat.send("Sure?")).result()
        assert (second.unwrap(), second.citations) == ("Yes.", ())
        assert placed(TEXT, (await chat.transcript())[1].citations) == PLACED
    assert "web_search" not in provider.requests[1].tools and TIDES[0] in "".join(provider.requests[1].user_texts)


@both
@pytest.mark.parametrize("cut", [ANSWER.with_(fault="broken"), truncated(ANSWER)], ids=["broken", "truncated"])
async def test_a_search_in_a_reply_that_is_cut_short_is_journalled_and_paid_for(provider, model, cut):
    provider.script(cut, say("Six."))
    result, events = await run(guide(model))
    assert (result.unwrap(), result.usage.web_searches, len(provider_calls(events))) == ("Six.", 1, 1)
    assert result.usage.cost_usd > 0.01


@both
async def test_a_failed_search_is_journalled_and_free(provider, model):
    provider.script(say("I couldn't look.", searches=(Search("tides", error="unavailable"),)))
    result, events = await run(guide(model))
    assert ([each.status for each in provider_calls(events)], result.usage.web_searches) == (["failed"], 0)


@pytest.mark.parametrize(("own", "each"), [(None, 0.01), (25, 0.025)])
async def test_searches_count_against_a_cap_on_cost_also_under_a_price_of_ones_own(provider, own, each):
    provider.respond = lambda _: call("clock").with_(searches=(SEARCH,) * 3)
    prices = {CLAUDE: Price(input=0, output=0, web_searches=own)}
    result, _ = await run(guide(CLAUDE, clock, prices=prices, budget=Budget(max_cost_usd=0.1)))
    assert result.error and result.usage.cost_usd == pytest.approx(each * result.usage.web_searches)
    assert len(provider.requests) <= 5


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"model": MODELS["chat"]}, "'compat/local' can't search the web: it is served by Chat Completions"),
        ({"model": "gpt-4.1-nano"}, "doesn't offer the tool for that model"),
        ({"fallbacks": ["ollama/qwen3"]}, "'ollama/qwen3' can't search"),
        ({"protocol": "json"}, 'needs the protocol "native"'),
    ],
)
def test_a_model_that_cannot_search_is_an_error_before_any_call(options, words):
    with pytest.raises(ConfigError, match=words):
        guide(**options)


def test_an_agent_has_only_one_search():
    with pytest.raises(ConfigError, match="more than one WebSearch"):
        guide(CLAUDE, WebSearch(allowed_domains=["python.org"]))


async def test_an_endpoint_of_ones_own_must_be_said_to_search(provider):
    register_endpoint("gateway", base_url=provider.url, api="messages")
    with pytest.raises(ConfigError, match="register 'gateway' with can_search=True"):
        guide(f"gateway/{CLAUDE}")
    register_endpoint("gateway", base_url=provider.url, api="messages", can_search=True)
    provider.script(ANSWER)
    assert placed(TEXT, (await run(guide(f"gateway/{CLAUDE}")))[0].citations) == PLACED


@pytest.mark.parametrize(
    "options",
    [{"max_uses": 0}, *({"allowed_domains": each} for each in ([], "a.org", ["https://a.org"], ["*.a.org"], [1]))],
)
def test_malformed_limits_are_refused(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        WebSearch(**options)


@pytest.mark.parametrize("url", ["javascript:alert(1)", "data:text/html,x", "//a.org", "https://a.org/\x1b[2J"])
def test_only_the_address_of_a_web_page_is_kept(url):
    assert Citation(url=url, title="A\ntitle").model_dump(include={"url", "title"}) == {"url": "", "title": "A title"}


async def test_a_script_can_cite():
    model = ScriptedModel([reasoning("Hm."), "🌊 ", cited("High tide is at six.", TIDES[0], title=TIDES[1]), " Go."])
    result, events = await run(guide(model.name))
    assert (result.unwrap(), placed(result.parsed, result.citations)) == ("🌊 High tide is at six. Go.", PLACED[:1])
    assert (len(provider_calls(events)), model.requests[0].web_search.max_uses) == (1, 3)
