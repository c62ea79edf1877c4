"""A long conversation that is open and idle, read with no worker up: from its histories, and from the archive."""

import asyncio
from collections import deque

import sqlalchemy as sql

from benchmarks.archive import agents, reader
from benchmarks.support.process import BenchmarkError
from benchmarks.support.report import figure, progress, table
from benchmarks.support.rig import Rig
from endstop import Client
from endstop.database import tables, urls
from endstop.records.signals import ChatMessage
from endstop.runs.handles.signalling import checked_signal
from endstop.workflows.wire import pack
from tests.support.databases import eventually, rows
from tests.support.postgres import Postgres
from tests.support.provider import Provider

QUEUE, TARGET, LAST_PAGE, QUEUED = "archive", 30, 50, 100
READS = {"effects": "its effects", "events": f"its last {LAST_PAGE} events"}


async def measure(rig: Rig, postgres: Postgres, turns: int) -> str:
    client = Client(rig.temporal, task_queue=QUEUE, database=(url := postgres.new_database()))
    with Provider(respond=agents.model) as provider:
        provider.requests = deque(maxlen=0)  # type: ignore[assignment]  # They would fill the memory.
        rig.env |= provider.env | {urls.VARIABLE: url}
        worker = await rig.worker(QUEUE, agents.__name__)
        await _talk(client, "short", 1)
        await _talk(client, "long", turns)
        cursor = (await client.get("long").status()).cursor
        await _until_archived(client)
        await worker.end()
    arguments = "long", str(max(0, cursor - LAST_PAGE)), "short"
    archive = (await rig.spawn(reader.__name__, *arguments)).greeting
    del rig.env[urls.VARIABLE]
    history = (await rig.spawn(reader.__name__, *arguments)).greeting
    if archive["effects"]["count"] != turns or any(
        archive[read]["digest"] != history[read]["digest"] for read in READS
    ):
        raise BenchmarkError("The archive doesn't read as the histories do.")
    lines = []
    for read, what in (READS | {"first": "before those, a new process's first read, of one turn"}).items():
        for measure, label in (("seconds", what), ("cpu", "  of that, the reader's CPU")):
            slow, quick = history[read][measure], archive[read][measure]
            verdict = "" if measure == "cpu" or read not in READS else "met" if slow >= TARGET * quick else "MISSED"
            lines.append((label, figure(1000 * slow), figure(1000 * quick), figure(slow / quick), verdict))
    head = (f"ms for {turns:,} turns and {cursor:,} events", "no database", "archive", "ratio", f"at least {TARGET}")
    return table(head, lines)


async def _talk(client: Client, id: str, turns: int) -> None:
    """Most messages are queued by a bare signal, since waiting for each one's verdict would only take time."""
    chat, handle = client.conversation(id, agents.BOOKER.name), client.temporal.get_workflow_handle(id)
    for number in range(1, turns + 1):
        if number in (1, turns) or number % QUEUED == 0:
            if error := (await (await chat.send("Book one.", id=str(number))).result()).error:
                raise BenchmarkError(f"Turn {number} failed: {error.message}")
            progress(f"{number:,} turns")
        else:
            await handle.signal(ChatMessage.name, pack(checked_signal(ChatMessage, id=str(number), input="Book one.")))


async def _until_archived(client: Client) -> None:
    kept, sweeps = tables.executions.c, tables.sweeps.c

    async def is_whole(id: str) -> bool:
        at = await client.temporal.get_workflow_handle(id).describe()
        return bool(
            await rows(client, sql.select(kept.id).where(kept.id == at.run_id, kept.whole_at == at.history_length))
        )

    async def has_caught_up() -> bool:
        swept = sql.select(sweeps.name).where(sweeps.name == tables.CLOSED_SWEEP, sweeps.through.is_not(None))
        return all(await asyncio.gather(is_whole("short"), is_whole("long"), rows(client, swept)))

    await eventually(has_caught_up)
