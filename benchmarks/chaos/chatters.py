"""The people who race to send messages to one chat, and then close it. They note what each was told."""

import asyncio
import math
import random
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from benchmarks.chaos.agents import Report
from benchmarks.chaos.caller import insist
from benchmarks.chaos.chat_model import Heard
from benchmarks.chaos.chat_plan import CLOSING_PAUSE, FAREWELL, TOO_LATE, ChatPlan, Line, text_of
from endstop import AgentResult, Client, ControlError, ServerError
from endstop.runs.handles.conversation import Conversation


@dataclass
class Sent:
    """One id, however often it was sent. Each sending that was accepted adds the result of its turn."""

    first_sent_at: float
    accepted_at: float = math.inf
    was_refused: bool = False
    results: list[AgentResult[Any]] = field(default_factory=list)

    @property
    def was_accepted(self) -> bool:
        return self.accepted_at < math.inf


class Chatters:
    """
    Attributes:
        has_ended: Whether every turn ended, and then the chat. If not, it hung, or a client raised `fault`.
    """

    def __init__(self, clients: Sequence[Client], plan: ChatPlan, heard: Heard) -> None:
        self.plan, self.heard = plan, heard
        self.sent: dict[str, Sent] = {}
        self.sendings: Counter[str] = Counter()
        self.has_ended = False
        self.fault: str | None = None
        self._run = clients[0].get(plan.id)
        self._chats: list[Conversation[Any]] = [
            client.conversation(plan.id, plan.agent, output_schema=Report)
            if isinstance(plan.agent, str)
            else client.conversation(plan.id, plan.agent)
            for client in clients
        ]

    async def attend(self, patience: float) -> None:
        """Stay until the chat ends, or until the provider has heard nothing of it for `patience` seconds."""
        self.heard.last_request_at = time.monotonic()
        try:
            async with asyncio.TaskGroup() as group:
                talking = group.create_task(self._talk())
                while not talking.done() and time.monotonic() < self.heard.last_request_at + patience:
                    await asyncio.wait([talking], timeout=1)
                talking.cancel()
        except* Exception as raised:
            self.fault = repr(raised.exceptions[0])

    async def _talk(self) -> None:
        async with asyncio.TaskGroup() as self._background:
            async with asyncio.TaskGroup() as group:
                for sender, lines in enumerate(self.plan.senders):
                    group.create_task(self._say(sender, *lines))
            await self._say(0, Line(FAREWELL))
            async with asyncio.TaskGroup() as group:
                for sender, line in enumerate(self.plan.stragglers, 1):
                    group.create_task(self._say(sender, line))
                await asyncio.sleep(CLOSING_PAUSE)
                await insist(self._chats[0].close)
            await self._say(1, Line(TOO_LATE))
        await self._run.result()
        self.has_ended = True

    async def _say(self, sender: int, *lines: Line) -> None:
        for line in lines:
            await asyncio.sleep(line.pause)
            self.sent[line.id] = Sent(time.monotonic())
            if line.again is not None:
                self._background.create_task(self._repeat(sender + 1, line, line.again))
            self.sendings[line.when_busy] += 1
            if line.times_out:
                await self._give_up(sender, line)
            await insist(partial(self._send, sender, line))

    async def _give_up(self, sender: int, line: Line) -> None:
        # From 3 ms to a second, so that it stops before, in and after the signal on any machine.
        seconds = 10 ** random.Random(text_of(self.plan.id, line.id)).uniform(-2.5, 0)
        with suppress(TimeoutError, ServerError):
            await asyncio.wait_for(self._send(sender, line), seconds)
        self.sendings["the same id twice" if self.sent[line.id].was_accepted else "again after a time-out"] += 1

    async def _repeat(self, sender: int, line: Line, delay: float) -> None:
        await asyncio.sleep(delay)
        self.sendings["the same id twice"] += 1
        await insist(partial(self._send, sender, line))

    async def _send(self, sender: int, line: Line) -> None:
        chat, sent = self._chats[sender % len(self._chats)], self.sent[line.id]
        try:
            turn = await chat.send(text_of(self.plan.id, line.id), id=line.id, when_busy=line.when_busy)
        except ControlError:
            sent.was_refused = True
            return
        except ServerError:
            self.sendings["again after a ServerError"] += 1
            raise
        sent.accepted_at = min(sent.accepted_at, time.monotonic())

        async def note_result() -> None:
            sent.results.append(await turn.result())

        self._background.create_task(note_result())
