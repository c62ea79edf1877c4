"""An agent with long instructions and a price, whose tool takes no time."""

from benchmarks.support.workload import prose, read_page
from endstop import AgentConfig, Budget, ModelSettings, Price, tool

MODEL, PRICE = "compat/local", Price(input=3, output=15)
AGENTS = [
    AgentConfig(
        name="clerk",
        model=MODEL,
        prices={MODEL: PRICE},
        model_settings=ModelSettings(max_output_tokens=1_024),
        instructions=prose(0, 16_000),
        tools=[tool(read_page)],
        budget=Budget(max_llm_calls=30),
    )
]
