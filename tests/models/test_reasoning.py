"""Each adapter asks for reasoning where it has to, and passes it on apart from the text."""

import base64

import pytest

from endstop import ModelSettings
from endstop.activities.output import Output
from endstop.models import UserMessage
from endstop.models.chat import ChatAssembler
from endstop.models.messages_replies import MessagesAssembler
from endstop.models.reasoning_requests import Accounts
from endstop.models.responses_replies import ResponsesAssembler
from endstop.models.sdk import SdkAdapter
from endstop.records.files import FileRef
from tests.models.harness import ask, assemble, failure, streamed
from tests.models.test_chat import chunk
from tests.support.provider import MODELS, call, http_error, say
from tests.support.samples import image

GPT, CLAUDE = MODELS["responses"], MODELS["messages"]
UNVERIFIED = http_error(400, "Your organization must be verified to generate reasoning summaries.")
SHOWN = {"type": "adaptive", "display": "summarized"}
OMITTED = {"type": "adaptive", "display": "omitted"}


@pytest.fixture(autouse=True)
def no_account_is_known(monkeypatch):
    monkeypatch.setattr(SdkAdapter, "_accounts", Accounts())


def thought(output):
    return output.reasoning.text if output.reasoning else ""


def asked(provider):
    return [request.asks_for_reasoning for request in provider.requests]


async def test_reasoning_is_streamed_apart_and_kept_with_its_calls(provider, model):
    provider.script(call("read").with_(text="Looking.", thinking="The 📦 is late."))
    reply = await ask(model, watcher=(output := Output()))
    assert (thought(output), output.text) == (reply.turn.reasoning, reply.turn.text) == ("The 📦 is late.", "Looking.")


def test_passages_are_parted_alike_while_they_stream_and_afterwards():
    blocks = [{"type": "thinking", "thinking": text, "signature": "s"} for text in ("One.", "", "Two.")]
    message = {"type": "message", "content": [*blocks, {"type": "redacted_thinking", "data": "x"}], "stop_reason": "x"}
    item = {"type": "reasoning", "encrypted_content": "x", "summary": [{"text": "One."}, {"text": "Two."}]}
    ending = {"type": "response.completed", "response": {"output": [item]}}
    pieces = [
        {"type": "response.reasoning_summary_text.delta", "output_index": 0, "summary_index": at, "delta": text}
        for at, text in ((0, "On"), (0, "e."), (1, "Two."))
    ]
    details = [
        chunk(reasoning=text, reasoning_details=[{"type": "reasoning.summary", "index": at, "summary": text}])
        for at, text in ((0, "On"), (0, "e."), (1, "Two."))
    ]
    for assembler, events in [
        (MessagesAssembler, [message]),
        (ResponsesAssembler, [ending]),
        (ResponsesAssembler, [*pieces, ending]),
        (ChatAssembler, [*details, chunk("stop", function_call={"name": "read", "arguments": "{}"})]),
    ]:
        reply = assemble(assembler, events, output := Output())
        assert thought(output) == reply.turn.reasoning == "One.\n\nTwo."


@pytest.mark.parametrize(
    "delta",
    [
        {"reasoning": "Hm.", "reasoning_content": "Hm.", "content": "Yes."},
        {"reasoning": "Hm.", "content": "<think>Hm.</think>Yes."},
        {
            "content": [
                {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]},
                {"type": "text", "text": "Yes."},
            ]
        },
    ],
)
def test_chat_shows_reasoning_once_wherever_a_server_puts_it(delta):
    reply = assemble(ChatAssembler, [chunk("stop", **delta)], output := Output())
    assert (thought(output), output.text, reply.turn.text) == ("Hm.", "Yes.", "Yes.")


@pytest.mark.parametrize(
    ("text", "reasoning", "answer"),
    [
        ("\n<think>\n3 < 4, </thin or <<</think>\n\nYes <think>.", "3 < 4, </thin or <<", "Yes <think>."),
        ("<think>\n\n</think>Yes.", "", "Yes."),
        ("<think>It was cut o", "It was cut o", ""),
    ],
)
def test_a_think_block_is_reasoning_however_it_is_split(text, reasoning, answer):
    for step in range(1, len(text) + 1):
        events = [chunk(content=text[at : at + step]) for at in range(0, len(text), step)]
        reply = assemble(ChatAssembler, [*events, chunk("length")], output := Output())
        assert (thought(output), output.text, reply.turn.text) == (reasoning, answer, answer)


@pytest.mark.parametrize(
    ("model", "settings", "sent"),
    [
        ("claude-sonnet-5-5", {}, SHOWN),
        ("claude-opus-4-7", {}, None),
        ("claude-haiku-4-5", {"reasoning_effort": "low"}, None),
        ("claude-sonnet-5-5", {"extra": {"thinking": {"type": "adaptive"}}}, SHOWN),
        ("claude-sonnet-5-5", {"extra": {"thinking": OMITTED}}, OMITTED),
        ("claude-sonnet-5-5", {"extra": {"thinking": {"type": "between_tools"}}}, {"type": "between_tools"}),
        (
            "claude-opus-4-7",
            {"reasoning_effort": "low", "extra": {"thinking": {"type": "disabled"}}},
            {"type": "disabled"},
        ),
        ("claude-sonnet-5-5", {"extra": {"thinking": None}}, None),
        (GPT, {}, {"summary": "auto"}),
        (GPT, {"extra": {"reasoning": {"mode": "pro"}}}, {"mode": "pro", "summary": "auto"}),
        (GPT, {"extra": {"reasoning": {"summary": None}}}, {"summary": None}),
        (GPT, {"extra": {"reasoning": None}}, None),
        (GPT, {"reasoning_effort": "none"}, {"effort": "none"}),
        ("gpt-4.1", {}, None),
        ("gpt-5.2-chat-latest", {}, None),
    ],
)
async def test_it_is_asked_for_only_of_a_model_that_reasons_anyway(provider, model, settings, sent):
    provider.script(say("Hi."))
    await ask(model, settings=ModelSettings(**settings))
    assert provider.requests[0].body.get("thinking" if "claude" in model else "reasoning") == sent


@pytest.mark.parametrize("model", [GPT, CLAUDE])
@pytest.mark.parametrize(
    "refusal",
    [
        UNVERIFIED,
        http_error(400, "Bad Request", html=True),
        http_error(422, "Extra inputs are not permitted."),
        http_error(403, "This key may not read reasoning."),
        http_error(500, "UnsupportedParamsError: ['thinking']"),
        streamed({"type": "error", "error": {"type": "invalid_request_error", "message": "Unknown: display"}}),
    ],
)
async def test_an_account_that_refuses_in_any_words_loses_no_call_and_is_asked_once(provider, model, refusal):
    provider.refuses_reasoning = refusal
    provider.script(say("One."), say("Two."))
    assert [(await ask(model)).turn.text for _ in range(2)] == ["One.", "Two."]
    assert asked(provider) == [True, False, False]
    assert not provider.requests[1].body.keys() & {"thinking", "reasoning"}


def with_a_picture():
    """Arguments for `ask`. The files are let go once a request has left, as a worker does it."""
    file = FileRef(id="f" * 32, name="a.png", media_type="image/png", size=3, tokens=1)
    files = {file.id: base64.b64encode(image()).decode()}
    (output := Output()).on_sent = files.clear
    return {"messages": [UserMessage(text="What is it?", files=(file,))], "watcher": output, "files": files}


@pytest.mark.parametrize("model", [GPT, CLAUDE])
async def test_the_second_request_has_the_files_that_the_first_let_go(provider, model):
    provider.refuses_reasoning = UNVERIFIED
    provider.script(say("A picture."))
    await ask(model, **(given := with_a_picture()))
    assert not given["files"] and [len(request.files) for request in provider.requests] == [1, 1]


async def test_an_account_that_stops_showing_it_is_found_out_by_the_next_try_of_a_call_with_files(provider):
    provider.script(say("One."), say("Two."))
    await ask(GPT)
    provider.refuses_reasoning = UNVERIFIED
    assert (await failure(GPT, **with_a_picture())).kind == "transient"
    assert (await ask(GPT, **with_a_picture())).turn.text == "Two."


async def test_a_refusal_with_another_cause_is_reported_and_turns_nothing_off(provider):
    provider.script(http_error(400, "No such tool."), say("Hi."), http_error(400, "No such tool."))
    assert "No such tool." in str(await failure(GPT))
    await ask(GPT)
    assert (await failure(GPT)).kind == "permanent"
    assert asked(provider) == [True] * 3 and len(provider.second_tries) == 1


async def test_the_users_own_wish_and_a_reply_that_has_begun_are_not_sent_again(provider):
    begun = {"type": "response.output_text.delta", "output_index": 0, "delta": "Hi"}
    provider.script(UNVERIFIED, streamed(begun, {"type": "error", "message": "The reasoning broke off."}))
    assert (await failure(GPT, settings=ModelSettings(extra={"reasoning": {"summary": "concise"}}))).kind == "permanent"
    assert "broke off" in str(await failure(GPT))
    assert len(provider.requests) == 2 and not provider.second_tries
