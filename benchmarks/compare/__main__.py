"""Endstop against Pydantic AI and the OpenAI Agents SDK on Temporal, and against the floor.

All run on one local server and one loopback Chat Completions provider, each worker in a process of its own
and each warmed up first. A step is a model call and a tool call with a 4 KB result; the floor is a bare
workflow with an empty activity for each. Every contender is on its defaults apart from its limit on steps,
except that the peers are spared the workflow sandbox and tracing, and get as many activity slots as Endstop.

Contenders take turns at each load, in an order that rotates. The long run and the concurrent runs are
repeated, and given as the median with the least and the most. The shorter runs, which only the chart shows,
are made once. CPU is the worker process's user and system time, and history is the server's own count. A
trial counts only if its answers are right and the provider had one request a step, with every result in full.
"""

import argparse
import json
import subprocess
from dataclasses import asdict
from pathlib import Path

from benchmarks.compare import contenders
from benchmarks.compare.contenders import TITLES
from benchmarks.compare.environments import HOME, python_of
from benchmarks.compare.summary import summarise
from benchmarks.compare.trials import Load, Trial, measure
from benchmarks.support.process import ROOT
from benchmarks.support.provider import ProviderProcess
from benchmarks.support.report import machine, progress
from benchmarks.support.rig import launch, open_rig

WARM_UP = Load(runs=5, steps=3)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.compare", description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("--only", nargs="+", choices=TITLES, default=list(TITLES), help="the contenders to run")
    add("--steps", nargs="+", type=int, default=[10, 25, 50, 100], help="of single runs; the most is repeated")
    add("--runs", type=int, default=100, help="concurrent runs")
    add("--run-steps", type=int, default=5, help="the steps of each of those")
    add("--repeats", type=int, default=3)
    add("--out", type=Path, default=HOME, help="the folder for compare.md, .json, .svg and .png")
    add("--no-chart", action="store_true")
    options = parser.parse_args()
    if min(*options.steps, options.run_steps, options.repeats) < 1 or options.runs < 2:
        parser.error("sizes must be positive, and --runs at least 2")
    return options


async def race(names: list[str], loads: list[Load]) -> tuple[list[Trial], dict[str, dict[str, str]]]:
    """The trials, and the versions of what each contender ran on."""
    trials = []
    async with open_rig() as rig:
        provider = await ProviderProcess.start(rig)
        field = [await contenders.enter(rig, name) for name in names]
        for contender in field:
            await measure(rig, provider, contender, WARM_UP)
        for turn, load in enumerate(loads):
            first = turn % len(field)
            for contender in field[first:] + field[:first]:
                trials.append(trial := await measure(rig, provider, contender, load))
                progress(f"{contender.name}, {load.runs} x {load.steps} steps: {trial.seconds:.1f} s")
    return trials, {contender.name: contender.worker.greeting for contender in field}


async def main(options: argparse.Namespace) -> None:
    names = [name for name in TITLES if name in options.only]
    *shorter, long = (Load(1, steps) for steps in sorted(set(options.steps)))
    wide = Load(options.runs, options.run_steps)
    (out := options.out.resolve()).mkdir(parents=True, exist_ok=True)

    trials, versions = await race(names, [*shorter, *[long, wide] * options.repeats])

    hardware = await machine()
    lines = [summarise(trials, long, wide), "", f"Medians of {options.repeats}, on {hardware}.", ""]
    for name, packages in versions.items():
        lines.append(f"- {TITLES[name]}: {', '.join(map(' '.join, packages.items()))}")
    print(report := "\n".join(lines))
    (out / "compare.md").write_text(f"{report}\n")
    results = {
        "machine": hardware,
        "contenders": {name: TITLES[name] for name in names},
        "versions": versions,
        "trials": [asdict(trial) for trial in trials],
    }
    (out / "compare.json").write_text(json.dumps(results, indent=2))
    if not options.no_chart:
        files = [out / f"compare.{kind}" for kind in ("json", "svg", "png")]
        subprocess.run([python_of("chart"), "-m", "benchmarks.compare.chart", *files], cwd=ROOT, check=True)


if __name__ == "__main__":
    launch(main(parse()))
