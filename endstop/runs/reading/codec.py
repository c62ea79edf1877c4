"""A team's payload codec, as a replay or a tool in another thread can use it."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from temporalio.api.common.v1 import Payload
from temporalio.client import Client
from temporalio.converter import DataConverter, PayloadCodec, SerializationContext, WithSerializationContext

Method = Callable[[Sequence[Payload]], Coroutine[Any, Any, list[Payload]]]


@dataclass(frozen=True)
class CodecOnItsLoop(PayloadCodec, WithSerializationContext):
    """A codec that any thread may call, and that always runs on the event loop of the client that it came from.

    A codec may hold something that works only on that loop, such as a session with a key service.
    """

    codec: PayloadCodec
    loop: asyncio.AbstractEventLoop

    def with_context(self, context: SerializationContext) -> Self:
        codec = self.codec
        return replace(self, codec=codec.with_context(context)) if isinstance(codec, WithSerializationContext) else self

    async def encode(self, payloads: Sequence[Payload]) -> list[Payload]:
        return await self._call(self.codec.encode, payloads)

    async def decode(self, payloads: Sequence[Payload]) -> list[Payload]:
        return await self._call(self.codec.decode, payloads)

    async def _call(self, method: Method, payloads: Sequence[Payload]) -> list[Payload]:
        if not self.loop.is_closed():
            answer = asyncio.wrap_future(asyncio.run_coroutine_threadsafe(method(payloads), self.loop))
            await asyncio.wait([answer])
            if not answer.cancelled():
                return answer.result()
        # The loop is closing, and with it all who wait for this replay. An error would only fill the log.
        return await asyncio.Future[list[Payload]]()


def for_any_loop(client: Client) -> PayloadCodec | None:
    """The client's codec, which goes on running on this event loop."""
    codec = client.data_converter.payload_codec
    return CodecOnItsLoop(codec, asyncio.get_running_loop()) if codec else None


def for_replay(client: Client) -> Client:
    """`client`, with a codec that any thread may call and that still runs on this event loop."""
    if not (codec := for_any_loop(client)):
        return client
    return with_converter(client, replace(client.data_converter, payload_codec=codec))


def with_converter(client: Client, converter: DataConverter) -> Client:
    """A copy of `client` on the same connection. Its plugins have configured it already, so they don't run again."""
    config: dict[str, Any] = {**client.config(active_config=True), "plugins": [], "data_converter": converter}
    return Client(**config)
