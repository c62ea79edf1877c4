"""The workload's agent on its default budget, over Chat Completions and over Messages."""

from benchmarks.support.workload import INSTRUCTIONS, MODEL, read_page
from endstop import AgentConfig, tool

AGENTS = [
    AgentConfig(name=name, model=model, instructions=INSTRUCTIONS, tools=[tool(read_page)])
    for name, model in {"openai": f"compat/{MODEL}", "anthropic": "claude-sonnet-5-5"}.items()
]
