"""Someone who starts a run, meddles with it, decides what it asks, and notes what was accepted."""

import asyncio
import random
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from benchmarks.chaos.agents import Report
from benchmarks.chaos.model import NAME, Seen, task
from benchmarks.chaos.plan import Control, Plan
from benchmarks.support.rig import until
from endstop import AgentResult, Client, ControlError, Pending, ServerError
from endstop.records.events import Event, RunStarted, SubAgentStarted

T = TypeVar("T")


async def insist(request: Callable[[], Awaitable[T]]) -> T:
    """Repeat a request that is safe to repeat, through an outage of the server."""
    for _ in range(60):
        with suppress(ServerError):
            return await request()
        await asyncio.sleep(1)
    return await request()


class Caller:
    """
    Attributes:
        result: None if the run hung, or if the client raised `fault`.
        steering: The messages for which `steer` returned.
        approved: When each ticket's approval was first sent, whether or not it arrived.
        denied: The tickets for which `deny` returned.
    """

    def __init__(self, client: Client, plan: Plan, seen: Seen) -> None:
        self.plan, self.seen = plan, seen
        self.result: AgentResult[Report] | None = None
        self.fault: str | None = None
        self.told_at = 0.0
        self.steering: list[str] = []
        self.approved: dict[str, float] = {}
        self.denied: set[str] = set()
        self.controls: Counter[str] = Counter()
        self._client, self._run = client, client.get(plan.id, plan.agent)
        self._decided: set[str] = set()
        self._is_over = False

    async def attend(self, patience: float) -> None:
        """Stay until the run ends, or until the provider has heard nothing of it for `patience` seconds."""
        try:
            await insist(partial(self._client.start, self.plan.agent, task(self.plan.id), id=self.plan.id))
            self.seen.last_request_at = time.monotonic()
            async with asyncio.TaskGroup() as group:
                for place, (due, control) in enumerate(self.plan.controls):
                    group.create_task(self._meddle(f"{self.plan.id}/{place}", due, control))
                deciding = group.create_task(self._decide_all())
                waiting = group.create_task(self._run.result())
                while not waiting.done() and time.monotonic() < self.seen.last_request_at + patience:
                    await asyncio.wait([waiting], timeout=1)
                self.result = waiting.result() if waiting.done() else None
                self.told_at = time.time()
                # A control that is on its way is left to finish: it is the race with the ending that counts.
                self._is_over = True
                deciding.cancel()
                waiting.cancel()
        except* Exception as raised:
            self.fault = repr(raised.exceptions[0])

    async def journals(self) -> dict[str, list[Event]]:
        """The events of the run and of its sub-agents, by conversation."""
        found, ids = {}, [self.plan.id]
        try:
            while ids:
                events = [event async for event in self._client.get(ids.pop()).events(follow=False)]
                ids += [event.run_id for event in events if isinstance(event, SubAgentStarted)]
                if events and isinstance(events[0], RunStarted) and (name := NAME.search(events[0].input)):
                    found[name[1]] = events
        except Exception as error:
            self.fault = repr(error)
        return found

    async def _meddle(self, name: str, due: int, control: Control) -> None:
        dice = random.Random(name)
        await until(lambda: self._is_over or self.seen.requests[self.plan.id] >= due, None, every=0.05)
        if self._is_over:
            return
        await asyncio.sleep(dice.choice([0, dice.uniform(0, 0.5)]))
        match control:
            case "steer":
                if await self._send("steer", self._run.steer(text := f"Mind [{name}].")):
                    self.steering.append(text)
            case "cancel":
                await self._send("cancel", self._run.cancel())
            case "pause":
                await self._send("pause", self._run.pause())
                await asyncio.sleep(dice.uniform(0.2, 2))
                with suppress(ControlError):
                    await insist(self._run.resume)

    async def _decide_all(self) -> None:
        while True:
            await asyncio.sleep(0.7)
            if self.seen.for_a_person - self._decided - self.seen.spoiled.keys():
                with suppress(ServerError):
                    for item in await self._run.pending():
                        await self._decide(item)

    async def _decide(self, item: Pending) -> None:
        ticket = item.arguments["question" if item.kind == "question" else "ticket"]
        if ticket in self._decided:
            return
        # The ticket alone settles it, so a decision that is sent again is the same one.
        dice = random.Random(f"decide {ticket}")
        if item.kind == "question":
            accepted = await self._send("answer", self._run.answer(item.id, "Go on."))
        elif dice.random() < 0.6:
            self.approved.setdefault(ticket, time.time())
            edited = item.arguments if dice.random() < 0.2 else None
            accepted = await self._send("approve", self._run.approve(item.id, edited))
        elif accepted := await self._send("deny", self._run.deny(item.id, "No.")):
            self.denied.add(ticket)
            if dice.random() < 0.3:
                await self._send("approve after a denial", self._run.approve(item.id))
        if accepted:
            self._decided.add(ticket)

    async def _send(self, name: str, control: Awaitable[object]) -> bool:
        """Whether it was accepted. After a `ServerError` it may or may not have arrived."""
        try:
            await control
        except (ControlError, ServerError) as error:
            self.controls[f"{name} ({'refused' if isinstance(error, ControlError) else 'no server'})"] += 1
            return False
        self.controls[name] += 1
        return True
