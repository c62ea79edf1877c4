"""What a seed decides for each trip: a run that has effects, ends badly, and is then undone, retried or forked."""

import random
from dataclasses import dataclass
from typing import Literal

from benchmarks.chaos.agents import GUIDE, Report
from benchmarks.chaos.trip_tools import TIMEOUT, Mishap
from endstop import AgentConfig
from tests.support.provider import MODELS

PREFIX = "trip"

Undo = Literal["on error", "by hand", "by hand after the retry"]


@dataclass(frozen=True)
class Stop:
    """One call."""

    tool: str
    seconds: float = 0
    mishap: Mishap = "none"


@dataclass(frozen=True)
class TripPlan:
    """
    Attributes:
        stops: Each takes a turn. A tuple of them is left to a sub-agent.
        wall: How many stops the model of `api` makes. Then it fails, or stalls if the trip is to be cancelled.
        spare: The API of the retry, whose model makes every stop. Then it answers, unless `fails_again`.
        cancel_at: The cancel is sent soon after the provider has had that many requests.
        fork_step: If the run has no such step, the fork takes its last.
        fork_fails: Whether the fork keeps the model that fails, and so may start an undo of its own.

    The others are as in `Plan`.
    """

    id: str
    stops: tuple[Stop | tuple[Stop, ...], ...]
    wall: int
    undo: Undo
    api: str = "chat"
    spare: str = "messages"
    cancel_at: int | None = None
    is_retried: bool = False
    fails_again: bool = False
    fork_step: int | None = None
    fork_fails: bool = False
    trouble: float = 0
    pace: float = 0
    patience: float | None = None

    @property
    def agent(self) -> AgentConfig[Report]:
        agent = GUIDE.with_(model=MODELS[self.api])
        return agent.with_(on_error="undo") if self.undo == "on error" else agent


def is_trip(id: str) -> bool:
    return id.startswith(PREFIX)


def draw(seed: int, number: int) -> TripPlan:
    id = f"{PREFIX}{seed}-{number}"
    dice = random.Random(id)
    mishaps: list[Mishap] = ["none", "fails first", "fails afterwards", "undo fails", "undo is slow"]
    undos: list[Undo] = ["on error", "by hand", "by hand after the retry"]

    def stop() -> Stop:
        seconds = dice.choices([0, round(dice.uniform(0.2, 1.5), 2), TIMEOUT + 0.5], [40, 57, 3])[0]
        tool = dice.choices(["book", "rent", "notify"], [4, 4, 1])[0]
        return Stop(tool, seconds, dice.choices(mishaps, [75, 6, 12, 5, 2])[0])

    # The first few are short, so that a small storm doesn't wait for them.
    is_short = number < len(undos)
    wall, (api, spare) = 2 if is_short else dice.randint(2, 4), dice.sample(list(MODELS), 2)
    # The number settles these, so that any three trips have every kind of undo, a retry and a fork.
    undo, is_forked = undos[number % len(undos)], number % 2 == 0
    is_cancelled = dice.random() < 0.4
    return TripPlan(
        id=id,
        stops=tuple((stop(), stop()) if dice.random() < 0.2 else stop() for _ in range(wall + 1)),
        wall=wall,
        undo=undo,
        api=api,
        spare=spare,
        cancel_at=dice.randint(2, wall + 1) if is_cancelled else None,
        is_retried=undo == "by hand after the retry" or (not is_short and dice.random() < 0.6),
        fails_again=dice.random() < 0.5,
        fork_step=dice.randint(1, wall) if is_forked else None,
        fork_fails=not is_cancelled and dice.random() < 0.5,
        trouble=dice.choice([0.05, 0.2]),
        pace=dice.choice([0, 0.5]),
    )
