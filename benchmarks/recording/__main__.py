"""What recording costs: a worker with PostgreSQL against one with no database, in CPU and in Temporal's actions.

The two workers do the same work at the same time, so that whatever else the machine does slows both. Each has a
namespace of its own, since a database takes in every run of its namespace. A trial lasts until the database has all
of it. The provider is scripted. It exits with 1 if a target is missed.
"""

import argparse
import asyncio
from statistics import median
from typing import NamedTuple

import psycopg
from temporalio import client as temporal

from benchmarks.recording.workloads import WORKLOADS, Work, Workload
from benchmarks.support import agents, paced_provider
from benchmarks.support.process import BenchmarkError, Process
from benchmarks.support.report import machine, progress, spread, table
from benchmarks.support.rig import Rig, launch, open_rig, until
from endstop import Client
from tests.support.databases import new_namespace
from tests.support.postgres import Postgres

QUEUE = "recording"
MOST_CPU, MOST_ACTIONS = 1.15, 1
WARM_UP = 0.1
KEPT = """
    SELECT (SELECT count(*) FROM endstop_ledger WHERE NOT is_estimated),
        (SELECT count(*) FROM endstop_runs WHERE ended_at IS NOT NULL), (SELECT count(*) FROM endstop_turns)
"""


class Side(NamedTuple):
    client: Client
    worker: Process


class Cost(NamedTuple):
    """Of one run or turn."""

    cpu_ms: float
    actions: float


async def enter(rig: Rig, namespace: str, database: str | None) -> Side:
    rig.env |= {"TEMPORAL_NAMESPACE": namespace} | ({"ENDSTOP_DATABASE_URL": database} if database else {})
    worker = await rig.worker(QUEUE, agents.__name__)
    connected = await temporal.Client.connect(rig.server.address, namespace=namespace)
    return Side(Client(connected, task_queue=QUEUE, database=database), worker)


async def trial(rig: Rig, sides: list[Side], url: str, workload: Workload, name: str, size: float) -> list[Cost]:
    def totals() -> list[Cost]:
        return [Cost(1000 * each.worker.cpu, rig.server.actions_in(each.client.temporal.namespace)) for each in sides]

    with psycopg.connect(url, autocommit=True) as connection:
        had = connection.execute(KEPT).fetchone()

        def kept() -> Work:
            return Work(*(now - then for now, then in zip(connection.execute(KEPT).fetchone(), had, strict=True)))

        before = totals()
        work, _ = await asyncio.gather(*(workload(side.client, name, size) for side in sides))
        await asyncio.sleep(1.2)  # The server publishes its counts once a second.
        try:
            await until(lambda: kept() == work, timeout=30, every=0.1)
        except TimeoutError:
            raise BenchmarkError(f"The database has {kept()}, where {work} is right.") from None
    return [
        Cost(*((now - then) / (work.runs + work.turns) for now, then in zip(after, earlier, strict=True)))
        for after, earlier in zip(totals(), before, strict=True)
    ]


def row(name: str, trials: list[list[Cost]]) -> list[str]:
    ratios = [recorded.cpu_ms / plain.cpu_ms for plain, recorded in trials]
    more = [round(recorded.actions - plain.actions, 2) for plain, recorded in trials]
    is_met = median(ratios) <= MOST_CPU and median(more) <= MOST_ACTIONS
    cpu, actions = ([spread([each[side][part] for each in trials]) for side in (0, 1)] for part in (0, 1))
    return [name, *cpu, spread(ratios), *actions, "met" if is_met else "MISSED"]


async def main(options: argparse.Namespace) -> int:
    rows = []
    with Postgres(is_durable=True) as postgres:
        async with open_rig() as rig:
            rig.env |= (await rig.spawn(paced_provider.__name__)).greeting
            url = postgres.new_database()
            sides = [await enter(rig, await new_namespace(rig.temporal), each) for each in (None, url)]
            for name in ("short", "turns"):
                await trial(rig, sides, url, WORKLOADS[name], f"warm-{name}", WARM_UP)
            for name in options.only:
                ids = (f"{name}{repeat}" for repeat in range(options.repeats))
                rows.append(row(name, [await trial(rig, sides, url, WORKLOADS[name], id, options.size) for id in ids]))
                progress(", ".join(rows[-1]))
    head = ["a run or a turn", "worker CPU (ms)", "with PostgreSQL", "ratio", "actions", "with PostgreSQL", "target"]
    print(f"{table(head, rows)}\n\nOn {await machine()}.")
    return int(any("MISSED" in each for each in rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.recording", description=__doc__.partition("\n")[0])
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--size", type=float, default=1, help="scales the numbers of runs, rounds and turns")
    parser.add_argument("--repeats", type=int, default=3)
    launch(main(parser.parse_args()))
