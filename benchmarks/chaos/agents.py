"""The agents under test. Each call carries a ticket from the provider, by which its tool logs it."""

import asyncio
import os
import random
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from pydantic import BaseModel

from benchmarks.chaos.trip_tools import book, notify, rent
from benchmarks.support import tool_log
from endstop import AgentConfig, Allow, Budget, Deny, ToolCall, ToolError, ask_user, tool
from endstop.records.models import Price
from endstop.tools import sleep
from tests.support.provider import MODELS

MODEL_TIMEOUT = 4
TOOL_TIMEOUT = 3
PRICE = Price(input=3, output=15)
PROOF = re.compile(r"\(done \S+ by \d+\)")


class Report(BaseModel):
    ticket: str


def proof(ticket: str, pid: int | None = None) -> str:
    """What a result begins with, so that it can be followed from its worker to the model."""
    return f"(done {ticket} by {pid or os.getpid()})"


@contextmanager
def working(name: str, ticket: str) -> Iterator[float]:
    """Log a call, and say for how long it works. Some calls outlast their time-out, and some fail."""
    dice = random.Random(ticket)
    tool_log.write("started", name, ticket)
    try:
        yield dice.choices([0, dice.uniform(0.2, 1.5), TOOL_TIMEOUT + 1], [50, 47, 3])[0]
        if dice.random() < 0.1:
            raise ToolError("The back office is closed.")
        tool_log.write("returned", name, ticket)
    finally:
        tool_log.write("ended", name, ticket)


@tool(idempotent=True, timeout=TOOL_TIMEOUT)
async def look_up(ticket: str, words: int) -> str:
    with working("look_up", ticket) as seconds:
        await asyncio.sleep(seconds)
    return proof(ticket) + " word" * words


@tool(timeout=TOOL_TIMEOUT)
async def charge(ticket: str) -> str:
    with working("charge", ticket) as seconds:
        await asyncio.sleep(seconds)
    return proof(ticket)


@tool(timeout=TOOL_TIMEOUT)
def mail(ticket: str) -> str:
    with working("mail", ticket) as seconds:
        time.sleep(seconds)
    return proof(ticket)


@tool(timeout=TOOL_TIMEOUT)
def crunch(ticket: str) -> str:
    with working("crunch", ticket) as seconds:
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            sum(range(1_000_000))  # One call, which holds the GIL throughout.
    return proof(ticket)


@tool(approval=True, timeout=TOOL_TIMEOUT)
async def refund(ticket: str) -> str:
    with working("refund", ticket) as seconds:
        await asyncio.sleep(seconds)
    return proof(ticket)


@tool
async def purge(ticket: str) -> str:
    with working("purge", ticket):
        return proof(ticket)


def never_purge(call: ToolCall, context: Mapping[str, Any]) -> Allow | Deny:
    return Deny("Nothing may be purged.") if call.tool == purge.name else Allow()


TOOLS = [look_up, charge, mail, crunch, refund, purge, ask_user]
SCOUT_BUDGET = Budget(max_llm_calls=5, max_tool_calls=4)

SHARED: dict[str, Any] = {
    "output_schema": Report,
    "model_timeout": MODEL_TIMEOUT,
    "prices": dict.fromkeys(MODELS.values(), PRICE),
}


def scouts(tools: Sequence[Any]) -> list[AgentConfig[Report]]:
    """They have no policy: their parent's has to hold for them."""
    return [
        AgentConfig(name=f"scout_{api}", model=model, tools=tools, budget=SCOUT_BUDGET, **SHARED)
        for api, model in MODELS.items()
    ]


def host(tools: Sequence[Any]) -> AgentConfig[Report]:
    """The agent of the chats. It and its specialist may pass a chat back and forth."""
    tools = [sleep, *(each for each in tools if each in (look_up, charge))]
    specialist: AgentConfig[Report] = AgentConfig(
        name="specialist", model=MODELS["messages"], instructions="Advise.", tools=tools, handoffs=["host"], **SHARED
    )
    return AgentConfig(
        name="host", model=MODELS["chat"], instructions="Greet.", tools=tools, handoffs=[specialist], **SHARED
    )


def release(tools: Sequence[Any], helpers: Sequence[AgentConfig[Report]]) -> list[AgentConfig[Report]]:
    desk: AgentConfig[Report] = AgentConfig(
        name="desk",
        model=MODELS["chat"],
        instructions="Work the case, then report.",
        tools=[*tools, *(helper.as_tool() for helper in helpers)],
        policy=never_purge,
        **SHARED,
    )
    return [desk, host(tools), *helpers]


def guides(tools: Sequence[Any], *, delegates: bool = True) -> list[AgentConfig[Report]]:
    """The agent of the trips, and then its sub-agent."""
    shared = SHARED | {"model": MODELS["chat"], "budget": Budget(max_llm_calls=16, max_tool_calls=16)}
    porters: list[AgentConfig[Report]] = [AgentConfig(name="porter", tools=tools, **shared)] if delegates else []
    return [AgentConfig(name="guide", tools=[*tools, *(each.as_tool() for each in porters)], **shared), *porters]


CURRENT = "current"
FEWER_TOOLS = [each for each in TOOLS if each is not charge]
DESK, HOST, *SCOUTS = release(TOOLS, scouts(TOOLS))
GUIDE, PORTER = guides([book, rent, notify])
# In a rolling deploy, a worker has one of the others for a while.
RELEASES = {
    CURRENT: [DESK, HOST, *SCOUTS, GUIDE, PORTER],
    "without a tool": release(FEWER_TOOLS, scouts(FEWER_TOOLS)) + guides([rent, notify]),
    "without the agent": [*SCOUTS, PORTER],
    "without the sub-agents": release(TOOLS, []) + guides([book, rent, notify], delegates=False),
}
