"""The scripted model of the chats. It misbehaves as that of the runs does, and logs the messages in each request."""

import random
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from benchmarks.chaos.chat_plan import PREFIX, ChatPlan
from benchmarks.chaos.model import CHUNKS, FAULTS, UNTIDY, WEIGHTS
from benchmarks.chaos.timeline import OUTAGE, Timeline
from tests.support import provider as do
from tests.support.provider import Request, Step

MESSAGE = re.compile(rf"\[({PREFIX}\d+-\d+) says (\w+)\]")
# An overflow makes the loop drop old messages, as it should, and the checks would take those for lost.
ODDS = {fault: weight for fault, weight in zip(FAULTS, WEIGHTS, strict=True) if fault != "false overflow"}


def _marks(request: Request) -> list[tuple[str, str]]:
    try:
        return MESSAGE.findall("".join(request.user_texts))
    except (KeyError, TypeError):  # The provider rejects it as malformed.
        return []


def chat_of(request: Request) -> str | None:
    return marks[0][0] if (marks := _marks(request)) else None


def messages_in(request: Request) -> list[str]:
    return [id for _, id in _marks(request)]


@dataclass
class Heard:
    """What the provider knows of one chat. `answers` has the messages that each sound answer followed, by ticket.

    `refused` has the messages of the requests that it refused, and so those that the chat may take to be at fault.
    """

    requests: int = 0
    last_request_at: float = 0
    answers: dict[str, list[str]] = field(default_factory=dict)
    agents: set[str] = field(default_factory=set)
    refused: set[str] = field(default_factory=set)


class ChatModel:
    def __init__(self, plans: Iterable[ChatPlan], timeline: Timeline) -> None:
        self._plans, self._timeline = {plan.id: plan for plan in plans}, timeline
        self.heard: defaultdict[str, Heard] = defaultdict(Heard)
        self.faults: Counter[str] = Counter()

    def __call__(self, request: Request) -> Step:
        plan = self._plans[chat_of(request) or ""]
        heard = self.heard[plan.id]
        heard.requests += 1
        heard.last_request_at = time.monotonic()
        heard.agents.add(request.system.partition(".")[0])
        if self._timeline.between(now := time.time(), now, OUTAGE):
            self.faults[OUTAGE] += 1
            return do.http_error(503)

        dice = random.Random(ticket := f"{plan.id}#{heard.requests}")
        name, arguments = _call(dice, plan, request, ticket)
        step = do.calls((name, arguments)).with_(thinking=dice.choice([None, f"Thinking about {ticket}."]))
        if plan.pace:
            step = step.with_(chunks=CHUNKS, seconds=plan.pace * dice.uniform(0.5, 1))
        fault = dice.choices(list(ODDS), list(ODDS.values()))[0] if dice.random() < plan.trouble else None
        if name == "submit_output" and (fault is None or fault in UNTIDY):
            heard.answers[ticket] = messages_in(request)
        if not fault:
            return step
        if fault in ("refusal", "400"):
            heard.refused.update(messages_in(request))
        self.faults[fault] += 1
        return FAULTS[fault](step)


def _call(dice: random.Random, plan: ChatPlan, request: Request, ticket: str) -> tuple[str, dict[str, Any]]:
    transfer = next((name for name in request.tools if name.startswith("transfer_to_")), None)
    if plan.hands_off and transfer and dice.random() < 0.25:
        return transfer, {}
    if dice.random() >= plan.busy:
        return "submit_output", {"ticket": ticket}
    calls: list[tuple[str, dict[str, Any]]] = [
        ("look_up", {"ticket": ticket, "words": 5}),
        ("charge", {"ticket": ticket}),
        ("sleep", {"seconds": dice.uniform(0.1, 2)}),
    ]
    return dice.choice(calls)
