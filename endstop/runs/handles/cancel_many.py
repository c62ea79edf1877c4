"""Cancelling the runs that have some labels."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress

from endstop.exceptions import ConfigError, ControlError, RunNotFoundError
from endstop.records import signals
from endstop.runs.finding import filters, in_temporal, summaries
from endstop.runs.handles.signalling import send_signal
from endstop.runs.reading.reader import Reader

AT_ONCE = 20
BUSY = ("running", "paused", "needs_approval", "needs_input", "waiting")


async def cancel(reader: Reader, labels: Mapping[str, str]) -> list[str]:
    """Cancel the top-level runs that have these labels, and return their ids.

    Each of them cancels its own sub-agents. An undo is left to finish, since stopping it would leave effects standing.
    """
    wanted = filters.Filter(labels=labels, states=(*BUSY, "idle"), top_level=True)
    if not labels:
        raise ConfigError("Give at least one label. No labels would mean every run.")
    pages = in_temporal.find(reader.client, wanted)
    runs = {each.run.id: each.run async for found in pages for each in found}
    ids = list(runs)

    async def was_open(id: str) -> bool:
        with suppress(ControlError, RunNotFoundError):
            if runs[id].state == "idle" and await _is_idle(reader, id):
                return False
            await send_signal(reader, id, signals.Cancel(all_turns=runs[id].kind == "conversation"))
            return True
        return False

    cancelled = []
    for at in range(0, len(ids), AT_ONCE):
        some = ids[at : at + AT_ONCE]
        cancelled += [id for id, took in zip(some, await asyncio.gather(*map(was_open, some)), strict=True) if took]
    return cancelled


async def _is_idle(reader: Reader, id: str) -> bool:
    """A conversation is still listed as idle for the first seconds of a turn, or while its message awaits a worker."""
    described = (await reader.describe(id)).description
    has_task = described.raw_description.HasField("pending_workflow_task")
    return not has_task and (await summaries.summarise(described)).state == "idle"
