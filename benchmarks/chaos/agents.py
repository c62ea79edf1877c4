"""The agents under test. Each call carries a ticket from the provider, by which its tool logs it."""

import asyncio
import random
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pydantic import BaseModel

from benchmarks.chaos import sabotage
from benchmarks.support import tool_log
from endstop import AgentConfig, Allow, Budget, Deny, ToolCall, ToolError, ask_user, tool
from tests.support.provider import MODELS

MODEL_TIMEOUT = 4
TOOL_TIMEOUT = 3


class Report(BaseModel):
    ticket: str


@contextmanager
def working(name: str, ticket: str) -> Iterator[float]:
    """Log a call, and say for how long it works. Some calls outlast their time-out, and some fail."""
    dice = random.Random(ticket)
    tool_log.write("started", name, ticket)
    try:
        yield dice.choices([0, dice.uniform(0.2, 1.5), TOOL_TIMEOUT + 1], [50, 47, 3])[0]
        if dice.random() < 0.1:
            raise ToolError("The back office is closed.")
    finally:
        tool_log.write("ended", name, ticket)


@tool(idempotent=True, timeout=TOOL_TIMEOUT)
async def look_up(ticket: str, words: int) -> str:
    with working("look_up", ticket) as seconds:
        await asyncio.sleep(seconds)
    return "word " * words


@tool(timeout=TOOL_TIMEOUT)
async def charge(ticket: str) -> str:
    with working("charge", ticket) as seconds:
        await asyncio.sleep(seconds)
    return "Charged."


@tool(timeout=TOOL_TIMEOUT)
def mail(ticket: str) -> str:
    with working("mail", ticket) as seconds:
        time.sleep(seconds)
    return "Sent."


@tool(approval=True, timeout=TOOL_TIMEOUT)
async def refund(ticket: str) -> str:
    with working("refund", ticket) as seconds:
        await asyncio.sleep(seconds)
    return "Refunded."


@tool
async def purge(ticket: str) -> str:
    with working("purge", ticket):
        return "Purged."


def never_purge(call: ToolCall, context: Mapping[str, Any]) -> Allow | Deny:
    return Deny("Nothing may be purged.") if call.tool == purge.name else Allow()


TOOLS = [look_up, charge, mail, refund, purge, ask_user]
SCOUT_BUDGET = Budget(max_llm_calls=5, max_tool_calls=4)

# The scouts have no policy: their parent's has to hold for them.
SCOUTS = [
    AgentConfig(
        name=f"scout_{api}",
        model=model,
        tools=TOOLS,
        output_schema=Report,
        budget=SCOUT_BUDGET,
        model_timeout=MODEL_TIMEOUT,
    )
    for api, model in MODELS.items()
]
DESK = AgentConfig(
    name="desk",
    model=MODELS["chat"],
    instructions="Work the case, then report.",
    tools=[*TOOLS, *(scout.as_tool() for scout in SCOUTS)],
    output_schema=Report,
    policy=never_purge,
    model_timeout=MODEL_TIMEOUT,
)
AGENTS = [DESK, *SCOUTS]

sabotage.install()
