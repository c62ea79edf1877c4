"""A provider's other tools, as `extra` may give them. The replies are written by hand, in each API's format."""

import pytest
from anthropic import AsyncAnthropicBedrock

from endstop import Citation, ConfigError, Price, Turn
from endstop.api import Principal
from endstop.api.outside import View
from endstop.models import MessagesAdapter, routing
from endstop.models.chat import ChatAssembler
from endstop.models.messages_replies import MessagesAssembler
from endstop.models.meter import Meter
from endstop.models.prices import priced
from endstop.models.responses_replies import ResponsesAssembler
from tests.models.harness import assemble
from tests.web_search.pages import CLAUDE, TIDES, guide, placed

URL, TITLE = TIDES


def used(name, content, *more):
    use = {"type": "server_tool_use", "id": "s1", "name": name, "input": {}}
    result = {"type": f"{name}_tool_result", "tool_use_id": "s1", "content": content}
    usage = {"input_tokens": 1_000, "output_tokens": 10}
    message = {"type": "message", "content": [use, result, *more], "stop_reason": "end_turn", "usage": usage}
    return assemble(MessagesAssembler, [message])


def test_the_citation_of_a_fetched_page_gets_that_pages_address():
    document = {"type": "document", "title": TITLE, "source": {"type": "text", "data": "High tide: 06:00"}}
    citation = {"type": "char_location", "document_title": TITLE, "cited_text": "06:00"}
    text = {"type": "text", "text": "At six.", "citations": [citation]}
    turn = used("web_fetch", {"type": "web_fetch_result", "url": URL, "content": document}, text).turn
    assert placed(turn.text, turn.citations) == [("At six.", URL, TITLE)]
    assert [(each.tool, each.output) for each in turn.provider_calls] == [("web_fetch", "High tide: 06:00")]


def test_a_call_that_ran_code_has_the_cost_of_its_tokens_and_is_also_unpriced():
    reply = used("code_execution", {"type": "code_execution_result", "stdout": "42", "stderr": ""})
    assert [each.output for each in reply.turn.provider_calls] == ["42"]
    meter = Meter("messages", provider_calls=reply.turn.provider_calls)
    usage = priced(CLAUDE, reply.usage, Price(input=1, output=0), meter)
    assert (usage.cost_usd, usage.unpriced_calls) == (pytest.approx(0.001), 1)


def test_on_responses_places_hold_across_messages_and_opening_a_page_is_free():
    def message(text, *annotations):
        return {"type": "message", "content": [{"type": "output_text", "text": text, "annotations": [*annotations]}]}

    opened = {"type": "web_search_call", "id": "w", "status": "completed", "action": {"type": "open_page", "url": URL}}
    citation = {"type": "url_citation", "url": URL, "title": TITLE, "start_index": 3, "end_index": 6}
    output = [message("Looking."), opened, message("At six.", citation)]
    reply = assemble(ResponsesAssembler, [{"object": "response", "status": "completed", "output": output}])
    assert placed(reply.turn.text, reply.turn.citations) == [("six", URL, TITLE)]
    assert (reply.turn.provider_calls[0].sources[0].url, reply.usage.web_searches) == (URL, 0)


def test_a_tool_that_a_chat_server_lists_at_its_start_and_its_end_is_one_call():
    begun = {"index": 0, "type": "search", "arguments": '{"query": "tides"}'}
    ended = begun | {"output": "At six.", "search_results": {"results": [{"url": URL, "title": TITLE}]}}
    choices = [{"delta": {"executed_tools": [each]}} for each in (begun, ended)]
    choices.append({"delta": {"content": "Six."}, "finish_reason": "stop"})
    [ran] = assemble(ChatAssembler, [{"choices": [each]} for each in choices]).turn.provider_calls
    assert (ran.tool, ran.output, ran.sources[0].url) == ("search", "At six.", URL)


def test_a_customer_is_not_shown_a_citation_of_the_agents_own_file():
    turn = Turn(text="Six.", citations=(Citation(url="", title="margins.pdf"), Citation(url=URL)))
    shown = View(Principal("cy", labels={"tenant": "acme"})).data(turn)
    assert [each["url"] for each in shown["citations"]] == [URL]


async def test_bedrock_cannot_search(monkeypatch):
    keys = {"aws_access_key": "key", "aws_secret_key": "secret", "aws_region": "eu-west-1"}
    async with AsyncAnthropicBedrock(base_url="http://127.0.0.1:1", **keys) as client:
        monkeypatch.setitem(routing.routes, "aws", MessagesAdapter(client))
        with pytest.raises(ConfigError, match="Bedrock has no such tool"):
            guide(f"aws/{CLAUDE}")
