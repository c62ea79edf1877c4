"""What all three adapters do alike, through the real SDKs."""

import asyncio
import threading

import pytest

from endstop.records.messages import Call, ToolResult, Turn, UserMessage
from endstop.records.models import ModelSettings, ToolSchema
from endstop.records.usage import Usage
from tests.models.harness import TASK, Watcher, answered, ask, calls_of, failure
from tests.support import provider as steps
from tests.support.provider import KEY, MODELS, call, calls, http_error, raw, say


async def test_text_is_streamed_and_returned(provider, model):
    provider.script(say("It has shipped \N{PACKAGE}\u2028today."))
    reply = await ask(model, watcher=(watcher := Watcher()))
    assert reply.stop == "done"
    assert reply.turn == Turn(text="It has shipped \N{PACKAGE}\u2028today.")
    assert watcher.text == reply.turn.text
    [request] = provider.requests
    assert (request.system, request.user_texts) == ("Be brief.", [TASK.text])
    assert request.tools == ["read", "search", "submit"]
    assert request.body["stream"] is True


async def test_calls_and_their_results_make_a_round_trip(provider, model):
    provider.script(calls(("read", {"id": 7}), ("search", {"q": "é"}), text="Looking."), say("Done."))
    reply = await ask(model)
    assert calls_of(reply) == [("read", {"id": 7}), ("search", {"q": "é"})]
    assert (reply.turn.text, reply.turn.native) == ("Looking.", None)
    await ask(model, [TASK, *answered(reply.turn)])
    request = provider.requests[1]
    assert (request.results, request.turns) == (["result c1", "result c2"], 1)
    assert [e.id for e in request.entries if e.kind == "call"] == [c.provider_id for c in reply.turn.calls]


async def test_usage_means_the_same_and_is_counted_once(provider, model):
    counts = {"input_tokens": 100, "output_tokens": 20, "cache_read_tokens": 60, "cache_write_tokens": 30}
    provider.script(say("Hello.", **counts))
    reply = await ask(model, watcher=(watcher := Watcher()))
    assert reply.usage == watcher.usage == Usage(**counts)


async def test_a_server_that_does_not_stream_is_understood(provider, model):
    provider.script(calls(("read", {"id": 7}), text="Looking.", thinking="Hm.", output_tokens=9))
    reply = await ask(model, watcher=(watcher := Watcher()), settings=ModelSettings(extra={"stream": False}))
    assert (watcher.text, calls_of(reply), reply.usage.output_tokens) == (
        "Looking.",
        [("read", {"id": 7})],
        9,
    )
    assert reply.turn.native is not None


async def test_empty_arguments_are_an_empty_object(provider, model):
    provider.script(calls(("read", "")))
    assert calls_of(await ask(model)) == [("read", {})]


@pytest.mark.parametrize("ids", [("a", "a"), ("", ""), ("no spaces!", "x" * 200), ("c2", "c2"), ("c3", "c4")])
async def test_each_call_gets_its_own_result_whatever_its_id(provider, model, ids):
    provider.respond = lambda _: calls(("read", {"id": 1}), ("read", {"id": 1}), ids=ids)
    messages = [TASK]
    for first in (1, 3, 5):
        messages += answered((await ask(model, messages)).turn, first)
    second, third = provider.requests[1:]
    assert third.results == ["result c1", "result c2", "result c3", "result c4"]
    assert third.entries[: len(second.entries)] == second.entries


async def test_a_call_cut_by_the_limit_is_truncated_though_it_looks_whole(provider, model):
    provider.script(steps.truncated(call("read", id=7)), call("read", id=7).with_(output_tokens=64))
    assert (await ask(model)).stop == "truncated"
    assert (await ask(model, settings=ModelSettings(max_output_tokens=64))).stop == "truncated"


async def test_a_refusal_is_reported(provider, model):
    provider.script(steps.refusal())
    reply = await ask(model)
    assert reply.stop == "refused"
    assert reply.detail


@pytest.mark.parametrize(
    ("step", "kind", "status"),
    [
        (http_error(503, html=True), "transient", 503),
        (http_error(529), "transient", 529),
        (http_error(429), "transient", 429),
        (http_error(429, code="insufficient_quota"), "permanent", 429),
        (http_error(429, code="enforced_spend_limit_reached"), "permanent", 429),
        (http_error(401), "permanent", 401),
        (steps.overflow(), "overflow", 400),
        (steps.broken("Half"), "transient", None),
        (steps.stream_error("Half"), "transient", None),
        (steps.unfinished(call("read", id=7)), "transient", None),
        (raw("<html>Sign in</html>"), "transient", None),
        (raw(""), "transient", None),
        (raw('data: {"type": "message_st'), "transient", None),
        (raw('{"error": {"message": "No such model", "code": 404}}'), "permanent", 404),
    ],
)
async def test_a_failure_is_classified_after_one_request(provider, model, step, kind, status):
    provider.script(step)
    error = await failure(model)
    assert (error.kind, error.status, len(provider.requests)) == (kind, status, 1)


async def test_retry_after_is_passed_on(provider, model):
    provider.script(http_error(429, "Slow down.", retry_after=7))
    error = await failure(model)
    assert error.retry_after == 7
    assert "Slow down." in str(error)


async def test_a_key_that_the_server_echoes_is_not_in_the_error(provider, model):
    provider.script(http_error(401, f"Bad key {KEY}. " + "x" * 100_000))
    error = await failure(model)
    assert "Bad key [redacted]" in str(error)
    assert len(str(error)) <= 1_500
    assert error.__context__ is None


async def test_cancelling_closes_the_stream(provider, model):
    provider.script(steps.hang("So far"), steps.gated(threading.Event(), say("Never")))
    for count, text in enumerate(["So far", ""], 1):
        task = asyncio.create_task(ask(model, watcher=(watcher := Watcher())))
        await provider.until(requests=count)
        while watcher.text != text:
            await asyncio.sleep(0.005)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        await provider.until(disconnects=count)


async def test_calls_share_one_connection(provider, model):
    provider.script(say("One."), http_error(500), say("Two."))
    await ask(model), await failure(model), await ask(model)
    assert len({request.port for request in provider.requests}) == 1


def odd(name, arguments):
    return answered(Turn(text=" ", calls=(Call(name=name, arguments=arguments),)))


@pytest.mark.parametrize(
    "messages",
    [
        [TASK, Turn(), UserMessage(text="Go on."), Turn(text=" \n"), UserMessage(text="Please.")],
        [UserMessage(text=" "), TASK],
        [Turn(text="Hello."), TASK],
        [TASK, *odd("read", '{"id": '), UserMessage(text="Also this."), UserMessage(text="And this.")],
        [TASK, *odd("", "[1]")],
        [TASK, *odd("read file.txt?" * 20, '{"n": NaN}')],
        [TASK, *odd("read", '{"a": ' * 5000 + "1" + "}" * 5000)],
        [TASK, *odd("read", '{"a": "\\ud83d", "b": 1e999}')],
        [TASK, odd("read", "")[0], ToolResult(call_id="c1", tool="read", status="failed", content="")],
    ],
)
async def test_an_odd_transcript_makes_a_valid_request(provider, model, messages):
    provider.script(say("Fine."))
    assert (await ask(model, messages, system="")).turn.text == "Fine."
    wanted = [m.text for m in messages if isinstance(m, UserMessage) and m.text.strip()]
    assert [text for text in provider.requests[0].user_texts if text in wanted] == wanted


async def test_calls_are_told_as_text_to_an_agent_with_no_tools(provider, model):
    provider.script(calls(("read", {"id": 7}), text="Looking.", thinking="Hm."), say("Fine."))
    turn = (await ask(model)).turn
    await ask(model, [TASK, *answered(turn)], tools=(), answer_with=())
    request = provider.requests[1]
    assert request.texts("assistant") == ['Looking.\n(I called read with {"id": 7})']
    assert request.user_texts[-1] == "Result of read:\nresult c1"


async def test_thinking_returns_to_its_own_model_only(provider, model):
    provider.script(call("read").with_(thinking="A private thought."))
    messages = [TASK, *answered((await ask(model)).turn)]
    provider.respond = lambda _: say("Fine.")
    for other in [*MODELS.values(), f"{model}-2"]:
        await ask(other, messages)
        assert ("A private thought." in str(provider.requests[-1].body)) == (other == model)


async def test_a_turn_of_only_thinking_is_not_sent_back(provider, model):
    provider.script(steps.truncated(say("", thinking="On and on")), say("Fine."))
    turn = (await ask(model)).turn
    await ask(model, [TASK, turn, UserMessage(text="Be shorter.")])
    assert provider.requests[1].turns == 0


@pytest.mark.parametrize("schema", [{}, {"type": "object"}, {"anyOf": [{"properties": {"a": {}}}]}])
async def test_a_bare_schema_is_accepted(provider, model, schema):
    provider.script(say("Fine."))
    reply = await ask(model, tools=[ToolSchema(name="ping", description="", parameters=schema)])
    assert (reply.turn.text, provider.rejections) == ("Fine.", [])


@pytest.mark.parametrize(
    ("name", "answer_with", "choice"),
    [
        ("claude-sonnet-5-5", ["submit"], None),
        ("claude-opus-5-6", ["submit"], None),
        ("claude-sonnet-5-5", [], {"type": "none"}),
        ("claude-haiku-4-5", ["submit"], {"type": "tool", "name": "submit"}),
        ("claude-haiku-4-5", ["submit", "read"], {"type": "any"}),
        ("claude-haiku-4-5", None, None),
        ("gpt-6-luna", ["submit"], {"type": "function", "name": "submit"}),
        ("gpt-6-luna", [], "none"),
        ("gemini-3-pro", ["submit"], {"type": "function", "function": {"name": "submit"}}),
        ("compat/deepseek-reasoner", ["submit"], None),
        ("compat/local", [], "none"),
    ],
)
async def test_the_answer_is_forced_only_where_the_model_allows(provider, name, answer_with, choice):
    provider.script(say("Fine."))
    await ask(name, answer_with=answer_with)
    assert provider.requests[0].body.get("tool_choice") == choice


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("claude-sonnet-5-5", {"max_tokens": 99, "output_config": {"effort": "low"}}),
        ("claude-opus-4-7", {"thinking": {"type": "adaptive", "display": "summarized"}}),
        ("gpt-6-luna", {"max_output_tokens": 99, "reasoning": {"effort": "low", "summary": "auto"}, "store": False}),
        ("compat/local", {"max_tokens": 99, "reasoning_effort": "low"}),
        ("compat/gpt-5", {"max_completion_tokens": 99}),
    ],
)
async def test_settings_reach_the_request(provider, name, fields):
    provider.script(say("Fine."))
    await ask(name, settings=ModelSettings(max_output_tokens=99, reasoning_effort="low", extra={"seed": 1}))
    assert provider.requests[0].body.items() >= (fields | {"seed": 1}).items()
