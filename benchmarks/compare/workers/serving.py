"""How each of these workers is set up."""

import asyncio
import os
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any

from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from benchmarks.support import child

WORKFLOW = "Reader"
MOST_STEPS = 1_000_000
STREAMS = bool(os.environ.get("BENCHMARK_STREAMS"))


async def serve(
    workflow: type,
    *,
    activities: Sequence[Callable[..., Any]] = (),
    plugins: Sequence[Any] = (),
    packages: Sequence[str] = (),
) -> None:
    client = await Client.connect(os.environ["TEMPORAL_ADDRESS"], plugins=plugins)
    async with Worker(
        client,
        task_queue=sys.argv[1],
        workflows=[workflow],
        activities=activities,
        # Endstop has as many slots and no sandbox, so nobody pays for the sandbox's imports.
        max_concurrent_activities=200,
        workflow_runner=UnsandboxedWorkflowRunner(),
    ):
        child.ready({name: version(name) for name in (*packages, "temporalio")})
        await asyncio.Future()
