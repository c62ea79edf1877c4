"""How many of a batch's runs are at work, and so whether another may start.

A run that waits for a person, a delivery or a time uses no worker and no provider, so it gives up its place. It takes a
place again when it wakes, even if none is free: nothing can hold it back, but no new run starts until there is room.
A run that waits for a quota's money keeps its place, since any run that took it would only wait too.

A run doesn't announce any of that, so each is looked at now and then. A look is one description, and no listing, since
a namespace is allowed far fewer of those.
"""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, NamedTuple

from temporalio.client import WorkflowExecutionStatus

from endstop.exceptions import RunNotFoundError, ServerError
from endstop.records.result import AgentResult, RunState
from endstop.runs.finding import summaries
from endstop.runs.handles.handle import RunHandle
from endstop.runs.reading.reader import Reader

WAITING_STATES = ("needs_approval", "needs_input", "waiting", "paused")
# With this many runs waiting, no more are started. Otherwise a batch whose every row asks would start them all.
MOST_WAITING = 1_000
# In seconds. Most runs end or ask soon, so the gaps between looks at a working run double from the first to the last.
FIRST_GAP = 1.0
LONGEST_GAP = 8.0
# At the working runs, and as many again at the waiting ones.
LOOKS_PER_SECOND = 20


class Wait(NamedTuple):
    """While the `history_length` of a run stays the same, so does what it waits for."""

    state: RunState
    history_length: int


class Places:
    """Runs jobs, each of which awaits one run at a time with `result`. `waiting` has the states of those that wait."""

    def __init__(self, reader: Reader, concurrency: int, on_change: Callable[[], object]) -> None:
        self.waiting: dict[str, RunState] = {}
        self.lacking_money: dict[str, str] = {}
        self._reader, self._concurrency, self._on_change = reader, concurrency, on_change
        self._jobs: set[asyncio.Task[None]] = set()
        self._news = asyncio.Event()
        self._working_turn, self._waiting_turn = asyncio.Lock(), asyncio.Lock()

    @property
    def working(self) -> int:
        return len(self._jobs) - len(self.waiting)

    @property
    def has_room(self) -> bool:
        return self.working + len(self.lacking_money) < self._concurrency and len(self.waiting) < MOST_WAITING

    @property
    def is_empty(self) -> bool:
        return not self._jobs

    def start(self, job: Coroutine[Any, Any, None]) -> None:
        self._jobs.add(task := asyncio.create_task(job))
        task.add_done_callback(lambda _: self._news.set())

    async def news(self) -> None:
        """Wait until a job has ended, or a run has begun or ceased to wait. Raise what a job raised."""
        await self._news.wait()
        self._news.clear()
        for task in [task for task in self._jobs if task.done()]:
            self._jobs.remove(task)
            task.result()

    async def close(self) -> None:
        """Cancel the jobs. Their runs go on."""
        for task in self._jobs:
            task.cancel()
        await asyncio.gather(*self._jobs, return_exceptions=True)

    async def result(self, run: RunHandle[Any]) -> AgentResult[Any]:
        """Wait for a run's result. No request stays open while the run waits, since a server allows only so many."""
        while True:
            ending, resting = asyncio.create_task(run.result()), asyncio.create_task(self._until_it_waits(run.id))
            try:
                await asyncio.wait([ending, resting], return_when=asyncio.FIRST_COMPLETED)
            finally:
                ending.cancel()
                resting.cancel()
                await asyncio.gather(ending, resting, return_exceptions=True)
            if not ending.cancelled():
                return ending.result()
            await self._while_it_waits(run, resting.result())

    async def _until_it_waits(self, id: str) -> Wait:
        gap = FIRST_GAP
        while True:
            await asyncio.sleep(gap)
            gap = min(2 * gap, LONGEST_GAP)
            with suppress(ServerError):  # If that lasts, the wait for the result says so.
                if wait := await self._look(id, self._working_turn):
                    return wait

    async def _while_it_waits(self, run: RunHandle[Any], wait: Wait | None) -> None:
        known = None
        # The wait for the result outlasts an outage, and knows when to give up.
        with suppress(ServerError, RunNotFoundError):
            while wait:
                if wait != known:
                    await self._note(run, known := wait)
                await asyncio.sleep(FIRST_GAP)
                wait = await self._look(run.id, self._waiting_turn)
        self.lacking_money.pop(run.id, None)
        if self.waiting.pop(run.id, None):
            self._tell()

    async def _note(self, run: RunHandle[Any], wait: Wait) -> None:
        """Only its status tells a wait for money from a sleep."""
        money = (await run.status()).waiting_for if wait.state == "waiting" else None
        before = self.waiting.get(run.id), self.lacking_money.pop(run.id, None)
        self.waiting[run.id] = wait.state
        if money:
            self.lacking_money[run.id] = money
        if (wait.state, money) != before:
            self._tell()

    def _tell(self) -> None:
        self._news.set()
        self._on_change()

    async def _look(self, id: str, turn: asyncio.Lock) -> Wait | None:
        """Return how a run waits, or None if it or any of its sub-agents is at work, or it has ended."""
        async with turn:
            await asyncio.sleep(1 / LOOKS_PER_SECOND)
        try:
            at = await self._reader.describe(id)
        except RunNotFoundError:
            return None
        if at.description.status == WorkflowExecutionStatus.PAUSED:
            return Wait("paused", at.description.history_length)
        described = at.description.raw_description
        if not at.is_open or described.pending_activities or described.HasField("pending_workflow_task"):
            return None
        state = (await summaries.summarise(at.description)).state
        # A run isn't told that its sub-agent was paused, or that one works on beside another that asks.
        for child in described.pending_children:
            if not (below := await self._look(child.workflow_id, turn)):
                return None
            state = below.state if state == "running" else state
        return Wait(state, at.description.history_length) if state in WAITING_STATES else None
