"""All that awaits a person, across runs. A sub-agent's items are also its parent's, so only top-level runs are read."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from dataclasses import replace
from datetime import datetime
from typing import Any, Protocol

from temporalio.client import Client

from endstop.exceptions import RunNotFoundError
from endstop.records.result import Pending
from endstop.runs.finding import filters, listing
from endstop.runs.finding.summaries import ListedRun
from endstop.runs.handles.handle import RunHandle, decisions_awaiting_worker
from endstop.workflows.index import Awaited

# A paused run may await someone too.
STATES = ("needs_approval", "needs_input", "paused")
RUNS_AT_ONCE = 20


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


async def items(client: Runs, wanted: filters.Filter, encrypted: list[str] | None = None) -> AsyncIterator[InboxItem]:
    """The ids of runs whose items can't be read go into `encrypted`. With no such list, a warning is logged."""
    unread = [] if encrypted is None else encrypted
    async with aclosing(listing.find(client.temporal, replace(wanted, states=STATES, top_level=True))) as pages:
        async for found, _ in pages:
            unread += [each.run.id for each in found if not each.run.is_readable]
            readable = [each for each in found if each.run.is_readable]
            for start in range(0, len(readable), RUNS_AT_ONCE):
                batch = readable[start : start + RUNS_AT_ONCE]
                for of_one_run in await asyncio.gather(*(_items_of(client, each) for each in batch)):
                    for item in of_one_run:
                        yield item
    if unread and encrypted is None:
        listing.log.warning("Encrypted runs that may await a person: %d. Set ENDSTOP_CODEC to read them.", len(unread))


async def _items_of(client: Runs, listed: ListedRun) -> list[InboxItem]:
    run, handle = listed.run, client.get(listed.run.id)
    awaited = list(listed.entry.awaited or ())
    if listed.entry.awaited is None:  # They are large, or the run is of the first release.
        with suppress(RunNotFoundError):
            awaited = [Awaited(pending=pending, expires_at=pending.expires_at) for pending in await handle.pending()]
    given = await decisions_awaiting_worker(handle) if awaited else {}
    return [
        InboxItem(
            **{name: value for name, value in each.pending if name not in ("expires_at", "decision")},
            expires_at=each.expires_at,
            decision=given.get(each.pending.id),
            run_id=run.id,
            run_agent=run.agent,
            is_paused=run.state == "paused",
            labels=run.labels,
            asked_at=each.asked_at,
        )
        for each in awaited
    ]
