"""Rows for an archive, and ways to list them."""

import itertools
from datetime import UTC, datetime, timedelta

from endstop.client import reader_of
from endstop.database import tables
from endstop.runs.finding import paging
from endstop.runs.finding.filters import Filter

LONG_AGO = datetime(2020, 1, 1, tzinfo=UTC)
FAILURE = "llm_permanent_error"
ACME = {"tenant": "acme"}


def at(minute):
    return LONG_AGO + timedelta(minutes=minute)


async def put(client, id, minute, *, ending="success", turns=(), labels=ACME, **more):
    """A run that ended in this minute, or with None is open. A turn is its messages' ids, its ending and its minute."""
    ended_at, uid = None if minute is None else at(minute), f"uid-{id}"
    run = {"uid": uid, "id": id, "execution": uid, "history_length": 1, "agent": "shop", "is_rehearsal": False}
    run |= {"kind": "conversation" if turns else "run", "labels": labels, "ending": ended_at and ending}
    run |= {"started_at": at((minute or 0) - 1), "ended_at": ended_at} | more

    def write(connection):
        connection.execute(tables.runs.insert(), run)
        for name, value in labels.items() if ended_at else ():
            connection.execute(tables.labels.insert(), {"uid": uid, "name": name, "value": value, "ended_at": ended_at})
        for number, (messages, its_ending, its_minute) in enumerate(turns):
            events = 1 if messages == ["withdrawn"] else 5
            turn = {"uid": uid, "after": 10 * number, "through": 10 * number + events, "ending": its_ending}
            rows = [turn | {"message_id": each, "ended_at": at(its_minute)} for each in messages]
            connection.execute(tables.turns.insert(), rows)

    await reader_of(client).database.write(write)


async def swept(client, through):
    def write(connection):
        connection.execute(tables.sweeps.delete())
        for name in (tables.CLOSED_SWEEP, tables.SECOND_CLOSED_SWEEP):
            connection.execute(tables.sweeps.insert(), {"name": name, "through": through, "due_at": through})

    await reader_of(client).database.write(write)


async def listed(client, **filters):
    return [run.id async for run in client.list(**filters)]


async def paged(client, limit, between=None, **filters):
    found, cursor = [], None
    for number in itertools.count():
        runs, cursor = await paging.page(reader_of(client), Filter(**filters), limit, cursor)
        found += [run.id for run in runs]
        if not cursor:
            break
        assert len(runs) == limit
        if between:
            await between(number)
    return found
