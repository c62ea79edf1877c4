"""What conversations store and cost as they grow, and what sleeping runs cost. The provider is scripted."""

import argparse

from benchmarks.conversations import agents, sleeping, talking
from benchmarks.support.report import machine
from benchmarks.support.rig import launch, open_rig

PARTS = ("large", "many", "sleeping")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.conversations", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--messages", type=int, default=1_000, help="in the long conversation")
    parser.add_argument("--sleepers", type=int, default=1_000)
    options = parser.parse_args()
    if options.messages < (least := talking.WARM_UP + talking.SPAN) or options.sleepers < 1:
        parser.error(f"--messages must be at least {least}, and --sleepers must be positive")
    return options


async def main(options: argparse.Namespace) -> None:
    print(await machine(), flush=True)
    with agents.serving(model := agents.Model()) as provider:
        for part in options.only:
            # Each has a server of its own, so that none pays for what another left behind.
            async with open_rig() as rig:
                rig.env |= provider.env
                match part:
                    case "large":
                        report = await talking.large_messages(rig)
                    case "many":
                        report = await talking.many_messages(rig, model, options.messages)
                    case _:
                        report = await sleeping.sleeping_runs(rig, options.sleepers)
            print(f"\n{report}", flush=True)


if __name__ == "__main__":
    launch(main(parse()))
