"""Recovering a step that the server gave to this worker, but that never arrived.

A busy server may record that a worker took an activity, and then fail to deliver it. To the run that looks like a
worker that died in mid-call, and a tool call would end as `outcome_unknown` although it never began. Only the worker
that the history names can know better. So a workflow whose activity timed out with no heartbeat asks the workers in its
own process, and the one that was named, and never saw the step, hands it back.
"""

import asyncio
import logging
from contextlib import suppress

from temporalio.client import Client

from endstop.activities.temporal.rpc import GoneError, assigned_worker, send_claim
from endstop.live import board
from endstop.records.outcomes import HandedBack
from endstop.workflows import same_process
from endstop.workflows.claims import Claim
from endstop.workflows.same_process import SilentStep

log = logging.getLogger("endstop")


class UndeliveredSteps:
    """Use it on the worker's event loop.

    No other worker may ever have this `identity`, or one could hand back a step that the other has begun.
    With no identity, nothing is handed back.
    """

    def __init__(self, client: Client, identity: str | None) -> None:
        self._client, self._identity, self._loop = client, identity, asyncio.get_running_loop()
        # The steps that arrived and whose activity hasn't been completed, and those that were handed back from here.
        self._admitted: set[str] = set()
        self._checks: set[asyncio.Task[None]] = set()
        if identity:
            same_process.WORKERS.add(self)
            board.WORKERS.add(identity)

    def admit(self, step_id: str) -> bool:
        """True only the first time, so that a step is either begun or handed back, and never both."""
        is_new = step_id not in self._admitted
        self._admitted.add(step_id)
        return is_new

    def forget(self, step_id: str) -> None:
        self._admitted.discard(step_id)

    def look_for(self, step: SilentStep) -> None:
        """Any thread may call it."""
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._start_check, step)

    def close(self) -> None:
        same_process.WORKERS.discard(self)
        board.WORKERS.discard(self._identity or "")
        for task in self._checks:
            task.cancel()

    def _start_check(self, step: SilentStep) -> None:
        if step.id not in self._admitted:
            self._checks.add(task := asyncio.create_task(self._hand_back_if_ours(step)))
            task.add_done_callback(self._checks.discard)

    async def _hand_back_if_ours(self, step: SilentStep) -> None:
        with suppress(GoneError):
            if await assigned_worker(self._client, step) == self._identity and self.admit(step.id):
                log.info("The server never delivered a step of run %s, so it is sent again.", step.run_id)
                await send_claim(self._client, step.run_id, Claim(step_id=step.id, outcome=HandedBack()))
