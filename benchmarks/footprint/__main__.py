"""What waiting costs, and how quickly Endstop recovers, stops and starts, all on its default settings.

Memory is a worker's resident size, warmed by one run, and then with many runs waiting for approval. Recovery
is from SIGKILL of a worker, with another already polling, to the first sign of the run going on: the provider
gets its next request, or its idempotent tool starts again. A cancel is timed from the call to `cancel()`
until the provider loses its client or the tool's handler exits. Start-up is the wall time of a whole process.
Watchers follow one run from its start, and are timed from its end on the server until the last of them is done.
The lag of text is that of each piece of one 10 s reply.
Times are medians, with the least and the most.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import AsyncIterator

from benchmarks.footprint import agents, lag, watchers
from benchmarks.footprint.probes import QUEUE, Probes
from benchmarks.support.process import ROOT, BenchmarkError
from benchmarks.support.report import figure, machine, progress, spread, table
from benchmarks.support.rig import Rig, launch, open_rig
from tests.support.provider import Provider

Row = tuple[str, str]

PARTS = ("start-up", "cancel", "recovery", "lag", "watchers", "memory")
KILLED_IN = {
    agents.MODEL_CALL: "a model call",
    agents.idempotent_tool.name: "an idempotent tool",
    agents.async_tool.name: "another tool",
}
CANCELLED_IN = {
    agents.MODEL_CALL: "a model call",
    agents.async_tool.name: "an async tool",
    agents.sync_tool.name: "a sync tool that watches for it",
}
COMMANDS = {"A bare interpreter": ("-c", ""), "`python -m endstop --help`": ("-m", "endstop", "--help")}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.footprint", description=__doc__.partition("\n")[0])
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--waiting", type=int, default=1000, help="runs that wait for approval")
    parser.add_argument("--watchers", type=int, default=200, help="watchers of one run")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    if min(options.waiting, options.watchers, options.repeats) < 1:
        parser.error("sizes must be positive")
    return options


def start_up(arguments: tuple[str, ...]) -> float:
    began = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        raise BenchmarkError(f"python {' '.join(arguments)} failed:\n{done.stderr}")
    return time.perf_counter() - began


async def measure(rig: Rig, probes: Probes, options: argparse.Namespace) -> AsyncIterator[Row]:
    repeats = range(options.repeats)
    if "start-up" in options.only:
        for title, arguments in COMMANDS.items():
            start_up(arguments)  # The first start may compile.
            yield f"{title} (s)", spread([start_up(arguments) for _ in repeats])
    if "cancel" in options.only:
        for step, title in CANCELLED_IN.items():
            times = [await probes.cancellation(step) for _ in repeats]
            yield f"Cancel stops {title} (s)", spread(times)
        times = [await probes.cancellation(agents.REMOTE_TOOL) for _ in repeats]
        yield "Cancel stops a tool on another worker (s)", spread(times)
    if "lag" in options.only:
        for way in lag.WAYS:
            yield f"Lag of watched text {way} (ms)", spread([1000 * each for each in await lag.measure(rig, way)])
    if "recovery" in options.only:
        for step, title in KILLED_IN.items():
            times = [await probes.recovery(step) for _ in repeats]
            yield f"Recovery from a kill in {title} (s)", spread(times)
    if "watchers" in options.only:
        trials = await watchers.measure(rig, options.watchers, options.repeats)
        times = [trial.lag for trial in trials]
        title = f"{options.watchers:,} watchers are done after their run's end (s)"
        yield title, spread(times)
        yield "Their process at its peak (MB)", spread([trial.memory / 1e6 for trial in trials])
    if "memory" in options.only:
        idle, loaded = await probes.memory(options.waiting)
        yield "An idle worker (MB)", figure(idle / 1e6)
        yield f"With {options.waiting:,} runs waiting for approval (MB)", figure(loaded / 1e6)
        yield "A waiting run (KB)", figure((loaded - idle) / 1000 / options.waiting)


async def main(options: argparse.Namespace) -> None:
    rows = []
    with Provider(respond=(model := agents.Model())) as provider:
        async with open_rig() as rig:
            rig.env |= provider.env
            await rig.worker(agents.REMOTE_QUEUE, agents.__name__)
            probes = Probes(rig, provider, model, await rig.worker(QUEUE, agents.__name__))
            async for row in measure(rig, probes, options):
                progress(f"{row[0]}: {row[1]}")
                rows.append(row)
    if provider.rejections:
        raise BenchmarkError(f"The provider refused a request: {provider.rejections[0]}")
    print(f"{table(('', 'Measured'), rows)}\n\nOn {await machine()}.")


if __name__ == "__main__":
    launch(main(parse()))
