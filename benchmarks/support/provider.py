"""The model for `workload`, on the loopback provider, in a process of its own.

It reads where a task stands from the conversation alone, so a run ends only if results really reach it. Its
one optional argument is a window to enforce, in tokens.
"""

import sys
import threading
import time
from collections import defaultdict, deque
from typing import NamedTuple, Self

from benchmarks.support import child
from benchmarks.support.process import BenchmarkError, Process
from benchmarks.support.rig import Rig
from benchmarks.support.workload import PAGE_END, PAGE_START, Task, prose
from tests.support.provider import Provider, Request, Step, call, say

SUMMARY_BYTES = 2_000


class Arrival(NamedTuple):
    """A request. `page` is the last that it had read, and `whole` counts the pages that it held in full."""

    time: float
    size: int
    page: int
    whole: int
    is_summary: bool


class ProviderProcess:
    def __init__(self, process: Process) -> None:
        self.process = process

    @classmethod
    async def start(cls, rig: Rig, window: int | None = None) -> Self:
        """The rig's processes are pointed at it from now on."""
        process = await rig.spawn(__name__, *[str(window)] if window else [])
        rig.env |= process.greeting
        return cls(process)

    async def arrivals(self, task: Task, start: int = 0) -> list[Arrival]:
        """The task's requests from the `start`th. It is an error if any request had to be refused."""
        found, rejections, overflows = await self.process.ask([task.name, start])
        if rejections or overflows:
            raise BenchmarkError(f"{overflows} requests were past the window. Invalid ones: {rejections}")
        return [Arrival(*each) for each in found]

    async def saw_every_page(self, task: Task) -> bool:
        """Whether there was a request a step and one for the answer, each with all results so far in full."""
        return [arrival.whole for arrival in await self.arrivals(task)] == list(range(task.steps + 1))


def serve(window: int | None) -> None:
    log: defaultdict[str, list[Arrival]] = defaultdict(list)

    def respond(request: Request) -> Step:
        task, results = Task.of(request.user_texts[0]), request.results
        page = next((int(found[1]) for text in reversed(results) if (found := PAGE_START.match(text))), 0)
        whole = sum(len(text) == task.page_bytes and text.endswith(PAGE_END) for text in results)
        log[task.name].append(Arrival(time.time(), request.size, page, whole, not request.tools))
        if not request.tools:
            return say(prose(0, SUMMARY_BYTES))
        if page == task.steps:
            return say(task.answer)
        return call("read_page", number=page + 1, size=task.page_bytes)

    def answer(question: tuple[str, int]) -> object:
        name, start = question
        return log[name][start:], provider.rejections[:3], len(provider.overflows)

    with Provider(window=window, respond=respond) as provider:
        provider.requests = deque(maxlen=0)  # type: ignore[assignment]  # A long run's would fill the memory.
        child.ready(provider.env, answer)
        threading.Event().wait()


if __name__ == "__main__":
    serve(int(sys.argv[1]) if sys.argv[1:] else None)
