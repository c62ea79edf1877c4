"""A webhook's receiver on loopback. It checks signatures with OpenAI's SDK, which shares no code with the signer."""

import asyncio
import base64
import json
import socket
import struct
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

import openai
from aiohttp import web

SECRET = "whsec_" + base64.b64encode(b"the secret of these tests' webhooks").decode()
RESET = 0

# It is sent nothing.
_checker = openai.OpenAI(api_key="unused", base_url="http://127.0.0.1:1").webhooks


class Post(NamedTuple):
    path: str
    headers: dict[str, str]
    body: bytes
    status: int

    @property
    def json(self):
        return json.loads(self.body)

    def is_signed_with(self, secret, **options):
        with suppress(openai.InvalidWebhookSignatureError):
            _checker.verify_signature(self.body, self.headers, secret=secret, **options)
            return True
        return False


class Receiver:
    """`answer` is given the number of earlier posts with this id. It returns a status, `RESET`, or None to hang."""

    def __init__(self, answer):
        self.answer, self.headers, self.posts, self.url = answer, {}, [], ""

    @property
    def taken(self):
        """The bodies that it has accepted."""
        return [post.json for post in self.posts if 200 <= (post.status or 0) < 300]

    async def handle(self, request):
        body, headers = await request.read(), {name.lower(): value for name, value in request.headers.items()}
        status = self.answer(sum(post.headers.get("webhook-id") == headers.get("webhook-id") for post in self.posts))
        self.posts.append(Post(request.path_qs, headers, body, status))
        if status is None:
            await asyncio.Event().wait()
        if status == RESET and request.transport:
            no_linger = struct.pack("ii", 1, 0)
            request.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_linger)
            request.transport.abort()
        return web.Response(status=status or 500, headers=self.headers)


@asynccontextmanager
async def receiving(answer=lambda earlier: 204):
    app, receiver = web.Application(), Receiver(answer)
    app.router.add_route("*", "/{path:.*}", receiver.handle)
    await (runner := web.AppRunner(app, access_log=None, shutdown_timeout=0.01)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    receiver.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    try:
        yield receiver
    finally:
        await runner.cleanup()
