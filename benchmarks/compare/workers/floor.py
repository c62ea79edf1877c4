"""The floor: a bare workflow with an empty activity for each model call and each tool call."""

import asyncio
from datetime import timedelta

from temporalio import activity, workflow

from benchmarks.compare.workers.serving import WORKFLOW, serve
from benchmarks.support.workload import Task


@activity.defn
async def nothing() -> None:
    pass


@workflow.defn(name=WORKFLOW)
class Reader:
    @workflow.run
    async def run(self, prompt: str) -> str:
        task = Task.of(prompt)
        for _ in range(2 * task.steps + 1):
            await workflow.execute_activity(nothing, start_to_close_timeout=timedelta(seconds=60))
        return task.answer


if __name__ == "__main__":
    asyncio.run(serve(Reader, activities=[nothing]))
