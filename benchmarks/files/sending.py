"""Large files: a worker's memory with many runs of 10 MB each, and the history of a 20 MB PDF over 50 rounds."""

import asyncio
import io
import random
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web
from pypdf import PdfWriter

from benchmarks.support.process import BenchmarkError, Process
from benchmarks.support.report import figure, table
from benchmarks.support.rig import Rig
from endstop import AgentConfig, Budget, Client, File, tool

REPLY_SECONDS = 10


@tool(polling=True)
def turn_page() -> str:
    return "Turned."


AGENTS = [
    AgentConfig(
        name="reader", model="compat/scripted", tools=[turn_page], budget=Budget(max_llm_calls=60, max_tool_calls=60)
    )
]


def pdf(size: int) -> File:
    writer = PdfWriter()
    writer.add_blank_page(100, 100)
    writer.add_attachment("ballast", random.randbytes(size))
    writer.write(saved := io.BytesIO())
    return File(data=saved.getvalue())


class Provider:
    """Scripted. It counts a request's results without parsing it, so that it takes little of the machine."""

    def __init__(self) -> None:
        self.rounds, self.seconds, self.least_bytes, self.at_once, self.most_at_once = 0, 0, 0, 0, 0

    async def answer(self, request: web.Request) -> web.Response:
        body = await request.content.read()
        if len(body) < self.least_bytes:
            return web.json_response({"error": "The file is missing."}, status=401)
        is_last = body.count(b'"role":"tool"') + 1 == self.rounds
        del body
        self.at_once += 1
        self.most_at_once = max(self.most_at_once, self.at_once)
        await asyncio.sleep(self.seconds)
        self.at_once -= 1
        call = {"id": f"c{random.getrandbits(40)}", "function": {"name": "turn_page", "arguments": "{}"}}
        message = {"content": "Read."} if is_last else {"tool_calls": [call]}
        return web.json_response({"choices": [{"message": message, "finish_reason": "stop"}]})


async def trial(rig: Rig, provider: Provider, runs: int, size: int, rounds: int, seconds: int) -> list[object]:
    queue = f"files-{runs}-{size}"
    client = Client(rig.temporal, task_queue=queue, artifacts=str(rig.folder / "artifacts"))
    provider.rounds, provider.seconds, provider.least_bytes, provider.most_at_once = rounds, seconds, size * 4 // 3, 0
    handles = [await client.start("reader", pdf(size)) for _ in range(runs)]
    worker, began = await rig.worker(queue, __name__), time.monotonic()
    results = asyncio.gather(*(handle.result() for handle in handles))
    peak = await peak_memory(worker, results)
    if failed := [result.error for result in results.result() if result.error or result.usage.llm_calls != rounds]:
        raise BenchmarkError(f"{len(failed)} runs went wrong: {failed[0]}")
    took, history = time.monotonic() - began, (await rig.temporal.get_workflow_handle(handles[0].id).describe())
    await worker.end()
    stored = history.raw_description.workflow_execution_info.history_size_bytes
    return [
        runs,
        figure(size / 1e6),
        rounds,
        provider.most_at_once,
        figure(peak / 1e6),
        figure(stored / 1e6),
        figure(took),
    ]


async def peak_memory(worker: Process, work: asyncio.Future[object]) -> int:
    peak = 0
    while not work.done():
        await asyncio.wait([work], timeout=0.02)
        peak = max(peak, worker.memory)
    return peak


@asynccontextmanager
async def providing(rig: Rig, host: str = "127.0.0.1") -> AsyncIterator[Provider]:
    """The rig's later processes find it by this name for loopback."""
    provider, app = Provider(), web.Application()
    app.router.add_post("/v1/chat/completions", provider.answer)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    rig.env["ENDSTOP_COMPAT_BASE_URL"] = f"http://{host}:{runner.addresses[0][1]}/v1"
    try:
        yield provider
    finally:
        await runner.cleanup()


async def sending(rig: Rig) -> str:
    """A table. It has no targets."""
    async with providing(rig) as provider:
        plans = [(50, 1_000, 2, REPLY_SECONDS), (50, 10**7, 2, REPLY_SECONDS), (100, 10**7, 2, REPLY_SECONDS)]
        rows = [await trial(rig, provider, *plan) for plan in (*plans, (1, 2 * 10**7, 50, 0))]
    head = ("runs", "MB a file", "rounds", "replies awaited at once", "worker's peak MB", "history MB a run", "seconds")
    return table(head, rows)
