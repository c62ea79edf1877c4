"""A conversation as its user has it: in Python, or through `endstop serve`. Each answer is checked."""

import asyncio
import json
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

import aiohttp

from benchmarks.support.agents import READER
from benchmarks.support.paced_provider import WORD, Job
from benchmarks.support.process import BenchmarkError
from endstop import Client
from endstop.records import events as on


@dataclass
class Shown:
    """What a stream has shown of one turn. An instant reply may come whole, with no live text before it."""

    first_text_at: float = 0
    live_text: str = ""
    reply: str = ""
    has_ended: asyncio.Event = field(default_factory=asyncio.Event)


class Chat(ABC):
    def __init__(self, id: str) -> None:
        self.id, self._shown = id, Shown()
        self._watching: asyncio.Task[None] | None = None

    @abstractmethod
    async def send(self, job: Job) -> None: ...

    @abstractmethod
    def events(self) -> AsyncIterator[tuple[str, str]]:
        """The type of each event, and the text of a reply or of a piece of one."""

    async def begin_watched(self) -> None:
        """Begin the conversation and open its stream. This returns when the stream has shown the first turn."""
        await self.send(job := Job(f"{self.id}-0", (0,)))
        self._watching = asyncio.create_task(self._watch())
        await self.shown(job)

    async def shown(self, job: Job) -> Shown:
        """Wait until the stream has shown the end of the job's turn."""
        assert self._watching
        ending = asyncio.create_task(self._shown.has_ended.wait())
        await asyncio.wait([ending, self._watching], return_when=asyncio.FIRST_COMPLETED)
        if not ending.done():
            raise BenchmarkError(f"The stream of {self.id} ended: {self._watching.exception()!r}")
        shown, self._shown = self._shown, Shown()
        check(job, shown.reply)
        if shown.live_text or job.replies[0]:
            check(job, shown.live_text)
        return shown

    async def leave(self) -> None:
        if self._watching:
            self._watching.cancel()
            await asyncio.wait([self._watching])

    async def _watch(self) -> None:
        async for kind, text in self.events():
            shown = self._shown
            if text and not shown.first_text_at:
                shown.first_text_at = time.time()
            if kind == "text_delta":
                shown.live_text += text
            elif kind == "model_replied":
                shown.reply = text
            elif kind == "turn_ended":
                shown.has_ended.set()


class PythonChat(Chat):
    def __init__(self, id: str, client: Client) -> None:
        super().__init__(id)
        self._client, self._conversation = client, client.conversation(id, READER.name)

    async def send(self, job: Job) -> None:
        await self._conversation.send(job.prompt)

    async def ask(self, job: Job) -> float:
        """Send a message and await its result. Return the time at which that came."""
        result = await (await self._conversation.send(job.prompt)).result()
        came_at = time.time()
        check(job, result.unwrap())
        return came_at

    async def events(self) -> AsyncIterator[tuple[str, str]]:
        async for event in self._client.get(self.id).events():
            text = event.turn.text if isinstance(event, on.ModelReplied) else ""
            yield event.type, event.text if isinstance(event, on.TextDelta) else text


class ServedChat(Chat):
    def __init__(self, id: str, http: aiohttp.ClientSession) -> None:
        super().__init__(id)
        self._http = http

    async def send(self, job: Job) -> None:
        body = {"agent": READER.name, "input": job.prompt}
        async with self._http.post(f"/v1/conversations/{self.id}/messages", json=body) as response:
            await response.read()

    async def events(self) -> AsyncIterator[tuple[str, str]]:
        async with self._http.get(f"/v1/runs/{self.id}/events") as response:
            async for line in response.content:
                if line.startswith(b"data: "):
                    kind = (event := json.loads(line[6:]))["type"]
                    text = event["turn"]["text"] if kind == "model_replied" else ""
                    yield kind, event["text"] if kind == "text_delta" else text


def check(job: Job, text: str) -> None:
    if text.split() != (WORD * max(1, round(job.replies[0] * job.chunks_a_second))).split():
        raise BenchmarkError(f"Message {job.name} got the wrong text: {text!r}")
