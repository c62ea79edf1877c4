"""How long a chat's answer takes while other runs keep its only worker full."""

import asyncio
import time
from typing import Any, NamedTuple

from benchmarks.support import agents, paced_provider
from benchmarks.support.paced_provider import Job
from benchmarks.support.process import BenchmarkError
from benchmarks.support.report import figure, progress, table
from benchmarks.support.rig import Rig, open_rig
from benchmarks.support.server import DEFAULT, TUNED
from endstop.runs.starting.priority import BATCH

RUNS, PLACES, REPLY = 200, 20, 4.0
STEPS, CALLS = {"max_concurrent_steps": PLACES}, {"max_concurrent_model_calls": PLACES}
SERVERS = {"local": TUNED, "Temporal's defaults": DEFAULT}


class Flood(NamedTuple):
    name: str
    runs: int
    options: dict[str, Any]


FLOODS = (
    Flood("none", 0, {}),
    Flood("the chat's own tenant, at its priority", RUNS, {"labels": {"tenant": "quiet"}}),
    Flood("a batch's priority", RUNS, {"labels": {"tenant": "quiet"}, "priority": BATCH}),
    Flood("another tenant", RUNS, {"labels": {"tenant": "loud"}}),
)
SETUPS = (("local", STEPS), ("local", CALLS), ("Temporal's defaults", STEPS))


async def report() -> str:
    columns = []
    for server, limit in SETUPS:
        async with open_rig(settings=SERVERS[server]) as rig:
            rig.env |= (await rig.spawn(paced_provider.__name__)).greeting
            columns.append([await _trial(rig, f"flood-{at}", flood, limit) for at, flood in enumerate(FLOODS)])
        progress(f"{server}, {limit}: {columns[-1]}")
    head = ("the flood", *(f"{server}, {next(iter(limit))}" for server, limit in SETUPS))
    rows = [(flood.name, *(figure(column[at]) for column in columns)) for at, flood in enumerate(FLOODS)]
    title = f"Seconds for a chat's answer of {REPLY:g} s, behind {RUNS} runs of one such reply, with {PLACES} places"
    return f"{title}\n\n{table(head, rows)}"


async def _trial(rig: Rig, queue: str, flood: Flood, limit: dict[str, int]) -> float:
    worker, client = await rig.worker(queue, agents.__name__, drain_timeout=0.1, **limit), rig.client(queue)
    chat = client.conversation(queue, agents.READER.name, labels={"tenant": "quiet"})
    prompt = Job("chat", (REPLY,), chunks_a_second=2).prompt
    await asyncio.gather(*(client.start(agents.READER.name, prompt, **flood.options) for _ in range(flood.runs)))
    await asyncio.sleep(REPLY)  # Their first steps reach the queue.
    began = time.monotonic()
    if error := (await (await chat.send(prompt)).result()).error:
        raise BenchmarkError(f"The chat ended with {error}.")
    took = time.monotonic() - began
    await worker.end()
    return took
