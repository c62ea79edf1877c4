"""Sending listings and counts to a server that allows only a few a second.

A namespace gets ten a second by default, for all its clients together. Temporal's client answers a refusal by waiting
a second or more, and then longer, so the unlucky wait while the allowance goes unused. Here a refused request joins a
queue, from which one is sent every tenth of a second, and askers take turns. With no refusal there is no queue, so a
server that allows more is used in full.
"""

import asyncio
import math
import random
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar
from weakref import WeakKeyDictionary

from temporalio.client import Client
from temporalio.service import RPCError

from endstop.exceptions import ServerError
from endstop.runs.reading.askers import ASKER
from endstop.runs.reading.patience import PATIENCE, THROTTLED, has_status, impatient

T = TypeVar("T")
Askers = Callable[[], Iterable[str]]

GAP = 0.1
# For this many seconds after a refusal, listings are taken to be scarce.
SCARCE_FOR = 60.0


class _Queue:
    """The requests of one client that wait to be sent. That of the asker who is least ahead of the others goes first.

    A turn puts its asker one ahead. Those who share a request share that cost, so it goes before one asker's flood.
    """

    def __init__(self) -> None:
        self.refused_at = -math.inf
        self._waiting: dict[asyncio.Future[None], Askers] = {}
        self._ahead: dict[str, float] = {}
        self.is_moving = False

    async def turn(self, askers: Askers) -> None:
        loop = asyncio.get_running_loop()
        self._waiting[ticket := loop.create_future()] = askers
        if not self.is_moving:
            self.is_moving = True
            loop.call_later(GAP, self._serve_next)
        try:
            await ticket
        finally:
            del self._waiting[ticket]

    def _serve_next(self) -> None:
        if tickets := [ticket for ticket in self._waiting if not ticket.done()]:
            first = min(tickets, key=self._place)
            least, askers = self._place(first), set(self._waiting[first]())
            self._ahead = {asker: lead - least for asker, lead in self._ahead.items() if lead > least}
            for asker in askers:
                self._ahead[asker] = self._ahead.get(asker, 0) + 1 / len(askers)
            first.set_result(None)
        if len(tickets) > 1:
            asyncio.get_running_loop().call_later(GAP, self._serve_next)
        else:
            self.is_moving, self._ahead = False, {}

    def _place(self, ticket: asyncio.Future[None]) -> float:
        return min((self._ahead.get(asker, 0) for asker in self._waiting[ticket]()), default=0)


_queues: WeakKeyDictionary[Client, WeakKeyDictionary[asyncio.AbstractEventLoop, _Queue]] = WeakKeyDictionary()


async def in_turn(
    client: Client, request: Callable[[Client], Awaitable[T]], askers: Askers | None = None, *, is_bulk: bool = False
) -> T:
    """Call `request` until the server takes it. It must send one listing or count, through the client that it is given.

    Args:
        askers: Gives those for whom the request is made, if they are more than the current one.
        is_bulk: Whether it is one of very many. After a refusal it stands back, so that other processes get their turn.
    """
    queue, asker = _queue_of(client), ASKER.get()
    give_up_at, must_wait = time.monotonic() + PATIENCE, queue.is_moving
    while True:
        if must_wait:
            try:
                await asyncio.wait_for(queue.turn(askers or (lambda: [asker])), give_up_at - time.monotonic())
            except TimeoutError:
                raise ServerError(
                    f"The Temporal server has had no room for this listing for {PATIENCE:g} seconds. "
                    "List less often, or raise its frontend.namespaceRPS.visibility."
                ) from None
        try:
            return await request(impatient(client))
        except RPCError as error:
            if not has_status(error, THROTTLED):
                raise
        queue.refused_at, must_wait = time.monotonic(), True
        if is_bulk:
            await asyncio.sleep(random.uniform(0.5, 1))


def are_scarce(client: Client) -> bool:
    """Whether the server has lately refused this client a listing."""
    return time.monotonic() < _queue_of(client).refused_at + SCARCE_FOR


def _queue_of(client: Client) -> _Queue:
    return _queues.setdefault(client, WeakKeyDictionary()).setdefault(asyncio.get_running_loop(), _Queue())
