"""Whether two workers with room for four runs keep polling, while chats race and their collector of traces is dead.

Each chat is sent two messages at once, and is read all the while. So tasks and queries for one run keep arriving
together at a worker that has just let the run go.
"""

import asyncio
import signal
import socket
import time
from contextlib import suppress
from itertools import count

from benchmarks.conversations.agents import TALKER, message
from benchmarks.conversations.talking import AGENTS, SHORT_BYTES
from benchmarks.support.process import Process
from benchmarks.support.report import figure, table
from benchmarks.support.rig import Rig
from endstop import EndstopError

QUEUE = "racing"
CACHED_RUNS = 4
CHATS, READERS = 12, 2
# Far longer than a turn or an exit takes, even on a busy machine.
PATIENCE = 60
EXIT_PATIENCE = 20


async def racing_chats(rig: Rig, seconds: float) -> tuple[str, bool]:
    """The report, and whether every turn was answered and both workers then stopped when they were asked to."""
    with socket.create_server(("127.0.0.1", 0)) as silent:
        rig.env["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://127.0.0.1:{silent.getsockname()[1]}"
        workers = [await rig.worker(QUEUE, AGENTS, max_cached_runs=CACHED_RUNS) for _ in range(2)]
        client, until = rig.client(QUEUE), time.monotonic() + seconds
        answered = stuck = 0

        async def turn(id: str, number: int) -> None:
            nonlocal answered
            sent = await client.conversation(id, TALKER.name).send(message(number, SHORT_BYTES))
            await sent.result()
            answered += 1

        async def talk(id: str) -> None:
            nonlocal stuck
            for number in count(1, 2):
                try:
                    async with asyncio.timeout(PATIENCE):
                        await asyncio.gather(turn(id, number), turn(id, number + 1))
                except (TimeoutError, EndstopError):
                    stuck += 1
                    return
                if time.monotonic() > until:
                    return

        async def read(id: str) -> None:
            """Straight from Temporal, as separate processes would. One client's readers share their queries."""
            while time.monotonic() < until:
                with suppress(Exception):
                    await asyncio.wait_for(rig.temporal.get_workflow_handle(id).query("status"), 2)
                await asyncio.sleep(0.2)

        ids = [f"racing-{number}" for number in range(CHATS)]
        await asyncio.gather(*map(talk, ids), *map(read, ids * READERS))
        exits = await asyncio.gather(*map(_stop, workers))
    is_met = not stuck and None not in exits
    times = " and ".join("never" if each is None else figure(each) for each in exits)
    head = ("turns answered", f"chats with no answer in {PATIENCE} s", "s from SIGTERM to exit", "")
    title = f"{CHATS} racing chats for {seconds:.0f} s, on two workers with `max_cached_runs={CACHED_RUNS}`"
    return f"{title}\n\n{table(head, [(f'{answered:,}', stuck, times, 'met' if is_met else 'MISSED')])}", is_met


async def _stop(worker: Process) -> float | None:
    began = time.monotonic()
    with suppress(TimeoutError):
        await asyncio.wait_for(worker.end(signal.SIGTERM), EXIT_PATIENCE)
        return time.monotonic() - began
    return None
