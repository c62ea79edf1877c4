import asyncio
from contextlib import asynccontextmanager

import pytest
from aiohttp import web

from endstop.models import ModelError, pace, register_endpoint
from endstop.models.errors import ConnectionLostError
from endstop.models.http import lookout
from tests.models.harness import Watcher, ask, close_clients


class Unwatched(Watcher):
    def __init__(self):
        super().__init__()
        self.pausing, self.has_two, self.is_watched = asyncio.Event(), asyncio.Event(), False

    @property
    def watched(self):
        self.pausing.set()  # The reader asks just before it pauses, and about each chunk that comes meanwhile.
        return self.is_watched

    def write(self, text):
        super().write(text)
        if "two" in self.text:
            self.has_two.set()


ONE, TWO = (b'data: {"choices": [{"delta": {"content": "%s"}}]}\n\n' % text for text in (b"One", b", two"))
END = b'data: {"choices": [{"finish_reason": "stop"}]}\n\n'


@pytest.fixture(params=[lookout.FEW, 0], ids=["alone", "one of many"])
def in_a_gulp(request, monkeypatch, unused_tcp_port):
    """A call that has read "One", and then pauses for longer than a test may take."""
    for name in ("SHORTEST", "LONGEST"):
        monkeypatch.setattr(pace, name, 600)
    monkeypatch.setattr(lookout, "FEW", request.param)

    @asynccontextmanager
    async def begin():
        stream, responses, over = Unwatched(), [], asyncio.Event()

        async def answer(request):
            await (response := web.StreamResponse()).prepare(request)
            responses.append((response, request.transport))
            await response.write(ONE + TWO[:20])
            await over.wait()
            return response

        app = web.Application()
        app.router.add_post("/{path:.*}", answer)
        await (runner := web.AppRunner(app)).setup()
        await web.TCPSite(runner, "127.0.0.1", unused_tcp_port).start()
        register_endpoint("paced", base_url=f"http://127.0.0.1:{unused_tcp_port}")
        asking = asyncio.create_task(ask("paced/m", watcher=stream))
        try:
            await stream.pausing.wait()
            stream.pausing.clear()
            yield asking, stream, *responses[0]
        finally:
            over.set()
            asking.cancel()
            await close_clients()
            await runner.cleanup()

    return begin


async def test_a_cancel_between_two_gulps_keeps_the_text_that_had_arrived(in_a_gulp):
    async with in_a_gulp() as (asking, stream, response, _):
        await response.write(TWO[20:])
        await stream.pausing.wait()
        assert stream.text == "One"
        asking.cancel()
        with pytest.raises(asyncio.CancelledError):
            await asking
        assert stream.text == "One, two"


async def test_a_replys_end_does_not_wait_for_the_next_gulp(in_a_gulp):
    async with in_a_gulp() as (asking, _, response, _):
        await response.write_eof(TWO[20:] + END)
        assert (await asking).turn.text == "One, two"


async def test_a_watcher_who_joins_in_a_gulp_gets_the_next_chunk_at_once(in_a_gulp):
    async with in_a_gulp() as (_, stream, response, _):
        stream.is_watched = True
        await response.write(TWO[20:])
        await stream.has_two.wait()
        assert stream.text == "One, two"


@pytest.mark.parametrize(("last", "error"), [(b"", ConnectionLostError), (b"data: {]\n\n", ModelError)])
async def test_a_stream_that_breaks_in_a_gulp_fails_at_once_and_keeps_its_text(in_a_gulp, last, error):
    async with in_a_gulp() as (asking, stream, response, connection):
        await response.write(TWO[20:] + last)
        connection.close()
        with pytest.raises(ModelError) as raised:
            await asking
        assert (type(raised.value), stream.text) == (error, "One, two")
