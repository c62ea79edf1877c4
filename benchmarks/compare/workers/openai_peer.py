"""The workload on the OpenAI Agents SDK's Temporal integration."""

import asyncio
import os
from datetime import timedelta

from agents import Agent, OpenAIProvider, Runner, set_trace_processors, set_tracing_disabled
from temporalio import activity, workflow
from temporalio.openai_agents import OpenAIAgentsPlugin
from temporalio.openai_agents.workflow import activity_as_tool

from benchmarks.compare.workers.serving import MOST_STEPS, WORKFLOW, serve
from benchmarks.support.workload import INSTRUCTIONS, MODEL, read_page

page_activity = activity.defn(read_page)
agent = Agent(
    name="reader",
    model=MODEL,
    instructions=INSTRUCTIONS,
    tools=[activity_as_tool(page_activity, start_to_close_timeout=timedelta(seconds=60))],
)


@workflow.defn(name=WORKFLOW)
class Reader:
    @workflow.run
    async def run(self, prompt: str) -> str:
        # As a plain string, the prompt hangs the run on this version of `openai`.
        message = {"role": "user", "content": [{"type": "input_text", "text": prompt}]}
        result = await Runner.run(agent, [message], max_turns=MOST_STEPS)
        return str(result.final_output)


if __name__ == "__main__":
    # The SDK would send traces to OpenAI. The plugin makes its own trace provider, which reads the variable.
    assert os.environ["OPENAI_AGENTS_DISABLE_TRACING"] == "1"
    set_tracing_disabled(True)
    set_trace_processors([])
    provider = OpenAIProvider(base_url=os.environ["OPENAI_BASE_URL"], use_responses=False)
    asyncio.run(
        serve(
            Reader,
            activities=[page_activity],
            plugins=[OpenAIAgentsPlugin(model_provider=provider)],
            packages=["openai-agents", "temporalio-openai-agents", "openai"],
        )
    )
