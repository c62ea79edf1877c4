"""Someone who starts a run, meddles with it, decides what it asks, and notes what was accepted."""

import asyncio
import random
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from temporalio.service import RPCError

from benchmarks.chaos.agents import Report
from benchmarks.chaos.model import NAME, Seen, task
from benchmarks.chaos.plan import Control, Plan
from benchmarks.support.rig import until
from endstop import AgentResult, Client, ControlError, Pending, RunHandle, ServerError
from endstop.records import ids
from endstop.records.events import Event, RunStarted, SubAgentStarted

T = TypeVar("T")

# The ids of the items that any caller has seen, by their call's id and then their run's.
_SHOWN: defaultdict[str, dict[str, str]] = defaultdict(dict)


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
        accepted: The decisions on each ticket that were accepted.
        stale: The ids of other askings under which an approval was accepted.
    """

    def __init__(self, client: Client, plan: Plan, seen: Seen) -> None:
        self.plan, self.seen = plan, seen
        self.result: AgentResult[Report] | None = None
        self.fault: str | None = None
        self.told_at = 0.0
        self.steering: list[str] = []
        self.approved: dict[str, float] = {}
        self.denied: set[str] = set()
        self.accepted: defaultdict[str, set[str]] = defaultdict(set)
        self.stale: list[str] = []
        self.controls: Counter[str] = Counter()
        self._client, self._run = client, client.get(plan.id, plan.agent)
        self._decided: set[str] = set()
        self._is_over = False

    async def attend(self, patience: float) -> None:
        """Stay until the run ends, or until the provider has heard nothing of it for `patience` seconds."""
        try:
            options = {"id": self.plan.id, "labels": self.plan.tenant.labels if self.plan.tenant else {}}
            await insist(partial(self._client.start, self.plan.agent, task(self.plan.id), **options))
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
        found, unread = {}, [self.plan.id]
        try:
            while unread:
                events = [event async for event in self._client.get(unread.pop()).events(follow=False)]
                unread += [event.run_id for event in events if isinstance(event, SubAgentStarted)]
                # It isn't the first event of a run that was paused before it began.
                began = next((event for event in events if isinstance(event, RunStarted)), None)
                if began and (name := NAME.search(began.input)):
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
            case "terminate":
                await self._terminate()
            case "pause":
                await self._send("pause", self._run.pause())
                await asyncio.sleep(dice.uniform(0.2, 2))
                with suppress(ControlError):
                    await insist(self._run.resume)

    async def _terminate(self) -> None:
        while not self._is_over:
            with suppress(RPCError):
                await self._client.temporal.get_workflow_handle(self.plan.id).terminate()
                return
            await asyncio.sleep(1)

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
            if await self._send("answer", self._run.answer(item.id, "Go on.")):
                self.accepted[ticket].add("answered")
        else:
            await self._press_an_old_button(item)
            if dice.random() < 0.3:
                await asyncio.gather(self._approve(item, ticket, dice), self._deny_where_asked(item, ticket, dice))
            elif dice.random() < 0.6:
                await self._approve(item, ticket, dice)
            elif await self._deny("deny", self._run, item.id, ticket) and dice.random() < 0.3:
                await self._approve(item, ticket, dice, "approve after a denial")
        if self.accepted[ticket]:
            self._decided.add(ticket)

    async def _press_an_old_button(self, item: Pending) -> None:
        """Approve under the id that another run's item had for a call of this number, or else under the call's own."""
        others = [id for run_id, id in _SHOWN[item.call_id].items() if run_id != self.plan.id]
        _SHOWN[item.call_id][self.plan.id] = item.id
        if await self._send("stale approve", self._run.approve(id := others[-1] if others else item.call_id)):
            self.stale.append(id)

    async def _approve(self, item: Pending, ticket: str, dice: random.Random, name: str = "approve") -> None:
        self.approved.setdefault(ticket, time.time())

        async def approve() -> None:
            if await self._run.approve(item.id, item.arguments if dice.random() < 0.2 else None):
                self.accepted[ticket].add("approved")

        await self._send(name, approve())

    async def _deny(self, name: str, run: RunHandle[Any], id: str, ticket: str) -> bool:
        if is_accepted := await self._send(name, run.deny(id, "No.")):
            self.denied.add(ticket)
            self.accepted[ticket].add("denied")
        return is_accepted

    async def _deny_where_asked(self, item: Pending, ticket: str, dice: random.Random) -> None:
        """At the sub-agent itself if the item is one's, and sometimes by a plain signal, whose verdict isn't read."""
        run_id, id = self.plan.id, item.id
        if inner := ids.inner_id(id):
            run_id, id = ids.sub_agent_id(run_id, ids.outer_call_id(id)), inner
        if dice.random() < 0.5:
            await self._deny("racing deny", self._client.get(run_id), id, ticket)
            return
        with suppress(RPCError):
            await self._client.temporal.get_workflow_handle(run_id).signal("deny", id)
            self.controls["racing deny by a plain signal"] += 1

    async def _send(self, name: str, control: Awaitable[object]) -> bool:
        """Whether it was accepted. After a `ServerError` it may or may not have arrived."""
        try:
            await control
        except (ControlError, ServerError) as error:
            self.controls[f"{name} ({'refused' if isinstance(error, ControlError) else 'no server'})"] += 1
            return False
        self.controls[name] += 1
        return True
