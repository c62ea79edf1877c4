"""The agents that every release and today's code serve, so they use only the first release's public names."""

import asyncio
import os
from pathlib import Path

from endstop import AgentConfig, Budget, ToolContext, tool
from endstop.memory import SQLiteFeedback, SQLiteMemory

MODEL = "claude-sonnet-5-5"


@tool
def page(n: int, size: int = 10) -> str:
    return f"[{n}]".ljust(size, ".")


@tool(approval=True)
def pay(cents: int) -> str:
    return f"paid {cents}"


@tool(idempotent=True)
async def look(ctx: ToolContext) -> str:
    return await hang_the_first_time(ctx)


@tool
async def charge(ctx: ToolContext) -> str:
    return await hang_the_first_time(ctx)


async def hang_the_first_time(ctx):
    """A later attempt gives the idempotency key of each attempt so far."""
    log = Path(os.environ["TEST_FOLDER"]) / f"{ctx.run_id}.keys"
    with log.open("a") as file:
        print(ctx.idempotency_key, file=file)
    if len(log.read_text().split()) == 1:
        ctx.write("halfway")
        await asyncio.Future()
    return log.read_text()


helper = AgentConfig(name="helper", model=MODEL, tools=[page, pay], output_schema=int)
desk = AgentConfig(
    name="desk",
    model=MODEL,
    instructions="Do the task.",
    tools=[page, pay, look, charge, helper.as_tool()],
    output_schema=int,
    budget=Budget(max_tool_calls=99),
)
sorter = AgentConfig(name="sorter", model=MODEL, tools=[pay], output_schema=int)


def remembering(database):
    return AgentConfig(
        name="remembering",
        model=MODEL,
        memory=SQLiteMemory(database, scope="customer"),
        feedback=SQLiteFeedback(database, scope="customer"),
        grader=lambda answer, context: {"length": len(answer)},
    )
