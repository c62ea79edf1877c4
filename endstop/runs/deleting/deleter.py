"""Deleting runs. Their histories go last, so that a deletion which fails can be run again."""

import asyncio
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import DeleteWorkflowExecutionRequest

from endstop.artifacts.holding import Holds
from endstop.exceptions import CodecError, ConfigError, ControlError, RunNotFoundError
from endstop.records.data import Data
from endstop.runs.deleting import family as families
from endstop.runs.deleting import forgetting, stopping, stored_files
from endstop.runs.deleting.family import Family
from endstop.runs.deleting.stored_files import few_at_once, name_some
from endstop.runs.finding import filters, listing
from endstop.runs.reading.patience import patiently
from endstop.runs.reading.reader import Reader, translated

# Temporal removes a history in the background, and only once it has dealt with the run's end.
GONE_PATIENCE = 8.0
LOOK_EVERY = 0.1
OUT_OF_REACH = (
    "Endstop can't reach any copies in batch results, exports, traces, your providers' logs, or Temporal's archives "
    "and backups. Follow-ups by after= and forks with ids of their own go only by their own ids or their labels."
)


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


@dataclass(frozen=True)
class Deleter:
    """Deletes runs. Given a run's task queue, `queue_of` returns the one on which its agent can be reached now."""

    reader: Reader
    holds: Holds
    queue_of: Callable[[str], str]
    force: bool

    async def by_id(self, id: str) -> Deletion:
        with suppress(RunNotFoundError):
            if above := await self._existing_run_above(id):
                raise ControlError(f"{id!r} is a part of run {above!r}, and is deleted with it. Delete that one.")
        deletion = await self._delete([await self._stopped_family(id)])
        if not (deletion.runs or deletion.files):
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
                return None if await self._existing_run_above(id) else await self._stopped_family(id)
            except (ControlError, CodecError) as error:
                skipped[id] = str(error)
            except RunNotFoundError:  # The listing lags behind a deletion.
                pass
            return None

        deletion = await self._delete([each for each in await few_at_once(family_of, ids) if each])
        remains = (*(f"Skipped: {skipped[id]}" for id in sorted(skipped)), *deletion.remains)
        return deletion.model_copy(update={"skipped": tuple(sorted(skipped)), "remains": remains})

    async def _existing_run_above(self, id: str) -> str | None:
        if above := await families.run_above(self.reader, await self.reader.describe(id)):
            with suppress(RunNotFoundError):
                return (await self.reader.describe(above)).run_id
        return None

    async def _stopped_family(self, id: str) -> Family:
        return await stopping.stopped_family(self.reader, id, force=self.force)

    async def _delete(self, found: Sequence[Family]) -> Deletion:
        members = list({member.at.run_id: member for family in found for member in family.members}.values())
        ids = dict.fromkeys(member.at.run_id for member in members)
        gone = [id for family in found for id in family.gone]
        files, remains = await stored_files.release(self.reader.client, self.holds, members, gone)
        requests = await forgetting.requests(self.reader, members, self.queue_of)
        answers = await asyncio.gather(*(forgetting.ask(self.reader.client, *each) for each in requests))
        remains += [sentence for answer, _ in answers for sentence in answer.remains]

        if not self.force:
            await few_at_once(partial(stopping.check_nothing_began, self.reader), found)
        await few_at_once(self._delete_histories, found)
        forget_workflows = [history for _, history in answers if history]
        await few_at_once(self._delete_history, forget_workflows)
        histories = [*forget_workflows, *((member.at.run_id, each) for member in members for each in member.executions)]
        if not await self._are_gone(histories):
            remains.append("Temporal is still removing the histories. They may be read and listed for another minute.")
        self.reader.forget(execution for _, execution in histories)

        if busy := [id for family in found for id in family.busy]:
            remains.append(
                f"A step of {name_some(busy)} was running. To remove any file that it still stores, delete again."
            )
        expired = [member.at.run_id for member in members if member.has_expired_executions]
        if (expired or gone) and (ids or files):
            remains.append(
                f"Temporal no longer keeps all the history of {name_some([*expired, *gone])}. "
                "What was stored in that time may be left, in memory or as a sub-agent's files."
            )
        if copies := [copy for family in found for copy in family.copies if copy not in ids]:
            remains.append(f"These retries and forks hold a copy of the transcript: {name_some(copies)}.")
        return Deletion(
            runs=tuple(ids),
            files=files,
            memories=sum(answer.count for answer, _ in answers),
            remains=(*dict.fromkeys(remains), OUT_OF_REACH) if ids or files else tuple(remains),
        )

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
