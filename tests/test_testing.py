import pytest

from endstop import AgentConfig, Allow, ConfigError, Quota, Worker, tool
from endstop.testing import ScriptedModel, call, run_in_memory


@tool(approval=True)
def pay() -> str:
    return "paid"


async def yes(item):
    return True


@pytest.mark.parametrize("decide", [True, yes, lambda item: Allow(), lambda item: None])
async def test_a_mistaken_decide_is_not_taken_for_a_denial(decide):
    agent = AgentConfig(name="desk", model=ScriptedModel(call("pay"), "Done.").name, tools=[pay])
    with pytest.raises(ConfigError, match="`decide`"):
        await run_in_memory(agent, "Go.", decide=decide)


async def test_a_script_refuses_what_no_model_could_say():
    with pytest.raises(ConfigError, match="submit_output"):
        ScriptedModel({"cents": 3})
    result = await run_in_memory(AgentConfig(name="desk", model=ScriptedModel(lambda request: 3).name), "Go.")
    assert result.ending == "invalid_config" and "can't say 3" in result.error.message


def test_a_scripted_model_in_place_of_its_name_is_told_so():
    with pytest.raises(ConfigError, match=r"its `\.name`"):
        AgentConfig(name="desk", model=ScriptedModel())


@pytest.mark.parametrize("answer", ["First.", "Second."])
async def test_tests_with_a_database_share_no_run_and_no_quota(endstop_client_with_database, answer):
    client, agent = endstop_client_with_database, AgentConfig(name="desk", model=ScriptedModel(answer).name)
    assert await client.quotas() == []
    await client.set_quota(Quota("pace", max_concurrent_calls=1))
    async with Worker(client, [agent]):
        assert (await (await client.start(agent, "Go.", id="same")).result()).parsed == answer
    assert [row.usage.llm_calls for row in await client.usage(by="model")] == [1]
