"""The model behind the provider: it works through each plan, misbehaves, and logs all that it is sent.

Every call that it makes has a ticket of its own, `CONVERSATION#REQUEST.PLACE`. A run's conversation is named
by its id, and a sub-agent's by the ticket of the call that started it. Each task begins with that name.
"""

import random
import re
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from benchmarks.chaos.agents import SCOUTS
from benchmarks.chaos.plan import Plan
from tests.support import provider as do
from tests.support.provider import Request, Step

NAME = re.compile(r"<(s\d+-\d+[#.\d]*)>")
SCOUT_TURNS = 2
ANSWER = ("submit_output", {"ticket": "premature"})


def task(conversation: str) -> str:
    return f"<{conversation}> Look into this case."


def conversation_of(request: Request) -> str | None:
    try:
        return found[1] if (found := NAME.search("".join(request.user_texts))) else None
    except (KeyError, TypeError):  # The provider rejects it as malformed.
        return None


def run_of(ticket: str) -> str:
    return ticket.partition("#")[0]


class Delay(threading.Event):
    """A gate that opens by itself."""

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self._opens_at = time.monotonic() + seconds

    def is_set(self) -> bool:
        return time.monotonic() >= self._opens_at


def _with_calls(step: Step, *more: tuple[str, Any]) -> Step:
    return step.with_(calls=step.calls + do.calls(*more).calls)


Fault = Callable[[Step], Step]

# Each takes the turn that was meant. After these, its calls may still run.
UNTIDY: dict[str, Fault] = {
    "slow reply": lambda step: do.gated(Delay(1.5), step),
    "repeated call ids": lambda step: step.with_(ids=("same",) * len(step.calls)),
    "missing call ids": lambda step: step.with_(ids=("",) * len(step.calls)),
    "unknown tool": lambda step: _with_calls(step, ("no such tool", {})),
    "empty arguments": lambda step: _with_calls(step, ("charge", "")),
    "arguments that aren't JSON": lambda step: _with_calls(step, ("charge", '{"ticket": ')),
}
# After these, none may.
SPOILING: dict[str, Fault] = {
    "truncated": do.truncated,
    "no stop reason": do.unfinished,
    "broken stream": lambda step: step.with_(fault="broken"),
    "error in the stream": lambda step: step.with_(fault="stream_error"),
    "hang": lambda step: step.with_(fault="hang"),
    "answer among other calls": lambda step: _with_calls(step, ANSWER),
    "invalid answer": lambda _: do.call("submit_output", ticket=["not", "a", "string"]),
    "text for an answer": lambda _: do.say("I think that I am done."),
    "empty reply": lambda _: do.say(""),
    "429": lambda _: do.http_error(429, retry_after=0.3),
    "500": lambda _: do.http_error(500),
    "503 as HTML": lambda _: do.http_error(503, html=True),
    "529": lambda _: do.http_error(529),
    "garbage in a 200": lambda _: do.raw(b"data: {\xff\n\n", content_type="text/event-stream"),
    "empty 200": lambda _: do.raw(""),
}
# These end most runs, so they are rarer.
FATAL: dict[str, Fault] = {
    "refusal": lambda _: do.refusal(),
    "400": lambda _: do.http_error(400),
    "401": lambda _: do.http_error(401),
    "spent credit": lambda _: do.http_error(429, code="insufficient_quota"),
    "false overflow": lambda _: do.overflow(),
}
FAULTS = UNTIDY | SPOILING | FATAL
WEIGHTS = [0.3 if name in FATAL else 1 for name in FAULTS]


@dataclass
class Seen:
    """What the provider knows of one run and its sub-agents."""

    requests: Counter[str] = field(default_factory=Counter)
    last_request_at: float = 0
    answers: set[str] = field(default_factory=set)
    for_a_person: set[str] = field(default_factory=set)
    spoiled: dict[str, str] = field(default_factory=dict)


class Model:
    def __init__(self, plans: Iterable[Plan]) -> None:
        self._plans = {plan.id: plan for plan in plans}
        self.seen: defaultdict[str, Seen] = defaultdict(Seen)
        self.faults: Counter[str] = Counter()
        self.summaries = 0

    def __call__(self, request: Request) -> Step:
        conversation = conversation_of(request)
        assert conversation, "the task is no longer in the conversation"
        plan, seen = self._plans[run_of(conversation)], self.seen[run_of(conversation)]
        seen.requests[conversation] += 1
        seen.last_request_at = time.monotonic()
        is_root, number = conversation == plan.id, seen.requests[conversation]
        if is_root and plan.window and request.size // 4 > plan.window:
            self.faults["overflow"] += 1
            return do.overflow()

        dice = random.Random(turn := f"{conversation}#{number}")
        tickets = [f"{turn}.{place}" for place in range(dice.choice([1, 1, 1, 2, 3]))]
        if not request.tools:
            self.summaries += 1
            step = do.say("The case was looked into.")
        elif number > (plan.turns if is_root else SCOUT_TURNS):
            seen.answers.add(turn)
            step = do.call("submit_output", ticket=turn)
        else:
            calls = [_call(dice, plan, ticket, plan.delegates and is_root) for ticket in tickets]
            names = (name for name, _ in calls)
            seen.for_a_person.update(
                ticket for ticket, name in zip(tickets, names, strict=True) if name in ("refund", "ask_user")
            )
            step = do.calls(*calls, text=dice.choice(["", "One moment."]))
        step = step.with_(thinking=dice.choice([None, f"Thinking about turn {number}."]))

        if dice.random() >= plan.trouble:
            return step
        (fault,) = dice.choices(list(FAULTS), WEIGHTS)
        self.faults[fault] += 1
        if fault not in UNTIDY:
            seen.spoiled |= dict.fromkeys([turn, *tickets], fault)
        return FAULTS[fault](step)


def _call(dice: random.Random, plan: Plan, ticket: str, delegates: bool) -> tuple[str, dict[str, Any]]:
    odds = {"look_up": 16 if plan.window else 3, "charge": 3, "mail": 2, "refund": 2, "purge": 0.5}
    odds |= {"ask_user": 0.3} | {scout.name: 1.5 for scout in SCOUTS if delegates}
    match dice.choices(list(odds), list(odds.values()))[0]:
        case "look_up":
            return "look_up", {"ticket": ticket, "words": 400 if plan.window else dice.choice([5, 5, 200])}
        case "ask_user":
            return "ask_user", {"question": ticket}
        case name if name.startswith("scout"):
            return name, {"task": task(ticket)}
        case name:
            return name, {"ticket": ticket}
