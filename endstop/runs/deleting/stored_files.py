"""Taking deleted runs' files and large results out of the artifact store."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

from temporalio.client import Client
from temporalio.common import SearchAttributeKey

from endstop.artifacts.holding import Fate, Holds, schedule_holder
from endstop.exceptions import EndstopError, RunNotFoundError
from endstop.runs.deleting import family
from endstop.runs.deleting.members import Member, OtherDatabaseError
from endstop.runs.reading.patience import patiently
from endstop.runs.reading.reader import Reader, translated

T = TypeVar("T")
R = TypeVar("R")

SCHEDULE = SearchAttributeKey.for_keyword("TemporalScheduledById")
AT_ONCE = 8
MOST_NAMED = 20
KEPT = "These files and large results are kept, since other runs or schedules use them"
OTHER_ARCHIVE = "Workers that use this artifact store have a database which this client lacks. It may hold a copy."


async def release(
    reader: Reader, holds: Holds, members: Sequence[Member], gone: Sequence[str], strangers: Sequence[Member] = ()
) -> tuple[int, list[str]]:
    """Let go of these runs' files. Return how many were deleted, and sentences on those that weren't.

    Files are held by id. So where one of the `strangers` has a member's id, only what it can't be using is let go. The
    rest goes with the last run of that id.
    """
    shared = {each.at.run_id for each in strangers}
    theirs = {key for each in strangers for key in each.keys}
    may_use_any = any(each.inherits or each.has_expired_executions for each in strangers)
    ids = [*(member.at.run_id for member in members), *gone, *await _spent_schedules(reader, members)]
    ids = [id for id in ids if id not in shared]
    holders: dict[str, set[str]] = defaultdict(set)
    spared = set[str]()
    for member in members:
        for key in member.keys:
            if member.at.run_id in shared and (may_use_any or key in theirs):
                spared.add(key)
            else:
                holders[key].add(member.at.run_id)
    own = set(holders)

    async def let_go(key: str) -> Fate:
        return await holds.release(holders[key], key, as_maker=key in own)

    try:
        archives = await holds.archives() if ids or members else set()
        lacks_archive = bool(archives) and not (reader.database and reader.database.id in archives)
        for id, keys in zip(ids, await few_at_once(holds.keys, ids), strict=True):
            if keys and lacks_archive and id in gone:
                raise OtherDatabaseError(id)
            for key in keys:
                holders[key].add(id)
        fates = dict(zip(holders, await few_at_once(let_go, holders), strict=True))
    except OtherDatabaseError:
        raise
    except Exception as error:  # A bucket's errors have no common class.
        cause = str(error).partition("\n")[0]
        raise EndstopError(f"The artifact store failed, so no history was deleted. Try again. {cause}") from error
    remains = [OTHER_ARCHIVE] if lacks_archive else []
    if kept := [*spared, *(key for key in fates if fates[key] == "kept")]:
        remains.append(f"{KEPT}: {name_some(kept)}.")
    if missing := [key for key in fates if fates[key] == "missing"]:
        remains.append(
            f"These files and large results weren't in this client's artifact store: {name_some(missing)}. "
            "They were deleted before, or ENDSTOP_ARTIFACTS differs from the workers'."
        )
    return sum(fate == "deleted" for fate in fates.values()), remains


async def few_at_once(work: Callable[[T], Awaitable[R]], items: Iterable[T]) -> list[R]:
    """Do `work` for each item, a few at a time. If one fails, the rest are cancelled."""
    turn = asyncio.Semaphore(AT_ONCE)

    async def one(item: T) -> R:
        async with turn:
            return await work(item)

    tasks = [asyncio.create_task(one(item)) for item in items]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def name_some(names: Iterable[str]) -> str:
    names = sorted(set(names))
    more = f" and {len(names) - MOST_NAMED:,} more" if len(names) > MOST_NAMED else ""
    return ", ".join(map(repr, names[:MOST_NAMED])) + more


async def _spent_schedules(reader: Reader, members: Sequence[Member]) -> list[str]:
    """Return the holders of the schedules whose files can go too.

    A schedule holds its files for all its runs, until both it and the last of those runs have been deleted.
    """
    client, ids, spent = reader.client, {member.at.run_id for member in members}, []
    for id in {member.at.description.typed_search_attributes.get(SCHEDULE) for member in members if member.keys}:
        if id and not await _exists(client, id) and not await _has_archived_run(reader, id, ids):
            with translated(id):
                runs = await family.executions(client, family.equal_to(SCHEDULE.name, id))
            if all(run.id in ids for run in runs if run.typed_search_attributes.get(SCHEDULE) == id):
                spent.append(schedule_holder(id))
    return spent


async def _has_archived_run(reader: Reader, schedule_id: str, besides: set[str]) -> bool:
    if not reader.database:
        return False
    from endstop.runs.deleting import archived

    return await reader.database.read(partial(archived.has_other_run_of, schedule_id=schedule_id, known=besides))


async def _exists(client: Client, schedule_id: str) -> bool:
    with suppress(RunNotFoundError), translated(schedule_id):
        return bool(await patiently(client.get_schedule_handle(schedule_id).describe))
    return False
