"""What a seed decides for each run before it starts."""

import random
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from benchmarks.chaos.agents import DESK, Report
from endstop import AgentConfig, Budget
from tests.support.provider import MODELS

Control = Literal["steer", "pause", "cancel", "terminate"]

SMALL_WINDOW = 3_000


class Tenant(NamedTuple):
    name: str
    cap_usd: float

    @property
    def labels(self) -> dict[str, str]:
        return {"tenant": self.name}


@dataclass(frozen=True)
class Plan:
    """
    Attributes:
        turns: How many requests go by before the model tries to answer.
        trouble: The share of requests at which the provider misbehaves.
        pace: The most seconds over which a reply is streamed. It takes at least half of that.
        window: What the provider enforces, in tokens. The agent may not know of it.
        controls: Each is sent soon after the provider has had that many of the run's requests.
        only_tool: If it is given, the model calls no other.
        patience: In place of the option of that name.
        tenant: Whose quota the run is under, if it is under any.
    """

    id: str
    agent: AgentConfig[Report]
    turns: int
    trouble: float
    pace: float
    window: int | None
    delegates: bool
    controls: tuple[tuple[int, Control], ...]
    only_tool: str | None = None
    patience: float | None = None
    tenant: Tenant | None = None


def draw(seed: int, number: int) -> Plan:
    id = f"s{seed}-{number}"
    dice = random.Random(id)

    def chance(share: float) -> bool:
        return dice.random() < share

    model, spare = dice.sample(list(MODELS.values()), 2)
    window = SMALL_WINDOW if chance(0.2) else None
    turns = dice.randint(5, 8) if window else dice.randint(1, 5)
    budget = Budget(
        max_llm_calls=dice.randint(2, 5) if chance(0.15) else 16,
        max_tool_calls=dice.randint(1, 4) if chance(0.2) else 16,
        max_tokens=dice.randint(1_000, 6_000) if chance(0.1) else None,
        max_cost_usd=dice.uniform(0.003, 0.02) if chance(0.12) else None,
        max_outage=dice.uniform(3, 20) if chance(0.25) else None,
        max_duration=dice.uniform(1, 8) if chance(0.1) else None,
        # On every run, a deadline would hide any hang.
        deadline=dice.uniform(1, 10) if chance(0.08) else None,
        on_max="wrap_up" if chance(0.3) else "stop",
    )
    odds: list[tuple[Control, float]] = [("steer", 0.5), ("steer", 0.25), ("pause", 0.2), ("cancel", 0.12)]
    return Plan(
        id=id,
        agent=DESK.with_(
            model=model,
            fallbacks=[spare] if chance(0.3) else [],
            budget=budget,
            context_window=window if chance(0.7) else None,
        ),
        turns=turns,
        trouble=dice.choices([0.05, 0.25, 0.7], [4, 5, 1])[0],
        pace=dice.choice([0, 0.5, 1.5]),
        window=window,
        delegates=chance(0.2),
        controls=tuple((dice.randint(0, turns + 1), control) for control, share in odds if chance(share)),
    )


def draw_terminated(seed: int, number: int) -> Plan:
    """A run that is ended from outside, in the middle of its work."""
    plan = draw(seed, number)
    agent = plan.agent.with_(budget=Budget(max_llm_calls=16, max_tool_calls=16))
    return replace(plan, agent=agent, turns=plan.turns + 3, trouble=0, pace=1.5, controls=((plan.turns, "terminate"),))
