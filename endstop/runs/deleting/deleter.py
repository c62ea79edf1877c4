"""Deleting runs, and expiring old ones.

What a run is found by goes last: its histories, and then its rows in the archive. So whatever fails can be run again.
"""

import asyncio
import re
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import DeleteWorkflowExecutionRequest

from endstop.artifacts.holding import Holds
from endstop.database import Database, needed
from endstop.exceptions import CodecError, ConfigError, ControlError, RunNotFoundError
from endstop.records.budget import Duration, seconds
from endstop.records.data import Data
from endstop.records.forgetting import Forgotten
from endstop.runs.deleting import family as families
from endstop.runs.deleting import forgetting, leftovers, stopping, stored_files
from endstop.runs.deleting.family import Family, IsMeant
from endstop.runs.deleting.members import Member, OtherDatabaseError
from endstop.runs.deleting.stored_files import KEPT, few_at_once, name_some
from endstop.runs.finding import filters, listing
from endstop.runs.reading.patience import patiently
from endstop.runs.reading.reader import Reader, translated

# Temporal removes a history in the background, and only once it has dealt with the run's end.
GONE_PATIENCE = 8.0
LOOK_EVERY = 0.1
# How many families leave the archive in one transaction, for which every other write waits.
FAMILIES_AT_ONCE = 100
OUT_OF_REACH = (
    "Endstop can't reach any copies in batch results, exports, traces, your providers' logs, Temporal's archives, "
    "or backups. Follow-ups by after= and forks with ids of their own go only by their own ids or their labels."
)
SAME_ID = "These ids have also been used by runs with other labels, which are left as they were"


class Deletion(Data):
    """What `Client.delete` removed.

    Attributes:
        runs: The ids of the runs, with their sub-agents and undos.
        files: How many files and large results left the artifact store.
        memories: How many episodes left memory and feedback.
        skipped: In a deletion by label, the ids of the runs that were left alone. `remains` says why.
        remains: A sentence on each thing that is left, or may be.
    """

    runs: tuple[str, ...] = ()
    files: int = 0
    memories: int = 0
    skipped: tuple[str, ...] = ()
    remains: tuple[str, ...] = ()


class Expiry(Data):
    """What `Client.expire` removed.

    Attributes:
        runs: How many runs, with their sub-agents and undos.
        files: How many files and large results left the artifact store.
        memories: How many episodes left memory and feedback.
        skipped: How many runs were old enough, and couldn't be read by this client. `remains` says why.
        remains: A sentence on each thing that is left, or may be.
    """

    runs: int = 0
    files: int = 0
    memories: int = 0
    skipped: int = 0
    remains: tuple[str, ...] = ()


def cutoff_of(older_than: Duration) -> datetime:
    now = datetime.now(UTC)
    is_zero = older_than in (0, timedelta()) and not isinstance(older_than, bool)
    return now if is_zero else now - timedelta(seconds=min(seconds(older_than, "older_than"), now.timestamp()))


async def _old_ids(database: Database, cutoff: datetime) -> AsyncIterator[Iterable[str]]:
    """Yield pages of the runs that may have ended by then."""
    from endstop.runs.deleting import archived

    for find in (archived.ended_before, archived.unended_before):
        last = None
        while page := await database.read(partial(find, cutoff=cutoff, after=last, most=FAMILIES_AT_ONCE)):
            last = page[-1]
            yield dict.fromkeys(run.id for run in page)


@dataclass(frozen=True)
class Deleter:
    """Deletes runs. Given a run's task queue, `queue_of` returns the one on which its agent can be reached now."""

    reader: Reader
    holds: Holds
    queue_of: Callable[[str], str]
    force: bool

    async def by_id(self, id: str, labels: Mapping[str, str] | None = None) -> Deletion:
        """Only runs with the `labels` of the one that the id names are meant. A caller that has looked gives those."""
        with suppress(RunNotFoundError):
            if labels is None:
                labels = await families.labels_of(await self.reader.describe(id))
            if above := await self._existing_run_above(id):
                raise ControlError(f"{id!r} is a part of run {above!r}, and is deleted with it. Delete that one.")
        family = await self._stopped_family(id, lambda its: labels in (None, its))
        expired = await self._forget_expired(id, labels)
        deletion = await self._delete([family], expired, {})
        if not (deletion.runs or deletion.files or expired):
            await self.reader.describe(id)
        return deletion

    async def by_labels(self, labels: Mapping[str, str]) -> Deletion:
        if not labels:
            raise ConfigError("Give at least one label. No labels doesn't mean all runs.")
        pages = listing.find(self.reader, filters.Filter(labels=labels), is_thorough=True)
        ids = dict.fromkeys([each.run.id async for found in pages for each in found])
        skipped: dict[str, str] = {}

        async def family_of(id: str) -> Family | None:
            try:
                if not await self._existing_run_above(id):
                    return await self._stopped_family(id, lambda its: labels.items() <= its.items())
            except (ControlError, CodecError, OtherDatabaseError) as error:
                skipped[id] = str(error)
            except RunNotFoundError:  # The listing lags behind a deletion.
                pass
            return None

        families = [each for each in await few_at_once(family_of, ids) if each]
        deletion = await self._delete(families, await self._forget_expired(None, labels), labels)
        remains = (*(f"Skipped: {skipped[id]}" for id in sorted(skipped)), *deletion.remains)
        return deletion.model_copy(update={"skipped": tuple(sorted(skipped)), "remains": remains})

    async def ended_before(self, cutoff: datetime) -> Expiry:
        """Remove the archived families of which every run had ended by then. The ledger stays as it is.

        Their memory goes too, since nothing could find it afterwards, and a later erasure would miss it.
        """
        database = needed(self.reader.database, "Expiring runs")
        runs = files = memories = 0
        skipped, remains = list[str](), dict[str, str]()

        async def family_of(id: str) -> Family | None:
            try:
                return await self._family_ended_before(id, cutoff)
            except (CodecError, OtherDatabaseError) as error:
                skipped.append(id)
                remains.setdefault("skipped", f"The first that was skipped: {error}")
            except RunNotFoundError:  # Another caller was first.
                pass
            return None

        async for page in _old_ids(database, cutoff):
            found = [each for each in await few_at_once(family_of, page) if each]
            members = list({member.at.id: member for family in found for member in family.members}.values())
            await self._take_in(found)
            count, sentences = await stored_files.release(self.reader, self.holds, members, ())
            forgotten, forget_workflows = await self._forget(members)
            await few_at_once(partial(stopping.check_nothing_began, self.reader), found)
            await few_at_once(self._delete_histories, found)
            await few_at_once(self._delete_history, forget_workflows)
            await self._erase(found, keeps_ledger=True)
            runs, files, memories = runs + len(members), files + count, memories + forgotten.count
            for sentence in (*sentences, *forgotten.remains):
                if not sentence.startswith(KEPT):  # Those go with the last run that uses them, as is meant.
                    remains.setdefault(re.split(r"[:.] ", sentence)[0], sentence)
        left = (*remains.values(), *(await leftovers.in_files(self.reader) if runs else ()))
        return Expiry(runs=runs, files=files, memories=memories, skipped=len(skipped), remains=left)

    async def _family_ended_before(self, id: str, cutoff: datetime) -> Family | None:
        at = await self.reader.describe(id)
        if (at.is_open and not at.is_archived) or await self._existing_run_above(id):
            return None
        family = await families.survey(self.reader, id, lambda _: True, may_list=False)
        for member in family.members:
            if member.is_open or (member.at.description.close_time or cutoff) >= cutoff:
                return None
        return None if await stopping.copy_in_flight(self.reader, family) else family

    async def _existing_run_above(self, id: str) -> str | None:
        if above := await families.run_above(self.reader, await self.reader.describe(id)):
            with suppress(RunNotFoundError):
                return (await self.reader.describe(above)).run_id
        return None

    async def _stopped_family(self, id: str, is_meant: IsMeant) -> Family:
        return await stopping.stopped_family(self.reader, id, is_meant, force=self.force)

    async def _forget_expired(self, id: str | None, labels: Mapping[str, str] | None) -> int:
        if not (database := self.reader.database):
            return 0
        from endstop.runs.deleting import archived

        return await database.write(partial(archived.forget_expired, id=id, labels=labels))

    async def _forget(self, members: Sequence[Member]) -> tuple[Forgotten, list[tuple[str, str]]]:
        """Take these runs out of memory. Also return the histories of the workflows that have done so."""
        requests = await forgetting.requests(self.reader, members, self.queue_of)
        answers = await asyncio.gather(*(forgetting.ask(self.reader.client, *each) for each in requests))
        remains = tuple(sentence for answer, _ in answers for sentence in answer.remains)
        forgotten = Forgotten(count=sum(answer.count for answer, _ in answers), remains=remains)
        return forgotten, [history for _, history in answers if history]

    async def _delete(self, found: Sequence[Family], expired: int, labels: Mapping[str, str]) -> Deletion:
        """`expired` counts the runs of which only the ledger's rows were left. `labels` are those asked for, if any."""
        members = list({member.at.id: member for family in found for member in family.members}.values())
        ids = dict.fromkeys(member.at.run_id for member in members)
        gone = [id for family in found for id in family.gone]
        strangers = [member for family in found for member in family.strangers]
        await self._take_in(found)
        files, remains = await stored_files.release(self.reader, self.holds, members, gone, strangers)
        forgotten, forget_workflows = await self._forget(members)
        remains += [*forgotten.remains, *await leftovers.in_schedules(self.reader.client, members, labels)]

        if not self.force:
            await few_at_once(partial(stopping.check_nothing_began, self.reader), found)
        await few_at_once(self._delete_histories, found)
        await few_at_once(self._delete_history, forget_workflows)
        await self._erase(found, keeps_ledger=False)
        remains += await leftovers.in_files(self.reader) if members or expired else []
        histories = [*forget_workflows, *((member.at.run_id, each) for member in members for each in member.executions)]
        if not await self._are_gone(histories):
            remains.append("Temporal is still removing the histories. They may be read and listed for another minute.")
        self.reader.forget(execution for member in members for execution in member.all_executions)

        if busy := [id for family in found for id in family.busy]:
            remains.append(
                f"A step of {name_some(busy)} was running. To remove any file that it still stores, delete again."
            )
        if strangers:
            remains.append(f"{SAME_ID}: {name_some(member.at.run_id for member in strangers)}.")
        if expired:
            remains.append(f"Runs that had expired earlier: {expired:,}. The ledger no longer names them.")
        lost = [*gone, *(member.at.run_id for member in members if member.has_expired_executions)]
        if lost and (ids or files):
            remains.append(
                f"Temporal no longer keeps all the history of {name_some(lost)}, nor does an archive. "
                "What was stored in that time may be left, in memory or as a sub-agent's files."
            )
        if copies := [copy for family in found for copy in family.copies if copy not in ids]:
            remains.append(f"These retries and forks hold a copy of the transcript: {name_some(copies)}.")
        return Deletion(
            runs=tuple(ids),
            files=files,
            memories=forgotten.count,
            remains=(*dict.fromkeys(remains), OUT_OF_REACH) if ids or files else tuple(remains),
        )

    async def _take_in(self, found: Sequence[Family]) -> None:
        if not (database := self.reader.database):
            return
        from endstop.runs.deleting import archived

        members = [member for family in found for member in family.members if member.executions]
        await few_at_once(
            lambda each: archived.take_in(self.reader, database, each.at.run_id, each.executions), members
        )

    async def _erase(self, found: Sequence[Family], *, keeps_ledger: bool) -> None:
        if not (database := self.reader.database):
            return
        from endstop.runs.deleting import archived

        for start in range(0, len(found), FAMILIES_AT_ONCE):
            members = [member for family in found[start : start + FAMILIES_AT_ONCE] for member in family.members]
            executions = {execution for member in members for execution in member.all_executions}
            await database.write(partial(archived.erase, executions=executions, keeps_ledger=keeps_ledger))
            self.reader.forget(executions)

    async def _delete_histories(self, family: Family) -> None:
        """Delete sub-agents first, and old executions first. If this fails halfway, the rest can still be found."""
        for member in reversed(family.members):
            for execution in sorted(member.executions, key=lambda each: each == member.at.id):
                await self._delete_history((member.at.run_id, execution))

    async def _delete_history(self, history: tuple[str, str]) -> None:
        client, (id, execution) = self.reader.client, history
        which = WorkflowExecution(workflow_id=id, run_id=execution)
        request = DeleteWorkflowExecutionRequest(namespace=client.namespace, workflow_execution=which)
        with suppress(RunNotFoundError), translated(id):
            await patiently(partial(client.workflow_service.delete_workflow_execution, request, retry=True))

    async def _are_gone(self, histories: Iterable[tuple[str, str]]) -> bool:
        patience = GONE_PATIENCE
        for id, execution in histories:
            with suppress(RunNotFoundError), translated(id):
                while await patiently(self.reader.client.get_workflow_handle(id, run_id=execution).describe):
                    if (patience := patience - LOOK_EVERY) < 0:
                        return False
                    await asyncio.sleep(LOOK_EVERY)
        return True
