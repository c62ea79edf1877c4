"""Live text and reports through Valkey or Redis, on a channel for each execution. Nothing is stored there."""

import asyncio
import importlib.util
import logging
import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from cachetools import LRUCache
from temporalio.api.common.v1 import Payload
from temporalio.client import Client
from temporalio.converter import PayloadCodec, WorkflowSerializationContext

from endstop.exceptions import ConfigError, how_to_install
from endstop.records.beat import Beat, Report

if TYPE_CHECKING:
    from redis.asyncio import Redis

log = logging.getLogger("endstop")

VARIABLE = "ENDSTOP_STREAM_URL"
TIMEOUT = 2.0
# After a failure, how long it is left alone.
REST = 2.0
# How often one request asks whether any of the running steps has got a listener.
LOOK_EVERY = 0.2
MOST_HEARD = 10_000
REPORT = b'{"task":'


def configured_url() -> str | None:
    """Raises `ConfigError` if it is set and can't be used. The message never shows it, as it may hold a password."""
    if not (url := os.environ.get(VARIABLE, "").strip()):
        return None
    if not importlib.util.find_spec("redis"):
        raise ConfigError(f"{VARIABLE} needs more packages. {how_to_install('stream')}")
    url = url.replace("valkey", "redis", 1) if url.startswith("valkey") else url
    if urlsplit(url).scheme not in ("redis", "rediss", "unix"):
        raise ConfigError(f"{VARIABLE} must be an address such as redis://localhost:6379, or rediss:// for TLS.")
    return url


def connect(url: str, *, retries: int = 1) -> "Redis":
    from redis.asyncio import Redis
    from redis.asyncio.retry import Retry
    from redis.backoff import NoBackoff

    client: Redis = Redis.from_url(
        url, socket_connect_timeout=TIMEOUT, socket_keepalive=True, retry=Retry(NoBackoff(), retries)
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
    """Its messages pass through the client's payload codec."""

    def __init__(self, client: Client, run_id: str, execution: str) -> None:
        self.name, self._client, self._run_id = f"endstop:text:{execution}", client, run_id

    @cached_property
    def codec(self) -> PayloadCodec | None:
        converter = self._client.data_converter
        context = WorkflowSerializationContext(namespace=self._client.namespace, workflow_id=self._run_id)
        return converter.with_context(context).payload_codec if converter.payload_codec else None

    async def encode(self, message: Beat | Report) -> bytes:
        data = message.model_dump_json(exclude_defaults=True).encode()
        payload = Payload(metadata={"encoding": b"json/plain"}, data=data)
        if self.codec:
            [payload] = await self.codec.encode([payload])
        return payload.SerializeToString()

    async def decode(self, data: bytes) -> Beat | Report:
        payload = Payload.FromString(data)
        if self.codec:
            [payload] = await self.codec.decode([payload])
        return (Report if payload.data.startswith(REPORT) else Beat).model_validate_json(payload.data)


_Unsent = list[tuple[Channel, Callable[[], Beat | Report]]]


class Publisher:
    """A worker's connection, for its event loop. Messages go in order, and those that come together in one request.

    A failure is logged once, and only means that nobody listens.
    """

    def __init__(self, url: str) -> None:
        self._redis = connect(url)
        self._rests_until: float | None = None
        self._heard = LRUCache[str, bool](MOST_HEARD)
        self._waiting_for_listeners: dict[Callable[[], object], str] = {}
        self._unsent: _Unsent = []
        self._sent, self._has_work = asyncio.Event(), asyncio.Event()
        self._look: asyncio.TimerHandle | None = None
        self._is_look_due = False
        self._task: asyncio.Task[None] | None = None
        self._is_closed = False

    def is_heard(self, channel: Channel) -> bool:
        return channel.name in self._heard

    def send(self, channel: Channel, message: Callable[[], Beat | Report]) -> None:
        """Unless someone listened last time, that is asked first. `message` is called only if someone does."""
        self._unsent.append((channel, message))
        self._wake()

    async def flush(self) -> None:
        """Wait until Valkey has taken what was just given to `send`, or that has failed."""
        if self._unsent:
            await self._sent.wait()

    @contextmanager
    def looking_for_listeners(self, channel: Channel, on_found: Callable[[], object]) -> Iterator[None]:
        """Within the block, call `on_found` whenever the channel goes from no listener to some."""
        self._waiting_for_listeners[on_found] = channel.name
        self._look_later()
        try:
            yield
        finally:
            del self._waiting_for_listeners[on_found]

    async def close(self) -> None:
        """A run's last report may still be on its way."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self.flush(), TIMEOUT)
        self._is_closed = True
        if self._task:
            self._task.cancel()
        await self._redis.aclose()

    def _wake(self) -> None:
        if not (self._task or self._is_closed):
            self._task = asyncio.create_task(self._keep_sending())
        self._has_work.set()

    def _look_later(self) -> None:
        def look() -> None:
            self._look = None
            if self._waiting_for_listeners:
                self._is_look_due = True
                self._wake()
                self._look_later()

        self._look = self._look or asyncio.get_running_loop().call_later(LOOK_EVERY, look)

    async def _keep_sending(self) -> None:
        while not self._is_closed:
            await self._has_work.wait()
            self._has_work.clear()
            unsent, sent, self._unsent, self._sent = self._unsent, self._sent, [], asyncio.Event()
            try:
                if time.monotonic() >= (self._rests_until or 0):
                    async with asyncio.timeout(TIMEOUT):
                        await self._find_listeners(unsent)
                        await self._publish([each for each in unsent if self.is_heard(each[0])])
            except Exception as error:
                if self._rests_until is None:
                    log.warning("Live text can't go through %s, and takes a slower way. %r", VARIABLE, error)
                self._rests_until = time.monotonic() + REST
                self._heard.clear()
            finally:
                sent.set()

    async def _find_listeners(self, unsent: _Unsent) -> None:
        names = {channel.name for channel, _ in unsent}
        if self._is_look_due:
            self._is_look_due = False
            names.update(self._waiting_for_listeners.values())
        if not (unknown := [name for name in names if name not in self._heard]):
            return
        counts = await self._redis.pubsub_numsub(*unknown)
        self._rests_until = None
        if found := {name: True for name, (_, count) in zip(unknown, counts, strict=True) if count}:
            self._heard.update(found)
            for on_found, name in list(self._waiting_for_listeners.items()):
                if name in found:
                    on_found()

    async def _publish(self, unsent: _Unsent) -> None:
        if not unsent:
            return
        if unsent[0][0].codec:  # It may ask a service for each.
            encoded = await asyncio.gather(*(channel.encode(message()) for channel, message in unsent))
        else:
            encoded = [await channel.encode(message()) for channel, message in unsent]
        pipeline = self._redis.pipeline(transaction=False)
        for (channel, _), data in zip(unsent, encoded, strict=True):
            pipeline.publish(channel.name, data)
        for (channel, _), count in zip(unsent, await pipeline.execute(), strict=True):
            if not count:
                self._heard.pop(channel.name, None)
