"""A page of one tenant's runs, in a small archive and in a large one."""

import statistics
import time
from collections import defaultdict
from functools import partial

import psycopg

from benchmarks.support.process import BenchmarkError
from benchmarks.support.report import figure, progress, table
from benchmarks.support.rig import Rig
from endstop import Client
from endstop.client import reader_of
from endstop.database import needed, tables
from endstop.runs.finding import in_database, paging
from endstop.runs.finding.filters import Filter
from tests.support.postgres import Postgres

LIMIT, TRIALS, TARGET = 50, 21, 2
QUIET_RUNS = 200
TENANTS = {"busy": "a tenth of the runs", "quiet": f"{QUIET_RUNS} runs, spread over the year"}

# A year of runs. Run 1 is the latest, and each run that isn't of the two tenants is of one of a thousand others.
RUNS = """
INSERT INTO endstop_runs
    (uid, id, execution, history_length, agent, kind, is_rehearsal, labels, usage, ending, started_at, ended_at)
SELECT md5(n::text), 'run-' || n, md5(n::text), 20, 'agent-' || mod(n, 5), 'run', false,
    jsonb_build_object('tenant', CASE
        WHEN mod(n, %(gap)s) = 0 THEN 'quiet' WHEN mod(n, 10) = 1 THEN 'busy' ELSE 'other-' || mod(n, 1000) END),
    '{"llm_calls": 2, "input_tokens": 900, "output_tokens": 80, "cost_usd": 0.004}',
    CASE WHEN mod(n, 97) = 0 THEN 'max_cost' ELSE 'success' END, ended - interval '5 seconds', ended
FROM generate_series(1, %(count)s::int) AS n,
    LATERAL (SELECT now() - interval '1 hour' - interval '365 days' * (n::float / %(count)s) AS ended) AS times
ORDER BY n DESC
"""
LABELS = "INSERT INTO endstop_labels SELECT uid, 'tenant', labels ->> 'tenant', ended_at FROM endstop_runs"


async def measure(rig: Rig, postgres: Postgres, few: int, many: int) -> str:
    clients = {count: await _archive(rig, postgres, count) for count in (few, many)}
    took: defaultdict[tuple[str, str], defaultdict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for _ in range(TRIALS):  # They take turns, so that a change in the machine's load touches both.
        for tenant in TENANTS:
            for count, client in clients.items():
                for what, seconds in (await _trial(client, tenant, count)).items():
                    took[tenant, what][count].append(1000 * seconds)
    rows = []
    for (tenant, what), times in took.items():
        small, large = (statistics.median(times[count]) for count in (few, many))
        verdict = "met" if large <= TARGET * small else "MISSED"
        rows.append((TENANTS[tenant], what, figure(small), figure(large), figure(large / small), verdict))
    head = ("the tenant has", f"ms for {LIMIT} runs", f"among {few:,}", f"among {many:,}", "ratio", f"at most {TARGET}")
    return table(head, rows)


async def _archive(rig: Rig, postgres: Postgres, count: int) -> Client:
    if count < 10 * QUIET_RUNS:
        raise BenchmarkError(f"An archive needs {10 * QUIET_RUNS:,} runs or more, to fill each tenant's pages.")
    progress(f"Generating {count:,} runs")
    client = Client(rig.temporal, database=(url := postgres.new_database()))
    await needed(reader_of(client).database, "This").check()
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(RUNS, {"count": count, "gap": count // QUIET_RUNS})
        connection.execute(LABELS)
        for name in (tables.CLOSED_SWEEP, tables.SECOND_CLOSED_SWEEP):
            connection.execute("INSERT INTO endstop_sweeps VALUES (%s, now(), now())", [name])
        connection.execute("ANALYZE")
    return client


async def _trial(client: Client, tenant: str, count: int) -> dict[str, float]:
    """The first page also asks Temporal, whatever the archive's size. So the database's part is timed by itself too."""
    reader, wanted = reader_of(client), Filter(labels={"tenant": tenant}, top_level=True)
    began = time.perf_counter()
    first, cursor = await paging.page(reader, wanted, LIMIT, None)
    has_first = time.perf_counter()
    second, _ = await paging.page(reader, wanted, LIMIT, cursor)
    has_second = time.perf_counter()
    await needed(reader.database, "This").read(partial(in_database.ended, wanted=wanted, after=None, size=LIMIT))
    has_rows = time.perf_counter()

    gap = count // QUIET_RUNS
    numbers = range(gap, count + 1, gap) if tenant == "quiet" else [n for n in range(1, 10_000, 10) if n % gap]
    if [run.id for run in first + second] != [f"run-{number}" for number in numbers[: 2 * LIMIT]]:
        raise BenchmarkError(f"The pages of the tenant {tenant!r} among {count:,} runs are wrong.")
    return {
        "the first page": has_first - began,
        "the second page": has_second - has_first,
        "the database's query alone": has_rows - has_second,
    }
