"""Calling a tool with no run around it, and waiting for what it does."""

import asyncio
import inspect
from collections.abc import Callable
from typing import Any

import psutil

from endstop.tools.base import Tool
from endstop.tools.context import ToolContext


async def call(tool: Tool, ctx: ToolContext | None = None, /, **arguments: Any) -> Any:
    handler = tool.bind(ctx or ToolContext(), tool.validate(arguments))
    return await (handler() if inspect.iscoroutinefunction(handler) else asyncio.to_thread(handler))


async def until(condition: Callable[[], object]) -> None:
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.02)


def is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
