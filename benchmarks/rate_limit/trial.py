"""One flood of runs on one contender, with another tenant's chats beside it."""

import asyncio
import itertools
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from temporalio.client import WorkflowFailureError
from temporalio.common import Priority

from benchmarks.compare.contenders import ENDSTOP, enter
from benchmarks.compare.workers.serving import WORKFLOW
from benchmarks.rate_limit import agents, provider
from benchmarks.rate_limit.provider import FIRST_BYTE, REPLY, Arrival
from benchmarks.support.rig import Rig, open_rig
from benchmarks.support.workload import Task

QUEUE = "rate-limit"
# Each run reads this many pages and then answers, so it makes one call more.
PAGES, PAGE_BYTES = 2, 40
# About what a request holds besides its prompt.
OVERHEAD_BYTES = 700
CHAT_EVERY = 15
SUCCESS = "success"


@dataclass(frozen=True)
class Load:
    runs: int
    tokens: int
    workers: int
    limit: int

    @property
    def time_limit(self) -> float:
        """Three times what the calls need at the limit, and time for a last outage to be waited out."""
        return 3 * 60 * self.runs * (PAGES + 1) * self.tokens / self.limit + 180


@dataclass(frozen=True)
class Outcome:
    """`share` is of all that the limit allowed until the flood was over: one full bucket, and its refill."""

    endings: Counter[str]
    served: int
    refused: int
    share: float
    seconds: float
    chats_lost: int
    chat_waits: list[float]

    @property
    def lost(self) -> int:
        return self.endings.total() - self.endings[SUCCESS]


@dataclass
class Caller:
    """Each of its methods gives an ending."""

    rig: Rig
    contender: str
    agent: str
    load: Load

    async def run(self, name: str) -> str:
        task = Task(name, PAGES, PAGE_BYTES)
        if self.contender != ENDSTOP:
            return await self._workflow(task, Priority(fairness_key="loud"))
        client = self.rig.client(QUEUE)
        result = await (await client.start(self.agent, self._prompt(task), labels={"tenant": "loud"})).result()
        return result.ending if result.error else _checked(task, result.parsed)

    async def chat(self, name: str) -> str:
        task = Task(name, 0)
        if self.contender != ENDSTOP:
            return await self._workflow(task, Priority(priority_key=1, fairness_key="quiet"))
        chat = self.rig.client(QUEUE).conversation(name, self.agent, labels={"tenant": "quiet"}, priority=1)
        result = await (await chat.send(self._prompt(task))).result()
        return result.ending if result.error else _checked(task, result.parsed)

    async def _workflow(self, task: Task, priority: Priority) -> str:
        try:
            answer = await self.rig.temporal.execute_workflow(
                WORKFLOW, self._prompt(task), id=task.name, task_queue=QUEUE, priority=priority
            )
        except WorkflowFailureError:
            return "workflow failed"
        return _checked(task, answer)

    def _prompt(self, task: Task) -> str:
        return task.prompt(4 * self.load.tokens - OVERHEAD_BYTES)


def _checked(task: Task, answer: object) -> str:
    return SUCCESS if answer == task.answer else "wrong answer"


async def measure(contender: str, style: str, load: Load, installed: Path | None) -> Outcome:
    async with open_rig() as rig:
        model = await rig.spawn(provider.__name__, str(load.limit), "bare" if style == "bare" else "headers")
        rig.env |= model.greeting
        if installed and contender == ENDSTOP:  # Without the second, the working folder would come first.
            rig.env |= {"PYTHONPATH": f"{installed}:.", "PYTHONSAFEPATH": "1"}
        for _ in range(load.workers):
            await (rig.worker(QUEUE, agents.__name__) if contender == ENDSTOP else enter(rig, contender, QUEUE))
        caller = Caller(rig, contender, "anthropic" if style == "anthropic" else "openai", load)

        async def in_time(name: str, *, is_chat: bool) -> tuple[str, float]:
            began = time.monotonic()
            try:
                ending = await asyncio.wait_for((caller.chat if is_chat else caller.run)(name), load.time_limit)
            except TimeoutError:
                ending = "no end in time"
            return ending, time.monotonic() - began

        flood = asyncio.gather(*(in_time(f"run-{number}", is_chat=False) for number in range(load.runs)))
        chats = []
        for number in itertools.count():
            if (await asyncio.wait([flood], timeout=CHAT_EVERY))[0]:
                break
            chats.append(asyncio.create_task(in_time(f"chat-{number}", is_chat=True)))
        arrivals, ended_at = [Arrival(*each) for each in await model.ask()], time.time()
        answers = await asyncio.gather(*chats)

    served, seconds = [each for each in arrivals if each.was_served], ended_at - arrivals[0].time
    return Outcome(
        endings=Counter(ending for ending, _ in flood.result()),
        served=len(served),
        refused=len(arrivals) - len(served),
        share=sum(each.tokens for each in served) / (load.limit * (1 + seconds / 60)),
        seconds=seconds,
        chats_lost=sum(ending != SUCCESS for ending, _ in answers),
        chat_waits=[round(took - FIRST_BYTE - REPLY, 1) for _, took in answers] or [0],
    )
