"""A single run for each ending and each basic feature. Releases run this file, so it uses only public names."""

import asyncio

from endstop import AgentConfig, Ask, Budget, Price, Worker, ask_user, tool
from endstop.memory import SQLiteMemory
from endstop.tools import Tool
from tests.support.provider import call, calls, hang, http_error, overflow, refusal, say, truncated
from tests.support.runs import seen

MODEL = "claude-sonnet-5-5"


@tool
def page(size: int = 10) -> str:
    return "x" * size


@tool(approval=True)
def pay(cents: int = 1) -> int:
    return cents


@tool(approval=True, approval_timeout=0.1)
def hurry() -> None: ...


@tool(verify=lambda: True)
async def wait() -> None:
    await asyncio.Future()


class Broken(Tool):
    """It has no schema, so the step that describes the agent fails each time."""

    name, validate, bind, approval = "broken", None, None, False
    aliases, deferred, untrusted, parallel = (), False, False, True

    def __init__(self): ...


GOOD, BAD, WORK = call("submit_output", value=1), call("submit_output", value="x"), call("page")
BUSY, TEN, LARGE = http_error(503, retry_after=0), calls(*[("page", {})] * 10), call("page", size=1_800)
HELPER = AgentConfig(name="helper", model=MODEL, tools=[pay], output_schema=int)


async def control(run, client):
    await seen(run, "asked", 3)
    await run.pause()
    await run.steer("Be brief.")
    await client.temporal.get_workflow_handle(run.id).signal("steer", 7)
    first, second, third = sorted(item.id for item in await run.pending())
    await run.approve(first, {"cents": 2})
    await run.deny(second, "No.")
    await run.answer(third, "Yes.")
    await run.resume()


async def approve(run, client):
    await run.approve((await seen(run, "asked")).pending.id)


async def cancel(run, client):
    await seen(run, "text_delta")
    await client.temporal.get_workflow_handle(run.id).cancel()


async def terminate(run, client):
    await seen(run, "asked")
    await client.temporal.get_workflow_handle(run.id).terminate()


async def started(run, client):
    await seen(run, "tool_started")
    await asyncio.sleep(0.5)


GATED = calls(("pay", {}), ("pay", {}), ("ask_user", {"question": "Sure?"}))

# Each is the provider's script, and then whatever differs from a plain run.
SCENARIOS = {
    "success": ([WORK.with_(thinking="hm"), GOOD], {}),
    "schema_validation_failed": ([BAD] * 3, {}),
    "ambiguous_tool_turn": ([calls(("page", {}), ("submit_output", {}))] * 3, {}),
    "schema_not_called": ([say("Done."), say(""), say("Done.")], {}),
    "output_truncated": ([truncated(WORK)] * 3, {}),
    "refused": ([refusal()], {}),
    "max_llm_retries": ([BUSY] * 3, {"worker": {"retry_span": 1}}),
    "llm_permanent_error": ([http_error(401)], {}),
    "context_overflow": ([overflow()], {}),
    "max_llm_calls": ([WORK] * 3, {"budget": Budget(max_llm_calls=3, max_tool_calls=1)}),
    "max_tokens": ([WORK], {"budget": Budget(max_tokens=1)}),
    "max_cost": ([WORK], {"budget": Budget(max_cost_usd=1e-6), "prices": {MODEL: Price(input=1, output=1)}}),
    "max_duration": ([], {"budget": Budget(max_duration=1e-6)}),
    "deadline": ([call("wait")], {"budget": Budget(deadline=2)}),
    "stuck": ([TEN] * 3, {"budget": Budget(max_tool_calls=99)}),
    "rejected": ([GOOD], {"accept": lambda *_: False, "budget": Budget(max_rejections=0)}),
    "cancelled": ([hang("So far")], {"act": cancel}),
    "terminated": ([call("pay")], {"act": terminate}),
    "invalid_config": ([], {"start": {"allowed_tools": ["nothing"]}}),
    "internal_error": ([], {"tools": [Broken()]}),
    "wrap_up": ([WORK, GOOD], {"budget": Budget(max_llm_calls=2, on_max="wrap_up")}),
    "fallback": ([http_error(402), GOOD], {"fallbacks": ["gpt-6-luna"]}),
    "json_protocol": ([say('{"type": "final_answer", "output": {"value": 1}}')], {"protocol": "json"}),
    "dispatch": ([WORK, GOOD], {"model": "dispatch/gpu"}),
    "summary": ([LARGE] * 4 + [say("A summary."), GOOD], {"context_window": 3_000}),
    "trim": ([LARGE] * 3 + [overflow(), http_error(400), GOOD], {}),
    "artifact": ([call("page", size=100_000), GOOD], {}),
    "control": ([GATED, GOOD], {"act": control}),
    "approval_timeout": ([call("hurry"), GOOD], {}),
    "confirmation": ([GOOD], {"accept": lambda *_: Ask(), "act": approve}),
    "sub_agent": ([call("helper", task="Pay."), call("pay"), GOOD, GOOD], {"act": approve}),
    "hooks_grader_memory": ([WORK, GOOD], {"hooks": [len], "grader": lambda *_: 1, "memory": True}),
    "drained_tool": ([call("wait"), GOOD], {"act": started}),
    "follow_up": ([GOOD], {"start": {"after": "success"}}),
    "continue_as_new": ([GATED, GOOD], {"act": control, "worker": {"max_history_events": 20}}),
    "continue_as_new_paged": (
        [calls(*[("page", {"size": 30_000 + n}) for n in range(36)]), GOOD],
        {"budget": Budget(max_tool_calls=99), "worker": {"max_history_bytes": 1_000_000}},
    ),
}


async def single_run(scene):
    """Play the scenario that has the scene's name."""
    client, (script, options) = scene.client, SCENARIOS[scene.name]
    options = dict(options)
    act, start, worker = options.pop("act", None), options.pop("start", {}), options.pop("worker", {})
    if options.get("memory"):
        options["memory"] = SQLiteMemory(scene.folder / "memory.db", scope=None)
    tools = [page, pay, hurry, wait, ask_user, HELPER.as_tool()]
    agent = AgentConfig(**{"name": "agent", "model": MODEL, "tools": tools, "output_schema": int} | options)
    scene.provider.script(*script)
    async with Worker(client, [agent], drain_timeout=0.1, **worker):
        run = await client.start(agent, "Go.", id=scene.name, **start)
        if act:
            await act(run, client)
        if act is not started:  # Only that scene is to have its worker stop in the middle of a step.
            await run.result()
    async with Worker(client, [agent], **worker):
        await run.result()


SCENES = dict.fromkeys(SCENARIOS, single_run)
