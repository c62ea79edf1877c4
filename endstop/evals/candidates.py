"""The runs and turns that have ended, the latest first: from the database, or else from what Temporal still lists."""

import logging
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from datetime import datetime
from typing import NamedTuple

from endstop.client import Client, reader_of
from endstop.exceptions import RunNotFoundError
from endstop.records.events import TurnEnded
from endstop.runs.finding.filters import Filter
from endstop.runs.finding.summaries import RunSummary
from endstop.runs.reading.reader import Reader, ReplayError

log = logging.getLogger("endstop")


class Candidate(NamedTuple):
    """`message_id` is None for a run. For a turn, it is that of any message which the turn answered."""

    ended_at: datetime
    run_id: str
    message_id: str | None


async def latest(client: Client, wanted: Filter) -> AsyncGenerator[Candidate]:
    """`wanted` has one agent at most, and its times are those of the end."""
    agent, since, until = next(iter(wanted.agents or ()), None), wanted.since, wanted.until
    if database := reader_of(client).database:
        from endstop.runs.finding.endings import endings

        async for each in endings(database, agent=agent, labels=wanted.labels, since=since, until=until):
            yield Candidate(each.ended_at, each.run_id, each.message_id)
        return
    async with aclosing(_by_end(reader_of(client), client.list(agent=agent, labels=wanted.labels), since)) as listed:
        async for found in listed:
            if (not since or since <= found.ended_at) and (not until or found.ended_at < until):
                yield found


async def _by_end(reader: Reader, runs: AsyncIterator[RunSummary], since: datetime | None) -> AsyncGenerator[Candidate]:
    """The open runs are listed first, and then the latest to end. So a turn waits until its time comes up."""
    waiting: list[Candidate] = []
    async for run in runs:
        while waiting and run.ended_at and waiting[-1].ended_at >= run.ended_at:
            yield waiting.pop()
        if run.ended_at and since and run.ended_at < since:
            break
        waiting += await _of(reader, run)
        waiting.sort(key=lambda each: each.ended_at)
    while waiting:
        yield waiting.pop()


async def _of(reader: Reader, run: RunSummary) -> list[Candidate]:
    if run.kind != "conversation":
        is_own = run.kind == "run" and not (run.parent_id or run.is_rehearsal)
        return [Candidate(run.ended_at, run.id, None)] if run.ended_at and is_own else []
    try:
        ends = [event async for event in reader.journal(run.id) if isinstance(event, TurnEnded)]
    except RunNotFoundError:
        return []
    except ReplayError as error:
        log.warning("Conversation %r is left out of the cases. %s", run.id, error)
        return []
    return [Candidate(event.time, run.id, event.ids[0]) for event in ends if event.ids]
