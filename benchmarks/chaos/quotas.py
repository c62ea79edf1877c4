"""Tenants that want more than their caps on money, and the promise that none passes its cap by more than one call."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from benchmarks.chaos import plan
from benchmarks.chaos.books.bill import Charge
from benchmarks.chaos.plan import Plan, Tenant
from endstop import Budget, Client, ModelSettings, Quota

PROMISE = "no tenant passed its quota by more than one call"
RUNS_PER_TENANT = 4
# This pays for about half of what a tenant's runs want.
CAP_USD = 0.03


def draw(seed: int, number: int, place: int) -> Plan:
    """The `place`th run that is under a quota. It outwaits the database, and its calls are small enough to overlap."""
    drawn = plan.draw(seed, number)
    agent = drawn.agent.with_(
        budget=Budget(max_llm_calls=16, max_tool_calls=32, max_outage=600),
        model_settings=ModelSettings(max_output_tokens=200),
        context_window=None,
    )
    tenant = Tenant(f"capped-{place // RUNS_PER_TENANT}", CAP_USD)
    plain = {"trouble": 0, "window": None, "controls": (), "only_tool": "look_up"}
    return replace(drawn, agent=agent, turns=5, pace=1.5, tenant=tenant, **plain)


async def set_caps(client: Client, plans: Iterable[Plan]) -> None:
    for tenant in {each.tenant for each in plans if each.tenant}:
        await client.set_quota(Quota(tenant.name, labels=tenant.labels, usd=tenant.cap_usd, period="month"))


def check(plans: Sequence[Plan], bill: Sequence[Charge]) -> Iterator[tuple[str, str, str]]:
    tenants = {each.id: each.tenant for each in plans if each.tenant}
    charges: defaultdict[Tenant, list[Charge]] = defaultdict(list)
    for charge in bill:
        if charge.family in tenants:
            charges[tenants[charge.family]].append(charge)
    for tenant, own in charges.items():
        costs = [each.cost_usd for each in own]
        if sum(costs) > tenant.cap_usd + max(costs):
            what = f"{tenant.name} was billed ${sum(costs):.4f} of ${tenant.cap_usd:.4f}, in {len(costs)} calls."
            yield "quota", own[-1].family, what
