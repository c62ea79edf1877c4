"""Two workers do the same runs at the same time, so that the machine's other load falls on both alike.

One's runs are under a quota of all three limits, which they never reach. Then the two change places.
"""

import asyncio

from benchmarks.quotas import agents
from benchmarks.quotas.fleet import Fleet
from benchmarks.support.process import BenchmarkError
from benchmarks.support.report import figure, table
from endstop import Quota

CALLS, TENANTS, QUEUES = 4, [f"free-{number}" for number in range(20)], ("left", "right")
LIMITS = {"usd": 1e6, "period": "month", "tokens_per_minute": 10**9, "max_concurrent_calls": 10_000}
ROOMY = Quota("roomy", per="tenant", labels={"plan": "held"}, **LIMITS)
MOST_CPU = 1.1
# Actions are not quite constant, since a busy worker sends heartbeats. One more for each call would be a third more.
MOST_ACTIONS = 1.02
QUIET_RUNS, QUIET_AT_ONCE, COUNTED_RUNS = 6, 2, 10


async def measure(fleet: Fleet, runs: int) -> dict[str, bool]:
    await fleet.client.set_quota(ROOMY)
    workers = await asyncio.gather(*(fleet.rig.worker(queue, agents.__name__) for queue in QUEUES))

    async def play(queue: str, plan: str, runs: int, at_once: int) -> None:
        endings = await fleet.play(TENANTS, runs, CALLS, queue=queue, at_once=at_once, labels={"plan": plan})
        if endings != {"success": runs}:
            raise BenchmarkError(f"Not every run succeeded: {endings}")

    async def cpu(runs: int, at_once: int) -> tuple[float, float]:
        spent = {"free": 0.0, "held": 0.0}
        for plans in (("free", "held"), ("held", "free")):
            before = [each.cpu for each in workers]
            await asyncio.gather(*(play(queue, plan, runs, at_once) for queue, plan in zip(QUEUES, plans, strict=True)))
            await fleet.let_workers_catch_up()
            for worker, plan, at_start in zip(workers, plans, before, strict=True):
                spent[plan] += 1_000 * (worker.cpu - at_start) / (2 * runs * CALLS)
        return spent["free"], spent["held"]

    async def actions(plan: str) -> float:
        """The server has one count for all, so these go one after the other."""
        before = fleet.rig.server.actions
        await play(QUEUES[0], plan, COUNTED_RUNS, COUNTED_RUNS)
        await fleet.let_workers_catch_up()
        return (fleet.rig.server.actions - before) / (COUNTED_RUNS * CALLS)

    # This loads what the workers load only when they need it.
    await asyncio.gather(*(play(queue, "held", QUIET_RUNS, QUIET_RUNS) for queue in QUEUES))
    await fleet.let_workers_catch_up()
    found = {
        f"worker CPU in ms, with {runs} runs at once": await cpu(runs, runs),
        f"worker CPU in ms, with {QUIET_AT_ONCE} runs at once": await cpu(QUIET_RUNS, QUIET_AT_ONCE),
        "Temporal actions": (await actions("free"), await actions("held")),
    }
    await asyncio.gather(*(each.end() for each in workers))
    await fleet.client.delete_quota(ROOMY.name)
    rows = [(name, figure(free), figure(held), f"{held / free:.2f}") for name, (free, held) in found.items()]
    print("", table(("for each model call", "no quota", "under a quota", "ratio"), rows), sep="\n", flush=True)
    busy, _, counted = (held / free for free, held in found.values())
    return {
        f"A quota adds at most {MOST_CPU - 1:.0%} to a busy worker's CPU": busy <= MOST_CPU,
        "It adds no action to a call": counted <= MOST_ACTIONS,
    }
