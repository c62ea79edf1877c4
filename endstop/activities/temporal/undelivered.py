"""A busy server may record that a worker took a step, and fail to deliver it. Only that worker can say so."""

import asyncio
import logging
from contextlib import suppress

from temporalio.client import Client

from endstop.activities.temporal.rpc import GoneError, claim, taker
from endstop.live import board
from endstop.records.outcomes import HandedBack
from endstop.workflows import claims

log = logging.getLogger("endstop")


class Strays:
    """Use it on the worker's event loop. No other worker may ever have this `identity`."""

    def __init__(self, client: Client, identity: str | None) -> None:
        self._client, self._identity, self._loop = client, identity, asyncio.get_running_loop()
        # Steps that arrived and whose activity hasn't been completed, and those that were handed back from here.
        self._answered_for: set[str] = set()
        self._looking: set[asyncio.Task[None]] = set()
        if identity:
            claims.WORKERS.add(self)
            board.WORKERS.add(identity)

    def admit(self, step_id: str) -> bool:
        """Whether a step that has arrived may begin."""
        is_new = step_id not in self._answered_for
        self._answered_for.add(step_id)
        return is_new

    def forget(self, step_id: str) -> None:
        self._answered_for.discard(step_id)

    def look_for(self, step: claims.Unheard) -> None:
        """Any thread may call it."""
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._begin, step)

    def close(self) -> None:
        claims.WORKERS.discard(self)
        board.WORKERS.discard(self._identity or "")
        for task in self._looking:
            task.cancel()

    def _begin(self, step: claims.Unheard) -> None:
        if step.id not in self._answered_for:
            self._looking.add(task := asyncio.create_task(self._hand_back(step)))
            task.add_done_callback(self._looking.discard)

    async def _hand_back(self, step: claims.Unheard) -> None:
        with suppress(GoneError):
            if await taker(self._client, step) == self._identity and self.admit(step.id):
                log.info("The server never delivered a step of run %s, so it is sent again.", step.run_id)
                await claim(self._client, step.run_id, claims.Claim(step_id=step.id, outcome=HandedBack()))
