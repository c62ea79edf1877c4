"""The agents of the ledger's tests."""

from endstop import AgentConfig, Price, tool

MODEL = "compat/local"
PRICES = {MODEL: Price(input=3, output=15)}


@tool(read_only=True)
def note() -> str:
    return "Noted."


@tool(approval=True)
def refund() -> str:
    return "Refunded."


clerk = AgentConfig(name="clerk", model=MODEL, prices=PRICES, tools=[note, refund])
billing = AgentConfig(name="billing", model=MODEL, prices=PRICES, tools=[clerk.as_tool()])
desk = AgentConfig(name="desk", model=MODEL, prices=PRICES, handoffs=[billing])
