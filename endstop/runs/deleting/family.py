"""All that belongs to a run: itself, its sub-agents and its undos, whether Temporal has them or the archive."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from temporalio.client import Client, WorkflowExecution
from temporalio.service import RPCError, RPCStatusCode

from endstop.exceptions import RunNotFoundError
from endstop.records import ids
from endstop.runs.deleting import members
from endstop.runs.deleting.members import Member
from endstop.runs.finding import pacing, summaries
from endstop.runs.finding.scans import PAGE
from endstop.runs.reading.executions import Execution
from endstop.runs.reading.reader import Reader, translated
from endstop.workflows.wire import WORKFLOW

if TYPE_CHECKING:
    from endstop.runs.deleting.archived import Stored

UNQUOTABLE = re.compile(r'[\\"]')


@dataclass
class Family:
    """`members` has each run before those below it. `gone` are runs that are no longer kept anywhere, and `copies` are
    the retries and forks, each with whether it may be open. `busy` are the runs that were terminated in mid-step.
    """

    id: str
    members: list[Member] = field(default_factory=list)
    gone: list[str] = field(default_factory=list)
    copies: dict[str, bool] = field(default_factory=dict)
    busy: list[str] = field(default_factory=list)


async def survey(reader: Reader, id: str, *, may_list: bool = True) -> Family:
    """The family is looked for in Temporal's listing, in the archive and in its own runs, since each may lack some.

    Listings are scarce. A caller that knows the run to be in the archive can turn `may_list` off.
    """
    family, stored = Family(id), await _stored(reader, id)
    listed = await _listed(reader.client, id) if may_list else []
    known = [(each.id, summaries.is_open(each)) for each in listed] + [(each.id, not each.has_ended) for each in stored]
    for other, may_be_open in known:
        if ids.is_copy_of(other, id):
            family.copies[other] = family.copies.get(other) or may_be_open
    with suppress(RunNotFoundError):
        retry = id
        while retry := ids.retry_id(retry):
            family.copies[retry] = (await reader.describe(retry)).is_open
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
            family.members.append(member := await members.read(reader, at, executions))
            certain |= member.below
            waiting |= {*member.below, *member.turn_undos, ids.undo_id(each), ids.next_undo_id(each) or each} - taken
    return family


async def _runs_with_id(
    reader: Reader, id: str, listed: Sequence[WorkflowExecution], stored: Sequence["Stored"]
) -> list[tuple[Execution, list[str]]]:
    """Return each with the executions that it is known to have.

    There can be several. Temporal lets a new run have the id of one that only the archive still keeps.
    """
    found, others = [], [each for each in stored if each.id == id]
    with suppress(RunNotFoundError):
        at = await reader.describe(id)
        marks = {at.id, at.description.raw_info.first_run_id}
        own = [execution for each in others if marks.intersection(each.executions) for execution in each.executions]
        others = [each for each in others if marks.isdisjoint(each.executions)]
        found.append((at, [*own, *(each.run_id for each in listed if each.id == id)]))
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
