"""The scripted model behind the provider: it works through each plan, misbehaves, and logs all that it is sent.

Every call that it makes has a ticket of its own, `CONVERSATION#REQUEST.PLACE`. A run's conversation is named
by its id, and a sub-agent's by the ticket of the call that started it. Each task begins with that name.
Every reply's text names its turn, so a request shows which reply it follows.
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
from benchmarks.chaos.timeline import OUTAGE, Timeline
from tests.support import provider as do
from tests.support.provider import KEY, Request, Step

NAME = re.compile(r"<(s\d+-\d+[#.\d]*)>")
TURN = re.compile(r"\(turn (\d+)\)")
SENDER = re.compile(rf"{KEY}-(\d+)")
SCOUT_TURNS = 2
OUTPUT_TOKENS = 50
CHUNKS = 8
SLOW = 1.5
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
    "slow reply": lambda step: do.gated(Delay(SLOW), step),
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


# Under `max_outage` these are free, if they used no token.
LATER = (OUTAGE, "429", "503 as HTML", "529", "broken stream", "error in the stream")


@dataclass
class Exchange:
    """One request and its reply.

    Attributes:
        follows: The number of the latest reply that the request holds, or 0.
        finished_at: The earliest time at which the whole reply can have been sent.
        was_cut: Whether the worker left before then.
    """

    request: Request
    conversation: str
    number: int
    follows: int
    pid: int
    at: float
    finished_at: float
    fault: str | None
    was_cut: bool = False

    @property
    def turn(self) -> str:
        return f"{self.conversation}#{self.number}"

    @property
    def is_sound(self) -> bool:
        return self.fault is None or self.fault in UNTIDY


@dataclass
class Seen:
    """What the provider knows of one run and its sub-agents."""

    requests: Counter[str] = field(default_factory=Counter)
    exchanges: list[Exchange] = field(default_factory=list)
    last_request_at: float = 0
    answers: set[str] = field(default_factory=set)
    for_a_person: set[str] = field(default_factory=set)
    spoiled: dict[str, str] = field(default_factory=dict)


class Model:
    def __init__(self, plans: Iterable[Plan], timeline: Timeline) -> None:
        self._timeline = timeline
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
        number, now = seen.requests[conversation], time.time()
        step, fault = self._reply(request, plan, conversation, now)
        if fault:
            self.faults[fault] += 1
        sender = SENDER.search(" ".join(request.headers.values()))
        assert sender, "the key names no worker"
        # A result may quote a turn of a sub-agent.
        own = (entry.text for entry in request.entries if entry.kind != "result")
        follows = max((int(each) for text in own for each in TURN.findall(text)), default=0)
        takes = step.seconds + (SLOW if step.gate else 0)
        seen.exchanges.append(Exchange(request, conversation, number, follows, int(sender[1]), now, now + takes, fault))
        return step.with_(output_tokens=OUTPUT_TOKENS)

    def note_cut(self, disconnects: Iterable[Request]) -> None:
        cut = set(map(id, disconnects))
        for seen in self.seen.values():
            for exchange in seen.exchanges:
                exchange.was_cut = id(exchange.request) in cut

    def _reply(self, request: Request, plan: Plan, conversation: str, now: float) -> tuple[Step, str | None]:
        seen = self.seen[plan.id]
        is_root, number = conversation == plan.id, seen.requests[conversation]
        if self._timeline.between(now, now, OUTAGE):
            return do.http_error(503), OUTAGE
        if is_root and plan.window and request.size // 4 > plan.window:
            return do.overflow(), "overflow"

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
            step = do.calls(*calls)
        step = step.with_(text=f"(turn {number}) {step.text or 'One moment.'}")
        if plan.pace:
            step = step.with_(chunks=CHUNKS, seconds=plan.pace * dice.uniform(0.5, 1))
        step = step.with_(thinking=dice.choice([None, f"Thinking about turn {number}."]))

        if dice.random() >= plan.trouble:
            return step, None
        (fault,) = dice.choices(list(FAULTS), WEIGHTS)
        if fault not in UNTIDY:
            seen.spoiled |= dict.fromkeys([turn, *tickets], fault)
        return FAULTS[fault](step), fault


def _call(dice: random.Random, plan: Plan, ticket: str, delegates: bool) -> tuple[str, dict[str, Any]]:
    odds = {"look_up": 16 if plan.window else 3, "charge": 3, "mail": 2, "refund": 2, "purge": 0.5}
    odds |= {"crunch": 0.7, "ask_user": 0.3} | {scout.name: 1.5 for scout in SCOUTS if delegates}
    match plan.only_tool or dice.choices(list(odds), list(odds.values()))[0]:
        case "look_up":
            return "look_up", {"ticket": ticket, "words": 400 if plan.window else dice.choice([5, 5, 200])}
        case "ask_user":
            return "ask_user", {"question": ticket}
        case name if name.startswith("scout"):
            return name, {"task": task(ticket)}
        case name:
            return name, {"ticket": ticket}
