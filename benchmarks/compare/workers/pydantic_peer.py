"""The workload on Pydantic AI's Temporal integration."""

import asyncio
import os

from pydantic_ai import Agent, UsageLimits
from pydantic_ai.durable_exec.temporal import PydanticAIPlugin, PydanticAIWorkflow, TemporalDurability
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from temporalio import workflow

from benchmarks.compare.workers.serving import MOST_STEPS, STREAMS, WORKFLOW, serve
from benchmarks.support.workload import INSTRUCTIONS, MODEL, read_page


async def discard(ctx, events) -> None:
    async for _ in events:
        pass


agent = Agent(
    OpenAIChatModel(MODEL, provider=OpenAIProvider(base_url=os.environ["OPENAI_BASE_URL"])),
    name="reader",
    instructions=INSTRUCTIONS,
    tools=[read_page],
    capabilities=[TemporalDurability(event_stream_handler=discard if STREAMS else None)],
)


@workflow.defn(name=WORKFLOW)
class Reader(PydanticAIWorkflow):
    __pydantic_ai_agents__ = (agent,)

    @workflow.run
    async def run(self, prompt: str) -> str:
        return (await agent.run(prompt, usage_limits=UsageLimits(request_limit=MOST_STEPS))).output


if __name__ == "__main__":
    asyncio.run(serve(Reader, plugins=[PydanticAIPlugin()], packages=["pydantic-ai-slim", "openai"]))
