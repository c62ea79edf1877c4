"""One AG-UI run: following a conversation until its turn has ended, or until it needs a person."""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterable
from datetime import datetime

from ag_ui import core as ui

from endstop.api.ag_ui.intake import Plan
from endstop.api.ag_ui.translation import Translation
from endstop.api.streams import closed, frame
from endstop.client import Client, reader_of
from endstop.records.events import Event, SignalRefused, TurnEnded
from endstop.runs.finding import summaries

# How long an interrupt waits for the calls that are still at work, since they may ask too.
GATHER = 1.0


def encode(events: Iterable[ui.BaseEvent]) -> str:
    return "".join(frame(event.model_dump_json(by_alias=True)) for event in events)


async def frames(client: Client, plan: Plan, translation: Translation) -> AsyncGenerator[str, None]:
    yield encode(translation.start(plan.refused))
    unended = {turn.message_id for turn in plan.turns}
    # An item that is open at some point of the journal may have been decided by its `head`.
    head = (await plan.run.status()).cursor
    ask_at: float | None = None
    async with closed(plan.run.events(plan.after)) as events:
        coming = asyncio.ensure_future(anext(events, None))
        try:
            while True:
                if not translation.to_ask or plan.unchecked:
                    ask_at = None
                elif translation.cursor >= head:
                    ask_at = ask_at or time.monotonic() + GATHER
                    patience = ask_at - time.monotonic() if translation.is_busy else 0
                    is_time = patience <= 0 or not (await asyncio.wait([coming], timeout=patience))[0]
                    if is_time and (head := (await plan.run.status()).cursor) <= translation.cursor:
                        yield encode(translation.interrupt(plan.refusals, await _expiries(client, plan.run.id)))
                        return
                if not (event := await coming):  # The conversation was ended from outside.
                    yield encode(translation.end(await plan.turns[-1].result()))
                    return
                yield encode(translation.take(event))
                _note_verdict(plan, translation, event)
                if isinstance(event, TurnEnded) and not (unended := unended - set(event.ids)):
                    yield encode(translation.end(event.result))
                    return
                coming = asyncio.ensure_future(anext(events, None))
        finally:
            coming.cancel()
            await asyncio.gather(coming, return_exceptions=True)


async def _expiries(client: Client, run_id: str) -> dict[str, datetime]:
    """By the items' ids. Only the run's memo has them."""
    found = await summaries.read((await reader_of(client).describe(run_id)).description)
    return {each.pending.id: each.expires_at for each in found.entry.awaited or () if each.expires_at}


def _note_verdict(plan: Plan, translation: Translation, event: Event) -> None:
    """Edits that no worker had validated when the stream began."""
    if event.cursor <= plan.decided_at:
        return
    if isinstance(event, SignalRefused) and event.signal == "approve":
        plan.refusals |= dict.fromkeys(plan.unchecked, event.reason)
        plan.unchecked.clear()
    plan.unchecked &= {asked.cursor for asked in translation.asked.values()}
