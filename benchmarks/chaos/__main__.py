"""Seeded runs under every fault that we know, checked from outside.

Real worker processes serve the runs on a real server, over all three wire formats. The provider misbehaves,
workers are killed, drained and frozen, the server is killed and restarted, and callers cancel, steer, pause,
approve and deny. Some runs have sub-agents or a small window, and many continue as new every few steps.

The seed fixes each run's plan, the provider's reply to its Nth request, and the order of the process faults.
It can't fix the timing, so the same seed meets other races each time. The checks read the provider's log, the
tools' own log and what each caller was told, never a run's journal. Then every history is replayed. A
violation makes the exit status 1.
"""

import argparse
import asyncio
import json
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from benchmarks.chaos import histories, plan, receipt, sabotage
from benchmarks.chaos.caller import Caller
from benchmarks.chaos.fleet import QUEUE, Fleet
from benchmarks.chaos.model import Model
from benchmarks.support import tool_log
from benchmarks.support.report import progress
from benchmarks.support.rig import launch, open_rig
from tests.support.provider import Provider

RUNS_PER_FAULT = 25


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.chaos", description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("--runs", type=int, default=1000)
    add("--seed", type=int, default=1)
    add("--workers", type=int, default=3)
    add("--at-once", type=int, default=60, help="runs in flight")
    add("--faults", type=int, help=f"to processes; by default one for {RUNS_PER_FAULT} runs, and at least 4")
    add("--patience", type=float, default=120, help="seconds with no request after which a run has hung")
    add("--time-limit", type=float, default=1200, help="seconds after which every open run has hung")
    add("--sabotage", nargs="+", default=[], choices=sabotage.SABOTAGES, help="break what these checks guard")
    add("--keep", type=Path, help="a new folder in which to keep the database and the logs")
    add("--json", type=Path, help="a file for the receipt")
    options = parser.parse_args()
    if min(options.runs, options.workers, options.at_once) < 1 or options.seed < 0:
        parser.error("--runs, --workers and --at-once must be positive, and --seed must not be negative")
    if options.faults is None:
        options.faults = max(4, options.runs // RUNS_PER_FAULT)
    return options


async def storm(callers: list[Caller], fleet: Fleet, options: argparse.Namespace) -> None:
    waiting, done = iter(callers), 0

    async def attend() -> None:
        nonlocal done
        for caller in waiting:
            await caller.attend(options.patience)
            if (done := done + 1) % 100 == 0:
                progress(f"{done:,} runs, {fleet.faults.total()} process faults")

    with suppress(TimeoutError):
        async with asyncio.timeout(options.time_limit), asyncio.TaskGroup() as group:
            group.create_task(fleet.harass(options.faults, lambda: done / len(callers)))
            for _ in range(options.at_once):
                group.create_task(attend())
    fleet.inspect()


async def main(options: argparse.Namespace) -> int:
    began = time.monotonic()
    plans = [plan.draw(options.seed, number) for number in range(options.runs)]
    with Provider(respond=(model := Model(plans))) as provider:
        async with open_rig(options.keep) as rig:
            rig.env |= provider.env | {sabotage.VARIABLE: " ".join(options.sabotage)}
            client, fleet = rig.client(QUEUE), Fleet(rig, options.workers, options.seed)
            callers = [Caller(client, each, model.seen[each.id]) for each in plans]
            await fleet.start()
            await storm(callers, fleet, options)
            await rig.end_processes()
            await rig.server.start()  # The time limit may have passed in an outage.
            stored = await histories.examine(rig.temporal)
            log = tool_log.read(rig.folder)

    broken = f", sabotaged: {', '.join(options.sabotage)}" if options.sabotage else ""
    made = receipt.Receipt(
        f"{options.runs:,} runs on {options.workers} workers in {time.monotonic() - began:.0f} s, "
        f"seed {options.seed}{broken}",
        receipt.counts(callers, provider.requests, log, fleet, model, stored),
        receipt.violations(callers, provider.requests, log, fleet, stored),
    )
    print(made)
    if options.json:
        options.json.write_text(json.dumps(asdict(made), indent=2))
    return 1 if made.violations else 0


if __name__ == "__main__":
    launch(main(parse()))
