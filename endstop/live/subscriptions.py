"""Listening to Valkey. All the channels that one event loop listens to share a connection."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any

from endstop.live import valkey
from endstop.records.beat import Beat, Report

# What comes beyond this is dropped, which loses nothing: text is sent again, and a missing report is made up for.
MOST_UNREAD = 1_000

_Inbox = asyncio.Queue[bytes | bool]
_subscribers: dict[tuple[asyncio.AbstractEventLoop, str], "_Subscriber"] = {}


async def listen(url: str, channel: valkey.Channel) -> AsyncGenerator[Beat | Report | bool]:
    """Each message, for ever. True comes when the subscription stands, and False when it has broken."""
    key, inbox = (asyncio.get_running_loop(), url), _Inbox(MOST_UNREAD)
    subscriber = _subscribers[key] = _subscribers.get(key) or _Subscriber(url)
    subscriber.add(channel.name, inbox)
    try:
        while True:
            if isinstance(data := await inbox.get(), bool):
                yield data
                continue
            try:
                message = await channel.decode(data)
            except Exception:  # A codec may raise anything. What Temporal gives the watcher will say what is wrong.
                continue
            yield message
    finally:
        subscriber.remove(channel.name, inbox)
        if not subscriber.inboxes:
            _subscribers.pop(key).task.cancel()


class _Subscriber:
    def __init__(self, url: str) -> None:
        self.inboxes: dict[str, set[_Inbox]] = {}
        self._standing: set[str] = set()
        self._is_broken = False
        self._has_changed = asyncio.Event()
        self.task = asyncio.create_task(self._stay_connected(url))

    def add(self, name: str, inbox: _Inbox) -> None:
        self.inboxes.setdefault(name, set()).add(inbox)
        if self._is_broken or name in self._standing:
            inbox.put_nowait(not self._is_broken)
        self._has_changed.set()

    def remove(self, name: str, inbox: _Inbox) -> None:
        self.inboxes[name].remove(inbox)
        if not self.inboxes[name]:
            del self.inboxes[name]
            self._has_changed.set()

    async def _stay_connected(self, url: str) -> None:
        # A cancel is lost if it comes as a request ends or the connection fails, so nothing here relies on one.
        while self.inboxes:
            with suppress(Exception):
                redis = valkey.connect(url, retries=0)
                subscription: Any = redis.pubsub()
                async with redis, subscription, asyncio.TaskGroup() as group:
                    await subscription.connect()
                    if not self.inboxes:
                        return
                    group.create_task(self._keep_subscribed(subscription))
                    while True:
                        self._take(await subscription.get_message(timeout=None))
            self._is_broken = True
            self._standing.clear()
            for name in self.inboxes:
                self._tell(name, False)
            await asyncio.sleep(valkey.REST)

    async def _keep_subscribed(self, subscription: Any) -> None:
        subscribed: set[str] = set()
        self._has_changed.set()
        while not _was_cancelled():
            await self._has_changed.wait()
            self._has_changed.clear()
            before, subscribed = subscribed, set(self.inboxes)
            self._standing &= subscribed
            if new := subscribed - before:
                await subscription.subscribe(*new)
            if old := before - subscribed:
                await subscription.unsubscribe(*old)

    def _take(self, message: dict[str, Any] | None) -> None:
        if message and message["type"] == "message":
            self._tell(message["channel"].decode(), message["data"])
        elif message and message["type"] == "subscribe":
            self._is_broken = False
            self._standing.add(name := message["channel"].decode())
            self._tell(name, True)

    def _tell(self, name: str, data: bytes | bool) -> None:
        for inbox in self.inboxes.get(name, ()):
            if inbox.full():
                inbox.get_nowait()
            inbox.put_nowait(data)


def _was_cancelled() -> bool:
    task = asyncio.current_task()
    return bool(task and task.cancelling())
