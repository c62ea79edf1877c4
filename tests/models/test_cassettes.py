"""The comparison with cassettes can fail, and what it found stays mended. The replies here are written by hand."""

import json

import pytest
import yaml

from endstop.models import findings, messages, messages_replies, prices
from endstop.models.responses_replies import ResponsesAssembler
from tests.models.cassettes import check
from tests.models.harness import assemble

PAGE = {"url": "https://example.org/tides", "title": "Tides"}
CITATION = {"type": "web_search_result_location", "cited_text": "06:00", "encrypted_index": "i"} | PAGE
BLOCKS = [
    {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {"query": "tides"}},
    {
        "type": "web_search_tool_result",
        "tool_use_id": "s1",
        "content": [{"type": "web_search_result", "encrypted_content": "c"} | PAGE],
    },
    {"type": "text", "text": "At six.", "citations": [CITATION]},
]


@pytest.fixture
def folder(tmp_path):
    usage = {"input_tokens": 900, "output_tokens": 9, "server_tool_use": {"web_search_requests": 1}}
    reply = {"type": "message", "content": BLOCKS, "stop_reason": "end_turn", "usage": usage}
    asked = {"model": "claude-sonnet-4-5", "tools": [messages.SEARCH_TOOL]}
    request = {"uri": "/v1/messages?beta=true", "parsed_body": asked}
    exchange = {"request": request, "response": {"status": {"code": 200}, "parsed_body": reply}}
    (tmp_path / "tides.yaml").write_text(yaml.safe_dump({"interactions": [exchange]}))
    return tmp_path


async def test_a_reply_that_loses_nothing_has_no_differences(provider, folder):
    counts, faults = await check(provider, folder)
    assert (counts["replies"], counts["citations"], counts["sent back as items"], faults) == (1, 1, 1, [])


@pytest.mark.parametrize(
    ("owner", "name", "broken", "told"),
    [
        (findings, "block_citations", lambda *_: (), "citations"),
        (findings, "_sources", lambda _: (), "calls"),
        (messages_replies.MessagesAssembler, "count_searches", lambda *_: None, "searches"),
        (prices, "list_cost", lambda *_: 0.001, "price"),
        (messages, "turn_blocks", lambda *_: BLOCKS[2:], "items of the next request"),
    ],
)
async def test_each_kind_of_loss_is_found(provider, folder, monkeypatch, owner, name, broken, told):
    monkeypatch.setattr(owner, name, broken)
    _, faults = await check(provider, folder)
    assert any(fault.startswith(f"tides[0]: {told}") for fault in faults), faults


async def test_a_folder_with_nothing_to_compare_fails(provider, tmp_path):
    _, [fault] = await check(provider, tmp_path)
    assert fault.startswith("No cassette")


def call_of(item):
    response = {"object": "response", "status": "completed", "output": [{"id": "i1", "status": "completed"} | item]}
    [call] = assemble(ResponsesAssembler, [response]).turn.provider_calls
    return call


@pytest.mark.parametrize(
    ("kind", "given"),
    [
        ("code_interpreter_call", {"code": "print(6)"}),
        ("image_generation_call", {"revised_prompt": "A harbour"}),
        ("file_search_call", {"queries": ["tides"]}),
    ],
)
def test_the_arguments_of_each_tool_are_a_json_object(kind, given):
    assert json.loads(call_of({"type": kind} | given).arguments) == given


@pytest.mark.parametrize(("result", "status"), [("aGk=", "ok"), (None, "unfinished")])
def test_an_image_that_has_come_is_finished_though_its_item_says_generating(result, status):
    assert call_of({"type": "image_generation_call", "status": "generating", "result": result}).status == status


def test_a_source_with_no_address_is_named_in_the_output():
    action = {"type": "search", "query": "weather", "sources": [{"type": "api", "name": "oai-weather"}]}
    call = call_of({"type": "web_search_call", "action": action})
    assert (call.sources, call.output) == ((), "oai-weather")
