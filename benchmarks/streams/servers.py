"""The processes of this benchmark: `api` is `endstop serve`, and `provider` a scripted model that tells the time."""

import asyncio
import json
import sys
import time

from aiohttp import web

from benchmarks.support import child

PIECES_A_SECOND = 20


async def reply(request: web.Request) -> web.StreamResponse:
    """The task is a number of seconds. Each piece is the time at which it was sent. The first reply calls a tool."""
    messages = (await request.json())["messages"]
    seconds = float(next(each["content"] for each in messages if each["role"] == "user"))
    await (response := web.StreamResponse()).prepare(request)

    async def send(delta: dict[str, object], stop: str | None = None) -> None:
        await response.write(f"data: {json.dumps({'choices': [{'delta': delta, 'finish_reason': stop}]})}\n\n".encode())

    began = time.monotonic()
    for number in range(1, round(seconds * PIECES_A_SECOND) + 1):
        await send({"content": f"{time.time():.3f} "})
        await asyncio.sleep(began + number / PIECES_A_SECOND - time.monotonic())
    if any(each["role"] == "tool" for each in messages):
        await send({}, "stop")
    else:
        function = {"name": "read_page", "arguments": '{"number": 1, "size": 4096}'}
        await send({"tool_calls": [{"index": 0, "id": "c1", "function": function}]}, "tool_calls")
    return response


async def provide() -> None:
    (app := web.Application()).router.add_post("/v1/chat/completions", reply)
    await (runner := web.AppRunner(app, access_log=None)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=1_000).start()
    child.ready(f"http://127.0.0.1:{runner.addresses[0][1]}/v1")
    await asyncio.Event().wait()


if __name__ == "__main__":
    if sys.argv[1] == "provider":
        asyncio.run(provide())
    else:
        from endstop.cli import main

        child.ready()
        main(["serve", *sys.argv[2:]])
