"""How quickly the archive is read, on PostgreSQL: a tenant's page among many runs, and a long conversation.

The many runs are rows that SQL generates. The conversation is a real one, with a scripted model. It exits with 1 if a
target is missed.
"""

import argparse

from benchmarks.archive import long_conversation, pages
from benchmarks.support.report import machine
from benchmarks.support.rig import launch, open_rig
from tests.support.postgres import Postgres


async def main(options: argparse.Namespace) -> int:
    reports = []
    # Only reads are timed, so it needn't wait for the disk.
    with Postgres(shared_buffers="256MB", max_wal_size="4GB") as postgres:
        async with open_rig() as rig:
            if options.runs:
                reports.append(await pages.measure(rig, postgres, options.few_runs, options.runs))
                print(reports[-1], end="\n\n", flush=True)
            if options.turns:
                reports.append(await long_conversation.measure(rig, postgres, options.turns))
                print(reports[-1], end="\n\n")
    print(f"On {await machine()}.")
    return int(any("MISSED" in report for report in reports))


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.archive", description=__doc__.partition("\n")[0])
    parser.add_argument("--runs", type=int, default=1_000_000, help="in the large archive, or 0 to leave this out")
    parser.add_argument("--few-runs", type=int, default=10_000, help="in the small archive")
    parser.add_argument("--turns", type=int, default=2_000, help="of the conversation, or 0 to leave this out")
    launch(main(parser.parse_args()))
