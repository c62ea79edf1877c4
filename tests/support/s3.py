"""An S3 on loopback, which is moto, and a link to it that can be slow or dead."""

import asyncio
import http.client
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress

MOTO = """
import logging, sys
from moto.server import create_backend_app
from werkzeug.serving import make_server
logging.disable()
make_server("127.0.0.1", 0, create_backend_app("s3"), threaded=True, fd=int(sys.argv[1])).serve_forever()
"""
PIECE = 32_000


@contextmanager
def running_s3():
    """Gives the port of a server that has the bucket `bucket`."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port, fd = listener.getsockname()[1], listener.fileno()
        environment = {"AWS_EC2_METADATA_DISABLED": "true"}
        server = subprocess.Popen([sys.executable, "-c", MOTO, str(fd)], pass_fds=[fd], env=environment)
    try:
        connection = http.client.HTTPConnection("127.0.0.1", port)
        connection.request("PUT", "/bucket")
        assert connection.getresponse().status == 200
        connection.close()
        yield port
    finally:
        server.kill()
        server.wait()


def aimed_at(port):
    """With keys given, the SDK looks for none elsewhere."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
    }


class Link:
    """A proxy to a port on loopback. In each direction, its connections share `rate` bytes a second.

    Once it has carried `dies_after` bytes, it carries nothing more and closes nothing. `refuse` is given what is about
    to go to the server, and may return a status to answer with instead.
    """

    def __init__(self, port, rate=float("inf"), dies_after=float("inf"), refuse=lambda data: None):
        self._target, self.rate, self.dies_after, self._refuse = port, rate, dies_after, refuse
        self.carried = 0
        self._turns = asyncio.Lock(), asyncio.Lock()
        self._connections = set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._connect, "127.0.0.1", 0)
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for task in self._connections:
            task.cancel()
        await asyncio.gather(*self._connections, return_exceptions=True)

    async def _connect(self, reader, writer):
        self._connections.add(asyncio.current_task())
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._target)
        up = asyncio.create_task(self._carry(reader, far_writer, self._turns[0], back=writer))
        down = asyncio.create_task(self._carry(far_reader, writer, self._turns[1]))
        try:
            with suppress(asyncio.CancelledError):
                await asyncio.wait([up, down], return_when=asyncio.FIRST_COMPLETED)
        finally:
            up.cancel(), down.cancel(), writer.close(), far_writer.close()

    async def _carry(self, reader, writer, turn, back=None):
        with suppress(ConnectionError):
            while data := await reader.read(PIECE):
                if back and (status := self._refuse(data)):
                    back.write(b"HTTP/1.1 %d No\r\nContent-Length: 0\r\nConnection: close\r\n\r\n" % status)
                    await reader.read()
                    return
                if self.carried >= self.dies_after:
                    await asyncio.Event().wait()
                self.carried += len(data)
                async with turn:
                    await asyncio.sleep(len(data) / self.rate)
                writer.write(data)
                await writer.drain()
