"""Many streams on one `endstop serve`, of few runs and of many, on a scripted model at a real one's pace.

A run is two replies of 20 pieces a second, with a tool call between them. The worker is in a process of its own.
"""

import argparse
import asyncio
import secrets
import signal
import statistics
import time
from contextlib import AsyncExitStack, suppress

import aiohttp

from benchmarks.streams.reader import Reader
from benchmarks.support.process import BenchmarkError, Process
from benchmarks.support.report import figure, machine, progress, table
from benchmarks.support.rig import Rig, launch, open_rig
from endstop.server.ports import free_port
from tests.support.programs import MissingProgramError
from tests.support.valkey import Valkey

SERVERS = "benchmarks.streams.servers"
# Runs that all began at one moment would measure the worker's start.
STARTS_A_SECOND = 20
WAYS = ["temporal", "valkey"]
HEAD = (
    *("streams", "runs", "live text by", "events lost", "repeated", "texts wrong", "replies not live"),
    *(
        "text lag ms, median / p99",
        "event lag ms, median / p99",
        "server's CPU s / % of a core",
        "server's MB, idle / peak",
        "worker's CPU s",
        "Temporal's CPU s",
    ),
)


async def trial(rig: Rig, streams: int, runs: int, seconds: float, way: str) -> list[object]:
    progress(f"{streams} streams of {runs} runs, by {way}")
    queue, port = f"streams-{secrets.token_hex(4)}", free_port()
    worker = await rig.worker(queue, "benchmarks.support.agents")
    server = await rig.spawn(SERVERS, "api", f"--port={port}", f"--task-queue={queue}")
    headers = {"Authorization": f"Bearer {rig.env['ENDSTOP_API_TOKEN']}"}
    async with aiohttp.ClientSession(
        f"http://127.0.0.1:{port}",
        headers=headers,
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(),
        raise_for_status=True,
    ) as http:
        await until_healthy(http, server)

        async def follow(id: str) -> Reader:
            await (reader := Reader()).read(await http.get(f"/v1/runs/{id}/events"))
            return reader

        async def run(number: int) -> tuple[str, list[Reader]]:
            await asyncio.sleep(number / STARTS_A_SECOND)
            id = (await (await http.post("/v1/runs", json={"agent": "reader", "input": str(seconds)})).json())["id"]
            return id, await asyncio.gather(*(follow(id) for _ in range(streams // runs)))

        idle, cpu, began = server.memory, server.cpu, time.monotonic()
        worker_cpu, temporal_cpu = worker.cpu, rig.server.cpu
        work, peak = asyncio.gather(*map(run, range(runs))), 0
        while not work.done():
            await asyncio.wait([work], timeout=0.1)
            peak = max(peak, server.memory)
        cpu, took, lost = server.cpu - cpu, time.monotonic() - began, 0
        worker_cpu, temporal_cpu = worker.cpu - worker_cpu, rig.server.cpu - temporal_cpu
        for id, its_readers in work.result():
            status = (await (await http.get(f"/v1/runs/{id}")).json())["status"]
            if status["ending"] != "success":
                raise BenchmarkError(f"Run {id} stands at {status}.")
            lost += sum(reader.lost(status["cursor"]) for reader in its_readers)
    await asyncio.gather(worker.end(), server.end(signal.SIGTERM))
    readers = [reader for _, each in work.result() for reader in each]
    return [
        *(len(readers), runs, way, lost),
        *(sum(each.repeated for each in readers), sum(each.wrong_texts for each in readers)),
        sum(each.late_replies for each in readers),
        lags([lag for each in readers for lag in each.text_lags]),
        lags([lag for each in readers for lag in each.event_lags]),
        f"{figure(cpu)} / {figure(100 * cpu / took)}",
        f"{figure(idle / 1e6)} / {figure(peak / 1e6)}",
        *map(figure, (worker_cpu, temporal_cpu)),
    ]


def lags(seconds: list[float]) -> str:
    return f"{figure(1000 * statistics.median(seconds))} / {figure(1000 * statistics.quantiles(seconds, n=100)[98])}"


async def until_healthy(http: aiohttp.ClientSession, server: Process) -> None:
    while server.status is None:
        with suppress(aiohttp.ClientError):
            async with http.get("/health"):
                return
        await asyncio.sleep(0.1)
    raise BenchmarkError(f"The server exited:\n{server.last_words}")


async def main(streams: int, seconds: float, counts: list[int], ways: list[str]) -> int:
    async with AsyncExitStack() as stack:
        rig = await stack.enter_async_context(open_rig())
        rig.env["ENDSTOP_COMPAT_BASE_URL"] = (await rig.spawn(SERVERS, "provider")).greeting
        rig.env["ENDSTOP_API_TOKEN"] = secrets.token_hex()
        rows = [await trial(rig, streams, runs, seconds, "Temporal") for runs in counts if "temporal" in ways]
        try:
            await (valkey := Valkey()).start()
        except MissingProgramError as error:
            progress(f"Valkey is left out. {error}")
        else:
            stack.push_async_callback(valkey.kill)
            rig.env["ENDSTOP_STREAM_URL"] = valkey.url
            rows += [await trial(rig, streams, runs, seconds, "Valkey") for runs in counts if "valkey" in ways]
    print(await machine(), table(HEAD, rows), sep="\n\n")
    return int(any(row[3] or row[4] or row[5] for row in rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.streams", description=__doc__)
    parser.add_argument("--streams", type=int, default=200)
    parser.add_argument("--seconds", type=float, default=15, help="How long each of a run's two replies takes.")
    parser.add_argument("--runs", type=int, nargs="+", help="How many runs they follow. By default 1, 40 and one each.")
    parser.add_argument("--by", nargs="+", choices=WAYS, default=WAYS, help="What carries the text and the events.")
    parser.add_argument("--trials", type=int, default=1, help="How often each row is measured.")
    arguments = parser.parse_args()
    counts = [runs for runs in arguments.runs or [1, 40, arguments.streams] for _ in range(arguments.trials)]
    launch(main(arguments.streams, arguments.seconds, counts, arguments.by))
