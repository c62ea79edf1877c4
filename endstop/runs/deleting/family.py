"""All that belongs to a run: itself, its sub-agents and its undos, whether Temporal has them or the archive."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from temporalio.client import Client, WorkflowExecution
from temporalio.service import RPCError, RPCStatusCode

from endstop.exceptions import CodecError, RunNotFoundError
from endstop.records import ids
from endstop.runs.deleting import members
from endstop.runs.deleting.members import Member
from endstop.runs.finding import pacing, summaries
from endstop.runs.finding.scans import PAGE
from endstop.runs.reading.executions import Execution
from endstop.runs.reading.reader import Reader, ReplayError, translated
from endstop.workflows.wire import WORKFLOW

if TYPE_CHECKING:
    from endstop.runs.deleting.archived import Stored

UNQUOTABLE = re.compile(r'[\\"]')


@dataclass
class Family:
    """`members` has each run before those below it. `gone` are runs that are no longer kept anywhere, and `copies` are
    the retries and forks, each with whether it may be open. `busy` are the runs that were terminated in mid-step.

    An id can be used again once Temporal has let it go. `strangers` have the ids that members would have, but other
    labels, and must be left whole. `unrelated` ids only look like those of copies.
    """

    id: str
    members: list[Member] = field(default_factory=list)
    strangers: list[Member] = field(default_factory=list)
    gone: list[str] = field(default_factory=list)
    copies: dict[str, bool] = field(default_factory=dict)
    unrelated: set[str] = field(default_factory=set)
    busy: list[str] = field(default_factory=list)


# Given a run's labels, whether it is one of those that are meant.
IsMeant = Callable[[Mapping[str, str]], bool]


async def survey(reader: Reader, id: str, is_meant: IsMeant, *, may_list: bool = True) -> Family:
    """The family is looked for in Temporal's listing, in the archive and in its own runs, since each may lack some.

    Listings are scarce. A caller that knows the run to be in the archive can turn `may_list` off.
    """
    family, stored = Family(id), await _stored(reader, id)
    listed = await _listed(reader.client, id) if may_list else []
    known = [(each.id, summaries.is_open(each)) for each in listed] + [(each.id, not each.has_ended) for each in stored]
    waiting = {id, ids.undo_id(id), *(other for other, _ in known if ids.is_part_of(other, id))}
    taken, certain = set[str](), {id}
    while waiting:
        waiting.remove(each := min(waiting, key=lambda id: (len(id), id)))
        taken.add(each)
        runs = await _runs_with_id(reader, each, listed, stored)
        if not runs and each in certain:
            family.gone.append(each)
        # A caller may give its own run an id of this form.
        own = [(at, executions) for at, executions in runs if each == id or await run_above(reader, at)]
        if runs and not own:
            waiting = {other for other in waiting if not other.startswith(ids.prefix_below(each))}
        for at, executions in own:
            member, labels = await members.read(reader, at, executions), await labels_of(at)
            # A sub-agent that no worker has begun may not have listed its labels yet.
            if is_meant(labels) or (not labels and each != id and each in certain and not family.strangers):
                family.members.append(member)
                certain |= member.below
            else:
                family.strangers.append(member)
            waiting |= {*member.below, *member.turn_undos, ids.undo_id(each), ids.next_undo_id(each) or each} - taken
    await _add_copies(reader, family, {other for other, _ in known if ids.is_copy_of(other, id)})
    return family


async def labels_of(at: Execution) -> Mapping[str, str]:
    return (await summaries.summarise(at.description)).labels


async def _add_copies(reader: Reader, family: Family, candidates: set[str]) -> None:
    """A retry may be too new for the listing, but its id is known."""
    retries, retry = set[str](), family.id
    with suppress(RunNotFoundError):
        while await reader.describe(retry := ids.retry_id(retry)):
            retries.add(retry)
    owners = [await labels_of(member.at) for member in family.members if member.at.run_id == family.id]
    for id in candidates | retries:
        with suppress(RunNotFoundError):
            at = await reader.describe(id)
            labels = await labels_of(at)
            is_copy = not owners or any(own.items() <= labels.items() for own in owners)
            if is_copy and id in retries:  # Unlike a fork's, this is an id that a caller may well think of.
                with suppress(ReplayError, CodecError):
                    is_copy = (await reader.replay(at)).state.request.resumes is not None
            if is_copy:
                family.copies[id] = at.is_open
            else:
                family.unrelated.add(id)


async def _runs_with_id(
    reader: Reader, id: str, listed: Sequence[WorkflowExecution], stored: Sequence["Stored"]
) -> list[tuple[Execution, list[str]]]:
    """Return each with the executions that it is known to have.

    There can be several. Temporal lets a new run have the id of one that only the archive still keeps, and a start by
    plain JSON may take that of any run that has ended.
    """
    found, others = [], [each for each in stored if each.id == id]
    with suppress(RunNotFoundError):
        at = await reader.describe(id)
        marks, labels = {at.id, at.description.raw_info.first_run_id}, await labels_of(at)
        own = [execution for each in others if marks.intersection(each.executions) for execution in each.executions]
        others = [each for each in others if marks.isdisjoint(each.executions)]
        found.append((at, own))
        placed = {at.id, *own, *(execution for each in others for execution in each.executions)}
        for row in (each for each in listed if each.id == id and each.run_id not in placed):
            if (await summaries.summarise(row)).labels == labels:
                own.append(row.run_id)
                continue
            with suppress(RunNotFoundError):
                found.append((await reader.describe(id, row.run_id), []))
    for each in others:
        if reader.archive and (earlier := await reader.archive.describe(id, each.latest, is_needed=True)):
            found.append((earlier, each.executions))
    return found


async def _stored(reader: Reader, id: str) -> list["Stored"]:
    if not reader.database:
        return []
    from endstop.runs.deleting import archived

    return await reader.database.read(partial(archived.with_those_below, id=id))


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
