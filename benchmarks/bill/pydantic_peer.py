"""A job on Pydantic AI: `python -m benchmarks.bill.pydantic_peer MODEL [cache]`, with the job as JSON on its input."""

import asyncio
import json
import sys

from pydantic_ai import Agent, UsageLimits

from benchmarks.bill.job import MOST_CALLS, Invoice, Job


async def play(job: Job, model: str, *, caches: bool) -> None:
    agent = Agent(
        f"anthropic:{model}" if "claude" in model else f"openai-responses:{model}",
        instructions=job.instructions,
        tools=job.functions(),
        output_type=Invoice if job.is_typed else str,
        model_settings={"cache": True} if caches else None,
    )
    for session in job.sessions:
        history = None
        for message in session:
            result = await agent.run(
                message, message_history=history, usage_limits=UsageLimits(request_limit=MOST_CALLS)
            )
            history = result.all_messages()


if __name__ == "__main__":
    asyncio.run(play(Job(**json.load(sys.stdin)), sys.argv[1], caches="cache" in sys.argv[2:]))
