"""Noticing a worker that takes no tasks. The SDK reports no fault then, and from outside the worker looks idle.

The watchdog knows no causes. It looks for the symptoms that they all share, and a symptom counts once it has lasted:

- The worker's event loop runs nothing.
- The worker has no poll open, though it has room. An idle worker has one, and a full worker has no room.
- It has taken workflow tasks and gets nowhere with them. Steps may run for hours, but a workflow task takes a moment.
- Its polls are never answered. The server answers each within a minute, with a task or without.

It runs in a thread of its own. It counts its looks and not the seconds, so a process that was frozen raises no alarm.
"""

import asyncio
import logging
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Callable
from datetime import timedelta

from temporalio.api.enums.v1 import TaskQueueType
from temporalio.service import RPCError
from temporalio.worker import Worker

from endstop.activities.temporal.capacity import Slots
from endstop.runs.starting.plain_text import STALE, pollers

log = logging.getLogger("endstop.worker")

THREAD = "endstop-watchdog"
LOOK_EVERY = 2.0
# A symptom must show in this many looks in a row.
PATIENCE = 15
# No poll lasts for this many looks, unless the SDK is sending it again and again.
LONGEST_POLL = 45
ASK_TIMEOUT = timedelta(seconds=5)


class _Polling:
    """The symptoms of one kind of task. Call `look` at even intervals."""

    def __init__(self, tasks: str, kind: TaskQueueType.ValueType, slots: Slots) -> None:
        self.tasks, self.kind, self._slots = tasks, kind, slots
        self._before = self.counts = slots.counts()
        self._looks_at_same_polls = 0

    def look(self) -> None:
        self._before, self.counts = self.counts, self._slots.counts()
        is_same = self.counts.polls == self._before.polls and not self.has_finished_one
        self._looks_at_same_polls = self._looks_at_same_polls + 1 if is_same else 0

    @property
    def has_finished_one(self) -> bool:
        return self.counts.finished != self._before.finished

    @property
    def has_taken_one(self) -> bool:
        return self.counts.taken != self._before.taken

    @property
    def has_stopped(self) -> bool:
        return bool(self._looks_at_same_polls) and not (self.counts.open_polls or self.counts.is_resting)

    @property
    def has_an_old_poll(self) -> bool:
        return bool(self.counts.open_polls) and self._looks_at_same_polls > LONGEST_POLL


class Watchdog:
    """Build it on the worker's event loop, and await `run` on another.

    `activations` gives a number that grows whenever a workflow has been run, also within one long workflow task.
    """

    def __init__(
        self, worker: Worker, workflow_slots: Slots, step_slots: Slots, activations: Callable[[], int]
    ) -> None:
        # Why the worker takes no tasks, if that is so.
        self.reason: str | None = None
        self._worker, self._activations = worker, activations
        self._loop, self._thread_id = asyncio.get_running_loop(), threading.get_ident()
        self._workflows = _Polling("workflow tasks", TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW, workflow_slots)
        self._steps = _Polling("steps", TaskQueueType.TASK_QUEUE_TYPE_ACTIVITY, step_slots)
        self._last_activations = activations()
        self._loop_has_run = threading.Event()
        self._loop_has_run.set()
        self._has_untouched_tasks = False
        self._looks = Counter[str]()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(LOOK_EVERY)
            await self.look()

    async def look(self) -> None:
        try:
            symptoms = await self._symptoms()
        except RPCError:
            return  # The server is away or throttled, which would explain any symptom. So this look doesn't count.
        self._looks = Counter({name: self._looks[name] + 1 for name in symptoms})
        reason = next((text for name, text in symptoms.items() if self._looks[name] >= PATIENCE), None)
        before, self.reason = self.reason, reason  # This comes first, since a log that nobody reads may be the cause.
        if reason and not before:
            log.error("This worker takes no tasks, and should be restarted if that lasts. %s", reason)
        elif before and not reason:
            log.warning("This worker takes tasks again.")

    async def _symptoms(self) -> dict[str, str]:
        """What is amiss at this moment, by name. It asks the server only if something is."""
        if not self._loop_has_run.is_set():
            return {"loop": f"Its event loop is blocked, in {self._where_the_loop_is()}."}
        self._loop_has_run.clear()
        self._loop.call_soon_threadsafe(self._loop_has_run.set)
        if symptoms := self._symptoms_in_slots():
            await self._server_sees_polls(self._workflows)  # Only to learn that the server is there.
        for each in (self._workflows, self._steps):
            # A proxy that cuts long polls short makes them look old too, so the server has the last word.
            if each.has_an_old_poll and not await self._server_sees_polls(each):
                symptoms[f"old poll for {each.tasks}"] = f"Its polls for {each.tasks} don't reach the server."
        return symptoms

    def _symptoms_in_slots(self) -> dict[str, str]:
        workflows, steps, symptoms = self._workflows, self._steps, {}
        workflows.look()
        steps.look()
        before, self._last_activations = self._last_activations, self._activations()
        makes_progress = workflows.has_finished_one or before != self._last_activations
        held = workflows.counts.taken - workflows.counts.finished
        self._has_untouched_tasks = not makes_progress and (self._has_untouched_tasks or workflows.has_taken_one)
        if workflows.has_stopped and not makes_progress:
            symptoms["workflow polls"] = f"It has stopped polling for workflow tasks, with {held} of them unfinished."
        if self._has_untouched_tasks:
            symptoms["workflow tasks"] = f"It finishes none of the workflow tasks that it takes, and holds {held}."
        if steps.has_stopped and not steps.counts.is_full:
            symptoms["step polls"] = "It has stopped polling for steps, though it has room for more."
        return symptoms

    async def _server_sees_polls(self, polling: _Polling) -> bool:
        identity = self._worker.config(active_config=True)["identity"]
        ages = await pollers(self._worker.client, self._worker.task_queue, polling.kind, within=ASK_TIMEOUT)
        return identity in ages and ages[identity] < STALE

    def _where_the_loop_is(self) -> str:
        frame = sys._current_frames().get(self._thread_id)  # noqa: SLF001  # It is documented, despite its name.
        calls = traceback.extract_stack(frame, limit=8) if frame else []
        return ", called from ".join(f"{call.name} ({call.filename}:{call.lineno})" for call in reversed(calls))
