"""All that awaits a person, across runs. A sub-agent's items are also its parent's, so only top-level runs are read.

The listing lags, and knows nothing of a decision that awaits a worker. So each listed run is described too. That is
the larger cost of an inbox, and many are read every few seconds. So a run whose row has just proved to be up to date
isn't described again for a while, unless this process has sent it something.
"""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from contextlib import aclosing
from copy import deepcopy
from dataclasses import replace
from datetime import datetime
from typing import Any, Protocol

from temporalio.client import Client, WorkflowExecutionStatus

from endstop.exceptions import RunNotFoundError
from endstop.records.result import GivenDecision, Pending
from endstop.runs.finding import filters, in_temporal, listing, summaries
from endstop.runs.finding.summaries import ListedRun
from endstop.runs.handles import deciding
from endstop.runs.handles.handle import RunHandle, reader_of_run
from endstop.runs.handles.signalling import signalled_at
from endstop.runs.reading.cache import SizedCache
from endstop.workflows.index import Awaited

# A paused run may await someone too.
STATES = ("needs_approval", "needs_input", "paused")
RUNS_AT_ONCE = 20
# In seconds. With no worker up, a decision that another process sent shows this much later at most.
TRUSTED_FOR = 5.0

# When each execution's row was last found to be up to date.
_checked_at: SizedCache[float] = SizedCache(10_000)


class InboxItem(Pending):
    """A pending item, with the `run_id` at which to decide it, and that run's agent and labels.

    `is_paused` says that this run is paused. An approved call, its own or a sub-agent's, then waits for `resume`.
    `asked_at` and `expires_at` are None where they aren't known, or where the item never expires.
    """

    run_id: str
    run_agent: str
    is_paused: bool = False
    labels: dict[str, str]
    asked_at: datetime | None = None
    expires_at: datetime | None = None


class Runs(Protocol):
    temporal: Client

    def get(self, id: str) -> RunHandle[Any]: ...


def waiting_runs(client: Runs, wanted: filters.Filter) -> AsyncGenerator[list[ListedRun]]:
    return in_temporal.find(client.temporal, replace(wanted, states=STATES, top_level=True))


async def items(client: Runs, wanted: filters.Filter) -> AsyncIterator[InboxItem]:
    """A warning is logged if some runs' items can't be read."""
    unread: list[str] = []
    async with aclosing(waiting_runs(client, wanted)) as pages:
        async for found in pages:
            unread += [each.run.id for each in found if not each.run.is_readable]
            readable = [each for each in found if each.run.is_readable]
            for start in range(0, len(readable), RUNS_AT_ONCE):
                batch = readable[start : start + RUNS_AT_ONCE]
                for of_one_run in await asyncio.gather(*(items_of(client, each) for each in batch)):
                    for item in of_one_run:
                        yield item
    if unread:
        listing.log.warning("Encrypted runs that may await a person: %d. Set ENDSTOP_CODEC to read them.", len(unread))


def as_listed(listed: ListedRun) -> list[InboxItem]:
    """What a run's row says that it awaits, which may be out of date."""
    return _items(listed, listed.entry.awaited or (), {})


async def items_of(client: Runs, listed: ListedRun) -> list[InboxItem]:
    awaited, id, execution = listed.entry.awaited, listed.run.id, listed.execution.run_id
    began = time.monotonic()
    checked_at = _checked_at.get(execution) or -math.inf
    is_trusted = signalled_at(id) < began - TRUSTED_FOR < checked_at
    if awaited is not None and (is_trusted or not awaited):
        return as_listed(listed)
    reader = reader_of_run(client.get(id))
    try:
        at = await reader.describe(id)
        now = await summaries.read(at.description)
        # If the listed run has been deleted, another caller's may have its id by now.
        if not at.is_open or (now.run.agent, now.run.labels) != (listed.run.agent, listed.run.labels):
            return []
        if (awaited := now.entry.awaited) is None:  # They are large, or the run is of the first release.
            pending = await client.get(id).pending()
            awaited = tuple(Awaited(pending=each, expires_at=each.expires_at) for each in pending)
    except RunNotFoundError:
        return []
    given = await deciding.awaiting_worker(reader, at) if awaited else {}
    is_up_to_date = not given and (now.run, now.entry) == (listed.run, listed.entry)
    _checked_at.put(execution, began if is_up_to_date else -math.inf, size=1)
    return _items(now, awaited, given)


def _items(found: ListedRun, awaited: Sequence[Awaited], given: Mapping[str, GivenDecision | None]) -> list[InboxItem]:
    run = found.run
    return [
        InboxItem(
            **{name: value for name, value in each.pending if name not in ("arguments", "expires_at", "decision")},
            # Callers share a listing, and one may edit the arguments in order to approve them.
            arguments=deepcopy(each.pending.arguments),
            expires_at=each.expires_at,
            decision=given.get(each.pending.id),
            run_id=run.id,
            run_agent=run.agent,
            is_paused=run.state == "paused" or found.execution.status == WorkflowExecutionStatus.PAUSED,
            labels=run.labels,
            asked_at=each.asked_at,
        )
        for each in awaited
        if given.get(each.pending.id, True)
    ]
