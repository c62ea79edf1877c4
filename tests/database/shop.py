"""The agents of these tests."""

from endstop import AgentConfig, ask_user, tool


@tool(undo=lambda cents: None)
def charge(cents: int) -> str:
    return f"Charged {cents}."


@tool(approval=True)
def refund(cents: int) -> str:
    return f"Refunded {cents}."


@tool(read_only=True)
def look(size: int = 1) -> str:
    return "x" * size


helper = AgentConfig(name="helper", model="compat/local", tools=[charge])
billing = AgentConfig(name="billing", model="compat/local", instructions="Bill.", tools=[charge, look])
shop = AgentConfig(
    name="shop",
    model="compat/local",
    instructions="Sell.",
    tools=[charge, refund, look, ask_user, helper.as_tool()],
    handoffs=[billing],
)
