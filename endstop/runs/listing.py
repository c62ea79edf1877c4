"""Finding runs: by search attribute where ours are registered, else by reading each run's memo."""

from collections.abc import AsyncIterator
from datetime import datetime
from typing import Any, get_args

from temporalio.client import Client, WorkflowExecution
from temporalio.client import WorkflowExecutionStatus as Status
from temporalio.service import RPCError, RPCStatusCode

from endstop.exceptions import ConfigError, ServerError
from endstop.records.data import Data
from endstop.records.errors import AgentError
from endstop.records.result import RunState
from endstop.runs.patience import THROTTLED, patiently
from endstop.tools.base import check_name
from endstop.workflows.display import AGENT, ENDING, MEMO, STATE
from endstop.workflows.wire import WORKFLOW

ENDINGS = ("success", *(kind.model_fields["category"].default for kind in get_args(get_args(AgentError)[0])))

# A run that Temporal ended had no chance to say so.
IMPOSED = {Status.TERMINATED: "terminated", Status.TIMED_OUT: "terminated", Status.FAILED: "internal_error"}


class RunSummary(Data):
    """A row of `Client.list`. `started_at` is that of the run's latest execution."""

    id: str
    agent: str
    state: RunState
    ending: str | None
    started_at: datetime
    ended_at: datetime | None


async def is_searchable(client: Client) -> bool:
    """Whether our search attributes are registered. Listing them takes rights that a worker may lack."""
    try:
        query = " AND ".join(f"{key.name} = 'x'" for key in (AGENT, STATE, ENDING))
        await patiently(lambda: client.count_workflows(query))
    except RPCError as error:
        if error.status in (RPCStatusCode.UNAVAILABLE, RPCStatusCode.DEADLINE_EXCEEDED, *THROTTLED):
            raise ServerError(f"The Temporal server can't be reached: {error.message}") from error
        return False
    return True


def check_filters(state: str | None, ending: str | None) -> None:
    if state in ENDINGS:
        raise ConfigError(f"{state!r} is an ending, and not a state. Filter by ending.")
    for what, given, known in (("state", state, get_args(RunState)), ("ending", ending, ENDINGS)):
        if given is not None and given not in known:
            raise ConfigError(f"There is no {what} {given!r}. There are: {', '.join(known)}.")


async def runs(
    client: Client, *, agent: str | None, state: str | None, ending: str | None
) -> AsyncIterator[RunSummary]:
    check_filters(state, ending)
    terms = [f"WorkflowType = '{WORKFLOW}'", "ExecutionStatus != 'ContinuedAsNew'"]
    if state or ending:
        terms.append(f"ExecutionStatus {'!=' if ending or state == 'ended' else '='} 'Running'")
    if await is_searchable(client):
        wanted = {AGENT.name: agent and check_name(agent, "An agent"), ENDING.name: ending}
        terms += [f"({name} = '{value}' OR {name} IS NULL)" for name, value in wanted.items() if value]
    try:
        executions = client.list_workflows(" AND ".join(terms))
        while execution := await patiently(lambda: anext(executions, None)):
            run = await summarise(execution)
            if agent in (None, run.agent) and state in (None, run.state) and ending in (None, run.ending):
                yield run
    except RPCError as error:
        raise ServerError(f"The Temporal server couldn't list runs: {error.message}") from error


async def summarise(execution: WorkflowExecution) -> RunSummary:
    memo: dict[str, Any] = await execution.memo_value(MEMO, {})
    indexed, is_open = execution.typed_search_attributes, execution.status == Status.RUNNING
    ending = IMPOSED.get(execution.status or Status.RUNNING) or indexed.get(ENDING) or memo.get("ending")
    state: Any = indexed.get(STATE) or memo.get("state", "running")
    return RunSummary(
        id=execution.id,
        agent=indexed.get(AGENT) or memo.get("agent", ""),
        state=state if is_open else "ended",
        ending=ending,
        started_at=execution.start_time,
        ended_at=execution.close_time,
    )


async def check_agent(execution: WorkflowExecution, agent: str) -> None:
    """A repeated id finds its run, whose result must never pass for that of another agent."""
    if (owner := (await summarise(execution)).agent) not in ("", agent):
        raise ConfigError(f"The id {execution.id!r} is taken by a run of agent {owner!r}. Use another id.")
