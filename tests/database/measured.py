"""What the worker process of `test_metrics.py` loads: an agent, and a pace that a test needn't wait for."""

import asyncio

from endstop import AgentConfig, tool
from endstop.notifications import notifier, tries
from endstop.runs.archiving import archiver, lag, sweeps

archiver.LOOK_EVERY, tries.FIRST_PAUSE = 0.2, 0.01
lag.MEASURE_EVERY = notifier.RENEW_EVERY = 0
sweeps.SWEEPS[sweeps.CLOSED] = sweeps.Sweep(every=0.2, delay=0.5)


@tool(read_only=True)
async def think(about: str) -> str:
    await asyncio.sleep(0.5)
    return about


thinker = AgentConfig(name="thinker", model="compat/local", tools=[think])
