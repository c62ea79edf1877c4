"""How a run or a turn is related to others: what it comes from, and its retry, its forks and its undos.

An id only says what a run may be, so each relative's own request is read too. Forks are found by a listing of the ids
under the run's own, which leaves out one that its caller gave some other id.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from itertools import count
from typing import Any, Literal

from endstop.exceptions import ConfigError, RunNotFoundError
from endstop.records import events as on
from endstop.records import ids
from endstop.records.data import Data
from endstop.records.result import RunState
from endstop.runs.finding import listing
from endstop.runs.finding.filters import Filter
from endstop.runs.finding.summaries import RunSummary
from endstop.runs.handles.conversation import run_or_turn
from endstop.runs.handles.handle import RunHandle, outline_of, past_of, reader_of_run
from endstop.runs.reading.past import Outline, Past
from endstop.runs.starting import retry_fork

# Each fork costs a replay, and evals may have made hundreds.
MOST_FORKS = 30

# Says whether whoever asks may know of a run. A fork may have another agent than its original, and other labels.
Sees = Callable[[RunSummary], Awaitable[bool]]


class Origin(Data):
    """The run or the turn that another retries, undoes, or is a fork of at the model call `step`."""

    relation: Literal["retry", "fork", "undo"]
    run_id: str
    message_id: str | None = None
    step: int | None = None


class Relative(Data):
    """A retry, a fork or an undo. It has a `message_id` if it is a turn of the conversation `run_id`."""

    run_id: str
    message_id: str | None = None
    origin: Origin
    state: RunState
    ending: str | None
    is_rehearsal: bool = False


class Relatives(Data):
    """`undos` has the attempts, oldest first. `forks` has the latest, and `more_forks` says that there may be others.

    A fork counts its own model calls from 1. `steps_before` is the number of those that it kept, through any earlier
    forks, so adding it to a step gives the number that the step has in the original. `last_step` is the last
    of its own that it can be forked at, or 0.
    """

    origin: Origin | None
    steps_before: int
    last_step: int
    retry: Relative | None
    forks: tuple[Relative, ...]
    more_forks: bool
    undos: tuple[Relative, ...]


async def relatives(run: RunHandle[Any], sees: Sees) -> Relatives:
    """A whole conversation has the forks of all its turns, and no retry or undo, since each of those is one turn's."""
    past, outline = past_of(run), await outline_of(run)
    forks, more_forks = await _forks(run, outline, sees)
    is_whole_conversation = outline.is_conversation and not outline.turn
    is_mendable = bool(outline.result) and not is_whole_conversation
    return Relatives(
        origin=None if is_whole_conversation else await _origin(past, outline),
        steps_before=await _steps_before(past, outline),
        last_step=0 if is_whole_conversation else await _last_step(past, outline),
        retry=await _retry(run, outline) if is_mendable else None,
        forks=forks,
        more_forks=more_forks,
        undos=await _undos(run, outline) if is_mendable else (),
    )


async def _origin(past: Past, outline: Outline) -> Origin | None:
    request = outline.request
    if outline.turn:
        if (after := ids.retried_turn(outline.turn.message_id)) is None:
            return None
        return Origin(relation="retry", run_id=outline.run.id, message_id=await _message(past, outline.run.id, after))
    if undo := request.undo:
        return Origin(relation="undo", run_id=undo.run_id, message_id=await _message(past, undo.run_id, undo.after))
    if not (earlier := request.resumes):
        return None
    where: dict[str, Any] = {"run_id": earlier.run_id, "message_id": earlier.message_id or None}
    # A fork that never got as far as its task is retried with the fork's own request.
    if retried := ids.undone_or_retried_by(outline.run.id):
        with suppress(RunNotFoundError):
            if (await past.outline(retried)).request.resumes == earlier:
                return Origin(relation="retry", run_id=retried)
    return Origin(relation="fork" if earlier.step else "retry", step=earlier.step, **where)


async def _message(past: Past, run_id: str, after: int) -> str | None:
    """The message whose turn comes after this cursor, if that is a turn and is still kept."""
    if after:
        with suppress(RunNotFoundError):
            async with aclosing(past.events(run_id, after)) as events:
                if isinstance(first := await anext(events, None), on.TurnStarted):
                    return first.id
    return None


async def _steps_before(past: Past, outline: Outline) -> int:
    if outline.is_conversation or not ((fork := outline.request.resumes) and fork.step):
        return 0
    if not fork.after:
        with suppress(RunNotFoundError):
            return fork.step - 1 + await _steps_before(past, await past.outline(fork.run_id))
    return fork.step - 1


async def _last_step(past: Past, outline: Outline) -> int:
    """A call that was refused, as for a wrong key, isn't counted. It is just the one to make anew."""
    with suppress(ConfigError, RunNotFoundError):
        await past.moment(outline, outline.steps + 1)
        return outline.steps + 1
    return outline.steps


async def _relative(run: RunHandle[Any], id: str) -> Relative | None:
    """The run with this id, unless there is none or it comes from no other."""
    with suppress(RunNotFoundError):
        other = RunHandle[Any](reader_of_run(run), id, run._shapes, run._launcher)  # noqa: SLF001
        outline = await outline_of(other)
        if origin := await _origin(past_of(run), outline):
            row = await other.summary()
            return Relative(run_id=id, origin=origin, state=row.state, ending=row.ending, is_rehearsal=row.is_rehearsal)
    return None


async def _retry(run: RunHandle[Any], outline: Outline) -> Relative | None:
    if not (id := await retry_fork.find_retry(past_of(run), outline)):
        return None
    if not (outline.turn and outline.turn.is_retried):
        return await _relative(run, id)
    status = await run_or_turn(run, id).status()
    origin = Origin(relation="retry", run_id=run.id, message_id=outline.turn.message_id)
    return Relative(run_id=run.id, message_id=id, origin=origin, state=status.state, ending=status.ending)


async def _undos(run: RunHandle[Any], outline: Outline) -> tuple[Relative, ...]:
    found: list[Relative] = []
    for attempt in count(1):
        undo = await _relative(run, ids.undo_id(run.id, outline.after, attempt))
        if not (undo and undo.origin.relation == "undo"):
            break
        found.append(undo)
    return tuple(found)


async def _forks(run: RunHandle[Any], outline: Outline, sees: Sees) -> tuple[tuple[Relative, ...], bool]:
    prefix, found = ids.prefix_of_forks(run.id), list[str]()
    async with aclosing(listing.find(reader_of_run(run), Filter(id_prefix=prefix, top_level=True))) as pages:
        async for rows in pages:
            found += [row.run.id for row in rows if "/" not in row.run.id.removeprefix(prefix) and await sees(row.run)]
            if len(found) > MOST_FORKS:
                break

    def is_own(origin: Origin) -> bool:
        is_of_this_turn = not outline.turn or origin.message_id == outline.turn.message_id
        return origin.relation == "fork" and origin.run_id == run.id and is_of_this_turn

    forks = await asyncio.gather(*(_relative(run, id) for id in found[:MOST_FORKS]))
    return tuple(each for each in forks if each and is_own(each.origin)), len(found) > MOST_FORKS
