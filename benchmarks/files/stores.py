"""A store that hangs, and one at the end of a slow link. As a module of agents, this is for their workers."""

import asyncio
import json
import os
import signal
import time
from contextlib import suppress

from benchmarks.files import sending
from benchmarks.files.server import QUEUE, serving, start_with
from benchmarks.files.targets import Finding, at_most, exactly
from benchmarks.support.rig import Rig
from endstop import Client, File, ToolResult, tool
from tests.support.s3 import Link, aimed_at, running_s3
from tests.support.samples import image

LARGEST = 49_900_000
# 6 Mbit/s, at which that file takes over a minute.
RATE = 750_000
# As many as asyncio's own pool has threads, which is six on two cores.
HUNG_READS = min(32, (os.cpu_count() or 1) + 4)
PATIENCE = 200


@tool(name="turn_page")
def scan_page() -> File:
    return sending.pdf(LARGEST)


AGENTS = [*sending.AGENTS, sending.AGENTS[0].with_(name="scanner", tools=[scan_page])]


async def hung_folder(rig: Rig) -> list[Finding]:
    """Named pipes that nobody writes to stand for files on a network drive that has gone."""
    folder = rig.folder / "artifacts"
    client = Client(rig.temporal, task_queue=QUEUE, artifacts=str(folder))
    async with sending.providing(rig, host="localhost") as provider:
        provider.rounds = 1
        stuck = [await client.start("reader", File(data=image(shade))) for shade in range(HUNG_READS)]
        for path in list(folder.glob("?" * 32)):
            path.unlink()
            os.mkfifo(path)
        worker, began = await rig.worker(QUEUE, __name__, drain_timeout=1), time.monotonic()
        await asyncio.sleep(3)
        plain = [await client.start("reader", "Go.") for _ in range(10)]
        results = {run: asyncio.create_task(run.result()) for run in (*plain, *stuck)}
        ended, unended = await asyncio.wait(results.values(), timeout=PATIENCE)
        for task in unended:
            task.cancel()
        succeeded = sum(results[run] in ended and results[run].result().ending == "success" for run in plain)
        errors = [results[run].result().error for run in stuck if results[run] in ended]
        took, status = time.monotonic() - began, None
        with suppress(TimeoutError):
            status = await asyncio.wait_for(worker.end(signal.SIGTERM), 20)
    named = sum(bool(error and "artifact store" in error.message) for error in errors)
    return [
        exactly(f"{HUNG_READS} reads of a folder hang: of 10 runs with no file, succeeded", succeeded, 10),
        exactly("... runs that need those files, and name the store", named, HUNG_READS),
        at_most("... all of them end in", took, PATIENCE, "s"),
        exactly("... the worker's exit status, within 20 s of SIGTERM", status, 0),
    ]


async def slow_bucket(rig: Rig) -> list[Finding]:
    """The server, the worker that reads the file, and the worker whose tool returns one each have a link."""
    rig.env = {name: value for name, value in rig.env.items() if not name.startswith("AWS_")}
    rig.env["ENDSTOP_ARTIFACTS"] = "s3://bucket/files"
    with running_s3() as port:
        async with sending.providing(rig) as provider, Link(port, RATE) as link, Link(port, RATE) as scanners:
            provider.rounds = 2
            rig.env |= aimed_at(scanners.port)
            await rig.worker("scanning", __name__)
            scan = await rig.client("scanning").start("scanner", "Go.")
            rig.env |= aimed_at(link.port)
            await rig.worker(QUEUE, __name__)
            async with serving(rig, "--max-body-bytes=70000000") as server:
                body = start_with(sending.pdf(LARGEST).data)
                sent, ending = await server.post(body), "not started"
                if sent.status == 202:
                    ending = (await rig.client(QUEUE).get(json.loads(sent.text)["id"]).result()).ending
                fetched = link.carried - LARGEST
                link.dies_after = link.carried + 3_000_000
                lost = await server.post(body)
            await scan.result()
            kept = [len(each.files) for each in await scan.transcript() if isinstance(each, ToolResult)]
    return [
        exactly("50 MB to S3 at 6 Mbit/s: the answer to its upload", sent.status, 202),
        exactly("... its run, whose worker fetches it", ending if fetched >= LARGEST else "not fetched", "success"),
        exactly("... files that are kept of a tool that returns one", sum(kept), 1),
        at_most("... a link that dies after 3 MB is reported in", lost.seconds if lost.status == 503 else 1e9, 30, "s"),
    ]
