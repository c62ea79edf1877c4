"""How long a piece of text takes from the provider to a watcher. Each piece is the time at which it was sent."""

import asyncio
import json
import time
from contextlib import AsyncExitStack
from unittest import mock

from aiohttp import web

from benchmarks.support import agents
from benchmarks.support.rig import Rig
from endstop import Worker
from endstop.server.ports import free_port
from tests.support.valkey import Valkey

WAYS = ("in one process", "through Valkey", "through Temporal alone")
PIECES, PAUSE = 200, 0.05


async def _reply(request: web.Request) -> web.StreamResponse:
    await (response := web.StreamResponse()).prepare(request)
    for left in reversed(range(PIECES)):
        choice = {"delta": {"content": f"{time.time():.4f} "}, "finish_reason": None if left else "stop"}
        await response.write(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())
        await asyncio.sleep(PAUSE)
    return response


async def measure(rig: Rig, way: str) -> list[float]:
    """The lag of each piece of a 10 s reply, for a watcher that begins with its run."""
    client, port = rig.client(f"lag-{WAYS.index(way)}"), free_port()
    env = {"ENDSTOP_COMPAT_BASE_URL": f"http://127.0.0.1:{port}/v1"}
    app = web.Application()
    app.router.add_post("/v1/chat/completions", _reply)
    async with AsyncExitStack() as stack:
        await (runner := web.AppRunner(app, access_log=None)).setup()
        stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", port).start()
        if way == "through Valkey":
            await (valkey := Valkey()).start()
            stack.push_async_callback(valkey.kill)
            env["ENDSTOP_STREAM_URL"] = valkey.url
        stack.enter_context(mock.patch.dict("os.environ", rig.env | env, clear=True))
        stack.enter_context(mock.patch.dict(rig.env, env))
        if way == "in one process":
            await stack.enter_async_context(Worker(client, agents.AGENTS))
        else:
            stack.push_async_callback((await rig.worker(client.task_queue, agents.__name__)).end)
        run = await client.start(agents.READER, "Tell the time.")
        deltas = [(time.time(), event.text) async for event in run.events() if event.type == "text_delta"]
    return [seen - float(sent) for seen, text in deltas for sent in text.split()]
