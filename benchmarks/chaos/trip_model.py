"""The scripted model of the trips. It chooses each call from the request alone, so it repeats what it isn't shown.

A call's ticket is `CONVERSATION#STOP.ROUND`. A stop has a second round if the model is told that its first was undone.
"""

import json
import random
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from benchmarks.chaos.agents import PORTER
from benchmarks.chaos.chat_model import ODDS
from benchmarks.chaos.model import CHUNKS, FAULTS, task
from benchmarks.chaos.timeline import OUTAGE, Timeline
from benchmarks.chaos.trip_plan import PREFIX, Stop, TripPlan
from endstop.runs.starting.inheritance import UNDONE
from tests.support import provider as do
from tests.support.provider import Request, Step

NAME = re.compile(rf"<(({PREFIX}\d+-\d+)(?:#(\d+)\.\d+)?)>")


def _name(request: Request) -> re.Match[str] | None:
    try:
        return NAME.search("".join(request.user_texts))
    except (KeyError, TypeError):  # The provider rejects it as malformed.
        return None


def trip_of(request: Request) -> str | None:
    return name[2] if (name := _name(request)) else None


def stop_of(ticket: str) -> str:
    return ticket.rpartition(".")[0]


@dataclass
class Asked:
    """What the provider knows of one trip. It serves the faults and the travellers, and never the choice of a call."""

    requests: int = 0
    last_request_at: float = 0


class TripModel:
    def __init__(self, plans: Iterable[TripPlan], timeline: Timeline) -> None:
        self._plans, self._timeline = {plan.id: plan for plan in plans}, timeline
        self.asked: defaultdict[str, Asked] = defaultdict(Asked)
        self.faults: Counter[str] = Counter()

    def __call__(self, request: Request) -> Step:
        plan = self._plans[trip_of(request) or ""]
        asked = self.asked[plan.id]
        asked.requests += 1
        asked.last_request_at = time.monotonic()
        if self._timeline.between(now := time.time(), now, OUTAGE):
            self.faults[OUTAGE] += 1
            return do.http_error(503)

        dice, step = random.Random(f"{plan.id}#{asked.requests}"), _choose(plan, request)
        if not step.calls:
            return step
        if plan.pace:
            step = step.with_(chunks=CHUNKS, seconds=plan.pace * dice.uniform(0.5, 1))
        if dice.random() >= plan.trouble:
            return step
        (fault,) = dice.choices(list(ODDS), list(ODDS.values()))
        self.faults[fault] += 1
        return FAULTS[fault](step)


def _choose(plan: TripPlan, request: Request) -> Step:
    name = _name(request)
    assert name
    conversation, stops = name[1], plan.stops
    if is_below := name[3] is not None:
        delegated = stops[int(name[3])]
        assert isinstance(delegated, tuple)
        stops = delegated
    is_first_model = not is_below and request.api == plan.api
    shown = json.dumps(request.body)
    undone = "".join(text for text in request.user_texts if UNDONE in text)
    for place, stop in enumerate(stops[: plan.wall] if is_first_model else stops):
        ticket = f"{conversation}#{place}.1"
        if f'"{ticket}"' in undone:
            ticket = f"{stop_of(ticket)}.2"
        if ticket in shown:
            continue
        if isinstance(stop, Stop):
            return do.call(stop.tool, ticket=ticket, seconds=stop.seconds, mishap=stop.mishap)
        return do.call(PORTER.name, task=task(ticket))
    if is_first_model:
        return do.hang() if plan.cancel_at else do.http_error(400)
    return do.http_error(400) if plan.fails_again and not is_below else do.call("submit_output", ticket=conversation)
