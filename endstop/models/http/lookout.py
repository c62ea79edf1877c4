"""Watching the sockets whose readers rest.

Waking the event loop for a chunk costs several times as much as taking the chunk. That is nothing for a few streams,
so the event loop watches those. Many are looked at together, at short intervals.
"""

import asyncio
import select
from collections.abc import Callable, Iterator
from contextlib import contextmanager

FEW = 4
# With more than a few, a reply's end is noticed at most this many seconds late.
LOOK_EVERY = 0.02


class Lookout:
    """Use it on one event loop."""

    def __init__(self) -> None:
        self._watched = 0
        self._poll = select.poll()
        self._polled: dict[int, Callable[[], None]] = {}
        self._is_due = False

    @contextmanager
    def watching(self, socket: int, look: Callable[[], None]) -> Iterator[None]:
        """Within this block, `look` is called whenever the socket can be read."""
        loop, is_one_of_few = asyncio.get_running_loop(), self._watched < FEW
        if is_one_of_few:
            loop.add_reader(socket, look)
        else:
            self._polled[socket] = look
            self._poll.register(socket, select.POLLIN)
            self._look_soon()
        self._watched += 1
        try:
            yield
        finally:
            self._watched -= 1
            if is_one_of_few:
                loop.remove_reader(socket)
            else:
                del self._polled[socket]
                self._poll.unregister(socket)

    def _look_soon(self) -> None:
        if self._polled and not self._is_due:
            self._is_due = True
            asyncio.get_running_loop().call_later(LOOK_EVERY, self._look)

    def _look(self) -> None:
        self._is_due = False
        self._look_soon()
        for socket, _ in self._poll.poll(0):
            self._polled[socket]()
