"""A worker that counts its requests to the server. Its arguments: a task queue, and "eager" or "queued"."""

import asyncio
import sys
from collections import Counter

from temporalio.runtime import MetricBuffer, Runtime, TelemetryConfig
from temporalio.worker import Worker

from benchmarks.support import child
from benchmarks.support.agents import AGENTS
from endstop import Client, EndstopPlugin
from endstop.models.routing import preload


async def serve(queue: str, is_eager: bool) -> None:
    metrics = MetricBuffer(1_000_000)
    requests: Counter[str] = Counter()

    def count(_: object) -> Counter[str]:
        for update in metrics.retrieve_updates():
            if update.metric.name in ("temporal_request", "temporal_long_request"):
                requests[str(update.attributes["operation"])] += int(update.value)
        return requests

    for agent in AGENTS:
        preload(agent.model)
    client = await Client.connect(runtime=Runtime(telemetry=TelemetryConfig(metrics=metrics)))
    async with Worker(
        client.temporal,
        task_queue=queue,
        plugins=[EndstopPlugin(AGENTS)],
        disable_eager_activity_execution=not is_eager,
    ):
        child.ready(answer=count)
        await asyncio.Future()


if __name__ == "__main__":
    asyncio.run(serve(sys.argv[1], sys.argv[2] == "eager"))
