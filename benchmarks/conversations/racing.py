"""Whether two workers with room for four runs keep polling, while chats race and their collector of traces is dead.

Each chat is sent two messages at once, and is read all the while, which keeps the server busy. The workers are
`endstop worker`, and log to a pipe that nobody reads, as under a log shipper that has hung.
"""

import asyncio
import os
import signal
import socket
import sys
import time
from asyncio.subprocess import DEVNULL, Process
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from itertools import count

from benchmarks.conversations.agents import TALKER, message
from benchmarks.conversations.talking import AGENTS, SHORT_BYTES
from benchmarks.support.process import ROOT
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

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # It never listens.
        rig.env["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://127.0.0.1:{closed.getsockname()[1]}"
        async with _worker(rig) as first, _worker(rig) as second:
            ids = [f"racing-{number}" for number in range(CHATS)]
            await asyncio.gather(*map(talk, ids), *map(read, ids * READERS))
            exits = await asyncio.gather(_stop(first), _stop(second))
    is_met = not stuck and None not in exits
    times = " and ".join(f"over {EXIT_PATIENCE}" if each is None else figure(each) for each in exits)
    head = ("turns answered", f"chats with no answer in {PATIENCE} s", "s from SIGTERM to exit", "")
    title = f"{CHATS} racing chats for {seconds:.0f} s, on two workers with `max_cached_runs={CACHED_RUNS}`"
    return f"{title}\n\n{table(head, [(f'{answered:,}', stuck, times, 'met' if is_met else 'MISSED')])}", is_met


@asynccontextmanager
async def _worker(rig: Rig) -> AsyncIterator[Process]:
    unread, log = os.pipe()
    flags = (f"--task-queue={QUEUE}", f"--max-cached-runs={CACHED_RUNS}")
    command = (sys.executable, "-m", "endstop", "worker", AGENTS, *flags)
    worker = await asyncio.create_subprocess_exec(
        *command, cwd=ROOT, env=rig.env, stdin=DEVNULL, stdout=log, stderr=log, start_new_session=True
    )
    try:
        yield worker
    finally:
        with suppress(ProcessLookupError):
            worker.kill()
        await worker.wait()
        os.close(unread)
        os.close(log)


async def _stop(worker: Process) -> float | None:
    began = time.monotonic()
    worker.send_signal(signal.SIGTERM)
    with suppress(TimeoutError):
        await asyncio.wait_for(worker.wait(), EXIT_PATIENCE)
        return time.monotonic() - began
    return None
