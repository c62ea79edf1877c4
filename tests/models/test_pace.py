import asyncio

import pytest
from aiohttp import web

from endstop.models import pace, register_endpoint, sdk
from tests.models.harness import Watcher, ask, close_clients


class Unwatched(Watcher):
    def __init__(self):
        super().__init__()
        self.pausing = asyncio.Event()

    @property
    def watched(self):
        self.pausing.set()  # The reader asks just before it pauses.
        return False


async def test_a_cancel_between_two_gulps_keeps_the_text_that_had_arrived(monkeypatch, unused_tcp_port):
    for name, value in {"WAITED": -1, "SHARE": 1e9, "LONGEST": 600}.items():
        monkeypatch.setattr(pace, name, value)
    monkeypatch.setattr(sdk, "LAST_LOOK", 600, raising=False)
    stream, sent = Unwatched(), asyncio.Event()

    async def answer(request):
        await (response := web.StreamResponse()).prepare(request)
        await response.write(b'data: {"choices": [{"delta": {"content": "One"}}]}\n\ndata: {"choices": ')
        await stream.pausing.wait()
        await response.write_eof(b'[{"delta": {"content": ", two"}, "finish_reason": "stop"}]}\n\n')
        sent.set()
        return response

    app = web.Application()
    app.router.add_post("/{path:.*}", answer)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", unused_tcp_port).start()
    register_endpoint("paced", base_url=f"http://127.0.0.1:{unused_tcp_port}")
    try:
        asking = asyncio.create_task(ask("paced/m", watcher=stream))
        await sent.wait()
        assert stream.text == "One"
        asking.cancel()
        with pytest.raises(asyncio.CancelledError):
            await asking
        assert stream.text == "One, two"
    finally:
        await close_clients()
        await runner.cleanup()
