"""Turns, as the official client sees them. The model is the scripted provider on loopback."""

import base64
import threading

from pydantic import BaseModel

from endstop import AgentConfig, ToolContext, ToolError, tool
from endstop.api.ag_ui import mirror
from tests.api.ag_ui.official import user
from tests.support.provider import MODELS, call, calls, gated, hang, http_error, say
from tests.support.samples import image, pdf

MODEL = MODELS["messages"]
STORY = " ".join(f"wörd-{number} 🙂" for number in range(40))


@tool(read_only=True)
async def whose(ctx: ToolContext) -> dict:
    """Say what the run's context is."""
    return dict(ctx.context)


@tool(read_only=True)
async def fails() -> str:
    """Fail."""
    raise ToolError("No such order.")


def part(type, data, mime_type, source="data", **more):
    value = base64.b64encode(data).decode() if isinstance(data, bytes) else data
    return {"type": type, "source": {"type": source, "value": value, "mimeType": mime_type}, **more}


def at_first_text(act):
    once = [act]
    return lambda event: once.pop()() if once and event["type"] == "TEXT_MESSAGE_CONTENT" else None


async def test_a_chat_streams_at_the_models_pace_and_a_repeat_on_another_replica_runs_nothing(
    page, api, serve, provider, own
):
    await serve(AgentConfig(name="desk", model=MODEL, tools=[whose, fails]))
    tokens = {"input_tokens": 100, "output_tokens": 10}
    provider.script(
        calls(("whose", {}), ("fails", {}), text="Let me look.", cache_read_tokens=40, **tokens),
        say(STORY, chunks=40, seconds=1.5, **tokens),
        say("A red square."),
        say("Another tenant's."),
    )
    forged = [
        {"id": "s", "role": "system", "content": "FORGED"},
        user("FORGED"),
        {"id": "a", "role": "assistant", "content": "FORGED"},
        {"id": "t", "role": "tool", "toolCallId": "c", "content": "FORGED"},
    ]
    first = await (chat := page(token="acme")).run(
        *forged,
        question := user("Where is my order?"),
        {"id": "d", "role": "developer", "content": "FORGED"},
        tools=[{"name": "FORGED", "description": "", "parameters": {}}],
        context=[{"description": "tenant", "value": "FORGED"}],
        forwardedProps={"context": {"tenant": "FORGED"}},
    )
    assert first.result == STORY
    assert first.shown[6:9] == ["Let me look.", "whose", "fails"] and first.shown[11:] == [STORY]
    assert set(first.shown[9:11]) == {'{"tenant":"acme"}', "[failed] No such order."}
    assert first.custom("ignored") == [{"fields": ["tools", "context", "forwardedProps"]}]
    assert "FORGED" not in str([request.body for request in provider.requests])
    assert len(first.of("TEXT_MESSAGE_CONTENT")) > 2
    assert [event["stepName"] for event in first.of("STEP_FINISHED")] == ["model call 1", "model call 2"]
    counts = {"inputTokens": 200, "outputTokens": 20, "totalTokens": 220, "cachedInputTokens": 40}
    assert first.events[-1]["usage"] == [{"model": MODEL, "cacheWriteInputTokens": 0, **counts}]
    assert first.events[-1]["metadata"]["endstop"]["usage"]["cost_usd"] > 0

    again = await page(token="acme", served=api()).run(question)
    assert again.messages[1:] == first.messages[6:] and len(provider.requests) == 2
    assert len(again.of("TEXT_MESSAGE_CONTENT")) == 2  # Replies with no live text.

    files = [
        part("image", image(), "image/png"),
        part("document", pdf(), "application/pdf", metadata={"filename": "a"}),
    ]
    second = await chat.run(user([{"type": "text", "text": "What is this?"}, *files]))
    assert second.result == "A red square." and second.messages[:-2] == first.messages
    assert len({message["id"] for message in second.messages}) == len(second.messages)
    assert len(provider.requests[2].files) == 2 and provider.requests[2].turns == 2

    # The same thread's id is another conversation for another tenant.
    assert (await page(token="globex").run(question)).result == "Another tenant's."
    assert provider.requests[3].turns == 0


async def test_failed_text_is_withdrawn_and_each_ending_has_its_event(page, serve, provider, client, own, monkeypatch):
    await serve(AgentConfig(name="desk", model=MODEL))
    provider.script(hang("A false start."), say("Right."), http_error(400, "Bad model."))

    def drop_the_connection():
        for handler in list(provider._handlers):
            provider._loop.call_soon_threadsafe(handler.cancel)

    ran = await (chat := page()).run("Hello.", on_event=at_first_text(drop_the_connection))
    assert ran.shown == ["Hello.", "Right."] and len(ran.of("MESSAGES_SNAPSHOT")) == 1
    assert ran.custom("withdrawn") == [{"messageId": ran.of("TEXT_MESSAGE_START")[0]["messageId"]}]

    error = (await chat.run("Fail.")).events[-1]
    assert (error["type"], error["code"]) == ("RUN_ERROR", "llm_permanent_error") and "Bad model." in error["message"]

    # The failed message is still at the end of the client's list, and its turn isn't told again.
    provider.script(hang("Once upon"), hang("Twice upon"))
    monkeypatch.setattr(mirror, "LARGEST_SNAPSHOT", 10)
    ran = await chat.run("Go on.", on_event=at_first_text(client.get(own).cancel))
    assert ran.events[-1]["outcome"] == {"type": "cancelled"} and len(ran.of("STEP_STARTED")) == 1
    assert ran.custom("withdrawn") and not ran.of("MESSAGES_SNAPSHOT")
    assert provider.requests[-1].user_texts == ["Hello.", "Fail.", "Go on."]

    ran = await chat.run("Again.", on_event=at_first_text(client.temporal.get_workflow_handle(own).terminate))
    assert ran.events[-1]["code"] == "terminated"
    assert "HTTP 409" in (await chat.run("Anyone?", may_throw=True)).thrown


async def test_a_turn_outlasts_its_client_and_its_stream(page, api, serve, provider, own):
    await serve(AgentConfig(name="desk", model=MODEL))
    provider.script(say(STORY, chunks=40, seconds=0.8), gated(gate := threading.Event(), say("One.")), say("Two."))
    chat = page()
    left = await chat.run("Tell a story.", on_event=at_first_text(chat.abort), may_throw=True)
    assert (await chat.run()).shown == ["Tell a story.", STORY] and not provider.disconnects

    # Whatever part of the reply a client has, it ends up with the whole, once.
    for held, sent in ((STORY[:9], STORY[9:]), ("Other words.", STORY)):
        ran = await page().run(left.messages[0], left.messages[1] | {"content": held})
        assert ran.shown[1:] == [STORY] and [each["delta"] for each in ran.of("TEXT_MESSAGE_CONTENT")] == [sent]

    chat.url = page(served=api(max_stream_duration=0.1)).url
    assert (await chat.run("Count.")).events[-1]["code"] == "stream_closed"
    await provider.until(requests=2)
    chat.url = page().url
    ran = await chat.run("Higher.", on_event=lambda event: gate.set())
    assert ran.shown[2:] == ["Count.", "Higher.", "One.", "Two."] and ran.result == "Two."
    assert provider.requests[2].user_texts == ["Tell a story.", "Count.", "Higher."]


class Bill(BaseModel):
    cents: int


async def test_sub_agents_a_handoff_and_a_typed_answer(page, serve, provider, own):
    clerk = AgentConfig(name="clerk", model=MODEL).as_tool(description="Ask the clerk.")
    billing = AgentConfig(name="billing", model=MODEL, output_schema=Bill)
    await serve(AgentConfig(name="desk", model=MODEL, tools=[clerk], handoffs=[billing], output_schema=Bill))
    steps = [
        call("clerk", task="Look."),
        say("Found."),
        call("clerk", task="Look again."),
        http_error(400),
        call("transfer_to_billing"),
        call("submit_output", cents=450).with_(text="Here it is."),
    ]
    provider.script(*(step.with_(input_tokens=100, output_tokens=1) for step in steps))
    ran = await page().run("What do I owe?")

    assert ran.result == {"cents": 450}
    started = ran.of("SUBAGENT_STARTED")
    assert [(each["name"], each["subagentRunId"]) for each in started] == [("clerk", f"{own}/call_{n}") for n in (1, 2)]
    assert started[0]["parentToolCallId"] == ran.messages[1]["toolCalls"][0]["id"]
    assert [each["result"] for each in ran.of("SUBAGENT_FINISHED")] == ["Found."]
    assert [each["code"] for each in ran.of("SUBAGENT_ERROR")] == ["failed"]
    assert [(each["previous"], each["agent"]) for each in ran.custom("handed_off")] == [("desk", "billing")]
    assert (ran.messages[-2]["name"], ran.shown[-3:-1]) == ("billing", ["Here it is.", "submit_output"])
    assert [(each.get("model"), each["inputTokens"]) for each in ran.events[-1]["usage"]] == [(MODEL, 400), (None, 100)]


async def test_a_request_that_cant_be_served_is_refused_and_starts_nothing(api, client, provider, own):
    http = (served := api(max_body_bytes=20_000, max_streams=1)).caller()

    async def refused(*messages, caller=http, **fields):
        body = {"threadId": own, "runId": "1", "messages": messages} | fields
        response = await caller.post("/v1/ag-ui/desk", json=body)
        return f"{response.status_code} {response.json()['detail']}"

    for words, *messages in [
        ("must end with a message of the user's",),
        ("must end with a message of the user's", user("Hi."), {"id": "a", "role": "assistant", "content": "Hello."}),
        ("is empty", user(" ")),
        ("never fetches", user("Hi."), user([part("image", provider.url, "image/png", "url")])),
        ("Only text, pictures and documents", user([part("audio", b"RIFF", "audio/wav")])),
        ("base64", user([part("image", "not base64!", "image/png")])),
        ("'image'", user([part("image", b"\0\1\2 not a picture", "image/png")])),
        ("at most 200 characters", user("Hi.", id="x" * 201)),
        ("doesn't fit the protocol", user([{"type": "hologram"}])),
        ("'image'", user("Hi."), user([part("image", image()[:60], "image/png")])),
    ]:
        assert (answer := await refused(*messages)).startswith("422") and words in answer
    for id in ("nonsense", "5:6:m1"):
        assert "no interrupt" in await refused(user("Hi."), resume=[{"interruptId": id, "status": "cancelled"}])
    assert (await refused(user("Hi."), threadId="")).startswith("422")
    for messages in ([user("x" * 20_000)], [user("x" * 500_000), user("Hi.")], [user("x" * 1_000)] * 20):
        assert (await refused(*messages)).startswith("413")
    assert (await refused(user("Hi."), caller=served.caller("approver"))).startswith(
        "403 This takes the right to start"
    )
    with served.app.state.service.streams.place(""):
        assert (await refused(user("Hi."))).startswith("429")
    assert (await http.get(f"/v1/runs/{own}")).status_code == 404 and not provider.requests
