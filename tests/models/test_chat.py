import re

import pytest

from endstop.models import ModelError
from endstop.models.chat import ChatAssembler
from endstop.models.chat_messages import render
from endstop.records.messages import Call, Turn, UserMessage
from tests.models.harness import TASK, answered, ask, assemble, calls_of, mark_stale, request_for, streamed

ONE, TWO = '{"id": 1}', '{"id": 2}'


def piece(name=None, arguments=None, **fields):
    return {"function": {"name": name, "arguments": arguments}, **fields}


def chunk(finish=None, **delta):
    return {"choices": [{"delta": delta, "finish_reason": finish}]}


def reply_to(*pieces):
    return assemble(ChatAssembler, [*(chunk(tool_calls=[one]) for one in pieces), chunk("stop")])


ONE_CALL = {
    "no index or id": [piece("read", '{"id"'), piece(None, ": 1}")],
    "name and id on every piece": [
        piece("read", '{"id"', id="a", index=0),
        piece("read", ": 1}", id="a", index=0),
    ],
    "name in pieces": [piece("re", index=0), piece("ad", index=0), piece(None, ONE, index=0)],
    "name last": [piece(None, ONE, index=0), piece("read", index=0)],
    "rising index": [
        piece("read", id="a", index=0),
        piece(None, '{"id"', index=1),
        piece("", ": 1}", index=2),
    ],
    "new id on every piece": [piece("read", '{"id"', id="a", index=0), piece(None, ": 1}", id="b", index=0)],
    "an object": [piece("read", {"id": 1}, index=0)],
    "cumulative": [piece("read", "{", index=0), piece(None, '{"id"', index=0), piece(None, ONE, index=0)],
    "whole again": [piece("read", '{"id"', index=0), piece(None, ": 1}", index=0), piece(None, ONE, index=0)],
    "whole call again": [piece("read", ONE, id="a", index=0), piece("read", ONE, id="a", index=0)],
    "placeholder": [
        piece("read", "{}", index=0),
        piece(None, '{"id"', index=0),
        piece(None, ": 1}", index=0),
    ],
    "named placeholder": [piece("read", {}, id="a", index=0), piece("read", ONE, id="a", index=0)],
    "name again at the end": [piece("read", ONE, index=0), piece("read", "", index=0)],
    "blank piece": [piece("read", ONE, index=0), piece("", "", id="", index=1)],
    "namespace": [piece("functions.read", ONE)],
    "channel": [piece("read<|channel|>commentary", ONE)],
}
TWO_CALLS = {
    "constant index": [piece("read", ONE, id="a", index=0), piece("read", TWO, id="b", index=0)],
    "no index or id": [piece("read", ONE), piece("read", '{"id"'), piece(None, ": 2}")],
    "one id and index": [piece("read", ONE, id="a", index=0), piece("read", TWO, id="a", index=0)],
    "interleaved": [
        *(piece("read", '{"id"', index=n) for n in (1, 2)),
        *(piece(None, f": {n}}}", index=n) for n in (1, 2)),
    ],
    "interleaved by id": [
        *(piece("read", '{"id"', id=n) for n in "12"),
        *(piece(None, f": {n}}}", id=n) for n in "12"),
    ],
}


@pytest.mark.parametrize("pieces", ONE_CALL.values(), ids=ONE_CALL.keys())
def test_a_sloppy_stream_gives_one_call(pieces):
    assert calls_of(reply_to(*pieces)) == [("read", {"id": 1})]


@pytest.mark.parametrize("pieces", TWO_CALLS.values(), ids=TWO_CALLS.keys())
def test_a_sloppy_stream_gives_two_calls(pieces):
    assert calls_of(reply_to(*pieces)) == [("read", {"id": 1}), ("read", {"id": 2})]


def test_two_tools_with_no_arguments_are_not_one_name():
    assert calls_of(reply_to(piece("read"), piece("search"))) == [("read", {}), ("search", {})]


@pytest.mark.parametrize("pieces", [['{"id": ', '{"a": 1}'], ["{}", '{"id": '], [ONE, TWO]])
def test_broken_arguments_stay_broken(pieces):
    reply = reply_to(piece("read"), *(piece(None, text) for text in pieces))
    with pytest.raises(ValueError):
        calls_of(reply)


def test_the_legacy_function_call_is_a_call():
    events = [chunk(function_call={"name": "read", "arguments": ONE}), chunk("function_call")]
    assert calls_of(assemble(ChatAssembler, events)) == [("read", {"id": 1})]


TAGGED = '<tool_call>\n{"name": "read", "arguments": {"id": 1}}\n</tool_call>'


@pytest.mark.parametrize(
    ("text", "count"),
    [
        (f"<think>Hm.</think>\n{TAGGED}\n{TAGGED}\n", 2),
        (f"The page says {TAGGED}", 0),
        (TAGGED + TAGGED[:30], 0),
        (TAGGED.replace("read", "erase"), 0),
    ],
)
def test_tags_are_calls_only_when_they_are_the_whole_reply(text, count):
    reply = assemble(ChatAssembler, [chunk("stop", content=text)])
    assert (calls_of(reply), reply.turn.text) == ([("read", {"id": 1})] * count, "" if count else text)


def test_content_may_be_a_list_of_parts():
    content = [{"type": "thinking", "thinking": []}, {"type": "text", "text": "Hello."}]
    assert assemble(ChatAssembler, [chunk("stop", content=content)]).turn == Turn(text="Hello.")


@pytest.mark.parametrize(
    ("events", "stop"),
    [
        ([chunk("length"), chunk("tool_calls")], "truncated"),
        ([{"choices": [{"finish_reason": "tool_calls", "native_finish_reason": "MAX_TOKENS"}]}], "truncated"),
        ([chunk("content_filter")], "refused"),
        ([chunk("function_call_filter: MALFORMED_FUNCTION_CALL")], "discarded"),
        ([chunk("eos"), chunk("")], "done"),
    ],
)
def test_finish_reasons(events, stop):
    assert assemble(ChatAssembler, events).stop == stop


@pytest.mark.parametrize("event", [chunk("error"), chunk("abort"), chunk("")])
def test_a_reply_that_the_server_gave_up_on_is_a_failure(event):
    with pytest.raises(ModelError) as raised:
        assemble(ChatAssembler, [chunk(content="Half"), event])
    assert raised.value.kind == "transient"


def test_thinking_that_is_only_in_the_total_counts_as_output():
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 45}
    assert assemble(ChatAssembler, [chunk("stop") | {"usage": usage}]).usage.output_tokens == 35


async def test_events_of_the_wrong_shape_are_a_transient_failure(provider):
    provider.script(streamed({"choices": [7]}))
    with pytest.raises(ModelError) as raised:
        await ask("compat/local")
    assert raised.value.kind == "transient"


async def test_a_gemini_signature_returns_with_its_call(provider):
    signed = {"google": {"thought_signature": "abc"}}
    provider.respond = lambda _: streamed(chunk("stop", tool_calls=[piece("read", ONE, extra_content=signed)]))
    await ask("gemini-3-pro", [TASK, *answered((await ask("gemini-3-pro")).turn)])
    assert provider.requests[1].body["messages"][2]["tool_calls"][0]["extra_content"] == signed


async def test_openrouter_reasoning_returns_whole_until_it_is_stale(provider):
    model, block = "openrouter/anthropic/claude-sonnet-5.5", {"type": "reasoning.text", "index": 0}
    pieces = [{"text": "Let me "}, {"text": "look."}, {"signature": "abc"}]
    events = [chunk(reasoning="ignored", reasoning_details=[block | fields]) for fields in pieces]
    provider.respond = lambda _: streamed(*events, chunk("stop", tool_calls=[piece("read", ONE)]))
    messages = [TASK, *answered((await ask(model)).turn)]
    await ask(model, messages), await ask(model, mark_stale(messages))
    fresh, stale = (request.body["messages"][2] for request in provider.requests[1:])
    assert fresh["reasoning_details"] == [block | {"text": "Let me look.", "signature": "abc"}]
    assert stale.keys() == {"role", "content", "tool_calls"}


def test_another_models_call_is_made_acceptable_to_each_server():
    turn = Turn(calls=(Call(name="read", provider_id="toolu_01YGzqpRE16Vricda3Aqcejo"),))
    messages = [TASK, *answered(turn), UserMessage(text="Hurry.")]
    assert "reasoning_content" in render(request_for("deepseek-v4", messages))[2]
    assert "extra_content" in render(request_for("gemini-3-pro", messages))[2]["tool_calls"][0]
    mistral = render(request_for("mistral-large", messages))
    assert re.fullmatch(r"[a-zA-Z0-9]{9}", mistral[3]["tool_call_id"])
    assert [message["role"] for message in mistral[3:]] == ["tool", "assistant", "user"]
