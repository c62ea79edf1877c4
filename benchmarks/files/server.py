"""`endstop serve` in a process of its own, and callers of it. Each bearer token is a tenant."""

import asyncio
import base64
import json
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

import aiohttp

from benchmarks.support import child
from benchmarks.support.process import BenchmarkError, Process
from benchmarks.support.rig import Rig
from endstop.api import Principal
from endstop.server.ports import free_port

QUEUE = "files"


def authenticate(request: Any) -> Principal:
    tenant = request.headers["authorization"].removeprefix("Bearer ")
    return Principal(tenant, may=["read", "start"], labels={"tenant": tenant})


def start_with(data: bytes) -> bytes:
    """The body of a request that starts a run with this file."""
    return json.dumps(
        {"agent": "reader", "input": [{"file": f"data:;base64,{base64.b64encode(data).decode()}"}]}
    ).encode()


@dataclass
class Answer:
    status: int
    text: str
    seconds: float


@dataclass
class Server:
    process: Process
    port: int
    http: aiohttp.ClientSession
    peak_memory: int = 0

    async def post(self, body: bytes, tenant: str = "acme") -> Answer:
        began, headers = time.monotonic(), {"Authorization": f"Bearer {tenant}", "Content-Type": "application/json"}
        async with self.http.post("/v1/runs", data=aiohttp.BytesPayload(body), headers=headers) as response:
            return Answer(response.status, await response.text(), time.monotonic() - began)

    async def watch_memory(self) -> None:
        while True:
            self.peak_memory = max(self.peak_memory, self.process.memory_with_children)
            await asyncio.sleep(0.05)


@asynccontextmanager
async def serving(rig: Rig, *flags: str) -> AsyncIterator[Server]:
    port = free_port()
    flags = (f"--port={port}", f"--task-queue={QUEUE}", f"--auth={__name__}:authenticate", *flags)
    process = await rig.spawn(__name__, *flags)
    connector, no_limit = aiohttp.TCPConnector(limit=0, force_close=True), aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", connector=connector, timeout=no_limit) as http:
        async with asyncio.timeout(120):
            while True:
                with suppress(aiohttp.ClientError):
                    async with http.get("/health"):
                        break
                await asyncio.sleep(0.1)
        server = Server(process, port, http)
        if (first := await server.post(b'{"agent": "reader", "input": "Hello."}')).status != 202:
            raise BenchmarkError(f"The server starts no run: {first.text}")
        await asyncio.sleep(1)  # It starts a process of its own just after it begins to serve.
        watching = asyncio.create_task(server.watch_memory())
        try:
            yield server
        finally:
            watching.cancel()
            await process.end()


if __name__ == "__main__":
    from endstop.cli import main

    child.ready()
    main(["serve", *sys.argv[1:]])
