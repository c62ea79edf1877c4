"""Choosing what a retry in bulk goes on with."""

from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing, suppress
from datetime import datetime

from endstop.exceptions import ControlError, RunNotFoundError
from endstop.runs.finding import filters, listing
from endstop.runs.reading import undos
from endstop.runs.reading.past import Outline, Past
from endstop.runs.reading.reader import Reader
from endstop.runs.starting import retry_fork

# When it ended, the run's id, and for a turn its message's.
Failure = tuple[datetime, str, str | None]


async def to_retry(
    reader: Reader, ending: str, since: datetime, agent: str | None, labels: Mapping[str, str]
) -> list[tuple[str, str | None]]:
    """Return the ids of the runs, and of the turns' messages, that have ended so since this time, oldest first.

    Sub-agents and rehearsals are left out, and so is all that was retried or undone by hand. A turn counts only if it
    is the last of an open conversation: its user may still be waiting. Only a database knows of turns.
    """
    wanted = filters.Filter(filters.only(agent), ending=ending, labels=labels, top_level=True)
    failures = [each async for each in _runs(reader, wanted, since)]
    if reader.database:
        from endstop.runs.finding.endings import endings

        latest: dict[str, Failure] = {}
        async for each in endings(reader.database, agent=agent, labels=labels, ending=ending, since=since):
            if each.message_id is not None:
                latest.setdefault(each.run_id, (each.ended_at, each.run_id, each.message_id))
        failures += latest.values()
    past, found = Past(reader), []
    for _, id, message in sorted(failures, key=lambda failure: failure[0]):
        with suppress(ControlError, RunNotFoundError):
            if await _is_wanted(
                past, await past.outline(id, 0 if message is None else await past.turn_of(id, message))
            ):
                found.append((id, message))
    return found


async def _runs(reader: Reader, wanted: filters.Filter, since: datetime) -> AsyncIterator[Failure]:
    """They come from a listing, which also has those that the database has yet to hear of."""
    seen: set[str] = set()
    async with aclosing(listing.batches(reader, wanted)) as batches:
        async for rows, reached in batches:
            for run, *_ in rows:
                if run.ended_at and run.ended_at >= since and run.kind == "run" and run.id not in seen:
                    seen.add(run.id)
                    yield run.ended_at, run.id, None
            if reached and reached < since:
                return


async def _is_wanted(past: Past, outline: Outline) -> bool:
    retry_fork.check_top_level(outline, "retried")
    if outline.request.rehearses or (outline.turn and (outline.is_over or not outline.turn.is_last)):
        return False
    # A caller may have given the id of a retry or of an undo to some other run.
    attempts = [] if outline.undoes_on_error else await undos.attempts(past.journal, outline.target)
    was_given_up = any(not attempt.is_stranger for attempt in attempts)
    return not (was_given_up or await retry_fork.find_retry(past, outline))
