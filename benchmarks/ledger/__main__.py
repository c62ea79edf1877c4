"""A month's usage by tenant: from the ledger on PostgreSQL, against adding up Temporal's listing with no database.

The ledger's rows are generated, and the listed runs are real ones on a scripted model. Each answer is checked.
"""

import argparse
import asyncio
import statistics
import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from functools import partial

from benchmarks.ledger import generated
from benchmarks.support.process import BenchmarkError
from benchmarks.support.report import figure, machine, progress, spread, table
from benchmarks.support.rig import Rig, launch, open_rig
from benchmarks.tenants import agents
from endstop import Client, UsageRow
from tests.support.postgres import Postgres

LISTED, TIMES_QUICKER, REPEATS, AT_ONCE = 10_000, 10, 3, 20
JUNE = {"since": datetime(2026, 6, 1, tzinfo=UTC), "until": datetime(2026, 7, 1, tzinfo=UTC)}
YEAR = {"since": datetime(2026, 1, 1, tzinfo=UTC), "until": datetime(2027, 1, 1, tzinfo=UTC)}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.ledger", description=__doc__)
    parser.add_argument("--runs", type=int, default=1_000_000, help="to generate in the ledger, over a year")
    parser.add_argument("--real-runs", type=int, default=400, help=f"to list; the time is scaled to {LISTED:,}")
    return parser.parse_args()


async def main(options: argparse.Namespace) -> int:
    print(await machine(), flush=True)
    async with open_rig() as rig:
        await (empty := partial(rig.client("ledger").usage, by="tenant"))()
        fixed = statistics.median(await _timed(empty, 0, 0))
        listed = await _with_no_database(rig, options.real_runs)
        # Only reads are timed, so the rows needn't be written durably.
        with Postgres(wal_level="minimal", max_wal_senders=0) as postgres:
            client = Client(rig.temporal, database=postgres.new_database())
            summed = await _on_the_ledger(client, options.runs)
    # What a listing of no runs takes doesn't grow with their number.
    scaled = fixed + (statistics.median(listed) - fixed) * LISTED / options.real_runs
    rows = [(f"no database, {options.real_runs:,} real runs", spread(listed), "")]
    if options.real_runs != LISTED:
        rows.append((f"the same, scaled to {LISTED:,} runs", figure(scaled), ""))
    ratios = {name: scaled / statistics.median(seconds) for name, seconds in summed.items()}
    rows += [(name, spread(seconds), figure(ratios[name])) for name, seconds in summed.items()]
    print(f"\n{options.runs:,} runs of {generated.TENANTS} tenants, with {generated.CALLS} model calls each\n")
    print(table(("usage by tenant", "seconds", "times quicker"), rows))
    is_met = next(iter(ratios.values())) >= TIMES_QUICKER
    print(f"\nA month must be {TIMES_QUICKER} times quicker: {'met' if is_met else 'MISSED'}.")
    return int(not is_met)


async def _with_no_database(rig: Rig, runs: int) -> list[float]:
    client, worker, todo = rig.client("ledger"), await rig.worker("ledger", agents.__name__), iter(range(runs))

    async def lane() -> None:
        for number in todo:
            run = await client.start("answering", "Go.", labels={"tenant": f"t{number % generated.TENANTS}"})
            (await run.result()).unwrap()

    await asyncio.gather(*(lane() for _ in range(AT_ONCE)))
    await worker.end()
    async with asyncio.timeout(600):  # The listing follows the runs.
        while (await rig.temporal.count_workflows("ExecutionStatus = 'Completed'")).count < runs:
            await asyncio.sleep(0.2)
    return await _timed(partial(client.usage, by="tenant"), runs, runs)


async def _on_the_ledger(client: Client, runs: int) -> dict[str, list[float]]:
    await client.usage()  # This makes the tables.
    progress(f"Generating {runs:,} runs")
    await asyncio.to_thread(generated.fill, str(client.database), runs, **YEAR)
    questions = {
        "ledger, a month": (JUNE, None),
        "ledger, one tenant's month": (JUNE, 7),
        "ledger, all the runs": (YEAR, None),
    }
    seconds = {}
    for name, (period, tenant) in questions.items():
        labels = None if tenant is None else {"tenant": f"t{tenant}"}
        expected = generated.count(runs, YEAR["since"], YEAR["until"], period["since"], period["until"], tenant)
        ask = partial(client.usage, by="tenant", labels=labels, **period)
        seconds[name] = await _timed(ask, expected, expected * generated.CALLS)
    return seconds


async def _timed(ask: Callable[[], Awaitable[list[UsageRow]]], runs: int, calls: int) -> list[float]:
    seconds = []
    for _ in range(REPEATS):
        began = time.monotonic()
        rows = await ask()
        seconds.append(time.monotonic() - began)
        if (found := (sum(row.runs for row in rows), sum(row.usage.llm_calls for row in rows))) != (runs, calls):
            raise BenchmarkError(f"The runs and the calls are {found}, where {(runs, calls)} is right.")
    return seconds


if __name__ == "__main__":
    launch(main(parse()))
