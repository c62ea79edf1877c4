"""An agent that has one effect in each turn, and its scripted model."""

from benchmarks.support.workload import prose
from endstop import AgentConfig, tool
from tests.support.provider import Request, Step, call, say


@tool(undo=lambda number: None)
async def book(number: int) -> str:
    return f"Booked {number}."


BOOKER = AgentConfig(name="booker", model="compat/local", instructions="Book.", tools=[book], context_window=4_000)
AGENTS = [BOOKER]


def model(request: Request) -> Step:
    if request.system != BOOKER.instructions:
        return say(prose(0, 300))  # A summary.
    last = request.body["messages"][-1]
    return say("It is booked.") if last["role"] == "tool" else call("book", number=len(request.body["messages"]))
