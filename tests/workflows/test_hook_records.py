"""Each agent's hooks get its own events, on a real server. The models are scripted."""

from endstop import AgentConfig, tool
from endstop.testing import ScriptedModel, call


@tool
def refund(cents: int) -> str:
    return "Paid."


async def test_the_round_of_a_handoff_goes_to_the_agent_that_made_it(client, serve):
    records = []
    last = AgentConfig(name="last", model=ScriptedModel("Done.").name, hooks=[records.append])
    plain = AgentConfig(name="plain", model=ScriptedModel(call("transfer_to_last")).name, handoffs=[last])
    model = ScriptedModel([call("refund", cents=900), call("transfer_to_plain")]).name
    desk = AgentConfig(name="desk", model=model, tools=[refund], handoffs=[plain], hooks=[records.append])
    await serve(desk, max_history_events=10)
    assert (await (await client.start(desk, "Refund me.")).result()).parsed == "Done."

    def events_of(agent):
        return [event for record in records if record.agent == agent for event in record.events]

    ended = {event.result.tool for event in events_of("desk") if event.type == "tool_ended"}
    assert (ended, events_of("desk")[-1].type) == ({"refund", "transfer_to_plain"}, "handed_off")
    assert [event.type for event in events_of("last")] == ["model_started", "model_replied", "run_ended"]
