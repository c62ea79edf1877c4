"""The agent of every situation. It uses only what the first release has, so that its worker can serve it too."""

import asyncio
import time

from benchmarks.support import tool_log
from endstop import AgentConfig, ToolContext, tool

DONE = "It is done."


@tool
def quick(ctx: ToolContext) -> str:
    tool_log.write("started", "quick", ctx.run_id)
    return DONE


@tool
def compute(ctx: ToolContext) -> str:
    tool_log.write("started", "compute", ctx.run_id)
    until = time.thread_time() + 0.6
    while time.thread_time() < until:
        sum(number * number for number in range(10_000))
    return DONE


@tool
async def slow(ctx: ToolContext) -> str:
    tool_log.write("started", "slow", ctx.run_id)
    await asyncio.sleep(12)
    return DONE


AGENTS = [AgentConfig(name="worker", model="compat/local", tools=[quick, compute, slow])]
