"""Cancelling the runs that have some labels."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress

from endstop.exceptions import ConfigError, ControlError, RunNotFoundError
from endstop.records import signals
from endstop.runs.finding import filters, in_temporal
from endstop.runs.handles.signalling import send_signal
from endstop.runs.reading.reader import Reader

AT_ONCE = 20
BUSY = ("running", "paused", "needs_approval", "needs_input", "waiting")


async def cancel(reader: Reader, labels: Mapping[str, str]) -> list[str]:
    """Cancel the top-level runs that have these labels, and return their ids.

    Each of them cancels its own sub-agents. An undo is left to finish, since stopping it would leave effects standing.
    """
    wanted = filters.Filter(labels=labels, states=BUSY, top_level=True)
    if not labels:
        raise ConfigError("Give at least one label. No labels would mean every run.")
    pages = in_temporal.find(reader.client, wanted)
    kinds = {each.run.id: each.run.kind async for found in pages for each in found}
    ids = list(kinds)

    async def was_open(id: str) -> bool:
        with suppress(ControlError, RunNotFoundError):
            await send_signal(reader, id, signals.Cancel(all_turns=kinds[id] == "conversation"))
            return True
        return False

    cancelled = []
    for at in range(0, len(ids), AT_ONCE):
        some = ids[at : at + AT_ONCE]
        cancelled += [id for id, took in zip(some, await asyncio.gather(*map(was_open, some)), strict=True) if took]
    return cancelled
