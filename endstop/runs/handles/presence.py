"""Whether a worker serves a run's task queue. The server lists a dead one for minutes, so a doubt is put to a query."""

import asyncio
import time
from contextlib import suppress
from datetime import timedelta
from functools import partial

from temporalio.client import WorkflowExecutionStatus
from temporalio.service import RPCError

from endstop.exceptions import EndstopError
from endstop.records.result import RunStatus
from endstop.runs.reading import sharing
from endstop.runs.reading.cache import SizedCache
from endstop.runs.reading.executions import Execution
from endstop.runs.reading.reader import Reader
from endstop.runs.starting.plain_text import STALE, pollers

# In seconds. It is longer than the server waits for a run's last worker before it offers a query to the others.
PATIENCE = 3.5
# However many ask about a task queue, it is looked at once in so many seconds.
TRUSTED_FOR = 3.0
MOST_QUEUES = 1_000

_answers: SizedCache[tuple[float, bool]] = SizedCache(MOST_QUEUES)


async def has_worker(reader: Reader, at: Execution) -> bool:
    """False only if it is known that none is there. A run that has ended needs none, and gets True."""
    if at.description.status != WorkflowExecutionStatus.RUNNING:
        return True
    key = (reader.token, "presence", at.description.task_queue)
    until, answer = _answers.get(key) or (0.0, True)
    if time.monotonic() >= until:
        answer = await sharing.share(key, partial(_look, reader, at), since=sharing.ANY_TIME)
        _answers.put(key, (time.monotonic() + TRUSTED_FOR, answer), size=1)
    return answer


async def _look(reader: Reader, at: Execution) -> bool:
    age = await _since_last_poll(reader, at)
    if age is not None and not timedelta(seconds=TRUSTED_FOR) < age < STALE:
        return age < STALE
    with suppress(TimeoutError):
        async with asyncio.timeout(PATIENCE):
            with suppress(EndstopError):  # A fault of this one run says nothing against the queue's workers.
                await reader.query(at.run_id, RunStatus, "status")
        return True
    # A worker that is slow to answer, as when it has to replay a long run, polled again when it took the query.
    age = await _since_last_poll(reader, at)
    return age is not None and age < timedelta(seconds=PATIENCE)


async def _since_last_poll(reader: Reader, at: Execution) -> timedelta | None:
    """None if the server won't say."""
    try:
        ages = await pollers(reader.client, at.description.task_queue, within=timedelta(seconds=PATIENCE))
    except RPCError:
        return None
    return min(ages.values(), default=STALE)
