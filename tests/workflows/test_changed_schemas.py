"""A deploy changes the schemas of an open run. The provider is scripted, and checks the signatures of thinking."""

import json

import pytest
from pydantic import create_model

from endstop import AgentConfig, Budget, Client, Worker, ask_user, tool
from endstop.activities import table
from endstop.models.json_protocol import JsonProtocol
from tests.support.provider import MODELS, call, say
from tests.support.runs import happened, histories, journal, seen, statuses

MODEL = MODELS["messages"]
ANSWER = {"text": "Done.", "confidence": 1}


class OwnProtocol(JsonProtocol):
    def render(self, tools, terminals):
        return f"Allow text: {self.allow_text}. {super().render(tools, terminals)}"


def before(**options):
    @tool
    def lookup(old_id: int) -> str:
        return "old"

    answer = create_model("Answer", text=str)
    options = {"model": MODEL, "budget": Budget(max_parse_retries=0)} | options
    return AgentConfig(name="desk", tools=[ask_user, lookup], output_schema=answer, **options)


def after(**options):
    @tool
    def lookup(new_key: str) -> str:
        return "new"

    answer = create_model("Answer", text=str, confidence=float)
    return AgentConfig(name="desk", tools=[ask_user, lookup], output_schema=answer, **{"model": MODEL} | options)


def schemas_in(request):
    sent = json.dumps(request.body | {"messages": None})
    return {word for word in ("old_id", "new_key", "confidence") if word in sent}


def in_text(name, **arguments):
    if name == "submit_output":
        return say(json.dumps({"type": "final_answer", "output": arguments}))
    return say(json.dumps({"type": "tool_call", "calls": [{"name": name, "args": arguments}]}))


def with_thinking(name, **arguments):
    return call(name, **arguments).with_(thinking=f"I call {name}.")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({}, {}),
        ({"strict": True}, {}),
        ({"protocol": "json"}, {}),
        ({"protocol": "json", "strict": True}, {}),
        ({"protocol": OwnProtocol()}, {"protocol": OwnProtocol(allow_text=True)}),
    ],
    ids=["native", "strict", "json", "strict json", "own protocol"],
)
async def test_the_model_is_sent_the_schemas_that_validate(client, serve, provider, old, new):
    reply = in_text if "protocol" in old else with_thinking
    provider.script(reply("ask_user", question="Sure?"), reply("lookup", new_key="a"), reply("submit_output", **ANSWER))
    async with Worker(client, [before(**old)]):
        asked = await seen(run := await client.start("desk", "Go."), "asked")
    await serve(after(**new))
    await run.answer(asked.pending.id, "Yes.")
    assert (await run.result()).parsed == ANSWER
    assert list(map(schemas_in, provider.requests)) == [{"old_id"}, *[{"new_key", "confidence"}] * 2]

    # From then on the prefix stands again, with its thinking, and the history has the change once.
    _, first, second = provider.requests
    assert (first.system, first.body.get("tools")) == (second.system, second.body.get("tools"))
    assert ("I call lookup." in json.dumps(second.body)) == (reply is with_thinking)
    [history] = await histories(client, run.id)
    assert sum(b'"revision"' in event.SerializeToString() for event in history.events) == 1


async def test_a_deploy_that_changes_no_schema_keeps_the_thinking(client, serve, provider):
    provider.script(with_thinking("ask_user", question="Sure?"), call("submit_output", text="Done."))
    async with Worker(client, [before()]):
        asked = await seen(run := await client.start("desk", "Go."), "asked")
    await serve(before(instructions="New."))
    await run.answer(asked.pending.id, "Yes.")
    await run.result()
    assert "I call ask_user." in json.dumps(provider.requests[-1].body)


async def test_a_dispatched_model_is_asked_again_and_not_blamed(client, serve, provider):
    provider.script(
        with_thinking("ask_user", question="Sure?"),
        with_thinking("submit_output", text="Done."),
        call("submit_output", **ANSWER),
    )
    model = f"dispatch/{client.task_queue}"
    async with Worker.for_model(client, client.task_queue, MODEL):
        async with Worker(client, [before(model=model)]):
            asked = await seen(run := await client.start("desk", "Go."), "asked")
        await serve(after(model=model))
        await run.answer(asked.pending.id, "Yes.")
        assert ((await run.result()).parsed, await statuses(run)) == (ANSWER, ["ok", "ok"])
    assert schemas_in(provider.requests[-1]) == {"new_key", "confidence"}
    [failure] = await journal(run, "model_failed")
    assert ("A deploy changed a schema" in failure.message, failure.usage.total_tokens > 0) == (True, True)


async def test_a_call_looks_for_a_worker_with_the_schema_that_the_model_was_sent(client, serve, provider, caplog):
    def respond(request):
        return call("submit_output", **ANSWER if "confidence" in schemas_in(request) else {"text": "Done."})

    provider.script(call("lookup", new_key="a"), respond)
    guarded = after()
    guarded.tools[1].approval = True
    table._warn_once.cache_clear()
    async with Worker(client, [guarded]):
        asked = await seen(run := await client.start("desk", "Go."), "asked")
    await serve(before(), wait_for_code=120)
    await run.approve(asked.pending.id)
    await happened(client, run.id, "activity_task_completed", 3)
    async with Worker(await Client.connect(), [guarded]):
        assert (await run.result()).ending == "success"
    assert provider.requests[-1].results == ["new"]
    assert "lacks a version of the tool 'lookup' whose schema accepts the model's arguments" in caplog.text
