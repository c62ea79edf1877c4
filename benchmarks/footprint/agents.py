"""An agent whose task names the step to be stuck in, and the model that obliges."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.support import tool_log
from endstop import AgentConfig, ToolContext, tool
from tests.support.provider import Request, Step, call, hang, say

LONG = 150


@contextmanager
def logged(name: str, ticket: str) -> Iterator[None]:
    tool_log.write("started", name, ticket)
    try:
        yield
    finally:
        tool_log.write("ended", name, ticket)


@tool(idempotent=True)
async def idempotent_tool(ctx: ToolContext) -> None:
    with logged("idempotent_tool", ctx.run_id):
        await asyncio.sleep(LONG)


@tool
async def async_tool(ctx: ToolContext) -> None:
    with logged("async_tool", ctx.run_id):
        await asyncio.sleep(LONG)


@tool
def sync_tool(ctx: ToolContext) -> None:
    with logged("sync_tool", ctx.run_id):
        ctx.cancelled.wait(LONG)


@tool(approval=True)
def gated_tool() -> str:
    return "Done."


REMOTE_TOOL, REMOTE_QUEUE = "remote_tool", "footprint-tools"
remote_tool = tool(name=REMOTE_TOOL, task_queue=REMOTE_QUEUE)(async_tool.function)
IDLER = AgentConfig(
    name="idler", model="compat/local", tools=[idempotent_tool, async_tool, sync_tool, gated_tool, remote_tool]
)
AGENTS = [IDLER]
MODEL_CALL = "model_call"


class Model:
    """A task is the name of a step, then the run's id. Only a run's first request leads to that step."""

    def __init__(self) -> None:
        self.requests: Counter[str] = Counter()

    def __call__(self, request: Request) -> Step:
        step, run_id = request.user_texts[0].split()[:2]
        self.requests[run_id] += 1
        if self.requests[run_id] > 1:
            return say("Done.")
        return hang("Let me think") if step == MODEL_CALL else call(step)
