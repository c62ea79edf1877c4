"""The tools of the trips, and their undos. Each logs its ticket with the run that it serves."""

import asyncio
import os
import time
from pathlib import Path
from typing import Literal

from benchmarks.support import tool_log
from endstop import ToolContext, ToolError, tool

TIMEOUT = 3
BEGAN, TOOK_EFFECT, UNDO_BEGAN, UNDO_FINISHED = "began", "took effect", "undo began", "undo finished"

Mishap = Literal["none", "fails first", "fails afterwards", "undo fails", "undo is slow"]


def label(run_id: str, ticket: str) -> str:
    return f"{run_id} {ticket}"


def _finish(name: str, call: str, mishap: Mishap) -> str:
    if mishap == "fails first":
        raise ToolError("It is sold out.")
    tool_log.write(TOOK_EFFECT, name, call)
    if mishap == "fails afterwards":
        raise ToolError("The line broke.")
    return "Done."


def _finish_undo(name: str, call: str, mishap: Mishap) -> None:
    if mishap == "undo fails":
        raise ToolError("There are no refunds.")
    tool_log.write(UNDO_FINISHED, name, call)


async def unbook(ctx: ToolContext, ticket: str, seconds: float, mishap: Mishap) -> None:
    tool_log.write(UNDO_BEGAN, "book", call := label(ctx.run_id, ticket))
    await asyncio.sleep(TIMEOUT + 1 if mishap == "undo is slow" else seconds)
    _finish_undo("book", call, mishap)


@tool(undo=unbook, timeout=TIMEOUT)
async def book(ctx: ToolContext, ticket: str, seconds: float, mishap: Mishap) -> str:
    tool_log.write(BEGAN, "book", call := label(ctx.run_id, ticket))
    await asyncio.sleep(seconds)
    return _finish("book", call, mishap)


def hand_back(ctx: ToolContext, ticket: str, seconds: float, mishap: Mishap) -> None:
    tool_log.write(UNDO_BEGAN, "rent", call := label(ctx.run_id, ticket))
    time.sleep(TIMEOUT + 1 if mishap == "undo is slow" else seconds)
    _finish_undo("rent", call, mishap)


def is_rented(ctx: ToolContext, ticket: str) -> bool:
    log = tool_log.read(Path(os.environ["BENCHMARK_FOLDER"]))
    return any((line.event, line.ticket) == (TOOK_EFFECT, label(ctx.run_id, ticket)) for line in log)


# It is sync, so that it goes on after a time-out or a cancel.
@tool(undo=hand_back, verify=is_rented, timeout=TIMEOUT)
def rent(ctx: ToolContext, ticket: str, seconds: float, mishap: Mishap) -> str:
    tool_log.write(BEGAN, "rent", call := label(ctx.run_id, ticket))
    time.sleep(seconds)
    return _finish("rent", call, mishap)


@tool(timeout=TIMEOUT)
async def notify(ctx: ToolContext, ticket: str, seconds: float, mishap: Mishap) -> str:
    tool_log.write(BEGAN, "notify", call := label(ctx.run_id, ticket))
    await asyncio.sleep(seconds)
    return _finish("notify", call, mishap)
