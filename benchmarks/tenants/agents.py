"""Agents on a scripted model."""

from endstop import AgentConfig, Price, tool
from endstop.models import ModelRequest
from endstop.testing import ScriptedModel, call
from endstop.tools.base import Tool


@tool(approval=True)
def pay() -> str:
    return "paid"


def _agent(name: str, *tools: Tool, **arguments: str) -> AgentConfig[str]:
    """It calls its tool, if it has one, and then answers."""

    def reply(request: ModelRequest) -> object:
        return call(tools[0].name, **arguments) if tools and len(request.messages) == 1 else "Done."

    model = ScriptedModel(reply, name=name).name
    return AgentConfig(name=name, model=model, tools=tools, prices={model: Price(input=3, output=15)})


ANSWERING = _agent("answering")
ASKING = _agent("asking", pay)
PASSING = _agent("passing", ASKING.as_tool(description="Pays."), task="Pay.")
SENDING = _agent("sending", ANSWERING.as_tool(description="Answers."), task="Go.")
AGENTS = [ANSWERING, ASKING, PASSING, SENDING]
