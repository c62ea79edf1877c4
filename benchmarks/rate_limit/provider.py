"""A scripted model under a limit on tokens a minute, on the loopback provider, in a process of its own.

Its arguments are that limit, and "headers" or "bare". It answers a question with all the requests so far.
"""

import sys
import threading
import time
from collections import deque
from typing import NamedTuple

from benchmarks.chaos.model import Delay
from benchmarks.support import child
from benchmarks.support.workload import Task
from tests.support.provider import Provider, RateLimit, Request, Step, call, gated, say
from tests.support.provider_limits import Charge, Verdict

# A served call's seconds until its headers, and from then to its end. A refusal comes at once.
FIRST_BYTE, REPLY = 0.4, 1.0


class Arrival(NamedTuple):
    time: float
    tokens: int
    was_served: bool


class LoggedLimit(RateLimit):
    def __init__(self, tokens: int, *, is_bare: bool) -> None:
        super().__init__(tokens, is_bare=is_bare)
        self.log: list[Arrival] = []

    def admit(self, charge: Charge, now: float) -> Verdict:
        verdict = super().admit(charge, now)
        self.log.append(Arrival(time.time(), charge.input, not verdict.refusal))
        return verdict


def respond(request: Request) -> Step:
    task, read = Task.of(request.user_texts[-1]), len(request.results)
    step = say(task.answer) if read >= task.steps else call("read_page", number=read + 1, size=task.page_bytes)
    if not request.body.get("stream"):
        return gated(Delay(FIRST_BYTE + REPLY), step)
    return gated(Delay(FIRST_BYTE), step.with_(seconds=REPLY))


def serve(limit: LoggedLimit) -> None:
    with Provider(respond=respond) as provider:
        provider.limit = lambda request: limit
        provider.requests = provider.refusals = deque(maxlen=0)  # type: ignore[assignment]
        child.ready(provider.env, lambda question: limit.log)
        threading.Event().wait()


if __name__ == "__main__":
    serve(LoggedLimit(int(sys.argv[1]), is_bare=sys.argv[2] == "bare"))
