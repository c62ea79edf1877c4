"""The agents that are measured, and the scripted model that they talk to."""

import re
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.support.workload import prose
from endstop import AgentConfig
from endstop.tools import sleep
from tests.support.provider import Provider, Request, Step, call, say

WINDOW = 8_000
SUMMARY_BYTES = 1_000
DAY = 86_400
NUMBER = re.compile(r"Message (\d+)\.")

TALKER = AgentConfig(name="talker", model="compat/local", instructions="Reply to each message.")
FORGETTER = TALKER.with_(name="forgetter", context_window=WINDOW)
REMEMBERER = TALKER.with_(name="rememberer", context_window=10_000_000)
SLEEPER = AgentConfig(name="sleeper", model="compat/local", instructions="Sleep.", tools=[sleep])
AGENTS = [TALKER, FORGETTER, REMEMBERER, SLEEPER]


def message(number: int, size: int) -> str:
    head = f"Message {number}. "
    return head + prose(number * size, size - len(head))


def reply(number: int) -> str:
    return f"I have read number {number}."


class Model:
    def __init__(self) -> None:
        self.summaries = 0

    def __call__(self, request: Request) -> Step:
        if request.tools:
            return call("sleep", seconds=DAY)
        if request.system != TALKER.instructions:
            self.summaries += 1
            return say(prose(0, SUMMARY_BYTES))
        return say(reply(int(NUMBER.findall("".join(request.user_texts))[-1])))


@contextmanager
def serving(model: Model) -> Iterator[Provider]:
    with Provider(respond=model) as provider:
        provider.requests = deque(maxlen=0)  # type: ignore[assignment]  # They would fill the memory.
        yield provider
