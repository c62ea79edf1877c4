"""Agents that a release serves until a deploy changes their answer and renames their tool."""

from pydantic import BaseModel

from endstop import AgentConfig, tool


class Answer(BaseModel):
    text: str


@tool(approval=True)
def pay() -> str:
    return "paid"


native = AgentConfig(name="native", model="claude-sonnet-5-5", tools=[pay], output_schema=Answer)
in_text = AgentConfig(name="in_text", model="claude-sonnet-5-5", tools=[pay], output_schema=Answer, protocol="json")
