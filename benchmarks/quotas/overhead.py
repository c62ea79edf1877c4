"""The same runs on the same workers, with no quota and under one of all three limits that none of them reaches."""

import statistics

from benchmarks.quotas.fleet import Fleet
from benchmarks.support.process import BenchmarkError
from benchmarks.support.report import spread, table
from endstop import Quota

CALLS, TENANTS = 4, [f"free-{number}" for number in range(20)]
ROOMY = Quota("roomy", per="tenant", usd=1e6, period="month", tokens_per_minute=10**9, max_concurrent_calls=10_000)
MOST_CPU = 1.1
# Actions are not quite constant, since a busy worker sends heartbeats. One more for each call would be a quarter more.
MOST_ACTIONS = 1.02


async def measure(fleet: Fleet, runs: int, pairs: int) -> dict[str, bool]:
    await _trial(fleet, runs // 2, has_quota=True)  # This loads what the workers load only when they need it.
    trials: dict[bool, list[tuple[float, float]]] = {False: [], True: []}
    for pair in range(pairs):
        for has_quota in (True, False) if pair % 2 == 0 else (False, True):
            trials[has_quota].append(await _trial(fleet, runs, has_quota=has_quota))
    await fleet.client.delete_quota(ROOMY.name)
    rows, ratios = [], []
    for at, name in enumerate(("worker CPU, ms", "Temporal actions")):
        without, under = ([trial[at] for trial in trials[has_quota]] for has_quota in (False, True))
        ratios.append(statistics.mean(under) / statistics.mean(without))
        rows.append((name, spread(without), spread(under), f"{ratios[-1]:.3f}"))
    print(f"\n{pairs} trials each way, of {runs} runs with {CALLS} model calls\n")
    print(table(("for each model call", "no quota", "under a quota", "ratio of the means"), rows), flush=True)
    return {
        f"A quota adds at most {MOST_CPU - 1:.0%} to worker CPU": ratios[0] <= MOST_CPU,
        "It adds no action to a call": ratios[1] <= MOST_ACTIONS,
    }


async def _trial(fleet: Fleet, runs: int, *, has_quota: bool) -> tuple[float, float]:
    if has_quota != bool(await fleet.client.quotas()):
        await (fleet.client.set_quota(ROOMY) if has_quota else fleet.client.delete_quota(ROOMY.name))
        await fleet.let_workers_catch_up()
    cpu, actions = sum(each.cpu for each in fleet.workers), fleet.rig.server.actions
    if (endings := await fleet.play(TENANTS, runs, CALLS)) != {"success": runs}:
        raise BenchmarkError(f"Not every run succeeded: {endings}")
    await fleet.let_workers_catch_up()
    cpu, actions = sum(each.cpu for each in fleet.workers) - cpu, fleet.rig.server.actions - actions
    return 1_000 * cpu / (runs * CALLS), actions / (runs * CALLS)
