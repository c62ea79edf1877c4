"""Agents that use what 0.2.0 added. Releases serve them too, so they use only public names."""

import asyncio
import os
from pathlib import Path

from pydantic import BaseModel

from endstop import AgentConfig, File, ToolContext, WaitFor, ask_user, tool
from endstop.tools import sleep
from tests.support.samples import image

MODEL = "claude-sonnet-5-5"


def marker(run_id, name):
    """A file by which a tool and its test tell each other how far they are."""
    return Path(os.environ["TEST_FOLDER"]) / f"{run_id}.{name}".replace("/", "-")


async def appears(path):
    async with asyncio.timeout(120):
        while not path.exists():
            await asyncio.sleep(0.02)


def cancel_booking(ctx: ToolContext, room: str, result: str) -> None:
    if room == "cellar":
        raise ValueError("That booking is final.")
    with marker("undone", "log").open("a") as log:
        print(result, file=log)


@tool(undo=cancel_booking)
def book(room: str) -> str:
    return f"booked {room}"


@tool(read_only=True)
def look(size: int = 10) -> str:
    return "x" * size


@tool(approval=True)
def refund(cents: int) -> str:
    return f"refunded {cents}"


@tool
def export(key: str, seconds: float = 3_600) -> WaitFor:
    return WaitFor(key, timeout=seconds)


@tool(read_only=True)
def photos(count: int = 1, shade: int = 0) -> list[File]:
    return [File(data=image(shade + n), name=f"{shade + n}.png") for n in range(count)]


@tool
async def charge(ctx: ToolContext) -> str:
    marker(ctx.run_id, "began").touch()
    await appears(marker(ctx.run_id, "may-end"))
    return "charged"


@tool(idempotent=True)
async def reindex(ctx: ToolContext) -> str:
    if ctx.last_checkpoint is None:
        ctx.checkpoint(7)
        marker(ctx.run_id, "began").touch()
        await asyncio.Future()
    return f"went on from {ctx.last_checkpoint}"


@tool(name="charge", task_queue="tills")
async def charge_at_a_till(ctx: ToolContext) -> str:
    marker(ctx.run_id, "began").touch()
    await appears(marker(ctx.run_id, "may-end"))
    return "charged"


class Ticket(BaseModel):
    order: int


clerk = AgentConfig(name="clerk", model=MODEL, tools=[book, refund, export])
billing = AgentConfig(name="billing", model=MODEL, instructions="Settle bills.", tools=[refund], handoffs=["front"])
front = AgentConfig(
    name="front",
    model=MODEL,
    instructions="Help the guest.",
    tools=[book, look, refund, export, photos, charge, reindex, sleep, ask_user, clerk.as_tool()],
    handoffs=[billing],
)
shop = AgentConfig(name="shop", model=MODEL, tools=[charge_at_a_till, ask_user])
triage = AgentConfig(name="triage", model=MODEL, input_schema=Ticket)
