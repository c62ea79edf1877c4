"""An agent whose tools try to end their worker's event loop."""

import asyncio
import contextvars
import sys

from endstop import AgentConfig, tool
from tests.workflows.durable_agents import charge


async def leave():
    await asyncio.sleep(0)
    sys.exit(3)


@tool
async def gathers() -> None:
    await asyncio.gather(leave())


@tool
async def closes_the_loop() -> None:
    """Stands for a task of the application's own, which has none of a tool's context."""
    contextvars.Context().run(asyncio.create_task, leave())
    await asyncio.Event().wait()


agent = AgentConfig(name="exiting", model="compat/local", tools=[charge, gathers, closes_the_loop])
