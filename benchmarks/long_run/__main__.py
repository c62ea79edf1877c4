"""Whether a run costs the same a step however long it is, and how runs of extreme sizes go.

A long run and a short one, each on a fresh server, read 4 KB results under a context window that the provider
enforces, so they compact and continue as new. Both have as many worker kills a step, all in their first half,
so that the last worker lives long enough to show a leak. A recovery is the gap between two of the provider's
requests that a kill falls in: the new worker's start, the time-outs and the replay. Time a step is given with
and without them. History is summed over all executions, and memory is sampled ten times a second.

Then come a large prompt, a large transcript carried across continue-as-new, and a run shared by two workers.
That runs twice: with eager activities, the default, which keep a run on one worker, and without, which makes
the other worker fetch the transcript. Queries and heartbeats are the SDK's own counts of its requests.
"""

import argparse

from benchmarks.long_run import endurance, extremes
from benchmarks.support.provider import ProviderProcess
from benchmarks.support.report import machine, progress
from benchmarks.support.rig import launch, open_rig

PARTS = ("endurance", "prompt", "carry", "shared")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.long_run", description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("--only", nargs="+", choices=PARTS, default=PARTS)
    add("--steps", type=int, default=10_000, help="of the long run")
    add("--baseline", type=int, default=1_000, help="the steps of the short run")
    add("--steps-per-kill", type=int, default=500)
    add("--window", type=int, default=128_000, help="in tokens")
    add("--extreme-steps", type=int, default=100, help="after the large prompt, and on two workers")
    add("--prompt-bytes", type=int, default=800_000)
    add("--carry-bytes", type=int, default=4_000_000)
    options = parser.parse_args()
    if any(value < 1 for value in vars(options).values() if isinstance(value, int)):
        parser.error("sizes must be positive")
    if options.steps % options.steps_per_kill or options.baseline % options.steps_per_kill:
        parser.error("--steps-per-kill must divide --steps and --baseline, so that both have as many a step")
    return options


async def main(options: argparse.Namespace) -> None:
    print(f"On {await machine()}.\n")
    if "endurance" in options.only:
        runs = []
        for steps in (options.baseline, options.steps):
            progress(f"Running {steps:,} steps")
            runs.append(await endurance.endure(steps, options.steps_per_kill, options.window))
        print(endurance.compare(*runs), end="\n\n", flush=True)
    async with open_rig() as rig:
        provider = await ProviderProcess.start(rig)
        if "prompt" in options.only:
            print("-", await extremes.large_prompt(rig, provider, options.extreme_steps, options.prompt_bytes))
        if "carry" in options.only:
            print("-", await extremes.carried_transcript(rig, provider, options.carry_bytes))
        if "shared" in options.only:
            for dispatch in ("eager", "queued"):
                print("-", await extremes.two_workers(rig, provider, options.extreme_steps, dispatch))


if __name__ == "__main__":
    launch(main(parse()))
