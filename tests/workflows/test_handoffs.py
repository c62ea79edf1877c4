"""A handoff passes the run on, with its transcript, its budgets and the authority above it."""

import pytest
from pydantic import BaseModel

from endstop import AgentConfig, Allow, Budget, ConfigError, Deny, ToolContext, Worker, tool
from endstop.testing import run_in_memory
from tests.support.provider import MODELS, call, calls, say


@tool
def pay(ctx: ToolContext, cents: int) -> str:
    return f"Paid {cents} for {ctx.context['who']}."


def limit(call, context):
    return Deny("Too much.") if call.arguments.get("cents", 0) > 100 else Allow()


billing = AgentConfig(name="billing", model=MODELS["responses"], instructions="Bill.", tools=[pay], handoffs=["desk"])
desk = AgentConfig(name="desk", model=MODELS["messages"], instructions="Greet.", handoffs=[billing], policy=limit)
TO_BILLING, TO_DESK = call("transfer_to_billing"), call("transfer_to_desk")


async def test_the_target_has_the_transcript_the_context_and_the_policy_above(provider):
    both = calls(("transfer_to_billing", {}), ("transfer_to_billing", {}), thinking="Hm.")
    provider.script(both, calls(("pay", {"cents": 5}), ("pay", {"cents": 500})), TO_DESK, say("Done."))
    events, mine = [], desk.with_(instructions="Mine.")
    result = await run_in_memory(mine, "Go.", context={"who": "acme"}, on_event=events.append)
    assert (result.parsed, result.usage.llm_calls) == ("Done.", 4)
    assert [request.system for request in provider.requests] == ["Mine.", "Bill.", "Bill.", "Mine."]
    handed, again, paid, denied = provider.requests[2].results
    assert sorted(text[:9] for text in (handed, again)) == ["The conve", "[not_run]"]
    assert (paid, denied) == ("Paid 5 for acme.", "[denied] The policy denies this call. Too much.")
    assert [event.agent for event in events if event.type == "handed_off"] == ["billing", "desk"]


async def test_passing_back_and_forth_is_bounded_and_the_budgets_are_the_first_agents(provider):
    provider.respond = lambda request: TO_BILLING if request.system == "Greet." else TO_DESK
    events, bounded = [], desk.with_(budget=Budget(max_handoffs=3, max_llm_calls=6))
    assert (await run_in_memory(bounded, "Go.", on_event=events.append)).ending == "max_llm_calls"
    assert (len(provider.requests), sum(event.type == "handed_off" for event in events)) == (6, 3)
    assert "can't be passed on again" in provider.requests[-1].results[-1]


async def test_the_allowlist_holds_for_the_handoff_and_after_it(provider):
    provider.script(TO_BILLING, call("pay", cents=1), TO_DESK, say("Done."))
    await run_in_memory(desk, "Go.", allowed_tools=["transfer_to_billing"])
    assert [text[:80].count("not allowed") for text in provider.requests[-1].user_texts[-2:]] == [1, 1]


async def test_later_turns_stay_with_the_target_until_a_deploy_removes_it(client, serve, provider):
    provider.script(TO_BILLING, say("Billing here."), say("Still billing."), say("Desk again."))
    worker = await serve(desk, max_history_events=1)
    chat = client.conversation(client.task_queue, "desk")
    for text in "ab":
        await (await chat.send(text)).result()
    assert (await chat.status()).agent == "billing"
    await worker.__aexit__()
    await serve(AgentConfig(name="desk", model=desk.model, instructions="Greet."))
    result = await (await client.conversation(chat.id, "desk").send("c")).result()
    assert [request.system for request in provider.requests] == ["Greet.", "Bill.", "Bill.", "Greet."]
    assert (result.parsed, "no longer has 'billing'" in result.warnings[0]) == ("Desk again.", True)


async def test_a_worker_elsewhere_sees_the_new_agent(client, serve, spawn, provider):
    provider.script(call("transfer_to_far"), say("Done."))
    far = AgentConfig(name="far", model="dispatch/m", instructions="Far.")
    await serve(near := AgentConfig(name="near", model="dispatch/m", instructions="Near.", handoffs=[far]))
    await spawn(None, dispatch=["m", "compat/local"])
    await (await client.start(near, "Go.")).result()
    assert [request.system for request in provider.requests] == ["Near.", "Far."]


async def test_a_sub_agent_may_hand_off(provider):
    provider.script(call("desk", task="Go."), TO_BILLING, call("pay", cents=7), say("Paid."), say("Done."))
    boss = AgentConfig(
        name="boss",
        model="compat/local",
        tools=[desk.as_tool()],
        policy=lambda call, context: Deny(call.agent) if call.tool == "pay" else Allow(),
    )
    assert (await run_in_memory(boss, "Go.")).parsed == "Done."
    assert provider.requests[3].results[-1] == "[denied] The policy denies this call. billing"


async def test_handoffs_that_cant_be(client):
    class Reply(BaseModel):
        text: str

    with pytest.raises(ConfigError, match="another type"):
        desk.with_(output_schema=Reply)
    with pytest.raises(ConfigError, match="a list of agents"):
        desk.with_(handoffs=[pay])
    with pytest.raises(ConfigError, match="'desk', which isn't served here"):
        Worker(client, [billing])
