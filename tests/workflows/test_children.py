"""Sub-agents. The provider tells the agents apart by their instructions."""

import asyncio

import pytest
from pydantic import BaseModel

from endstop import AgentConfig, Allow, Budget, ControlError, Deny, Price, ToolContext, tool
from tests.support.calls import until
from tests.support.provider import call, calls, hang, refusal, say
from tests.support.runs import journal, results, seen, statuses

MODEL = "compat/local"


class Finding(BaseModel):
    fact: str


@pytest.fixture(params=[{}, {"max_history_events": 1}], ids=["one-execution", "continued-at-every-step"])
def worker_options(request, worker_options):
    return worker_options | request.param


def agent(name, *tools, **options):
    tools = [each.as_tool() if isinstance(each, AgentConfig) else each for each in tools]
    return AgentConfig(**{"name": name, "model": MODEL, "instructions": name, "tools": tools} | options)


def script(provider, **turns):
    def respond(request):
        step = turns[request.system][request.turns]
        return step(request.user_texts[0]) if callable(step) else step

    provider.respond = respond


async def test_children_run_in_parallel_and_a_typed_error_is_a_result(run, provider):
    both_in = asyncio.Barrier(2)

    @tool
    async def meet(ctx: ToolContext) -> str:
        await both_in.wait()
        return ctx.context["tenant"]

    script(
        provider,
        lead=[calls(("reader", {"task": "a"}), ("reader", {"task": "b"})), say("Done.")],
        reader=[call("meet"), lambda task: call("submit_output", fact="A") if task == "a" else refusal()],
    )
    handle = await run(agent("lead", agent("reader", meet, output_schema=Finding)), context={"tenant": "t1"})
    result = await handle.result()
    found, refused = await results(handle)
    assert (found.status, found.content, refused.status) == ("ok", '{"fact":"A"}', "failed")
    assert "ended with refused" in refused.content
    assert (result.usage.llm_calls, result.usage.tool_calls) == (6, 4)
    assert result.usage.input_tokens == sum(request.size // 4 for request in provider.requests)
    assert [request.results for request in provider.requests if request.system == "reader"][-1] == ["t1"]


async def test_children_share_the_parents_budget_though_only_their_model_has_a_price(run, provider):
    @tool(polling=True)
    def dig() -> None: ...

    spend = call("dig").with_(input_tokens=1000, output_tokens=0)
    script(provider, lead=[calls(("digger", {"task": "a"}), ("digger", {"task": "b"}))], digger=[spend] * 9)
    digger = agent("digger", dig, model="compat/paid", prices={"compat/paid": Price(input=1, output=1)})
    handle = await run(agent("lead", digger, budget=Budget(max_cost_usd=0.0039)))
    result = await handle.result()
    assert (result.ending, result.usage.cost_usd, result.usage.llm_calls) == (
        "max_cost",
        pytest.approx(0.004),
        5,
    )
    assert all("max_cost" in each.content for each in await results(handle))
    assert "unenforced" in result.warnings[0]


async def test_a_grandchilds_approval_is_listed_and_decided_at_the_root(run, provider):
    paid = []

    @tool(approval=True)
    def pay(cents: int) -> None:
        paid.append(cents)

    script(
        provider,
        lead=[call("middle", task="a"), say("Done.")],
        middle=[call("payer", task="b"), say("Passed on.")],
        payer=[calls(("pay", {"cents": 5}), ("pay", {"cents": 6})), say("Paid.")],
    )
    handle = await run(agent("lead", agent("middle", agent("payer", pay))))
    await seen(handle, "asked", 2)
    first, second = sorted(await handle.pending(), key=lambda item: item.id)
    assert (first.call_id, first.agent, first.arguments) == ("call_1.call_1.call_1", "payer", {"cents": 5})
    with pytest.raises(ControlError, match="valid integer"):
        await handle.approve(first.id, {"cents": "x"})
    await handle.approve(first.id, {"cents": 4})
    with pytest.raises(ControlError, match="already approved"):
        await handle.deny(first.id)
    await handle.deny(second.id, "No.")
    assert ((await handle.result()).parsed, paid) == ("Done.", [4])
    assert [event.decision for event in await journal(handle, "decided")] == ["approved", "denied"]


async def test_a_child_cant_widen_its_parents_authority(run, provider):
    @tool
    def read() -> str:
        return "read"

    @tool
    def write() -> None: ...

    @tool
    def wipe() -> None: ...

    script(
        provider,
        lead=[call("helper", task="a"), say("Done.")],
        helper=[calls(("read", {}), ("write", {}), ("wipe", {})), say("Tried.")],
    )
    helper = agent("helper", read, write, wipe, policy=lambda call, context: Allow())
    lead = agent("lead", helper, policy=lambda call, _: Deny(call.agent) if call.tool == "write" else Allow())
    await (await run(lead, allowed_tools=["helper", "read", "write"])).result()
    assert provider.requests[2].results == [
        "read",
        "[denied] The policy denies this call. helper",
        "[denied] This tool is not allowed in this run.",
    ]


async def test_a_cancel_reaches_a_tool_and_a_child_and_usage_rolls_up(run, client, provider):
    began = []

    @tool
    async def wait() -> None:
        began.append(True)
        await asyncio.Future()

    script(provider, lead=[calls(("wait", {}), ("helper", {"task": "a"}))], helper=[hang("So")])
    handle = await run(agent("lead", wait, agent("helper")))
    await provider.until(requests=2)
    await until(lambda: began)
    await handle.cancel()
    result = await handle.result()
    assert (result.ending, result.usage.llm_calls, await statuses(handle)) == (
        "cancelled",
        2,
        ["cancelled"] * 2,
    )
    assert (await client.get(f"{handle.id}/call_2").result()).ending == "cancelled"
    await provider.until(disconnects=1)


async def test_a_child_that_is_terminated_still_reports_its_usage(run, client, provider):
    @tool(approval=True)
    def pay() -> None: ...

    script(provider, lead=[call("helper", task="a"), say("Done.")], helper=[call("pay")])
    handle = await run(agent("lead", agent("helper", pay)))
    await seen(handle, "asked")
    await client.temporal.get_workflow_handle(f"{handle.id}/call_1").terminate()
    result = await handle.result()
    assert (result.parsed, result.usage.llm_calls) == ("Done.", 3)
    assert "terminated" in provider.requests[-1].results[0]
    assert [event.decision for event in await journal(handle, "decided")] == ["withdrawn"]


async def test_no_child_starts_once_the_budget_is_spent(run, provider):
    many = calls(*[("helper", {"task": str(n)}) for n in range(3)], input_tokens=2_000)
    script(provider, lead=[many, say("Done.")])
    handle = await run(agent("lead", agent("helper"), budget=Budget(max_tokens=1_000, on_max="wrap_up")))
    assert (await handle.result()).usage.llm_calls == len(provider.requests) == 2
    assert await statuses(handle) == ["not_run"] * 3
