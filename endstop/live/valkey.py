"""Live text through Valkey or Redis, on a channel for each execution. Nothing is stored there."""

import asyncio
import importlib.util
import logging
import os
import time
import uuid
from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from temporalio.api.common.v1 import Payload
from temporalio.client import Client
from temporalio.common import RawValue
from temporalio.converter import WorkflowSerializationContext

from endstop.exceptions import ConfigError
from endstop.records.beat import Beat

if TYPE_CHECKING:
    from redis.asyncio import Redis

log = logging.getLogger("endstop")

VARIABLE = "ENDSTOP_STREAM_URL"
TIMEOUT = 2.0
# After a failure, how long it is left alone.
REST = 2.0


def configured_url() -> str | None:
    """Raises `ConfigError` if it is set and can't be used. The message never shows it, as it may hold a password."""
    if not (url := os.environ.get(VARIABLE, "").strip()):
        return None
    if not importlib.util.find_spec("redis"):
        raise ConfigError(f"{VARIABLE} needs an extra: pip install 'endstop[stream]'")
    url = url.replace("valkey", "redis", 1) if url.startswith("valkey") else url
    if urlsplit(url).scheme not in ("redis", "rediss", "unix"):
        raise ConfigError(f"{VARIABLE} must be an address such as redis://localhost:6379, or rediss:// for TLS.")
    return url


def connect(url: str) -> "Redis":
    from redis.asyncio import Redis
    from redis.asyncio.retry import Retry
    from redis.backoff import NoBackoff

    client: Redis = Redis.from_url(
        url, socket_connect_timeout=TIMEOUT, socket_keepalive=True, retry=Retry(NoBackoff(), 1)
    )
    return client


async def check(url: str) -> None:
    """Send a message there and back. It raises whatever goes wrong."""
    name, redis = f"endstop:text:{uuid.uuid4()}", connect(url)
    subscription: Any = redis.pubsub()
    async with asyncio.timeout(2 * TIMEOUT), redis, subscription:
        await subscription.subscribe(name)
        async for message in subscription.listen():
            if message["type"] == "message":
                return
            await redis.publish(name, b"")


class Channel:
    """Its text passes through the client's payload codec."""

    def __init__(self, client: Client, run_id: str, execution: str) -> None:
        self.name = f"endstop:text:{execution}"
        context = WorkflowSerializationContext(namespace=client.namespace, workflow_id=run_id)
        self._converter = client.data_converter.with_context(context)

    async def encode(self, beat: Beat) -> bytes:
        plain = Payload(metadata={"encoding": b"json/plain"}, data=beat.model_dump_json().encode())
        [payload] = await self._converter.encode([RawValue(plain)])
        return payload.SerializeToString()

    async def decode(self, data: bytes) -> Beat:
        [raw] = await self._converter.decode([Payload.FromString(data)], [RawValue])
        return Beat.model_validate_json(raw.payload.data)


class Publisher:
    """A worker's connection. A failure is logged once, and only means that nobody listens."""

    def __init__(self, url: str) -> None:
        self._redis = connect(url)
        self._rests_until: float | None = None

    async def send(self, channel: Channel, beat: Callable[[], Beat], *, is_heard: bool) -> bool:
        """Whether anyone listens. Unless someone did last time, that is asked before any text is sent."""
        if self._rests_until and time.monotonic() < self._rests_until:
            return False
        try:
            async with asyncio.timeout(TIMEOUT):
                is_heard = is_heard or bool((await self._redis.pubsub_numsub(channel.name))[0][1])
                is_heard = is_heard and bool(await self._redis.publish(channel.name, await channel.encode(beat())))
        except Exception as error:
            if self._rests_until is None:
                log.warning("Live text can't go through %s, and takes a slower way. %r", VARIABLE, error)
            self._rests_until = time.monotonic() + REST
            return False
        self._rests_until = None
        return is_heard

    async def close(self) -> None:
        await self._redis.aclose()


async def listen(url: str, channel: Channel) -> AsyncIterator[Beat | bool]:
    """Each beat, for ever. True comes when the subscription stands, and False when it has broken."""
    while True:
        try:
            redis = connect(url)
            subscription: Any = redis.pubsub()
            async with redis, subscription:
                await subscription.subscribe(channel.name)
                async for message in subscription.listen():
                    yield await channel.decode(message["data"]) if message["type"] == "message" else True
        except Exception:
            yield False
        await asyncio.sleep(REST)
