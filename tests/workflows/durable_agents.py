"""Agents for worker processes that tests kill. Their tools log to files in TEST_FOLDER."""

import asyncio
import os
import time
from pathlib import Path

from endstop import AgentConfig, Budget, ToolContext, ask_user, tool


def log(line):
    with (Path(os.environ["TEST_FOLDER"]) / "log").open("a") as file:
        file.write(f"{line}\n")


def released():
    return (Path(os.environ["TEST_FOLDER"]) / "released").exists()


async def hold(ctx, name):
    log(f"{name} {ctx.idempotency_key}")
    ctx.write("halfway")
    while not released():
        await asyncio.sleep(0.02)
    log(f"{name}-done")
    return "held"


@tool
def note(ctx: ToolContext) -> str:
    log(f"note {ctx.idempotency_key}")
    return "noted"


@tool(idempotent=True)
async def look(ctx: ToolContext) -> str:
    return await hold(ctx, "look")


@tool
async def charge(ctx: ToolContext) -> str:
    return await hold(ctx, "charge")


@tool(verify=released)
async def ship(ctx: ToolContext) -> str:
    return await hold(ctx, "ship")


@tool(approval=True)
def refund(ctx: ToolContext) -> str:
    log(f"refund {ctx.idempotency_key}")
    return "refunded"


@tool(idempotent=True)
def crash() -> None:
    log("crash")
    os._exit(1)


@tool
async def hog(seconds: float) -> str:
    time.sleep(seconds)
    return "hogged"


@tool
def crunch(seconds: float) -> str:
    log("crunch")
    began = time.thread_time()
    while time.thread_time() < began + seconds:
        sum(range(50_000))
    return "crunched"


@tool
def page(n: int) -> str:
    log(f"page {os.getpid()}")
    return f"{n:04}" * 1024


agent = AgentConfig(
    name="durable",
    model="compat/local",
    tools=[note, look, charge, ship, refund, crash, hog, crunch, page, ask_user],
    budget=Budget(max_llm_calls=200, max_tool_calls=200),
)


def with_tools_on(queue):
    return agent.with_(tools=[tool(task_queue=queue)(charge.function), ask_user])
