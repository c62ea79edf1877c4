"""A run's row in a listing, from its memo and its search attributes."""

import asyncio
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple

from temporalio.client import Client, WorkflowExecution, WorkflowExecutionDescription
from temporalio.client import WorkflowExecutionStatus as Status
from temporalio.common import RawValue

from endstop.records import ids
from endstop.records.data import Data, added, digest
from endstop.records.result import RunState
from endstop.records.steps import CallModel, Prepare, Summarise
from endstop.records.usage import Usage
from endstop.runs.reading import first_release
from endstop.workflows.index import AGENT, ENDING, LABELS, MEMO, STATE, Entry, Kind, is_mark_of
from endstop.workflows.wire import unpack

# A run that Temporal ended from outside had no chance to write its ending to its memo.
IMPOSED_ENDINGS = {Status.TERMINATED: "terminated", Status.TIMED_OUT: "terminated", Status.FAILED: "internal_error"}


class RunSummary(Data):
    """A row of `Client.list`. `started_at` is that of the run's latest execution.

    Attributes:
        usage: With its sub-agents that have ended. While the run works it lags by up to half a minute and a step.
            It is None if the run hasn't told any yet.
        parent_id: The run whose sub-agent this is.
        is_readable: False if the run is encrypted and this client lacks its codec. Only what is in search
            attributes is known then.
        is_rehearsal: Whether it is a fork whose tools have no effects.
        failed_turns: How many of a conversation's turns have ended in an error other than `cancelled`. It is None
            for any other run, and if there is no database to ask.
    """

    id: str
    agent: str
    state: RunState
    ending: str | None
    started_at: datetime
    ended_at: datetime | None
    kind: Kind = "run"
    labels: dict[str, str] = {}  # noqa: RUF012
    usage: Usage | None = None
    parent_id: str | None = None
    is_readable: bool = True
    is_rehearsal: bool = added(False)
    failed_turns: int | None = added(None)


class ListedRun(NamedTuple):
    """A run's row, with the memo and the execution that it was read from."""

    run: RunSummary
    entry: Entry
    execution: WorkflowExecution

    def as_billed(self, tenant_label: str) -> RunSummary:
        """The row with the labels under which the run is counted.

        For an eval's rehearsal those aren't its own. And a tenant that a confined caller chose isn't among them.
        """
        labels, fixed = self.entry.billed_as, self.entry.fixed_labels
        if labels is None and fixed is not None and tenant_label not in fixed:
            labels = {name: value for name, value in self.run.labels.items() if name != tenant_label}
        return self.run if labels is None else self.run.model_copy(update={"labels": labels})


async def summarise(execution: WorkflowExecution) -> RunSummary:
    return (await read(execution)).run


async def read(execution: WorkflowExecution) -> ListedRun:
    try:
        raw = await execution.memo_value(MEMO, None, type_hint=RawValue)
        entry, is_readable = unpack(Entry, raw) if raw else Entry(), True
    except Exception:  # A codec may raise anything.
        entry, is_readable = Entry(), False
    indexed, parent = execution.typed_search_attributes, execution.parent_id
    labels = dict(term.split("=", 1) for term in label_terms(execution) if "=" in term)
    state: Any = indexed.get(STATE) or entry.state
    if state == "idle" and _has_begun_turn(execution):
        state = "running"
    run = RunSummary(
        id=execution.id,
        agent=indexed.get(AGENT) or entry.agent,
        state=state if is_open(execution) else "ended",
        ending=IMPOSED_ENDINGS.get(execution.status or Status.RUNNING) or indexed.get(ENDING) or entry.ending,
        started_at=execution.start_time,
        ended_at=None if is_open(execution) else execution.close_time,
        kind=entry.kind,
        labels=entry.labels or labels,
        usage=entry.usage,
        # A team's own workflow may be a run's parent too, and such a run is no sub-agent.
        parent_id=parent if parent and ids.is_sub_agent_of(execution.id, parent) else None,
        is_readable=is_readable,
        is_rehearsal=entry.is_rehearsal,
    )
    return ListedRun(run, entry, execution)


def _has_begun_turn(execution: WorkflowExecution) -> bool:
    """A turn that has just begun hasn't listed itself yet. Only a description shows it, and a listing doesn't."""
    steps = execution.raw_description.pending_activities if isinstance(execution, WorkflowExecutionDescription) else ()
    return any(each.activity_type.name in (Prepare.activity, CallModel.activity, Summarise.activity) for each in steps)


async def with_usage(client: Client, found: list[ListedRun]) -> list[ListedRun]:
    """Return the same rows, with the usage filled in for ended runs whose memos lack it."""

    async def filled(each: ListedRun) -> ListedRun:
        usage = await first_release.usage_from_result(client, each.execution)
        return each._replace(run=each.run.model_copy(update={"usage": usage}))

    lacking = [each for each in found if each.run.is_readable and not each.run.usage and each.run.state == "ended"]
    known = {each.run.id: each for each in await asyncio.gather(*map(filled, lacking))}
    return [known.get(each.run.id, each) for each in found]


def is_open(execution: WorkflowExecution) -> bool:
    """Its `close_time` can't say: a listing gives a workflow that Temporal has paused the year 1 as that."""
    return execution.status in (Status.RUNNING, Status.PAUSED)


def label_terms(execution: WorkflowExecution) -> Sequence[str]:
    return execution.typed_search_attributes.get(LABELS, ())


def news_of(listed: ListedRun) -> str:
    """Return a mark that changes when an open execution has more for the database. It is empty until then.

    A run that a worker with a database set up writes its own marks. For any other, what it lists has to do.
    """
    run, entry, execution = listed
    if entry.database and entry.news:
        return entry.news if is_mark_of(entry.news, execution.run_id) else ""
    if not is_open(execution) or run.state == "running":
        return ""
    return digest((run.state, [each.pending.id for each in entry.awaited or ()], entry.usage))
