"""Quotas on three workers and PostgreSQL: what one costs, and whether caps hold while workers are killed.

The provider is scripted, on loopback, and keeps its own bill.
"""

import argparse

from benchmarks.quotas import caps, overhead
from benchmarks.quotas.fleet import Fleet
from benchmarks.support.report import machine
from benchmarks.support.rig import launch, open_rig
from tests.support.postgres import Postgres


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.quotas", description=__doc__)
    parser.add_argument("--runs", type=int, default=500, help="under the caps; 0 leaves that part out")
    parser.add_argument("--tenants", type=int, default=20)
    parser.add_argument("--kills", type=int, default=3)
    parser.add_argument("--busy-runs", type=int, default=50, help="at once on a worker whose CPU is measured, or 0")
    return parser.parse_args()


async def main(options: argparse.Namespace) -> int:
    print(await machine(), flush=True)
    targets: dict[str, bool] = {}
    with Postgres(is_durable=True) as postgres:
        async with open_rig() as rig:
            fleet = await Fleet.start(rig, postgres.new_database())
            if options.busy_runs:
                targets |= await overhead.measure(fleet, options.busy_runs)
            if options.runs:
                targets |= await caps.measure(fleet, options.runs, options.tenants, options.kills)
    print("", *(f"{target}: {'met' if is_met else 'MISSED'}." for target, is_met in targets.items()), sep="\n")
    return int(not all(targets.values()))


if __name__ == "__main__":
    launch(main(parse()))
