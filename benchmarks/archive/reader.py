"""A process that times its reads of a conversation. Its arguments: the long one's id, a cursor, and a short one's id.

The short one is read first, so that the libraries are loaded and connected. Each timed read has a new client, and so
finds nothing in a cache.
"""

import asyncio
import sys
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from benchmarks.support import child
from endstop import Client
from endstop.records.data import digest

Read = Callable[[Client], Awaitable[list[Any]]]


async def events(id: str, after: int, client: Client) -> list[Any]:
    return [event async for event in client.get(id).events(after, follow=False)]


async def effects(id: str, client: Client) -> list[Any]:
    return await client.get(id).effects()


async def timed(read: Read) -> dict[str, Any]:
    client = await Client.connect()
    began, cpu_before = time.perf_counter(), time.process_time()
    found = await read(client)
    seconds, cpu = time.perf_counter() - began, time.process_time() - cpu_before
    return {"seconds": seconds, "cpu": cpu, "count": len(found), "digest": digest(found)}


async def main(id: str, after: int, short: str) -> None:
    reads = {"first": partial(effects, short), "events": partial(events, id, after), "effects": partial(effects, id)}
    child.ready({name: await timed(read) for name, read in reads.items()})


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], int(sys.argv[2]), sys.argv[3]))
