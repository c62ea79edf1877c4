"""A relay in front of Temporal, which counts the requests of whatever connects through it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

# Of HTTP/2. A gRPC client sends one frame of headers for each request.
PREFACE_BYTES, FRAME_HEAD_BYTES, HEADERS = 24, 9, 1


class Relay:
    def __init__(self, target: str) -> None:
        self.address, self.requests = "", 0
        self._target = target
        self._connections: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def running(self) -> AsyncIterator["Relay"]:
        server = await asyncio.start_server(self._accept, "127.0.0.1", 0)
        self.address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        try:
            yield self
        finally:
            server.close()
            for each in self._connections:
                each.cancel()
            await asyncio.gather(*self._connections, return_exceptions=True)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._connections.add(asyncio.create_task(self._relay(reader, writer)))

    async def _relay(self, from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        from_server, to_server = await asyncio.open_connection(*self._target.split(":"))
        answering = asyncio.create_task(_copy(from_server, to_client))
        try:
            with suppress(asyncio.IncompleteReadError, ConnectionError):
                to_server.write(await from_client.readexactly(PREFACE_BYTES))
                while True:
                    head = await from_client.readexactly(FRAME_HEAD_BYTES)
                    self.requests += head[3] == HEADERS
                    to_server.write(head + await from_client.readexactly(int.from_bytes(head[:3])))
        finally:
            answering.cancel()
            to_server.close()
            to_client.close()


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(ConnectionError):
        while data := await reader.read(2**16):
            writer.write(data)
    writer.close()
