"""What a seed decides for each conversation before it starts. Here a conversation is called a chat."""

import random
from dataclasses import dataclass

from benchmarks.chaos.agents import HOST, Report
from endstop import AgentConfig, Budget
from endstop.runs.handles.conversation import WhenBusy
from tests.support.provider import MODELS

PREFIX = "chat"
SENDERS = "abc"
# The last message before the chat is closed, whose turn shows the provider all that came before it.
FAREWELL = "farewell"
TOO_LATE = "late"
# Between the farewell and the closing, so that some stragglers get in first.
CLOSING_PAUSE = 0.2


@dataclass(frozen=True)
class Line:
    """One message.

    Attributes:
        pause: The seconds that its sender lets pass first.
        again: If it is given, another client sends the same id that many seconds after the first begins to.
        times_out: Whether its sender first gives up part of the way through, not knowing if it arrived.
            The client outlasts most outages, so a real `ServerError` seldom causes that.
    """

    id: str
    when_busy: WhenBusy = "queue"
    pause: float = 0
    again: float | None = None
    times_out: bool = False


@dataclass(frozen=True)
class ChatPlan:
    """
    Attributes:
        senders: Each sends its lines in order, and races the others.
        stragglers: These race the closing of the chat, so each may be accepted or refused.
        busy: The share of replies that call a tool and don't answer.

    The others are as in `Plan`.
    """

    id: str
    agent: AgentConfig[Report] | str
    senders: tuple[tuple[Line, ...], ...]
    stragglers: tuple[Line, ...] = ()
    hands_off: bool = False
    busy: float = 0
    trouble: float = 0
    pace: float = 0
    patience: float | None = None


def is_chat(id: str) -> bool:
    return id.startswith(PREFIX)


def text_of(chat: str, message: str) -> str:
    return f"[{chat} says {message}]"


def draw(seed: int, number: int) -> ChatPlan:
    id = f"{PREFIX}{seed}-{number}"
    dice = random.Random(id)
    ways: list[WhenBusy] = ["queue", "steer", "interrupt"]

    def line(name: str) -> Line:
        again = dice.choice([0, dice.uniform(0, 3)]) if dice.random() < 0.3 else None
        way, pause = dice.choices(ways, [4, 4, 1])[0], dice.choice([0, dice.uniform(0, 4)])
        return Line(name, way, pause, again, times_out=dice.random() < 0.15)

    # With few calls, a turn may end before it has read the messages that steer it.
    budget = Budget(max_llm_calls=dice.choice([3, 16, 16]))
    config = HOST.with_(model=dice.choice(list(MODELS.values())), budget=budget)
    return ChatPlan(
        id=id,
        agent=HOST.name if dice.random() < 0.3 else config,
        senders=tuple(
            tuple(line(f"{sender}{place}") for place in range(dice.randint(2, 4)))
            for sender in SENDERS[: dice.randint(2, len(SENDERS))]
        ),
        stragglers=tuple(Line(f"straggler{place}", pause=dice.uniform(0, 1.5 * CLOSING_PAUSE)) for place in range(2)),
        hands_off=number % 2 == 0,
        busy=0.4,
        trouble=dice.choice([0.05, 0.25]),
        pace=dice.choice([0, 0.5, 1.5]),
    )
