"""Tenants that all want more than their caps, while workers are killed."""

import asyncio
from contextlib import suppress

import sqlalchemy as sql

from benchmarks.quotas.fleet import Fleet
from benchmarks.support.report import progress, table
from endstop import Quota
from endstop.client import reader_of
from endstop.database.quota_tables import reservations

CALLS = 6
# About what a call costs, and the share of its calls that a tenant's cap pays for.
USD_A_CALL, FUNDED = 0.015, 0.7
LEAST_SPENT = 0.95
# The seconds that the ledger gets to catch up once the last run has ended.
PATIENCE = 60


async def measure(fleet: Fleet, runs: int, tenant_count: int, kills: int) -> dict[str, bool]:
    client, tenants = fleet.client, [f"capped-{number}" for number in range(tenant_count)]
    cap, before = round(runs / tenant_count * CALLS * FUNDED * USD_A_CALL, 2), len(await fleet.charges())
    await client.set_quota(Quota("monthly", per="tenant", usd=cap, period="month"))
    await fleet.let_workers_catch_up()
    killing = asyncio.create_task(_kill(fleet, before, round(runs * CALLS * FUNDED), kills))
    async with asyncio.timeout(1_800):
        endings = await fleet.play(tenants, runs, CALLS, at_once=runs)
        await killing
    with suppress(TimeoutError):
        async with asyncio.timeout(PATIENCE):
            while await _reservations(fleet):
                await asyncio.sleep(0.5)
    await fleet.let_workers_catch_up()
    left, charges = await _reservations(fleet), await fleet.charges(before)
    bills = {tenant: [each.usd for each in charges if each.tenant == tenant] for tenant in tenants}
    shares = [sum(bill) / cap for bill in bills.values()]
    calls_over = max((sum(bill) - cap) / max(bill) for bill in bills.values())
    [status], ledger = await client.quotas(), {row.group: row.usage.cost_usd for row in await client.usage(by="tenant")}
    apart = max(abs(use.usd - ledger[use.value]) for use in status.used)
    cut = sum(not each.is_whole for each in charges)
    rows = [
        ("endings", ", ".join(f"{count} {ending}" for ending, count in endings.most_common())),
        ("requests, and those that a kill cut short", f"{len(charges):,} and {cut}"),
        ("a tenant's bill, as a share of its cap", f"{min(shares):.1%} to {max(shares):.1%}"),
        ("the most that one passed its cap, in its own dearest calls", f"{calls_over:.2f}"),
        (
            "the most that one was charged for lost calls beyond the ledger",
            f"${max(u.lost_usd for u in status.used):.3f}",
        ),
        ("reservations left", left),
        ("the most that a quota's count differs from the ledger", f"${apart:.9f}"),
    ]
    print(f"\n{runs} runs of {tenant_count} tenants with ${cap:.2f} each, and {kills} kills\n")
    print(table(("by the provider's log", ""), rows), flush=True)
    return {
        "Each run succeeded or ended as quota_spent": endings.keys() <= {"success", "quota_spent"},
        "Kills cut calls short": cut > 0 or not kills,
        "No tenant passed its cap by more than one call": calls_over <= 1,
        f"Each spent at least {LEAST_SPENT:.0%} of it": min(shares) >= LEAST_SPENT,
        "No reservation was left": not left,
        "The quota agrees with the ledger": apart < 1e-6,
    }


async def _kill(fleet: Fleet, before: int, expected: int, kills: int) -> None:
    """The last kill comes near the caps, where a lost call matters most."""
    seen = 0
    for number in range(kills):
        while seen < expected * 0.85 * (number + 1) / kills:
            await asyncio.sleep(0.1)
            seen += len(await fleet.charges(before + seen))
        progress(f"Killing a worker after {seen:,} requests")
        await fleet.kill(number)


async def _reservations(fleet: Fleet) -> int:
    counting = sql.select(sql.func.count()).select_from(reservations)
    return await reader_of(fleet.client).database.read(lambda connection: connection.scalar(counting))
