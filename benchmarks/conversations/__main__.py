"""What conversations store and cost as they grow, and what sleeping and idle runs cost. The provider is scripted.

The exit status is 1 if `idle` or `racing` misses its target.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.conversations import agents, idle, racing, sleeping, talking
from benchmarks.support.report import machine
from benchmarks.support.rig import Rig, launch, open_rig
from tests.support import release

PARTS = ("large", "many", "sleeping", "idle", "racing")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.conversations", description=__doc__.partition("\n")[0])
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--release", action="store_true", help="use the workers of 0.2.0")
    parser.add_argument("--messages", type=int, default=1_000, help="in the long conversation")
    parser.add_argument("--sleepers", type=int, default=1_000)
    parser.add_argument("--idle", type=int, default=1_000, help="idle conversations")
    parser.add_argument("--idle-bytes", type=int, default=400_000, help="in each of them")
    parser.add_argument("--idle-messages", type=int, default=1, help="that those bytes come in")
    parser.add_argument("--cached-bytes", type=int, help="their worker's max_cached_bytes, if not the default")
    parser.add_argument("--most-bytes", type=int, default=600_000_000, help="that their worker may hold")
    parser.add_argument("--racing-seconds", type=int, default=120)
    options = parser.parse_args()
    if options.messages < (least := talking.WARM_UP + talking.SPAN):
        parser.error(f"--messages must be at least {least}")
    if min(options.sleepers, options.idle, options.idle_messages, options.racing_seconds) < 1:
        parser.error("sizes must be positive")
    if not talking.SHORT_BYTES <= options.idle_bytes // options.idle_messages <= 1_000_000:
        parser.error(f"each message of an idle conversation must have {talking.SHORT_BYTES} to 1,000,000 bytes")
    if options.release and options.cached_bytes:
        parser.error("0.2.0 has no max_cached_bytes")
    return options


async def measure(part: str, rig: Rig, model: agents.Model, options: argparse.Namespace) -> tuple[str, bool]:
    match part:
        case "large":
            return await talking.large_messages(rig), True
        case "many":
            return await talking.many_messages(rig, model, options.messages), True
        case "sleeping":
            return await sleeping.sleeping_runs(rig, options.sleepers), True
        case "idle":
            sizes = (options.idle, options.idle_bytes, options.idle_messages, options.cached_bytes, options.most_bytes)
            return await idle.idle_conversations(rig, idle.Load(*sizes))
        case _:
            return await racing.racing_chats(rig, options.racing_seconds)


async def main(options: argparse.Namespace) -> int:
    print(await machine(), flush=True)
    all_met = True
    with agents.serving(model := agents.Model()) as provider, tempfile.TemporaryDirectory() as folder:
        installed = release.install("0.2.0", Path(folder)) if options.release else None
        for part in options.only:
            # Each has a server of its own, so that none pays for what another left behind.
            async with open_rig() as rig:
                rig.env |= provider.env
                if installed:  # Without the second, the working folder would come first.
                    rig.env |= {"PYTHONPATH": f"{installed}:.", "PYTHONSAFEPATH": "1"}
                report, is_met = await measure(part, rig, model, options)
            all_met &= is_met
            print(f"\n{report}", flush=True)
    return int(not all_met)


if __name__ == "__main__":
    launch(main(parse()))
