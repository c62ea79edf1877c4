from dataclasses import replace

from pydantic import BaseModel

from endstop import AgentConfig, Worker, ask_user, tool
from tests.support.provider import MODELS, call, calls, say
from tests.support.runs import happened, seen, statuses
from tests.upgrades import schema_agents


def before():
    class Answer(BaseModel):
        text: str

    @tool
    def lookup(id: int) -> str: ...

    @tool
    def retired() -> None: ...

    tools = [ask_user, lookup, retired]
    return AgentConfig(name="desk", model=MODELS["messages"], instructions="Old.", tools=tools, output_schema=Answer)


def after():
    class Answer(BaseModel):
        text: str
        confidence: float

    @tool
    def lookup(key: str) -> str:
        return f"new {key}"

    return before().with_(name="other").with_(name="desk", instructions="New.", tools=[lookup], output_schema=Answer)


async def test_a_deploy_changes_instructions_tools_and_schema_under_a_live_run(client, serve, provider):
    provider.script(
        call("ask_user", question="Ready?").with_(thinking="signed over the old prefix"),
        calls(("retired", {}), ("lookup", {"id": 1})),
        call("lookup", key="a"),
        call("submit_output", text="Done."),
        *[call("submit_output", text="Done.", confidence=1)] * 2,
    )
    async with Worker(client, [before()]):
        live = await client.start("desk", "Go.")
        asked = await seen(live, "asked")
    await serve(after())
    await live.answer(asked.pending.id, "Yes.")
    assert (await live.result()).parsed == {"text": "Done.", "confidence": 1}
    assert await statuses(live) == [
        "ok",
        "unknown_tool",
        "invalid_arguments",
        "ok",
        "invalid_arguments",
        "ok",
    ]
    _, _, old_arguments, ran, old_answer = provider.requests[-1].results
    assert ("key: Field required" in old_arguments, ran, "confidence: Field required" in old_answer) == (
        True,
        "new a",
        True,
    )
    assert all(word in str(provider.requests[1].body["tools"]) for word in ("'key'", "'confidence'"))

    await (await client.start("desk", "Go.")).result()
    assert [request.system for request in provider.requests] == ["Old."] * 5 + ["New."]


async def test_a_run_from_the_last_release_takes_new_schemas_and_names(client, spawn, serve, provider):
    class Answer(BaseModel):
        confidence: float

    def respond(request):
        if request.tools:
            return call("submit_output", confidence=1) if request.turns else call("pay").with_(thinking="Signed.")
        final = '{"type": "final_answer", "output": {"confidence": 1}}'
        return say(final if request.turns else '{"type": "tool_call", "calls": [{"name": "pay"}]}')

    provider.respond = respond
    agents = (schema_agents.native, schema_agents.in_text)
    worker = await spawn(schema_agents.__name__, release="0.2.0")
    runs = [await client.start(agent.name, "Go.") for agent in agents]
    for run in runs:
        await happened(client, run.id, "activity_task_completed", 2)
    await worker.kill()
    refund = tool(name="refund", aliases=["pay"], approval=True)(schema_agents.pay.function)
    await serve(*(replace(agent, tools=[refund], output_schema=Answer) for agent in agents))
    for run in runs:
        await run.approve((await seen(run, "asked")).pending.id)
        assert ((await run.result()).parsed, await statuses(run)) == ({"confidence": 1}, ["ok", "ok"])
        offered = provider.requests[-1].system + str(provider.requests[-1].body.get("tools"))
        assert [offered.count(word) for word in ("refund", "pay", "required")] == [1, 0, 2]
        assert "confidence" in offered
