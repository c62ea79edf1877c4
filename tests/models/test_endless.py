"""A reply that never ends is cut off while it streams, and one that is merely long and slow comes whole."""

import asyncio
import json

import pytest
from aiohttp import web

from endstop import AgentConfig, Budget
from endstop.models import register_adapter, register_endpoint, routing
from endstop.testing import run_in_memory
from tests.support.provider import MODELS, say

FILL = "x" * 50_000


def sse(event):
    return f"data: {json.dumps(event)}\n\n".encode()


def delta(**fields):
    return sse({"choices": [{"delta": fields}]})


# The wire format, the status, how the body begins, and what it then repeats.
ENDLESS = {
    "text": ("chat", 200, b"", delta(content=FILL)),
    "thinking": ("chat", 200, b"", delta(reasoning_content=FILL)),
    "arguments": ("chat", 200, b"", delta(tool_calls=[{"index": 0, "function": {"arguments": FILL}}])),
    "blocks": ("messages", 200, b"", sse({"type": "content_block_start", "content_block": {"type": "x", "x": FILL}})),
    "items": ("responses", 200, b"", sse({"type": "response.function_call_arguments.delta", "delta": FILL})),
    "one line": ("chat", 200, b"data: ", FILL.encode()),
    "one event": ("chat", 200, b"", f"data: {FILL}\n".encode()),
    "no stream": ("responses", 200, b"[", f'"{FILL}",\n'.encode()),
    "an error": ("messages", 400, b"", FILL.encode()),
}


@pytest.fixture(autouse=True)
def routes(monkeypatch):
    monkeypatch.setattr(routing, "routes", dict(routing.routes))


async def ending(model):
    agent = AgentConfig(name="a", model=model, budget=Budget(max_parse_retries=0))
    return (await run_in_memory(agent, "Go.")).ending


@pytest.mark.parametrize("kind", ENDLESS)
async def test_an_endless_reply_is_dropped(kind, unused_tcp_port):
    (api, status, start, again), sent, left = ENDLESS[kind], [], asyncio.Event()

    async def endless(request):
        await (response := web.StreamResponse(status=status)).prepare(request)
        try:
            await response.write(start)
            while len(sent) < 1_000:
                await response.write(again)
                sent.append(len(again))
        except ConnectionError:
            return response
        finally:
            left.set()
        return response

    app = web.Application()
    app.router.add_post("/{path:.*}", endless)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", unused_tcp_port).start()
    register_endpoint("endless", base_url=f"http://127.0.0.1:{unused_tcp_port}", api=api)
    try:
        assert await ending("endless/m") == ("output_truncated" if status == 200 else "llm_permanent_error")
        await left.wait()
    finally:
        await runner.cleanup()
    assert sum(sent) < 40_000_000


async def test_an_adapter_that_writes_for_ever_is_stopped():
    class Endless:
        signs_prefix = False

        async def generate(self, request, stream):
            for _ in range(1_000):
                stream.write(FILL)

    register_adapter("endless", Endless())
    assert await ending("endless/m") == "output_truncated"


@pytest.mark.parametrize("model", MODELS.values())
@pytest.mark.parametrize(("chunks", "seconds"), [(30_000, 0), (100, 1)], ids=["long", "slow"])
async def test_a_legal_reply_comes_whole(provider, model, chunks, seconds):
    provider.script(say(text := "word " * chunks, chunks=chunks, seconds=seconds))
    assert (await run_in_memory(AgentConfig(name="a", model=model), "Go.")).parsed == text
