"""All that belongs to a run: its executions, its sub-agents and undos, and what each of them stored.

It is read from the histories, and needs no replay, so that even a run that can't be replayed can be deleted.
"""

import re
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pydantic_core import from_json
from temporalio.api.common.v1 import Payloads
from temporalio.client import Client, WorkflowExecution, WorkflowHistory
from temporalio.common import RawValue
from temporalio.converter import DataConverter
from temporalio.service import RPCError, RPCStatusCode

from endstop.artifacts import KEY
from endstop.exceptions import RunNotFoundError
from endstop.records import ids
from endstop.records import steps as do
from endstop.records.events import Event
from endstop.records.outcomes import Returned
from endstop.runs.finding import pacing, summaries
from endstop.runs.finding.scans import PAGE
from endstop.runs.reading import decoding, effects
from endstop.runs.reading.executions import Execution
from endstop.runs.reading.patience import patiently
from endstop.runs.reading.reader import Reader, ReplayError, translated
from endstop.workflows.wire import WORKFLOW, unpack, unpack_outcome

STORING = (do.Rule.activity, do.CallTool.activity, do.Verify.activity, do.Collect.activity)
UNQUOTABLE = re.compile(r'[\\"]')


@dataclass
class Member:
    """One run. `keys` are those of the files and large results that its own history names."""

    at: Execution
    executions: list[str] = field(default_factory=list)
    below: set[str] = field(default_factory=set)
    keys: set[str] = field(default_factory=set)
    remembered: list[do.RunRef] = field(default_factory=list)
    has_expired_executions: bool = False
    has_tool_calls: bool = False
    # The ids that the first undos of its turns would have.
    turn_undos: set[str] = field(default_factory=set)


@dataclass
class Family:
    """`members` has each run before those below it. `gone` are runs that Temporal no longer keeps, and `copies` are
    the retries and forks, each with whether it may be open. `busy` are the runs that were terminated in mid-step.
    """

    id: str
    members: list[Member] = field(default_factory=list)
    gone: list[str] = field(default_factory=list)
    copies: dict[str, bool] = field(default_factory=dict)
    busy: list[str] = field(default_factory=list)


async def survey(reader: Reader, id: str) -> Family:
    family, listed = Family(id), await _listed(reader.client, id)
    for execution in (each for each in listed if ids.is_copy_of(each.id, id)):
        family.copies[execution.id] = family.copies.get(execution.id) or summaries.is_open(execution)
    with suppress(RunNotFoundError):
        retry = id
        while retry := ids.retry_id(retry):
            family.copies[retry] = (await reader.describe(retry)).is_open
    # The family is found both in the listing and in the histories, since the listing lags and histories may have
    # expired.
    waiting, taken = {id, ids.undo_id(id), *(each.id for each in listed if ids.is_part_of(each.id, id))}, set[str]()
    certain = {id}
    while waiting:
        waiting.remove(each := min(waiting, key=lambda id: (len(id), id)))
        taken.add(each)
        try:
            at = await reader.describe(each)
        except RunNotFoundError:
            if each in certain:
                family.gone.append(each)
            continue
        is_stranger = each != id and await run_above(reader, at) is None
        if is_stranger:  # A caller may give its own run an id of this form.
            waiting = {other for other in waiting if not other.startswith(ids.prefix_below(each))}
            continue
        family.members.append(member := await _read(reader, at, [one.run_id for one in listed if one.id == each]))
        certain |= member.below
        waiting |= {*member.below, *member.turn_undos, ids.undo_id(each), ids.next_undo_id(each) or each} - taken
    return family


async def run_above(reader: Reader, at: Execution) -> str | None:
    """Return the id of the run whose sub-agent or undo this is, or None if it is neither."""
    if not (above := ids.id_above(at.run_id)):
        return None
    if at.description.parent_id == above:
        return above
    await reader.check_codec(at)
    is_undo = (await summaries.summarise(at.description)).kind == "undo"
    return above if is_undo else None


async def executions(client: Client, query: str) -> list[WorkflowExecution]:
    found: list[WorkflowExecution] = []

    async def read_page(token: bytes | None, sender: Client) -> bytes | None:
        pages = sender.list_workflows(f"WorkflowType = '{WORKFLOW}' AND {query}", page_size=PAGE, next_page_token=token)
        await pages.fetch_next_page()
        found.extend(pages.current_page or ())
        return pages.next_page_token

    token = None
    try:
        while token := await pacing.in_turn(client, partial(read_page, token), is_bulk=True):
            pass
    except RPCError as error:
        if error.status != RPCStatusCode.INVALID_ARGUMENT:  # An older server lacks STARTS_WITH.
            raise
    return found


def equal_to(attribute: str, text: str) -> str:
    """Return a query for this value, which may find others that start as it does.

    No way to escape a backslash or a double quote works on every database, so the text is cut before the first.
    """
    start = UNQUOTABLE.split(text)[0]
    if start == text:
        return f"{attribute} = {_quoted(text)}"
    return f"{attribute} STARTS_WITH {_quoted(start)}" if start else f"{attribute} IS NOT NULL"


def with_those_below(id: str) -> str:
    """Return a query for a run and for all whose ids add a part to its own. It may find others too.

    On PostgreSQL, `STARTS_WITH` reads the whole table, and a range uses an index. Databases differ in where they sort
    punctuation, so the range goes from letter to letter: each added part begins with one, from "call" to "undo".
    """
    if UNQUOTABLE.search(id):
        return equal_to("WorkflowId", id)
    first, last = (_quoted(ids.prefix_below(id) + letter) for letter in "cv")
    return f"(WorkflowId BETWEEN {first} AND {last} OR WorkflowId = {_quoted(id)})"


def _quoted(text: str) -> str:
    return "'" + text.replace("'", "\\'") + "'"


async def _listed(client: Client, id: str) -> list[WorkflowExecution]:
    with translated(id):
        return await executions(client, with_those_below(id))


async def _read(reader: Reader, at: Execution, listed: list[str]) -> Member:
    """Read all of one run's histories. `listed` adds the executions that a reset left behind, to which none links."""
    await reader.check_codec(at)
    member, waiting, taken = Member(at), [*listed, at.id], set[str]()
    while waiting:
        if (execution := waiting.pop()) in taken:
            continue
        taken.add(execution)
        try:
            with translated(at.run_id):
                history = await patiently(reader.client.get_workflow_handle(at.run_id, run_id=execution).fetch_history)
        except RunNotFoundError:
            member.has_expired_executions = True
            continue
        member.executions.insert(0, execution)
        await _take_in(reader.client, member, history)
        if earlier := history.events[0].workflow_execution_started_event_attributes.continued_execution_run_id:
            waiting.append(earlier)
    if member.has_tool_calls and (await summaries.summarise(at.description)).kind == "conversation":
        with suppress(ReplayError, RunNotFoundError):
            member.turn_undos = await _turn_undos(reader, at)
    return member


async def _turn_undos(reader: Reader, at: Execution) -> set[str]:
    """An undo by hand leaves no link in its conversation's history, and may be too new for the listing."""

    async def journal(run_id: str, after: int) -> AsyncIterator[Event]:  # The reader's own would wait for a worker.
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


async def _take_in(client: Client, member: Member, history: WorkflowHistory) -> None:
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
                member.keys.update(file["id"] for file in request["files"] if KEY.fullmatch(file["id"]))


async def _opened(what: str, converter: DataConverter, payloads: Payloads) -> RawValue:
    return await decoding.opened(converter, payloads.payloads[0], what)
