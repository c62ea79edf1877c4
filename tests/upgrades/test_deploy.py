from pydantic import BaseModel

from endstop import AgentConfig, Worker, ask_user, tool
from tests.support.provider import MODELS, call, calls
from tests.support.runs import seen, statuses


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
    assert 'The schema has changed. It is now: {"additionalProperties":false,"properties":{"key"' in old_arguments
    assert (ran, '"confidence":{' in old_answer) == ("new a", True)

    await (await client.start("desk", "Go.")).result()
    assert [request.system for request in provider.requests] == ["Old."] * 5 + ["New."]
