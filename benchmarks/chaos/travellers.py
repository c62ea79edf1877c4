"""The two people who start a trip, see it end badly, and race to undo and retry it. They note what each was told."""

import asyncio
import math
import random
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from benchmarks.chaos.caller import insist
from benchmarks.chaos.model import task
from benchmarks.chaos.trip_model import Asked
from benchmarks.chaos.trip_plan import TripPlan
from benchmarks.support.rig import until
from endstop import AgentResult, Client, ConfigError, RunHandle
from endstop.records.effects import Effect
from tests.support.provider import MODELS


@dataclass
class Listing:
    """What a client was told of the effects. The last has no `asked_at`, since nothing may happen after it."""

    effects: list[Effect]
    follows_undo: bool
    asked_at: float = math.inf


class Travellers:
    """
    Attributes:
        results: Of the "first" run, the "retry" and the "fork".
        retry_ids: Of the runs that the two requests for a retry gave.
        has_ended: If not, it hung, or a client raised `fault`.
    """

    def __init__(self, clients: Sequence[Client], plan: TripPlan, asked: Asked) -> None:
        self.plan, self.asked = plan, asked
        self.fork_id = f"{plan.id}/fork"
        self.results: dict[str, AgentResult[Any]] = {}
        self.listings: list[Listing] = []
        self.fork_effects: list[Effect] = []
        self.retry_ids: set[str] = set()
        self.requests: Counter[str] = Counter()
        self.has_ended = False
        self.fault: str | None = None
        self._clients, self._dice = clients[:2], random.Random(f"travel {plan.id}")

    async def attend(self, patience: float) -> None:
        """Stay until all is over, or until the provider has heard nothing of it for `patience` seconds."""
        self.asked.last_request_at = time.monotonic()
        try:
            async with asyncio.TaskGroup() as group:
                going = group.create_task(self._travel())
                while not going.done() and time.monotonic() < self.asked.last_request_at + patience:
                    await asyncio.wait([going], timeout=1)
                going.cancel()
        except* Exception as raised:
            self.fault = repr(raised.exceptions[0])

    async def _travel(self) -> None:
        plan, client = self.plan, self._clients[0]
        run = await insist(partial(client.start, plan.agent, task(plan.id), id=plan.id))
        async with asyncio.TaskGroup() as group:
            cancelling = group.create_task(self._cancel(run))
            await self._await_end("first", run)
            cancelling.cancel()
            group.create_task(self._fork(run))
            if plan.undo == "by hand":
                await self._from_both("undo", self._undo, run.id)
            if plan.is_retried:
                await self._from_both("retry", self._retry, run.id)
                await self._await_end("retry", run := client.get(min(self.retry_ids), plan.agent))
                if plan.undo != "on error":
                    await self._from_both("undo", self._undo, run.id)
        self.listings.append(Listing(await insist(run.effects), self.listings[-1].follows_undo))
        self.has_ended = True

    async def _await_end(self, name: str, run: RunHandle[Any]) -> None:
        result = self.results[name] = await run.result()
        asked_at, follows_undo = time.time(), self.plan.undo == "on error" and result.error is not None
        self.listings.append(Listing(await insist(run.effects), follows_undo, asked_at))

    async def _cancel(self, run: RunHandle[Any]) -> None:
        if due := self.plan.cancel_at:
            await until(lambda: self.asked.requests >= due, None, every=0.05)
            await asyncio.sleep(self._dice.uniform(0, 1))
            self.requests["cancel"] += 1
            await insist(run.cancel)

    async def _from_both(self, name: str, act: Callable[[RunHandle[Any]], Awaitable[None]], id: str) -> None:
        async def ask(client: Client, delay: float) -> None:
            await asyncio.sleep(delay)
            self.requests[name] += 1
            await insist(partial(act, client.get(id, self.plan.agent)))

        async with asyncio.TaskGroup() as group:
            group.create_task(ask(self._clients[0], 0))
            group.create_task(ask(self._clients[1], self._dice.choice([0, 0, self._dice.uniform(0, 1)])))

    async def _undo(self, run: RunHandle[Any]) -> None:
        asked_at = time.time()
        self.listings.append(Listing(await run.undo(), follows_undo=True, asked_at=asked_at))

    async def _retry(self, run: RunHandle[Any]) -> None:
        self.retry_ids.add((await run.retry(model=MODELS[self.plan.spare])).id)

    async def _fork(self, run: RunHandle[Any]) -> None:
        model = None if self.plan.fork_fails else MODELS[self.plan.spare]
        for step in range(self.plan.fork_step or 0, 0, -1):
            try:
                fork = await insist(partial(run.fork, step=step, model=model, id=self.fork_id))
            except ConfigError as error:
                if "has no step" in str(error):
                    continue
                raise
            self.requests["fork"] += 1
            self.results["fork"] = await fork.result()
            self.fork_effects = await insist(fork.effects)
            return
