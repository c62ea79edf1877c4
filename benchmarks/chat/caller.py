"""The user's side of the benchmark, as a process of its own: a client's settings are those of its environment.

Each question is the name of a method of `Caller`, and its arguments.
"""

import asyncio
import os
import sys
import time
import traceback
from contextlib import suppress
from typing import Any

import aiohttp

from benchmarks.chat.chats import Chat, PythonChat, ServedChat
from benchmarks.support import child
from benchmarks.support.paced_provider import Job
from benchmarks.support.process import BenchmarkError
from endstop import Client

# The seconds between the starts of replies that run side by side, so that their ends don't queue behind each other.
STAGGER = 0.3


class Caller:
    def __init__(self, client: Client, http: aiohttp.ClientSession) -> None:
        self._client, self._http = client, http
        self._chats: dict[str, Chat] = {}

    async def begin(self, ids: list[str], way: str | None) -> None:
        """Give each conversation its first turn. It is then watched in Python, through `serve`, or not at all."""
        if way == "serve":
            await self._until_served()
        for id in ids:
            chat = self._chats[id] = ServedChat(id, self._http) if way == "serve" else PythonChat(id, self._client)
            await (chat.begin_watched() if way else chat.ask(Job(f"{id}-0", (0,))))

    async def leave(self, ids: list[str]) -> None:
        await asyncio.gather(*(self._chats.pop(id).leave() for id in ids))

    async def first_text(self, id: str, name: str) -> float:
        """The seconds from sending a message until the open stream has some of its instant reply."""
        chat, job, began = self._chats[id], Job(name, (0,)), time.time()
        await chat.send(job)
        return (await chat.shown(job)).first_text_at - began

    async def ask(self, ids: list[str], number: int, seconds: float, is_watched: bool) -> dict[str, float]:
        """Send each conversation a message and await it. Return when each result came, by the message's name."""

        async def ask(place: int, id: str) -> tuple[str, float]:
            await asyncio.sleep(place * STAGGER)
            chat, job = self._chats[id], Job(f"{id}-{number}", (seconds,))
            came_at = await chat.ask(job)
            if is_watched and (await chat.shown(job)).first_text_at > came_at - seconds / 4:
                raise BenchmarkError(f"The text of {job.name} wasn't live.")
            return job.name, came_at

        return dict(await asyncio.gather(*(ask(*each) for each in enumerate(ids))))

    async def _until_served(self) -> None:
        async with asyncio.timeout(60):
            while True:
                with suppress(aiohttp.ClientError):
                    async with self._http.get("/health"):
                        return
                await asyncio.sleep(0.1)


async def serve(queue: str, port: str) -> None:
    loop, headers = asyncio.get_running_loop(), {"Authorization": f"Bearer {os.environ['ENDSTOP_API_TOKEN']}"}
    async with aiohttp.ClientSession(
        f"http://127.0.0.1:{port}", headers=headers, timeout=aiohttp.ClientTimeout(), raise_for_status=True
    ) as http:
        caller = Caller(await Client.connect(task_queue=queue), http)

        def answer(question: list[Any]) -> object:
            try:
                return asyncio.run_coroutine_threadsafe(getattr(caller, question[0])(*question[1:]), loop).result()
            except Exception:
                traceback.print_exc()  # The process ends here, and the benchmark shows its last words.
                raise

        child.ready(None, answer)
        await asyncio.Future()


if __name__ == "__main__":
    asyncio.run(serve(*sys.argv[1:]))
