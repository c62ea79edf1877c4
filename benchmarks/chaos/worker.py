"""A chaos worker as a process. Its arguments: a task queue, a release, options as JSON."""

import asyncio
import json
import os
import sys
from typing import Any

from benchmarks.chaos import sabotage, wrong_key
from benchmarks.chaos.agents import RELEASES
from benchmarks.chaos.books.families import CONVERTER
from benchmarks.support import child
from endstop import Client, Webhook, Worker
from endstop.models.routing import preload
from tests.support.provider import KEY, MODELS


async def serve(queue: str, release: str, options: dict[str, Any]) -> None:
    # By its key the provider knows which worker sent a request.
    key = wrong_key.KEY if options.pop("wrong_key") else f"{KEY}-{os.getpid()}"
    os.environ.update({name: key for name, value in os.environ.items() if value == KEY})
    sabotage.install()
    for model in MODELS.values():
        preload(model)
    client = await Client.connect(task_queue=queue, data_converter=CONVERTER)
    webhook = Webhook(os.environ["BENCHMARK_RECEIVER"], secret=os.environ["ENDSTOP_WEBHOOK_SECRET"])
    worker = Worker(client, RELEASES[release], notify=[webhook], **options)
    serving = asyncio.create_task(worker.run())
    while not worker.is_running and not serving.done():
        await asyncio.sleep(0.01)
    if not serving.done():
        child.ready(os.getpid())
    await serving


if __name__ == "__main__":
    asyncio.run(serve(sys.argv[1], sys.argv[2], json.loads(sys.argv[3])))
