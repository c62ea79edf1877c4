import pytest

from endstop.models.messages import render
from endstop.models.messages_replies import MessagesAssembler
from endstop.records.messages import Turn, UserMessage
from endstop.records.models import ModelSettings
from tests.models.harness import TASK, answered, ask, assemble, failure, mark_stale, request_for
from tests.support.provider import call, say

MODEL = "claude-sonnet-5-5"
THOUGHT = {"type": "thinking", "thinking": "", "signature": "s1"}
USE = {"type": "tool_use", "id": "toolu_1", "name": "read", "input": {"id": 7}}


def whole(*content, stop_reason="tool_use", **fields):
    return assemble(MessagesAssembler, [{"type": "message", "content": content, "stop_reason": stop_reason, **fields}])


async def test_signed_thinking_survives_a_growing_transcript_and_a_changed_prefix(provider):
    provider.respond = lambda request: call("read").with_(thinking=f"Thought {request.turns}", ids=("same",))
    messages = [TASK]
    for n in range(3):
        messages += [*answered((await ask(MODEL, messages)).turn, n), UserMessage(text="Hurry.")]
    assert "Thought 1" in str(provider.requests[-1].body)

    compacted = [UserMessage(text="A summary."), *messages[4:]]
    assert "signature" in str(await failure(MODEL, compacted))
    messages = mark_stale(compacted)
    for n in range(3, 5):
        messages += answered((await ask(MODEL, messages)).turn, n)
    assert str(provider.requests[-1].body).count("'signature'") == 1


def test_interleaved_blocks_return_whole_and_in_order():
    hidden = {"type": "redacted_thinking", "data": "xyz"}
    content = [THOUGHT, {"type": "text", "text": "First."}, USE, hidden, {"type": "text", "text": "Then."}]
    turn = whole(*content).turn
    assert render(request_for("m", [TASK, *answered(turn)]))[1]["content"] == content
    assert "First" not in turn.native.model_dump_json()


def test_native_holds_only_the_thinking_when_the_order_is_plain():
    assert whole(THOUGHT, {"type": "text", "text": "Looking."}, USE).turn.native.items == (THOUGHT,)


def test_thinking_that_was_cut_before_its_signature_is_dropped():
    assert whole({"type": "thinking", "thinking": "On and"}, stop_reason="max_tokens").turn == Turn()


def test_a_paused_turn_returns_unchanged():
    search = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "x"}}
    reply = whole(search, stop_reason="pause_turn")
    assert reply.stop == "paused"
    assert render(request_for("m", [TASK, reply.turn]))[-1] == {"role": "assistant", "content": [search]}


@pytest.mark.parametrize(
    ("reason", "stop"),
    [("model_context_window_exceeded", "truncated"), ("schema_enforcement_failed", "discarded")],
)
def test_newer_stop_reasons_run_nothing(reason, stop):
    assert whole(USE, stop_reason=reason).stop == stop


def test_a_refusal_keeps_its_explanation():
    assert whole(stop_reason="refusal", stop_details={"explanation": "Not that."}).detail == "Not that."


@pytest.mark.parametrize(
    ("extra", "cache"),
    [
        ({}, {"type": "ephemeral"}),
        ({"cache_control": {"ttl": "1h"}}, {"type": "ephemeral", "ttl": "1h"}),
        ({"cache_control": None}, None),
    ],
)
async def test_caching_is_on_and_both_breakpoints_agree(provider, extra, cache):
    provider.script(say("Fine."))
    await ask(MODEL, settings=ModelSettings(extra=extra))
    body = provider.requests[0].body
    assert "cache_control" not in body
    assert body["messages"][-1]["content"][-1].get("cache_control") == body["system"][0].get("cache_control") == cache


async def test_no_tool_is_forced_with_budgeted_thinking(provider):
    provider.script(say("Fine."))
    settings = ModelSettings(extra={"thinking": {"type": "enabled", "budget_tokens": 2000}})
    await ask("claude-haiku-4-5", settings=settings, answer_with=["submit"])
    assert "tool_choice" not in provider.requests[0].body
