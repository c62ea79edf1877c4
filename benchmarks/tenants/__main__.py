"""A chat beside a flood of other runs, and an operator's questions over many runs. The model is scripted."""

import argparse

from benchmarks.support.report import machine
from benchmarks.support.rig import launch
from benchmarks.tenants import flood, many

PARTS = ("flood", "many")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.tenants", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--runs", type=int, default=10_000, help="to list, in each of two namespaces")
    return parser.parse_args()


async def main(options: argparse.Namespace) -> None:
    print(await machine(), flush=True)
    for part in options.only:
        print(f"\n{await (flood.report() if part == 'flood' else many.report(options.runs))}", flush=True)


if __name__ == "__main__":
    launch(main(parse()))
