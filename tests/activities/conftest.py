import pytest

from endstop import AgentConfig
from endstop.testing import ScriptedModel, run_in_memory


@pytest.fixture
def results_of():
    """`await results_of(tools, *calls)` gives the results of one turn's calls, from the real steps."""

    async def results_of(tools, *calls, **options):
        model = ScriptedModel(list(calls), "Done.")
        result = await run_in_memory(AgentConfig(name="agent", model=model.name, tools=tools), "Go.", **options)
        assert result.parsed == "Done."
        return [message for message in model.requests[1].messages if message.role == "tool"]

    return results_of
