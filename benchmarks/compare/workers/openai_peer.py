"""The workload on the OpenAI Agents SDK's Temporal integration."""

import asyncio
import os
from datetime import timedelta

from agents import Agent, OpenAIProvider, Runner, set_trace_processors, set_tracing_disabled
from temporalio import activity, workflow
from temporalio.contrib.workflow_streams import WorkflowStream
from temporalio.openai_agents import ModelActivityParameters, OpenAIAgentsPlugin
from temporalio.openai_agents.workflow import activity_as_tool

from benchmarks.compare.workers.serving import MOST_STEPS, STREAMS, WORKFLOW, serve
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
    def __init__(self) -> None:
        self.stream = WorkflowStream() if STREAMS else None

    @workflow.run
    async def run(self, prompt: str) -> str:
        # As a plain string, the prompt hangs the run on this version of `openai`.
        message = {"role": "user", "content": [{"type": "input_text", "text": prompt}]}
        if not STREAMS:
            return str((await Runner.run(agent, [message], max_turns=MOST_STEPS)).final_output)
        result = Runner.run_streamed(agent, [message], max_turns=MOST_STEPS)
        async for _ in result.stream_events():
            pass
        return str(result.final_output)


if __name__ == "__main__":
    # The SDK would send traces to OpenAI. The plugin makes its own trace provider, which reads the variable.
    assert os.environ["OPENAI_AGENTS_DISABLE_TRACING"] == "1"
    set_tracing_disabled(True)
    set_trace_processors([])
    provider = OpenAIProvider(base_url=os.environ["OPENAI_BASE_URL"], use_responses=False)
    streaming = ModelActivityParameters(start_to_close_timeout=timedelta(seconds=60), streaming_topic="text")
    asyncio.run(
        serve(
            Reader,
            activities=[page_activity],
            plugins=[OpenAIAgentsPlugin(model_provider=provider, model_params=streaming if STREAMS else None)],
            packages=["openai-agents", "temporalio-openai-agents", "openai"],
        )
    )
