"""A client sends all its messages each time, and none of them may keep a later one from its reply."""

import json
import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from endstop import AgentConfig, tool
from endstop.api.ag_ui import intake
from endstop.api.ag_ui.body import LEFT_OUT, TrimmedBody
from endstop.testing import ScriptedModel
from tests.api.ag_ui.official import user
from tests.api.ag_ui.test_turns import part
from tests.api.harness import read_events
from tests.support.provider import MODELS, call, http_error, say
from tests.support.quick import examples
from tests.support.samples import image


@pytest.fixture
def post(api, own):
    """`await post(messages)` gives the stream's events, or the status of a refusal."""
    http = api(max_body_bytes=2_000_000).caller()

    async def post(messages, **fields):
        body = json.dumps({"threadId": own, "runId": "r", "messages": messages} | fields)
        response = await http.post("/v1/ag-ui/desk", content=body, headers={"Content-Type": "application/json"})
        return [event async for event in read_events(response)] if response.is_success else response.status_code

    return post


def refused(events):
    found = [event["value"] for event in events if event.get("name") == "endstop.refused"]
    return {each["messageId"]: each["reason"] for each in found}


async def test_each_refused_message_is_set_aside_once_another_follows_it(post, serve, provider, monkeypatch):
    await serve(AgentConfig(name="desk", model=MODELS["messages"]))
    corrupt = b"\0\0\0\x18ftypheic" + bytes(99)
    bad = {
        "IMG.HEIC": (422, [part("image", corrupt, "image/heic", metadata={"filename": "IMG.HEIC"})]),
        "is empty": (422, []),
        "has audio": (422, [part("audio", b"RIFF", "audio/wav")]),
        "never fetches": (422, [part("image", provider.url, "image/png", "url")]),
        "doesn't fit the protocol": (422, [{"type": "hologram"}]),
        "is too large": (413, [part("image", bytes(3_000_000), "image/png")]),
        "too large for": (413, "," * 1_100_000),
    }
    thread = []
    for cause, (status, content) in bad.items():
        thread.append(user(content, cause))
        assert await post(thread) == status, cause
    thread += [user("Hi.", "x" * 201), {"id": "odd", "role": "oracle"}, {"id": "bare", "role": "tool"}]

    # A tool's message that the client wrote doesn't make the message before it look answered.
    thread += [user("Half an emoji: \ud83d"), {"id": "t", "role": "tool", "toolCallId": "c", "content": "Mine."}]
    provider.script(say("Hello."))
    events = await post(thread, tools=[{"name": "nameless"}], context=[7])
    assert events[-1]["result"] == "Hello." and provider.requests[0].user_texts == ["Half an emoji: \ufffd"]
    reasons = refused(events)
    assert len(reasons) == len(bad) + 1 and all(cause in reasons[cause] for cause in bad)
    assert (await post(thread))[-1]["result"] == "Hello." and len(provider.requests) == 1

    # However many there are.
    monkeypatch.setattr(intake, "MOST_MESSAGES", 3)
    provider.script(say("Still here."))
    events = await post([*(user(" ") for _ in range(5)), user("Anyone?")])
    assert events[-1]["result"] == "Still here." and len(refused(events)) == 5


async def test_a_thread_may_outgrow_the_limit_on_a_body(post, serve, provider):
    await serve(AgentConfig(name="desk", model=MODELS["messages"]))
    thread = []
    for number in range(3):
        provider.script(say(f"Photo {number}."))
        thread.append(user([part("image", image(number, (560, 560), noise=True), "image/png")]))
        events = await post(thread)
        assert events[-1]["result"] == f"Photo {number}." and len(provider.requests[-1].files) == number + 1
        thread.append({"id": f"reply-{number}", "role": "assistant", "content": events[-1]["result"]})
    assert len(json.dumps(thread)) > 2_000_000


async def test_a_client_that_loses_a_calls_result_changes_nothing_for_the_model(post, serve, provider):
    await serve(AgentConfig(name="desk", model=MODELS["messages"], tools=[tool(name="weather")(lambda: "Rain.")]))
    provider.script(call("weather"), say("It rains."), say("165."))
    thread = [user("The weather?")]
    [started] = [event for event in await post(thread) if event["type"] == "TOOL_CALL_START"]
    made = {"id": started["toolCallId"], "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    thread += [{"id": started["parentMessageId"], "role": "assistant", "toolCalls": [made]}, user("5 * 33?")]
    assert (await post(thread))[-1]["result"] == "165." and provider.requests[-1].results == ["Rain."]


class Order(BaseModel):
    number: int


async def test_a_rejected_or_filtered_message_is_not_sent_again(post, serve, provider):
    await serve(AgentConfig(name="desk", model=MODELS["messages"], input_schema=Order))
    blocked = http_error(400, "Blocked by the filter.")
    provider.respond = lambda request: blocked if "666" in str(request.user_texts) else say("Found.")
    thread = []
    for text in ("No JSON.", '{"number": 666}'):
        thread.append(user(text))
        error = (await post(thread))[-1]
        assert (error["type"], error["metadata"]["endstop"]["set_aside"]) == ("RUN_ERROR", [thread[-1]["id"]])
    thread.append(user('{"number": 7}'))
    assert (await post(thread))[-1]["result"] == "Found." and len(provider.requests[-1].user_texts) == 1
    provider.script(say("Found again."))
    for _ in range(2):  # One request regenerates once, however often it comes.
        assert (await post(thread, forwardedProps={"regenerate": True}))[-1]["result"] == "Found again."


async def test_a_customer_is_told_that_a_message_was_set_aside(page, serve):
    await serve(AgentConfig(name="desk", model=MODELS["messages"], input_schema=Order))
    assert "was set aside" in (await page(token="customer").run("No JSON.")).events[-1]["message"]


async def test_an_edit_that_was_left_out_approves_nothing_and_a_decision_may_be_json_text(post, serve, provider):
    @tool(approval=True)
    async def write(text: str) -> str:
        """Write."""
        return text

    await serve(AgentConfig(name="desk", model=MODELS["messages"], tools=[write]))
    provider.script(call("write", text="Short."), say("Written."))
    [asked] = (await post([user("Write.")]))[-1]["outcome"]["interrupts"]
    entry = {"interruptId": asked["id"], "status": "resolved"}
    edit = {"approved": True, "editedArgs": {"text": "x" * 2_100_000}}
    assert await post([], resume=[entry | {"payload": edit}]) == 413
    assert (await post([], resume=[entry | {"payload": '{"approved":true}'}]))[-1]["result"] == "Written."
    assert provider.requests[1].results == ["Short."]


async def test_no_event_has_a_character_that_ends_a_line(post, api, serve, own):
    text = "One\u2028two\u2029three\x85four\x0b\x0c\x1c\rfive"
    await serve(AgentConfig(name="desk", model=ScriptedModel(text).name))
    # Both are read by httpx, which ends a line wherever `str.splitlines` does.
    assert (await post([user(text)]))[-1]["result"] == text
    assert (await api().caller().until(own, "turn_ended"))["result"]["parsed"] == text


texts = st.builds(operator.mul, st.text('a"\\,é', max_size=4), st.sampled_from([1, 500, 1_001, 3_000]))


@given(st.lists(texts, max_size=6), st.integers(50, 9_000), st.integers(5_000, 40_000))
@settings(max_examples=examples(100), deadline=None)
def test_a_trimmed_body_is_json_that_lacks_only_its_oldest_long_strings(strings, step, limit):
    whole, body = json.dumps(strings, ensure_ascii=False).encode(), TrimmedBody(limit, 10**6)
    for at in range(0, len(whole), step):
        body.extend(whole[at : at + step])
    kept = json.loads(bytes(body))
    long = [at for at, each in enumerate(strings) if len(json.dumps(each, ensure_ascii=False).encode()) > 4_002]
    left_out = [at for at, (old, new) in enumerate(zip(strings, kept, strict=True)) if old != new]
    assert all(kept[at] == LEFT_OUT for at in left_out) and len(body) == len(bytes(body))
    assert all(at in left_out for at in long if at < max(left_out, default=0))
    assert not left_out if len(whole) <= limit else len(body) <= limit or set(long) <= set(left_out)
