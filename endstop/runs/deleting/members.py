"""One run of a family: its executions, and what it started and stored in them.

A history is read as it is, with no replay, so that even a run that can't be replayed can be deleted. An execution that
Temporal no longer has is read from the archive.
"""

from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pydantic_core import from_json
from temporalio.api.common.v1 import Payloads
from temporalio.client import Client, WorkflowHistory
from temporalio.common import RawValue
from temporalio.converter import DataConverter

from endstop.artifacts import KEY
from endstop.database.urls import VARIABLE
from endstop.exceptions import ConfigError, RunNotFoundError
from endstop.records import events as on
from endstop.records import ids
from endstop.records import steps as do
from endstop.records.outcomes import Returned
from endstop.records.spec import UNREACHED
from endstop.runs.finding import summaries
from endstop.runs.reading import decoding, effects
from endstop.runs.reading.executions import Execution
from endstop.runs.reading.patience import patiently
from endstop.runs.reading.reader import Reader, ReplayError, translated
from endstop.workflows.view import RunView
from endstop.workflows.wire import unpack, unpack_outcome

STORING = (do.Rule.activity, do.CallTool.activity, do.Verify.activity, do.Collect.activity)


class OtherDatabaseError(ConfigError):
    """The run is kept in a database that this client doesn't have."""

    def __init__(self, run_id: str) -> None:
        super().__init__(
            f"Run {run_id!r} may be kept in a database that this client doesn't have, so it wasn't deleted. "
            f"Set {VARIABLE} as its workers do."
        )


@dataclass
class Member:
    """One run. `keys` are those of the files and large results that it names itself.

    `executions` are those that Temporal has, and `archived` those that only the archive has. If some are in neither,
    it `has_expired_executions`.
    """

    at: Execution
    executions: list[str] = field(default_factory=list)
    archived: list[str] = field(default_factory=list)
    below: set[str] = field(default_factory=set)
    keys: set[str] = field(default_factory=set)
    remembered: list[do.RunRef] = field(default_factory=list)
    # The archived turns that any agent of the conversation's team may have remembered.
    turns: list[do.RunRef] = field(default_factory=list)
    has_expired_executions: bool = False
    has_tool_calls: bool = False
    # Whether it goes on from another run, and so may hold files that it doesn't name itself.
    inherits: bool = False
    # The ids that the first undos of its turns would have.
    turn_undos: set[str] = field(default_factory=set)

    @property
    def is_open(self) -> bool:
        return self.at.is_open and not self.at.is_archived

    @property
    def all_executions(self) -> set[str]:
        """With its first, by which the database knows the run, even if nothing else is left of that one."""
        return {*self.executions, *self.archived, self.at.id, self.at.description.raw_info.first_run_id} - {""}


async def read(reader: Reader, at: Execution, listed: Iterable[str]) -> Member:
    """Read all of one run. `listed` adds the executions to which none links, such as those that a reset left behind."""
    await reader.check_codec(at)
    if not at.is_archived and (await reader.mismatches.find(at) or await _cant_be_kept_here(reader, at)):
        raise OtherDatabaseError(at.run_id)
    member, waiting, taken = Member(at), [*listed, at.id], set[str]()
    while waiting:
        if (execution := waiting.pop()) not in taken:
            taken.add(execution)
            waiting += await _read_execution(reader, member, execution)
    if member.has_tool_calls and (await summaries.summarise(at.description)).kind == "conversation":
        with suppress(ReplayError, RunNotFoundError):
            member.turn_undos = await _turn_undos(reader, at)
    return member


async def archived_view(reader: Reader, run_id: str, execution: str) -> RunView | None:
    if reader.archive and (at := await reader.archive.describe(run_id, execution, is_needed=True)):
        with suppress(ReplayError):
            return await reader.replay(at)
    return None


def keys_in(events: Iterable[on.Event]) -> Iterator[str]:
    for event in events:
        if isinstance(event, on.RunStarted | on.Steered):
            yield from (file.id for file in event.files)
        elif isinstance(event, on.ToolEnded | on.LateResult):
            yield from filter(None, [event.result.artifact, *(file.id for file in event.result.files)])


async def _cant_be_kept_here(reader: Reader, at: Execution) -> bool:
    """A run that began while its database was away doesn't name that. But it isn't one that no worker has ever used."""
    if not reader.database or (await summaries.read(at.description)).entry.database != UNREACHED:
        return False
    from endstop.runs.billing import gaps

    return await reader.database.read(gaps.is_unused)


async def _read_execution(reader: Reader, member: Member, execution: str) -> list[str]:
    """Return the earlier executions that it links to."""
    id = member.at.run_id
    with suppress(RunNotFoundError):
        with translated(id):
            history = await patiently(reader.client.get_workflow_handle(id, run_id=execution).fetch_history)
        member.executions.insert(0, execution)
        await _read_history(reader.client, member, history)
        earlier = history.events[0].workflow_execution_started_event_attributes.continued_execution_run_id
        return [earlier] if earlier else []
    if not (view := await archived_view(reader, id, execution)):
        member.has_expired_executions = True
        return []
    member.archived.append(execution)
    _read_view(member, view)
    return [each.execution for each in view.generations]


def _read_view(member: Member, view: RunView) -> None:
    state, kinds = view.state, set(map(type, view.journal))
    member.keys.update(keys_in(view.journal))
    member.below.update(event.run_id for event in view.journal if isinstance(event, on.SubAgentStarted))
    member.inherits |= bool(state.request.after or state.request.resumes)
    member.has_tool_calls |= on.ToolStarted in kinds
    has_stores = any(spec and spec.has_stores for spec in (state.spec, state.chat.last_spec))
    if state.kind != "conversation":
        member.remembered += [state.run] if has_stores else []
    elif view.marks and (has_stores or on.HandedOff in kinds):
        member.turns += [turn.run for turn in view.marks.turns.values()]


async def _turn_undos(reader: Reader, at: Execution) -> set[str]:
    """An undo by hand leaves no link in its conversation's history, and may be too new for the listing."""

    async def journal(run_id: str, after: int) -> AsyncIterator[on.Event]:  # The reader's waits for a worker.
        latest = await reader.replay(at)
        for earlier in latest.generations:
            with suppress(RunNotFoundError):
                for event in (await reader.replay(await reader.describe(run_id, earlier.execution))).journal:
                    yield event
        for event in latest.journal:
            yield event

    record = await effects.read(journal, at.run_id)
    turns = {*record.retried_turns, *(made.turn_after for made in record.in_order if made.state or made.child)}
    return {ids.undo_id(at.run_id, after) for after in turns}


async def _read_history(client: Client, member: Member, history: WorkflowHistory) -> None:
    id = member.at.run_id
    own, opened = decoding.of_run(client, id), partial(_opened, f"Run {id!r}")
    steps: dict[int, DataConverter] = {}
    for event in history.events:
        child = event.start_child_workflow_execution_initiated_event_attributes.workflow_id
        step, done = event.activity_task_scheduled_event_attributes, event.activity_task_completed_event_attributes
        start, signal = (
            event.workflow_execution_started_event_attributes,
            event.workflow_execution_signaled_event_attributes,
        )
        if ids.id_above(child) == id:
            member.below.add(child)
        elif step.activity_type.name in STORING:
            steps[event.event_id], member.has_tool_calls = decoding.of_step(client, id, step), True
        elif step.activity_type.name == do.Remember.activity:
            remember = unpack(do.Remember, await opened(decoding.of_step(client, id, step), step.input))
            member.remembered.append(remember.run)
        elif done.scheduled_event_id in steps and done.result.payloads:
            outcome = await opened(steps[done.scheduled_event_id], done.result)
            with suppress(ValueError):  # A newer worker may have outcomes that we don't know.
                if isinstance(returned := unpack_outcome(outcome), Returned):
                    member.keys.update(filter(None, [returned.result.artifact]))
                    member.keys.update(file.id for file in returned.result.files)
        elif (sent := start.input if start.input.payloads else signal.input).payloads:
            with suppress(ValueError, TypeError, LookupError):  # Others may send anything.
                request: Any = from_json((await opened(own, sent)).payload.data)
                member.inherits |= any(name in request and request[name] for name in ("after", "resumes"))
                member.keys.update(file["id"] for file in request["files"] if KEY.fullmatch(file["id"]))


async def _opened(what: str, converter: DataConverter, payloads: Payloads) -> RawValue:
    return await decoding.opened(converter, payloads.payloads[0], what)
